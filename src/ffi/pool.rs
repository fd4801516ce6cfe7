//! Calls on a pool.

use super::options::{pinned_acquire_options_t, pinned_pool_config_t};
use super::stats::pinned_stats_t;
use super::status::{PINNED_OK, pinned_status_t};
use super::{extensible, guard};
use crate::base::error::{Error, Result, error};
use crate::pool::{self, Pool, Request};
use crate::process::pools;
use std::ffi::c_void;
use std::sync::Arc;

pub use crate::api::raw::pinned_pool;

/// A pool of pinned blocks. It is always handled by pointer.
pub type pinned_pool_t = pinned_pool;

/// # Safety
/// `handle` is NULL, or from `pinned_pool_create` and not destroyed.
#[inline]
pub(super) unsafe fn open<'a>(handle: *const pinned_pool_t) -> Result<&'a Pool> {
    // SAFETY: a handle is a counted reference to a `Pool`.
    unsafe { handle.cast::<Pool>().as_ref() }.ok_or_else(no_pool)
}

fn no_pool() -> Error {
    error!(InvalidArgument, "pool is NULL; pass a handle from pinned_pool_create")
}

/// Creates a pool, which the caller owns until `pinned_pool_destroy`. `config` may be NULL.
///
/// SET `PINNED_DEVICE_MAP` IF OTHER CODE WILL SEE THE POOL'S BLOCKS. They then behave like `cudaHostAlloc`'s in every
/// CUDA call. Without it a pool may use mapped memory, whose free ranges merge as the pool grows, and which is freed
/// without a wait. Copies and kernels can use mapped memory, but it has these quirks:
///
/// - `cudaHostGetDevicePointer` SUCCEEDS WITH A WRONG ADDRESS. Use the block's own, or `device_ptr` of `pinned_query`.
/// - A memset fails with `cudaErrorInvalidValue` if it crosses a multiple of 2 MiB at which a piece ends.
/// - An executable graph's copy node cannot be moved between it and `cudaHostAlloc`'s memory.
/// - `cuMemGetAddressRange` returns a wrong range, and `cuPointerSetAttribute` fails. Pointer attributes name no
///   context, and their ids and mappings are those of a piece.
///
/// It blocks while the initial memory is pinned, and WAITS as `pinned_pool_reserve` does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinned_pool_create(
    config: *const pinned_pool_config_t,
    out: *mut *mut pinned_pool_t,
) -> pinned_status_t {
    // SAFETY: `config` is NULL or as large as it says, with a valid name and callbacks, and `out` is NULL or writable.
    unsafe {
        guard::produce(out, || {
            let (config, progress, region_callback) = extensible::read(config)?.translate()?;
            Ok(Arc::into_raw(pools::create(config, progress, region_callback)?) as usize)
        })
    }
}

/// Makes every waiting and later acquire or reserve fail with `PINNED_ERR_CANCELLED`. Releases still work. Never waits
/// for the GPU.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinned_pool_close(pool: *mut pinned_pool_t) -> pinned_status_t {
    // SAFETY: `pool` is NULL or a live handle.
    guard::call(|| unsafe { open(pool) }.map(Pool::close))
}

/// Destroys the handle, which may be NULL, and frees the pool's idle memory. It must not race with another call on this
/// handle. Blocks that are in use stay valid until a `pinned_free*`, and pending ones until the GPU is done. Their
/// memory is then freed; see IDLE MEMORY above.
///
/// WAITS for running kernels, if the pool holds registered or host-alloc memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinned_pool_destroy(pool: *mut pinned_pool_t) -> pinned_status_t {
    guard::give_back(|| {
        if !pool.is_null() {
            // SAFETY: a handle is a counted reference to a `Pool`, and this is its last use.
            pools::destroy(&*unsafe { Arc::from_raw(pool.cast::<Pool>()) });
        }
        Ok(())
    })
}

/// Acquires a block of `size` bytes, which the caller owns until it is released. At the pool's limit this fails with
/// `PINNED_ERR_EXHAUSTED`, after looking in every thread's cache and collecting what the GPU has finished with. It also
/// fails while other requests are waiting.
///
/// Inside a region or progress callback, it fails with `PINNED_ERR_INVALID_ARGUMENT` if its wait for another thread's
/// growth of the pool would deadlock, as when the callbacks of two pools acquire from each other.
///
/// It blocks while the pool grows. It never waits for the GPU, except that it WAITS for running kernels to undo a
/// growth that fails, or is refused, after some of it was registered. A pool with `PINNED_DEVICE_MAP` or
/// `spare_bytes` also WAITS for them where it would otherwise fail, to free idle regions that are in the way.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinned_pool_acquire(
    pool: *mut pinned_pool_t,
    size: usize,
    out: *mut *mut c_void,
) -> pinned_status_t {
    // SAFETY: `pool` is NULL or a live handle, and `out` is NULL or writable.
    unsafe {
        if guard::produce_cached(pool.cast::<Pool>().as_ref(), size, out) {
            return PINNED_OK;
        }
        guard::produce(out, move || pool::acquire(open(pool)?, Request { size, ..Request::default() }))
    }
}

/// Like `pinned_pool_acquire`, with an alignment, zeroing or a timeout. `options` may be NULL.
///
/// With a timeout it WAITS, asleep, at the pool's limit, or at the process's limit if this pool holds enough memory to
/// serve the request. Waiters are served in order of arrival. The result is `PINNED_ERR_TIMEOUT` at the deadline, and
/// `PINNED_ERR_EXHAUSTED` before the deadline if no release could satisfy the request. The timeout also ends a wait for
/// another thread's growth of the pool, with `PINNED_ERR_TIMEOUT`. After a fault of the GPU it is `PINNED_ERR_CUDA`. A
/// growth that this call makes itself can outlast the deadline, as can freeing idle regions with `PINNED_DEVICE_MAP`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinned_pool_acquire_with(
    pool: *mut pinned_pool_t,
    size: usize,
    options: *const pinned_acquire_options_t,
    out: *mut *mut c_void,
) -> pinned_status_t {
    // SAFETY: as in `pinned_pool_acquire`, and `options` is NULL or as large as it says.
    unsafe {
        if pinned_acquire_options_t::are_plain(options)
            && guard::produce_cached(pool.cast::<Pool>().as_ref(), size, out)
        {
            return PINNED_OK;
        }
        guard::produce(out, || pool::acquire(open(pool)?, extensible::read(options)?.translate(size)?))
    }
}

/// Like `pinned_free`, but also checks that the block is from this pool. Never waits for the GPU.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinned_pool_release(pool: *mut pinned_pool_t, ptr: *mut c_void) -> pinned_status_t {
    // SAFETY: `pool` is NULL or a live handle.
    match unsafe { pool.cast::<Pool>().as_ref() } {
        None => guard::call(|| Err(no_pool())),
        pool => guard::release(ptr, pool),
    }
}

/// Grows the pool until it holds `bytes`, counting what is in use. After that only a trim shrinks it below `bytes`;
/// `keep_bytes` does not. More than `max_bytes` is `PINNED_ERR_TOO_LARGE`. Up to that, it stops at the last whole page
/// or slot that fits, or for `PINNED_BACKING_MAPPED` the last 2 MiB.
///
/// It commits the memory in steps, so other threads can acquire from the first step while the rest is pinned. There is
/// only one step where the memory has to be one region: with `PINNED_SHAREABLE` or `PINNED_TRANSPORT`, and for
/// registered or host-alloc memory in a pool of mixed sizes. After a failure it frees the steps that are still idle.
/// `pinned_pool_close` ends it after the present step with `PINNED_ERR_CANCELLED`, and the pool keeps those steps.
///
/// Inside a callback it fails with `PINNED_ERR_INVALID_ARGUMENT` instead of deadlocking, as `pinned_pool_acquire` does.
///
/// It blocks while the pool grows. It never waits for the GPU, except that it WAITS for running kernels to undo a
/// growth that fails, or is refused, after some of it was registered. A pool with `PINNED_DEVICE_MAP` also WAITS for
/// them where it would otherwise run out of memory, to free the pools' idle regions.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinned_pool_reserve(pool: *mut pinned_pool_t, bytes: usize) -> pinned_status_t {
    // SAFETY: `pool` is NULL or a live handle.
    guard::call(|| pool::reserve(unsafe { open(pool) }?, bytes))
}

/// Like `pinned_trim`, for one pool.
///
/// WAITS for running kernels, if registered or host-alloc memory is freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinned_pool_trim(
    pool: *mut pinned_pool_t,
    keep_bytes: usize,
    released: *mut usize,
) -> pinned_status_t {
    // SAFETY: `pool` is NULL or a live handle, and `released` is NULL or writable.
    unsafe { guard::trim(released, || Ok(pools::trim_one(open(pool)?, keep_bytes))) }
}

/// Starts a new generation, as is needed after a device reset: idle memory is freed, and later blocks come from new
/// memory. Blocks that are in use are released as usual but not pooled again. Until then they, and the regions that
/// they lie in, count toward the pool's limits. Quarantined blocks are recovered, unless a graph may still use them.
///
/// WAITS as `pinned_pool_destroy` does, and as `pinned_free_sync` does if a use could not be recorded or the driver is
/// older than CUDA 12.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinned_pool_invalidate(pool: *mut pinned_pool_t) -> pinned_status_t {
    // SAFETY: `pool` is NULL or a live handle.
    guard::call(|| unsafe { open(pool) }.map(|pool| pools::invalidate(Some(pool))))
}

/// Fills `out` with an exact snapshot of the pool, including the caches of all threads. It takes a few microseconds,
/// and never waits for the GPU.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinned_pool_stats(pool: *const pinned_pool_t, out: *mut pinned_stats_t) -> pinned_status_t {
    // SAFETY: `pool` is NULL or a live handle, and `out` is NULL or as large as it says.
    guard::call(|| unsafe { extensible::write(out, || Ok(pinned_stats_t::new(pool::stats(open(pool)?)))) })
}

/// Sets the pool's two peaks to their current values. Never waits for the GPU.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinned_pool_reset_peaks(pool: *mut pinned_pool_t) -> pinned_status_t {
    // SAFETY: `pool` is NULL or a live handle.
    guard::call(|| unsafe { open(pool) }.map(Pool::reset_peaks))
}
