//! Calls that make memory known to other processes and to transports.

use super::memory::find;
use super::options::pinned_register_options_t;
use super::outputs::{pinned_descriptor_t, pinned_export_t};
use super::pool::{open, pinned_pool_t};
use super::status::pinned_status_t;
use super::{extensible, guard};
use crate::base::error::ensure;
use crate::process::registrations;
use std::ffi::{c_int, c_void};

/// Returns a file descriptor for the region that holds the `PINNED_SHAREABLE` block that `ptr` points into. Pass it to
/// another process over a Unix socket, or by inheritance, for `pinned_import`. The file has no name. It is deleted with
/// its last descriptor and mapping, however their processes end. Never waits for the GPU.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinned_export(ptr: *const c_void, out: *mut pinned_export_t) -> pinned_status_t {
    // SAFETY: `out` is NULL or as large as it says.
    guard::call(|| unsafe { extensible::write(out, || find(ptr)?.export().map(pinned_export_t::new)) })
}

/// Maps all of the file from a `pinned_export`, and pins it as `pinned_register_with` does. `options` and `size` may be
/// NULL. The caller may then close `fd`, and owns the mapping until `pinned_unregister`. The mapping outlives the
/// exporter's block and process. Each process tracks only its own GPU's uses, so they have to agree on who writes when.
///
/// It blocks, and WAITS, as `pinned_register_with` does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinned_import(
    fd: c_int,
    options: *const pinned_register_options_t,
    out: *mut *mut c_void,
    size: *mut usize,
) -> pinned_status_t {
    let mut len = 0;
    // SAFETY: `options` is NULL or as large as it says, with a valid callback, and the others are NULL or writable.
    unsafe {
        let status = guard::produce(out, || {
            let range = registrations::import(fd, extensible::read(options)?.translate(true)?)?;
            len = range.len();
            Ok(range.start)
        });
        guard::store(size, len);
        status
    }
}

/// Fills `out` for the whole block or registration that `ptr` points into. Never waits for the GPU.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinned_describe(ptr: *const c_void, out: *mut pinned_descriptor_t) -> pinned_status_t {
    guard::call(|| {
        ensure!(!out.is_null(), InvalidArgument, "out is NULL; pass the address of a pinned_descriptor_t to fill");
        let descriptor = pinned_descriptor_t::new(find(ptr)?.range);
        // SAFETY: `out` is writable.
        unsafe { out.write(descriptor) };
        Ok(())
    })
}

/// Lists the pool's regions by address. `*count` receives their number, and up to `capacity` are written. With
/// `PINNED_TRANSPORT`, every block lies within one region, and the list stays valid until the pool grows or is trimmed.
/// Other pools guarantee neither. Never waits for the GPU.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinned_pool_regions(
    pool: *const pinned_pool_t,
    regions: *mut pinned_descriptor_t,
    capacity: usize,
    count: *mut usize,
) -> pinned_status_t {
    // SAFETY: `pool` is NULL or a live handle, `regions` is NULL or has room for `capacity`, and `count` is NULL or
    // writable.
    unsafe {
        guard::list(regions, capacity, count, || {
            Ok(open(pool)?.regions().into_iter().map(pinned_descriptor_t::new).collect())
        })
    }
}
