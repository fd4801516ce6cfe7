//! Symbol lookups that do not go through our own `dlsym`.
//!
//! No lock of ours is held during a lookup. The dynamic loader holds its own while it runs constructors, and those may
//! call CUDA.

use std::ffi::{CStr, OsStr, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::ptr::null_mut;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicPtr, Ordering::*};

pub type Address = *mut c_void;
type Dlsym = unsafe extern "C" fn(*mut c_void, *const c_char) -> Address;

/// The oldest version of `dlsym`, which every later glibc keeps.
#[cfg(target_arch = "x86_64")]
const DLSYM_VERSION: &CStr = c"GLIBC_2.2.5";
#[cfg(target_arch = "aarch64")]
const DLSYM_VERSION: &CStr = c"GLIBC_2.17";

/// Returns the `dlsym` that the program would call without us: another preloaded library's, or the C library's.
pub fn next_dlsym() -> Dlsym {
    static NEXT: AtomicPtr<c_void> = AtomicPtr::new(null_mut());
    let mut next = NEXT.load(Relaxed);
    if next.is_null() {
        // SAFETY: the names are C strings, and this version of `dlsym` has that type. Other interposers have no version.
        next = unsafe {
            let libc_dlsym = libc::dlvsym(libc::RTLD_NEXT, c"dlsym".as_ptr(), DLSYM_VERSION.as_ptr());
            std::mem::transmute::<Address, Dlsym>(libc_dlsym)(libc::RTLD_NEXT, c"dlsym".as_ptr())
        };
        NEXT.store(next, Relaxed);
    }
    // SAFETY: it is a function called `dlsym`.
    unsafe { std::mem::transmute::<Address, Dlsym>(next) }
}

/// A loaded library, which is never closed.
#[derive(Clone, Copy)]
pub struct Module(usize);

impl Module {
    /// Stands for the libraries that come after this one in the global scope.
    pub const NEXT: Self = Self(-1isize as usize);

    /// Opens a library without adding it to the global scope.
    pub fn open(name: &CStr, flags: c_int) -> Result<Self, String> {
        // SAFETY: the name is a C string, and the libraries that we open are safe to initialise.
        let handle = unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | libc::RTLD_LOCAL | flags) };
        if handle.is_null() { Err(take_error()) } else { Ok(Self(handle as usize)) }
    }

    pub fn symbol(self, name: &CStr) -> Result<Address, String> {
        // SAFETY: the handle is open, and the name is a C string.
        let address = unsafe { next_dlsym()(self.0 as Address, name.as_ptr()) };
        if address.is_null() { Err(take_error()) } else { Ok(address) }
    }
}

/// Returns the loader's message, which the program's next `dlerror` must not find.
fn take_error() -> String {
    // SAFETY: `dlerror` returns NULL or a C string, which is valid until this thread's next call to the loader.
    let message = unsafe { libc::dlerror().as_ref().map(|message| CStr::from_ptr(message)) };
    message.unwrap_or_default().to_string_lossy().into_owned()
}

/// Returns the path of the library that holds the code at `address`.
///
/// # Safety
/// That library stays loaded while the result is used.
pub unsafe fn path_of<'a>(address: Address) -> Option<&'a CStr> {
    // SAFETY: zeroes make a valid struct. After a success its path is NULL, or a C string that the library keeps alive.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        (libc::dladdr(address, &mut info) != 0 && !info.dli_fname.is_null()).then(|| CStr::from_ptr(info.dli_fname))
    }
}

/// Returns the path of the file that is mapped at `address`. Unlike the loader's, it is absolute and has no link in it.
pub fn file_at(address: usize) -> Option<PathBuf> {
    let is_around = |line: &&[u8]| {
        let text = String::from_utf8_lossy(line);
        let mut bounds = text.split(['-', ' ']).map_while(|hex| usize::from_str_radix(hex, 16).ok());
        bounds.next().zip(bounds.next()).is_some_and(|(start, end)| (start..end).contains(&address))
    };
    let maps = std::fs::read("/proc/self/maps").ok()?;
    let line = maps.split(|&byte| byte == b'\n').find(is_around)?;
    Some(OsStr::from_bytes(&line[line.iter().position(|&byte| byte == b'/')?..]).into())
}

/// Like `OnceLock::get_or_init`, but no thread waits for another's `load`. Of racing results, one is kept.
pub fn load_once<T>(cell: &OnceLock<T>, load: impl FnOnce() -> T) -> &T {
    cell.get().unwrap_or_else(|| {
        let loaded = load();
        cell.get_or_init(|| loaded)
    })
}

/// Declares a struct of C functions, and its `resolve`, which looks them all up in a [`Module`].
macro_rules! functions {
    (struct $table:ident { $($name:ident($($argument:ident: $type:ty),*) -> $result:ty;)* }) => {
        #[allow(non_snake_case)]
        struct $table {
            $($name: unsafe extern "C" fn($($argument: $type),*) -> $result,)*
        }

        impl $table {
            /// # Safety
            /// The module's functions have the declared types.
            unsafe fn resolve(module: $crate::loader::Module) -> Result<Self, String> {
                Ok(Self {$($name: {
                    let address = module.symbol($crate::loader::c_name!($name))?;
                    // SAFETY: the caller vouches for the type.
                    unsafe { std::mem::transmute::<$crate::loader::Address, unsafe extern "C" fn($($type),*) -> $result>(address) }
                },)*})
            }
        }
    };
}

/// Spells an identifier as a `&CStr`.
macro_rules! c_name {
    ($name:ident) => {
        const {
            match std::ffi::CStr::from_bytes_with_nul(concat!(stringify!($name), "\0").as_bytes()) {
                Ok(name) => name,
                Err(_) => unreachable!(),
            }
        }
    };
}

pub(crate) use {c_name, functions};
