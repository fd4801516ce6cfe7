//! One driver call that we wrap, and the functions that its wrappers pass calls on to.
//!
//! Each way of finding a call may lead to another function, since another preloaded library may wrap only some of them.
//! With one next function for all, that library's own lookup of the driver could lead back to itself. So a hook has
//! several wrappers, and each passes calls on to the function that its lookup would have returned.

use crate::driver;
use crate::loader::{Address, Module};
use std::ffi::CStr;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

/// The exported wrapper, and those for lookups.
pub const WRAPPERS: usize = 5;
/// The wrapper that the linker binds.
pub const EXPORTED: usize = 0;

pub struct Hook {
    /// The driver's symbol, such as `cuMemcpyHtoD_v2_ptds`.
    pub symbol: &'static CStr,
    /// The CUDA version from which `cuGetProcAddress` gives this form of the call.
    since: i32,
    wrappers: fn() -> [Address; WRAPPERS],
    next: [AtomicPtr<std::ffi::c_void>; WRAPPERS],
}

impl Hook {
    pub const fn new(symbol: &'static CStr, since: i32, wrappers: fn() -> [Address; WRAPPERS]) -> Self {
        Self { symbol, since, wrappers, next: [const { AtomicPtr::new(null_mut()) }; WRAPPERS] }
    }

    /// Returns the function that a wrapper passes calls on to, or `None` if no library has one.
    #[inline]
    pub fn next(&self, wrapper: usize) -> Option<Address> {
        let next = self.next[wrapper].load(Relaxed);
        if !next.is_null() {
            return Some(next);
        }
        // We may have displaced a plug-in's own stub, which would have loaded the driver now.
        self.find_exported_next().or_else(|| driver::load().then(|| self.find_exported_next())?)
    }

    /// A plug-in that links the driver is bound to our symbol too, though the driver is then outside the global scope.
    #[cold]
    fn find_exported_next(&self) -> Option<Address> {
        let next = Module::NEXT.symbol(self.symbol).ok().or_else(|| driver::module()?.symbol(self.symbol).ok())?;
        self.next[EXPORTED].store(next, Relaxed);
        Some(next)
    }

    /// Returns whether a lookup could find the symbol without us. If not, our exported function must not pass for it.
    pub fn exists(&self) -> bool {
        self.find_exported_next().is_some()
    }

    pub fn is_exported_as(&self, address: Address) -> bool {
        (self.wrappers)()[EXPORTED] == address
    }

    /// Returns what a lookup gives in place of `found`. If every wrapper is taken, that is `found` itself.
    pub fn wrap(&self, found: Address) -> Address {
        let wrappers = (self.wrappers)();
        if wrappers.contains(&found) {
            return found;
        }
        let claim = |next: &AtomicPtr<_>| next.compare_exchange(null_mut(), found, Relaxed, Relaxed).err();
        let wrapper =
            (EXPORTED + 1..WRAPPERS).find(|&index| claim(&self.next[index]).is_none_or(|taken| taken == found));
        wrapper.map_or(found, |index| wrappers[index])
    }

    /// Returns whether `cuGetProcAddress` gives this form of the call for these arguments.
    ///
    /// The driver itself is asked, so a form that a later CUDA adds, with other arguments, is never mistaken for ours.
    pub fn is_named_by(&self, name: &CStr, version: i32, flags: u64) -> bool {
        const LEGACY_STREAM: u64 = 1;
        const PER_THREAD_STREAM: u64 = 2;
        let symbol = self.symbol.to_bytes();
        if symbol.split(|&byte| byte == b'_').next() != Some(name.to_bytes()) {
            return false;
        }
        let is_per_thread = symbol.ends_with(b"_ptds") || symbol.ends_with(b"_ptsz");
        let ours =
            driver::proc_address(name, self.since, if is_per_thread { PER_THREAD_STREAM } else { LEGACY_STREAM });
        ours.is_some() && ours == driver::proc_address(name, version, flags)
    }
}

/// Declares `HOOKS`, and exports a function for each. In a body, `$next` calls the wrapped function with the original
/// arguments. The number is the hook's `since`.
macro_rules! hooks {
    ($($since:literal $symbol:ident($($argument:ident: $type:ty),*) |$next:ident| $body:expr;)*) => {
        pub static HOOKS: &[&Hook] = &[$(&$symbol::HOOK),*];

        $(
            #[allow(non_snake_case, clippy::too_many_arguments)]
            mod $symbol {
                use super::*;
                use $crate::interpose::hook::EXPORTED;
                use $crate::loader::{Address, c_name};

                pub static HOOK: Hook = Hook::new(c_name!($symbol), $since, || {
                    [$symbol, wrapper::<1>, wrapper::<2>, wrapper::<3>, wrapper::<4>].map(|wrapper| wrapper as Address)
                });

                #[unsafe(no_mangle)]
                unsafe extern "C" fn $symbol($($argument: $type),*) -> Code {
                    // SAFETY: passed on to the caller.
                    unsafe { run(EXPORTED, $($argument),*) }
                }

                unsafe extern "C" fn wrapper<const INDEX: usize>($($argument: $type),*) -> Code {
                    // SAFETY: passed on to the caller.
                    unsafe { run(INDEX, $($argument),*) }
                }

                /// # Safety
                /// As the driver documents for this call.
                #[inline(never)]
                unsafe fn run(wrapper: usize, $($argument: $type),*) -> Code {
                    let Some(next) = HOOK.next(wrapper) else { return $crate::driver::NOT_FOUND };
                    // SAFETY: `next` is a function of this name, and the caller upholds the call's contract. That is all
                    // that a body needs.
                    unsafe {
                        let next = std::mem::transmute::<Address, unsafe extern "C" fn($($type),*) -> Code>(next);
                        let $next = || next($($argument),*);
                        $body
                    }
                }
            }
        )*
    };
}

pub(super) use hooks;
