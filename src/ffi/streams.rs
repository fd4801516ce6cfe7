//! Calls that track the GPU's use of a block.

use super::guard;
use super::pool::{open, pinned_pool_t};
use super::status::{PINNED_OK, pinned_status_t};
use crate::base::error::Result;
use crate::driver::{self, Stream};
use crate::fence::Deadline;
use crate::process::release::{After, release, release_many};
use crate::process::streams;
use std::ffi::c_void;
use std::time::Duration;

/// CUDA's own stream type.
pub struct CUstream_st {
    _opaque: (),
}

/// A `cudaStream_t` or `CUstream`, with no cast. NULL is the legacy default stream, which does not cover non-blocking
/// streams; a program built with a per-thread default stream passes `cudaStreamPerThread` for that. Both need a current
/// context. With no GPU a stream is ignored.
pub type pinned_stream_t = *mut CUstream_st;

/// Wraps the caller's stream. Returns `None` if there is no GPU.
///
/// # Safety
/// `stream` is live, or a default stream's handle.
#[inline]
pub(super) unsafe fn wrap_stream(stream: pinned_stream_t) -> Result<Option<Stream>> {
    // SAFETY: passed on to the caller.
    Ok(driver::if_present()?.map(|driver| unsafe { Stream::new(driver, stream.cast()) }))
}

/// Records that the work queued on `stream` so far uses the block or registration that `ptr` points into, so call it
/// after enqueuing. The block is not reused, or the range unpinned, before that work ends. The stream may then be
/// destroyed. This orders nothing between streams.
///
/// While `stream` is being captured, the use lasts as long as the graph and its executables. It then covers the
/// captured work only: record earlier work before the capture begins.
///
/// If the use cannot be recorded, the call fails and the block is marked for quarantine. Never waits for the GPU.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinned_record_use(ptr: *const c_void, stream: pinned_stream_t) -> pinned_status_t {
    guard::call(|| {
        if ptr.is_null() {
            return Ok(());
        }
        // SAFETY: the caller's stream is live.
        streams::record_use(ptr as usize, unsafe { wrap_stream(stream) }?)
    })
}

/// Succeeds once the uses recorded so far, of the block or registration that `ptr` points into, have ended. A use in a
/// graph ends only with the graph. A use that cannot be tracked fails the call at once.
///
/// WAITS, asleep, for up to `timeout_us` microseconds, and then returns `PINNED_ERR_TIMEOUT`. 0 only polls.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinned_wait(ptr: *const c_void, timeout_us: u64) -> pinned_status_t {
    let deadline = Deadline::after(Duration::from_micros(timeout_us));
    guard::call(|| if ptr.is_null() { Ok(()) } else { streams::wait(ptr as usize, deadline) })
}

/// Releases any block of this library, to be reused after its recorded uses and what is queued on `stream`, as if by
/// `pinned_record_use`. A valid block is always consumed: if the call fails, the block is quarantined, so it is not
/// reused under the GPU. On a stream that is being captured, this covers the captured work only. In a stream callback,
/// where CUDA may not be called, use `pinned_free`.
///
/// Never waits for the GPU. A dedicated region stays cached until a call that WAITS for running kernels. It is reused
/// meanwhile, unless it is shareable, has another `block_size`, or is at least twice the requested size.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinned_free_after(ptr: *mut c_void, stream: pinned_stream_t) -> pinned_status_t {
    if ptr.is_null() {
        return PINNED_OK;
    }
    // SAFETY: the caller's stream is live.
    guard::give_back(|| release(ptr as usize, None, After::Stream(unsafe { wrap_stream(stream) }?)))
}

/// Like `pinned_free_after` for each of `count` blocks, with one event for all. The blocks may be of any pools, and
/// NULLs are skipped. Every valid block is consumed, and the status is that of the first failure. Never waits for the
/// GPU.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinned_free_many_after(
    ptrs: *const *mut c_void,
    count: usize,
    stream: pinned_stream_t,
) -> pinned_status_t {
    guard::give_back(|| {
        guard::check_array("ptrs", ptrs, count)?;
        // SAFETY: the array has `count` elements.
        let addresses = (0..count).map(|index| unsafe { ptrs.add(index).read() } as usize);
        // SAFETY: the caller's stream is live.
        release_many(addresses, unsafe { wrap_stream(stream) }?)
    })
}

/// Like `pinned_free_after`, but also checks that the block is from this pool. Never waits for the GPU.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinned_pool_release_after(
    pool: *mut pinned_pool_t,
    ptr: *mut c_void,
    stream: pinned_stream_t,
) -> pinned_status_t {
    // SAFETY: `pool` is NULL or a live handle, and the caller's stream is live.
    guard::give_back(|| unsafe { release(ptr as usize, Some(open(pool)?), After::Stream(wrap_stream(stream)?)) })
}

/// The drop-in for `cudaFreeHost`: releases any block of this library, whatever was or was not recorded. It works when
/// the driver can pin no more. If the wait fails, the block is consumed and quarantined.
///
/// In a stream callback, where ONNX Runtime frees its buffers, call `pinned_free` instead. CUDA may not be called
/// there, so this call would fail. The work before the callback on its stream has ended, and needs no wait.
///
/// It leaves other threads' graph captures intact, unless it has to call `cuCtxSynchronize`: on a GPU that walks the
/// host's page tables, with a driver whose frees do not wait, or when pinned and GPU memory have both run out.
///
/// WAITS for all work on every GPU that the process uses, and other threads' launches wait with it. That is each GPU
/// with a primary context, or with another context that the library has seen, and the default GPU if there is none.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinned_free_sync(ptr: *mut c_void) -> pinned_status_t {
    guard::give_back(|| release(ptr as usize, None, After::Everything))
}
