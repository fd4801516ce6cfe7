//! Calls on blocks and ranges that need no pool handle.

use super::flags::{ALWAYS, Flags};
use super::options::{pinned_alloc_options_t, pinned_register_options_t};
use super::outputs::pinned_info_t;
use super::status::{PINNED_OK, pinned_status_t};
use super::{extensible, guard};
use crate::base::error::{Result, ensure};
use crate::base::log;
use crate::process::{alloc, plain_pool, query, registrations};
use crate::region::Progress;
use std::ffi::{c_int, c_void};

/// Allocates `size` bytes that behave like `cudaHostAlloc`'s in every CUDA call. One copy can always span them. The
/// caller owns the block until a `pinned_free*`. Linux 6.11 cannot pin more than 2 GiB at once, so there a larger block
/// is mapped memory, with the quirks that `pinned_pool_create` lists, or is refused if `PINNED_DEVICE_MAP` is given.
///
/// `flags` is any of `PINNED_WRITE_COMBINED`, `PINNED_ZERO`, `PINNED_ALLOW_PAGEABLE`, `PINNED_PAGEABLE_AT_LIMIT`,
/// `PINNED_REQUIRE_CUDA`, `PINNED_SHAREABLE`, `PINNED_INHERIT` and `PINNED_CURRENT_CONTEXT`. A block below 256 MiB comes
/// from the default pool, which keeps as much idle memory as is in use, or 256 MiB if that is more, plus up to 32 MiB in
/// whole regions; see IDLE MEMORY above. A larger block, or a shareable one, gets a dedicated region.
///
/// It blocks while new memory is pinned, and so do other threads' launches, for about 30 ms a GiB. It WAITS for running
/// kernels only where it would otherwise run out of memory, to free the pools' idle regions.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinned_alloc(size: usize, flags: u32, out: *mut *mut c_void) -> pinned_status_t {
    let allocate = move || {
        let flags = Flags::for_allocation(flags)?;
        alloc::allocate(flags.request(size, 0), flags.spec(), None, Progress::default())
    };
    let plain = flags & !ALWAYS == 0;
    // SAFETY: `out` is NULL or writable.
    unsafe {
        if plain && guard::produce_cached(plain_pool(), size, out) { PINNED_OK } else { guard::produce(out, allocate) }
    }
}

/// Like `pinned_alloc`, with an alignment, a backing, a placement, chunks or progress. `options` may be NULL. With a
/// `block_size`, `threads` or `progress`, a block above 64 MiB gets a dedicated region. For a smaller one they change
/// nothing, except that `progress` is called at the start and at the end.
///
/// It blocks, and WAITS, as `pinned_alloc` does. If it fails midway, it also WAITS to undo what it has registered.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinned_alloc_with(
    size: usize,
    options: *const pinned_alloc_options_t,
    out: *mut *mut c_void,
) -> pinned_status_t {
    // SAFETY: `options` is NULL or as large as it says, with a valid callback, and `out` is NULL or writable.
    unsafe { guard::produce(out, || extensible::read(options)?.allocate(size)) }
}

/// Releases any block of this library, including a pool's. It is reused after its recorded uses; the caller must ensure
/// that any other use has ended. It may be called from a stream callback, because the driver (as of version 580)
/// rejects the CUDA calls that it might make there. CUDA does not guarantee that, so do not free a dedicated region in
/// a callback: unpinning it waits.
///
/// Never waits for the GPU, except that it WAITS for running kernels to free a dedicated region.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinned_free(ptr: *mut c_void) -> pinned_status_t {
    guard::release(ptr, None)
}

/// Pins `size` bytes of the caller's own memory, at any alignment. The caller keeps them mapped until
/// `pinned_unregister`: after an `munmap` the GPU would still see the old pages.
///
/// `flags` is any of `PINNED_READ_ONLY`, `PINNED_ALLOW_PAGEABLE`, `PINNED_REQUIRE_CUDA` and `PINNED_CURRENT_CONTEXT`. A
/// range that is pinned already, by any code, is refused and left as it is. Ranges that share a page have to agree on
/// `PINNED_READ_ONLY`.
///
/// It blocks, and so do other threads' launches, for about 30 ms a GiB. It WAITS for running kernels only where it
/// would otherwise run out of memory, to free the idle regions of `pinned_alloc` and `PINNED_DEVICE_MAP` pools.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinned_register(ptr: *const c_void, size: usize, flags: u32) -> pinned_status_t {
    guard::call(|| {
        let options = pinned_register_options_t { flags, ..Default::default() };
        // SAFETY: there is no callback, and the caller keeps the range mapped.
        unsafe { registrations::register(ptr as usize, size, options.translate(false)?) }
    })
}

/// Like `pinned_register`, with chunks, a placement or progress. `options` may be NULL. It pins all of the range or
/// none.
///
/// It blocks, and WAITS, as `pinned_register` does, but with a `block_size` other threads' launches wait for one chunk
/// at a time. If it fails midway, it also WAITS to undo what it has registered.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinned_register_with(
    ptr: *const c_void,
    size: usize,
    options: *const pinned_register_options_t,
) -> pinned_status_t {
    // SAFETY: `options` is NULL or as large as it says, with a valid callback, and the caller keeps the range mapped.
    guard::call(|| unsafe { registrations::register(ptr as usize, size, extensible::read(options)?.translate(false)?) })
}

/// Unpins the range that was registered at `ptr`, and unmaps it if it is from `pinned_import`. If this fails, the range
/// is still listed and counted, and is reported as pageable if some of its chunks were unpinned. While a graph or a
/// layout that uses the range exists, it fails with `PINNED_ERR_TIMEOUT`. A failure is also logged, since a destructor
/// cannot report it.
///
/// WAITS for its recorded uses, and for running kernels.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinned_unregister(ptr: *const c_void) -> pinned_status_t {
    guard::give_back(|| registrations::unregister(ptr as usize).inspect_err(log::failure))
}

/// Describes the block or registration that `ptr` points into. Never waits for the GPU.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinned_query(ptr: *const c_void, out: *mut pinned_info_t) -> pinned_status_t {
    // SAFETY: `out` is NULL or as large as it says.
    guard::call(|| unsafe { extensible::write(out, || pinned_info_t::new(find(ptr)?, ptr as usize)) })
}

/// Lists the parts of the block or registration at `ptr` that one copy may span. `ends` receives the end offset of each
/// part, so the last entry is the total size. `*count` receives the number of parts, of which up to `capacity` are
/// written. Never waits for the GPU.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinned_chunks(
    ptr: *const c_void,
    ends: *mut usize,
    capacity: usize,
    count: *mut usize,
) -> pinned_status_t {
    // SAFETY: `ends` is NULL or has room for `capacity`, and `count` is NULL or writable.
    unsafe { guard::list(ends, capacity, count, || Ok(find(ptr)?.chunk_ends())) }
}

/// Looks up the block or registration that `ptr` points into.
pub(super) fn find(ptr: *const c_void) -> Result<query::Info> {
    ensure!(!ptr.is_null(), InvalidArgument, "ptr is NULL; pass a pointer into a block or a registration");
    query::query(ptr as usize)
}

/// Like `memset` on the CPU, but refuses to run past the end of the block or registration that `ptr` points into. It
/// uses several threads from 8 MiB. Never waits for the GPU.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinned_memset(ptr: *mut c_void, value: c_int, size: usize) -> pinned_status_t {
    guard::call(|| {
        ensure!(!ptr.is_null() || size == 0, InvalidArgument, "ptr is NULL; pass a pointer into a block");
        // SAFETY: as with `memset`, the caller has the bytes to itself.
        unsafe { query::fill(ptr as usize, value as u8, size) }
    })
}
