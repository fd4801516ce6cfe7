//! The progress and region callbacks, and the closures that call them.

use super::constants::{PINNED_REGION_ADDED, PINNED_REGION_REMOVED};
use super::flags::nonzero;
use super::outputs::pinned_descriptor_t;
use crate::region::{Progress, ProgressCallback, RegionCallback};
use std::ffi::c_void;
use std::sync::Arc;

/// Receives the number of bytes that are done: 0 first, then more every few milliseconds, and `total_bytes` last. It
/// runs on the calling thread. To cancel, return anything but 0: the call then fails with `PINNED_ERR_CANCELLED`. One
/// that pins memory first undoes all its work, which WAITS for running kernels.
pub type pinned_progress_callback_t =
    Option<unsafe extern "C" fn(done_bytes: u64, total_bytes: u64, user_data: *mut c_void) -> i32>;

/// Receives a `PINNED_REGION_*` event, on the thread that caused it. Each region that was added is removed once. To
/// refuse a new region, return anything but 0: the call that needed it then fails with `PINNED_ERR_CANCELLED`. It may
/// call the library, but cannot make its own pool grow. See `pinned_pool_acquire` for waits that would deadlock.
pub type pinned_region_callback_t =
    Option<unsafe extern "C" fn(event: u32, region: *const pinned_descriptor_t, user_data: *mut c_void) -> i32>;

/// # Safety
/// `callback` may be called with `data` for as long as the result is used.
pub(super) unsafe fn progress(threads: u32, callback: pinned_progress_callback_t, data: *mut c_void) -> Progress {
    // A pointer is not `Send`.
    let data = data as usize;
    let callback = callback.map(|callback| -> ProgressCallback {
        // SAFETY: passed on to the caller.
        Arc::new(move |done, total| unsafe { callback(done as u64, total as u64, data as *mut c_void) } == 0)
    });
    Progress::new(nonzero(threads as usize), callback)
}

/// # Safety
/// `callback` may be called with `data` for as long as the result is used.
pub(super) unsafe fn region(callback: pinned_region_callback_t, data: *mut c_void) -> Option<RegionCallback> {
    let (callback, data) = (callback?, data as usize);
    Some(Arc::new(move |added, range| {
        let event = if added { PINNED_REGION_ADDED } else { PINNED_REGION_REMOVED };
        // SAFETY: passed on to the caller, and the descriptor outlives the call.
        unsafe { callback(event, &pinned_descriptor_t::new(range), data as *mut c_void) == 0 }
    }))
}
