//! Sequences of C calls on a simulated driver, checked against a model.
//!
//! The library and the driver keep state for the life of a process, so each input runs in a child of its own. That lets
//! it choose the driver and the settings, and makes a failing input fail by itself. With `TRACE=1` each step is
//! printed.

#![no_main]
// Nearly every line is a C call. The model sees to it that each pointer is one that the header allows.
#![allow(unsafe_op_in_unsafe_fn)]

mod arguments;
mod copies;
mod files;
mod gpu;
mod layouts;
mod memory;
mod model;
mod pools;
mod streams;
mod strided;

use pinned_fuzz::Dice;
use std::sync::LazyLock;

/// A call that hangs, or that waits for a stream that is held up although the header says that it never does.
const HANG_SECONDS: u32 = 20;

unsafe extern "C" {
    static mut __start___sancov_cntrs: u8;
    static mut __stop___sancov_cntrs: u8;
}

fn counters() -> (*mut u8, usize) {
    let (start, stop) = (&raw mut __start___sancov_cntrs, &raw mut __stop___sancov_cntrs);
    (start, stop as usize - start as usize)
}

/// Where a child leaves its coverage for the parent.
static COVERAGE: LazyLock<usize> = LazyLock::new(|| memory::map(counters().1, libc::MAP_SHARED));

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| unsafe { run_in_child(bytes) });

unsafe fn run_in_child(bytes: &[u8]) {
    let ((own, size), shared) = (counters(), *COVERAGE as *mut u8);
    LazyLock::force(&memory::NOISE);
    let child = libc::fork();
    assert!(child >= 0);
    if child == 0 {
        for signal in [libc::SIGABRT, libc::SIGALRM, libc::SIGBUS, libc::SIGILL, libc::SIGSEGV] {
            libc::signal(signal, libc::SIG_DFL);
        }
        libc::alarm(HANG_SECONDS);
        // The library does this too, but once there are threads it takes longer than most inputs.
        libc::syscall(libc::SYS_membarrier, libc::MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED, 0, 0);
        model::run(Dice(bytes));
        shared.copy_from(own, size);
        libc::_exit(0);
    }
    let mut status = -1;
    while libc::waitpid(child, &mut status, 0) != child {}
    assert!(status != libc::SIGALRM, "a call hangs, or waits for the GPU");
    assert!(status == 0, "the calls ended with wait status {status:#x}");
    own.copy_from(shared, size);
}
