//! Shared libraries opened at run time. They are never closed.

use std::ffi::{CStr, c_void};
use std::ptr::NonNull;

pub struct Library(NonNull<c_void>);

impl Library {
    /// Opens a library, or gives the loader's reason.
    ///
    /// # Safety
    /// The library's initialisers are safe to run.
    pub unsafe fn open(name: &CStr) -> Result<Self, String> {
        // SAFETY: the name is a C string, and the caller vouches for the library.
        let handle = unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL) };
        NonNull::new(handle).map(Self).ok_or_else(|| {
            // SAFETY: `dlerror` gives NULL or a string that lasts until this thread's next loader call.
            let reason = NonNull::new(unsafe { libc::dlerror() }).map(|text| unsafe { CStr::from_ptr(text.as_ptr()) });
            reason.unwrap_or(name).to_string_lossy().into_owned()
        })
    }

    pub fn symbol(&self, name: &CStr) -> Option<NonNull<c_void>> {
        // SAFETY: the handle is open, and the name is a C string.
        NonNull::new(unsafe { libc::dlsym(self.0.as_ptr(), name.as_ptr()) })
    }
}
