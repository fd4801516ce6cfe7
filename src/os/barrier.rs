//! An asymmetric memory barrier: a free half for the warm path, and an expensive half for its rare counterpart.
//!
//! A [`light`] and a [`heavy`] barrier order each other's accesses as two `SeqCst` fences would. The heavy one calls
//! `membarrier`, which runs a fence on every core that is running this process. Where that call is refused, both halves
//! are plain fences.

use std::sync::Once;
use std::sync::atomic::{AtomicBool, Ordering, compiler_fence, fence};

static HAS_MEMBARRIER: AtomicBool = AtomicBool::new(false);

fn membarrier(command: libc::c_int) -> bool {
    // SAFETY: this system call takes no pointers.
    unsafe { libc::syscall(libc::SYS_membarrier, command, 0, 0) == 0 }
}

/// Registers the process for `membarrier`, which can take milliseconds. Call it before using either barrier.
pub fn prepare() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        HAS_MEMBARRIER.store(membarrier(libc::MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED), Ordering::SeqCst);
    });
}

#[inline]
pub fn light() {
    compiler_fence(Ordering::SeqCst);
    if !HAS_MEMBARRIER.load(Ordering::Relaxed) {
        fence(Ordering::SeqCst);
    }
}

pub fn heavy() {
    static FALL_BACK: Once = Once::new();
    fence(Ordering::SeqCst);
    let fenced_all = HAS_MEMBARRIER.load(Ordering::SeqCst) && membarrier(libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED);
    if !fenced_all {
        // A seccomp filter can be installed after `prepare`. From then on, every light barrier is a real fence. The
        // sleep gives threads that are already past one the time to drain their store buffers.
        FALL_BACK.call_once(|| {
            if HAS_MEMBARRIER.swap(false, Ordering::SeqCst) {
                std::thread::sleep(std::time::Duration::from_millis(20));
            }
        });
    }
    fence(Ordering::SeqCst);
}
