//! A memory barrier in two halves: one that costs nothing, for the warm path, and one that pays for both.
//!
//! A [`light`] and a [`heavy`] barrier order each other's accesses as two `SeqCst` fences would. The heavy one makes
//! the kernel run a fence on every core that runs this process. Where that is refused, both halves are plain fences.

use std::sync::Once;
use std::sync::atomic::{AtomicBool, Ordering, compiler_fence, fence};

static KERNEL_HELPS: AtomicBool = AtomicBool::new(false);

fn membarrier(command: libc::c_int) -> bool {
    // SAFETY: this system call takes no pointers.
    unsafe { libc::syscall(libc::SYS_membarrier, command, 0, 0) == 0 }
}

/// Asks for the kernel's help, which can take milliseconds. It must happen before either barrier is used.
pub fn prepare() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        KERNEL_HELPS.store(membarrier(libc::MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED), Ordering::SeqCst);
    });
}

#[inline]
pub fn light() {
    compiler_fence(Ordering::SeqCst);
    if !KERNEL_HELPS.load(Ordering::Relaxed) {
        fence(Ordering::SeqCst);
    }
}

pub fn heavy() {
    static GIVE_UP: Once = Once::new();
    fence(Ordering::SeqCst);
    let helped = KERNEL_HELPS.load(Ordering::SeqCst) && membarrier(libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED);
    if !helped {
        // A seccomp filter can arrive after `prepare`. Threads already past their light barrier then get time for their
        // one store to leave the store buffer, and every later barrier is a real fence.
        GIVE_UP.call_once(|| {
            if KERNEL_HELPS.swap(false, Ordering::SeqCst) {
                std::thread::sleep(std::time::Duration::from_millis(20));
            }
        });
    }
    fence(Ordering::SeqCst);
}
