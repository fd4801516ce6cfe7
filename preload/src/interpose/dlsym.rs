//! Our `dlsym`.
//!
//! The loader takes the scope of `RTLD_NEXT` and `RTLD_DEFAULT` from the return address. So this one only chooses a
//! function, and jumps to it with the caller's return address in place. A compiler cannot be made to promise that.

use super::hook::Hook;
use super::hooks::HOOKS;
use crate::library;
use crate::loader::{self, Address};
use std::arch::naked_asm;
use std::ffi::{CStr, c_char};

#[cfg(target_arch = "x86_64")]
#[unsafe(naked)]
#[unsafe(no_mangle)]
unsafe extern "C" fn dlsym(handle: Address, name: *const c_char) -> Address {
    naked_asm!(
        ".cfi_startproc",
        "mov rdx, [rsp]",
        "sub rsp, 24",
        ".cfi_adjust_cfa_offset 24",
        "mov [rsp], rdi",
        "mov [rsp + 8], rsi",
        "call {choose}",
        "mov rdi, [rsp]",
        "mov rsi, [rsp + 8]",
        "add rsp, 24",
        ".cfi_adjust_cfa_offset -24",
        "jmp rax",
        ".cfi_endproc",
        choose = sym choose,
    )
}

#[cfg(target_arch = "aarch64")]
#[unsafe(naked)]
#[unsafe(no_mangle)]
unsafe extern "C" fn dlsym(handle: Address, name: *const c_char) -> Address {
    naked_asm!(
        ".cfi_startproc",
        "stp x29, x30, [sp, -32]!",
        ".cfi_def_cfa_offset 32",
        ".cfi_offset x29, -32",
        ".cfi_offset x30, -24",
        "mov x29, sp",
        "stp x0, x1, [sp, 16]",
        "mov x2, x30",
        "bl {choose}",
        "mov x16, x0",
        "ldp x0, x1, [sp, 16]",
        "ldp x29, x30, [sp], 32",
        ".cfi_def_cfa_offset 0",
        ".cfi_restore x29",
        ".cfi_restore x30",
        // With branch protection, a jump may land on a function's entry only through x16 or x17.
        "br x16",
        ".cfi_endproc",
        choose = sym choose,
    )
}

/// Returns the function that answers a lookup. For a name that we do not wrap it allocates nothing and takes no lock,
/// since a replacement of `malloc` may be looking up the real one.
///
/// # Safety
/// As for `dlsym`.
unsafe extern "C" fn choose(handle: Address, name: *const c_char, caller: Address) -> Address {
    let unchanged = loader::next_dlsym() as Address;
    // SAFETY: the name is a C string.
    let Some(hook) = (unsafe { hook_named(name) }) else { return unchanged };
    if handle == libc::RTLD_DEFAULT || handle == libc::RTLD_NEXT {
        // These find our exported function, where it stands before the driver's.
        return if hook.exists() { unchanged } else { find_after_us as Address };
    }
    // SAFETY: the caller is running, so its library is loaded.
    let path = unsafe { loader::path_of(caller) }.unwrap_or_default().to_bytes();
    // The library's own calls, also those for a program that links it, must not come back to it.
    let file = path.rsplit(|&byte| byte == b'/').next().unwrap_or_default();
    if library::is_file_name(file) { unchanged } else { find_and_wrap as Address }
}

/// # Safety
/// `name` is NULL or a C string.
unsafe fn hook_named(name: *const c_char) -> Option<&'static Hook> {
    // SAFETY: passed on to the caller.
    let name = unsafe { CStr::from_ptr(name.as_ref()?) };
    if !name.to_bytes().starts_with(b"cu") {
        return None;
    }
    HOOKS.iter().copied().find(|hook| hook.symbol == name)
}

/// # Safety
/// As for `dlsym`, with a real handle.
unsafe extern "C" fn find_and_wrap(handle: Address, name: *const c_char) -> Address {
    // SAFETY: passed on to the caller.
    match unsafe { (loader::next_dlsym()(handle, name), hook_named(name)) } {
        // The handle of the program itself stands for the global scope.
        // SAFETY: passed on to the caller.
        (found, Some(hook)) if hook.is_exported_as(found) && !hook.exists() => unsafe { find_after_us(handle, name) },
        (found, Some(hook)) if !found.is_null() => hook.wrap(found),
        (found, _) => found,
    }
}

/// Fails as a lookup does when no library has the symbol, with a message for `dlerror`.
///
/// # Safety
/// As for `dlsym`.
unsafe extern "C" fn find_after_us(_handle: Address, name: *const c_char) -> Address {
    // SAFETY: passed on to the caller.
    let found = unsafe { loader::next_dlsym()(libc::RTLD_NEXT, name) };
    // A tail call would search after the caller, and find us.
    std::hint::black_box(found)
}
