//! A thread's identity, scheduling and signals, and a hook for its exit.

use std::ffi::c_void;
use std::sync::OnceLock;

/// Returns a non-zero number that no other running thread has. A later thread may reuse it. In a shared library this
/// is faster than reading a thread-local variable.
#[inline(always)]
pub fn identity() -> usize {
    let pointer: usize;
    #[cfg(target_arch = "x86_64")]
    // SAFETY: the ELF TLS ABI keeps the thread pointer at this place.
    unsafe {
        std::arch::asm!("mov {}, fs:0", out(reg) pointer, options(pure, readonly, nostack, preserves_flags));
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: this register is the thread pointer, and user code may read it.
    unsafe {
        std::arch::asm!("mrs {}, tpidr_el0", out(reg) pointer, options(pure, nomem, nostack, preserves_flags));
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    // SAFETY: it has no preconditions.
    unsafe {
        pointer = libc::pthread_self() as usize;
    }
    pointer
}

/// Makes the calling thread wait its turn when it wakes on a busy CPU. Its share of the CPU stays the same. A thread
/// that has inherited another policy than the default keeps that.
pub fn never_preempt_on_waking() {
    // SAFETY: zeroes make a valid struct, with priority 0. The calls change nothing but the thread's policy.
    unsafe {
        if libc::sched_getscheduler(0) == libc::SCHED_OTHER {
            libc::sched_setscheduler(0, libc::SCHED_BATCH, &std::mem::zeroed());
        }
    }
}

/// Leaves the signals that are sent to the process to the program's own threads. Those that report a fault of this
/// thread stay unblocked.
pub fn block_process_signals() {
    let mut signals = std::mem::MaybeUninit::uninit();
    // SAFETY: `sigfillset` initialises the set, and the calls change nothing but it and this thread's mask.
    unsafe {
        libc::sigfillset(signals.as_mut_ptr());
        for fault in [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE, libc::SIGTRAP, libc::SIGSYS] {
            libc::sigdelset(signals.as_mut_ptr(), fault);
        }
        libc::pthread_sigmask(libc::SIG_BLOCK, signals.as_ptr(), std::ptr::null_mut());
    }
}

/// Calls a function at the exit of each thread that has called [`Self::arm`].
///
/// Unlike a thread-local's destructor, it also runs if it is armed by another destructor of the exiting thread.
pub struct ExitHook {
    key: OnceLock<Option<libc::pthread_key_t>>,
    run: unsafe extern "C" fn(*mut c_void),
}

impl ExitHook {
    pub const fn new(run: extern "C" fn(*mut c_void)) -> Self {
        Self { key: OnceLock::new(), run }
    }

    /// Schedules the function for this thread's exit. Returns false if the system has no key or memory left for that.
    pub fn arm(&self) -> bool {
        let create = || {
            let mut key = 0;
            // SAFETY: the pointer is to a live key, and the function is safe to call.
            (unsafe { libc::pthread_key_create(&mut key, Some(self.run)) } == 0).then_some(key)
        };
        let Some(key) = *self.key.get_or_init(create) else { return false };
        // SAFETY: the key exists. Its value is never read, but the destructor runs only if it is not NULL.
        unsafe { libc::pthread_setspecific(key, std::ptr::dangling()) == 0 }
    }
}
