//! Telling threads apart, and noticing when one ends.

use std::ffi::c_void;
use std::sync::OnceLock;

/// A number that no other running thread has, and that is not zero. A later thread may get it again. In a shared
/// library it is faster to read than a thread-local variable.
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

/// Calls a function at the end of each thread that asks for it.
///
/// Unlike a thread-local's destructor, it also runs when it is asked for in another destructor of an ending thread.
pub struct ExitHook {
    key: OnceLock<Option<libc::pthread_key_t>>,
    run: unsafe extern "C" fn(*mut c_void),
}

impl ExitHook {
    pub const fn new(run: extern "C" fn(*mut c_void)) -> Self {
        Self { key: OnceLock::new(), run }
    }

    /// Gives whether it will run for this thread.
    pub fn arm(&self) -> bool {
        let create = || {
            let mut key = 0;
            // SAFETY: the pointer is to a live key, and the function is safe to call.
            (unsafe { libc::pthread_key_create(&mut key, Some(self.run)) } == 0).then_some(key)
        };
        // SAFETY: the key exists, and its value is never read.
        self.key
            .get_or_init(create)
            .is_some_and(|key| unsafe { libc::pthread_setspecific(key, std::ptr::dangling()) } == 0)
    }
}
