//! Calls on blocks and ranges that need no pool handle.

use super::translate::{self, Flags};
use super::{PINNED_OK, PINNED_READ_ONLY, guard, pinned_alloc_options_t, pinned_info_t, pinned_status_t};
use crate::error::ensure;
use crate::process::{builtin, query, registrations};
use std::ffi::{c_int, c_void};

/// Allocates `size` bytes, which one copy can always span. The caller owns the block until a `pinned_free*`.
///
/// `flags` is any of `PINNED_WRITE_COMBINED`, `PINNED_ZERO`, `PINNED_ALLOW_PAGEABLE` and `PINNED_REQUIRE_CUDA`. A block
/// below 256 MiB comes from the default pool, which keeps idle the larger of 256 MiB and what is in use. A larger one
/// gets a dedicated region.
///
/// Never waits for the GPU. It blocks while new memory is pinned, and so do other threads' launches while a dedicated
/// region is registered.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinned_alloc(size: usize, flags: u32, out: *mut *mut c_void) -> pinned_status_t {
    let allocate =
        move || Flags::for_allocation(flags).and_then(|it| builtin::allocate(it.request(size, 0), it.recipe()));
    let plain = flags & !translate::ALWAYS == 0;
    // SAFETY: `out` is NULL or writable.
    unsafe {
        if plain && guard::produce_cached(builtin::ordinary(), size, out) {
            PINNED_OK
        } else {
            guard::produce(out, allocate)
        }
    }
}

/// `pinned_alloc` with an alignment, a backing or a GPU. `options` may be NULL. It blocks as `pinned_alloc` does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinned_alloc_with(
    size: usize,
    options: *const pinned_alloc_options_t,
    out: *mut *mut c_void,
) -> pinned_status_t {
    // SAFETY: `options` is NULL or as large as it says, and `out` is NULL or writable.
    unsafe {
        guard::produce(out, || {
            let (request, recipe) = guard::read(options)?.translate(size)?;
            builtin::allocate(request, recipe)
        })
    }
}

/// Releases any block of ours, a pool's too. It is reused after its recorded uses; the caller vouches for any
/// others. It may be called from a stream callback.
///
/// Never waits for the GPU, except that it WAITS for running kernels to give back a dedicated region.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinned_free(ptr: *mut c_void) -> pinned_status_t {
    guard::release(ptr, None)
}

/// Pins `size` bytes of the caller's own memory, at any alignment. The caller keeps them mapped until
/// `pinned_unregister`: after an `munmap` the GPU would still see the old pages.
///
/// `flags` is any of `PINNED_READ_ONLY`, `PINNED_ALLOW_PAGEABLE` and `PINNED_REQUIRE_CUDA`. A range that is pinned
/// already, by anyone, is refused and left as it is.
///
/// It blocks, and so do other threads' launches, for about 30 ms a GiB.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinned_register(ptr: *const c_void, size: usize, flags: u32) -> pinned_status_t {
    guard::call(|| {
        let flags = Flags::for_registration(flags)?;
        // SAFETY: the caller keeps the range mapped.
        unsafe { registrations::register(ptr as usize, size, flags.has(PINNED_READ_ONLY), flags.recipe()) }
    })
}

/// Unpins the range that was registered at `ptr`. If this fails, the range is still registered and counted. While a
/// graph that uses the range exists, it fails with `PINNED_ERR_TIMEOUT`.
///
/// WAITS for its recorded uses, and for running kernels.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinned_unregister(ptr: *const c_void) -> pinned_status_t {
    guard::give_back(|| registrations::unregister(ptr as usize))
}

/// Describes the block or registration that `ptr` points into. Never waits for the GPU.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinned_query(ptr: *const c_void, out: *mut pinned_info_t) -> pinned_status_t {
    guard::call(|| {
        ensure!(!ptr.is_null(), InvalidArgument, "ptr is NULL; pass a pointer into a block or a registration");
        // SAFETY: `out` is NULL or as large as it says.
        unsafe { guard::write(out, || query::query(ptr as usize).and_then(translate::info)) }
    })
}

/// `memset` on the CPU that refuses to run past the end of the block or registration that `ptr` points into. It uses
/// several threads from 32 MiB. Never waits for the GPU.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinned_memset(ptr: *mut c_void, value: c_int, size: usize) -> pinned_status_t {
    guard::call(|| {
        ensure!(!ptr.is_null() || size == 0, InvalidArgument, "ptr is NULL; pass a pointer into a block");
        // SAFETY: as with `memset`, the caller has the bytes to itself.
        unsafe { query::fill(ptr as usize, value as u8, size) }
    })
}
