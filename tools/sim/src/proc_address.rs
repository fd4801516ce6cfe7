//! `cuGetProcAddress`, which works before `cuInit`.

use crate::codes::*;
use std::ffi::{CStr, CString, c_char, c_void};

const PER_THREAD_STREAM: u64 = 2;

/// The calls whose `_v2` form came later than CUDA 3.2, and the version that brought it.
const LATE_V2: [(&str, i32); 6] = [
    ("cuCtxDestroy", 4000),
    ("cuMemHostRegister", 6050),
    ("cuDevicePrimaryCtxRelease", 11000),
    ("cuDevicePrimaryCtxReset", 11000),
    ("cuGetProcAddress", 12000),
    ("cuMemcpyBatchAsync", 13000),
];

/// Returns a function that this library exports.
unsafe fn export(symbol: String) -> Option<*mut c_void> {
    let this = libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
    // The C library's own `dlsym`, since a preloaded one would wrap the result. Before glibc 2.34 it is in libdl.
    let libdl = libc::dlopen(c"libdl.so.2".as_ptr(), libc::RTLD_LAZY);
    let dlsym: unsafe extern "C" fn(*mut c_void, *const c_char) -> *mut c_void =
        std::mem::transmute(libc::dlsym(libdl, c"dlsym".as_ptr()));
    let found = dlsym(this, CString::new(symbol).ok()?.as_ptr());
    libc::dlerror();
    (!found.is_null()).then_some(found)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuGetProcAddress(name: *const c_char, out: *mut *mut c_void, version: i32, flags: u64) -> i32 {
    let name = CStr::from_ptr(name).to_string_lossy();
    let v2_since = LATE_V2.iter().find(|(call, _)| *call == name).map_or(3020, |&(_, since)| since);
    let forms = if version >= v2_since { &["_v2", ""][..] } else { &[""] };
    let streams = if flags == PER_THREAD_STREAM { &["_ptds", "_ptsz", ""][..] } else { &[""] };
    let found = forms.iter().find_map(|form| streams.iter().find_map(|stream| export(format!("{name}{form}{stream}"))));
    *out = found.unwrap_or_default();
    if found.is_some() { 0 } else { NOT_FOUND }
}

#[cfg(feature = "modern")]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuGetProcAddress_v2(
    name: *const c_char,
    out: *mut *mut c_void,
    version: i32,
    flags: u64,
    result: Option<&mut i32>,
) -> i32 {
    let is_missing = cuGetProcAddress(name, out, version, flags) != 0;
    if let Some(result) = result {
        *result = is_missing.into();
    }
    0
}
