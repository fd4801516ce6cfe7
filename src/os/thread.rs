//! Tells threads apart faster than a thread-local variable can in a shared library.

/// A number that no other running thread has, and that is not zero. A later thread may get it again.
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
