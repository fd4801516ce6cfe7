//! Calls that write a dump.

use super::guard;
use super::status::pinned_status_t;
use crate::base::error::ensure;
use crate::dump;
use std::ffi::{CStr, OsStr, c_char, c_int};
use std::os::unix::ffi::OsStrExt;

/// Writes every pool, region, block and registration, with their statistics and those of the device buffers, to a file
/// as versioned JSON. `pinnedctl report` draws it. An existing file is replaced atomically, and is unchanged if this
/// fails. Its directory has to be writable. A pipe or a device is appended to, and a name such as /dev/stderr stands
/// for its descriptor.
///
/// Other threads' calls on a pool wait while its blocks are listed, but not while the file is written. It blocks for
/// the file, and never waits for the GPU.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinned_dump(path: *const c_char) -> pinned_status_t {
    guard::call(|| {
        ensure!(!path.is_null(), InvalidArgument, "path is NULL; name the file to write");
        // SAFETY: `path` is a C string.
        dump::to_path(OsStr::from_bytes(unsafe { CStr::from_ptr(path) }.to_bytes()).as_ref())
    })
}

/// Like `pinned_dump`, but writes to a descriptor from its current position. The descriptor stays open. After a failure
/// part of the dump may have been written. A closed pipe fails with `PINNED_ERR_IO`, and raises no SIGPIPE.
///
/// It blocks until all is written, even if the descriptor is non-blocking, and never waits for the GPU.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinned_dump_fd(fd: c_int) -> pinned_status_t {
    guard::call(|| dump::to_descriptor(fd))
}
