//! Calls about the library as a whole.

use super::constants::{PINNED_LOG_INFO, PINNED_LOG_WARNING};
use super::flags::nonzero;
use super::stats::pinned_stats_t;
use super::status::pinned_status_t;
use super::{extensible, guard};
use crate::base::log::{self, Level, Sink};
use crate::copy;
use crate::process::{pools, report};
use crate::region::budget;
use std::ffi::{CString, c_char, c_void};
use std::sync::Arc;

/// Receives a `PINNED_LOG_*` level and one line, without a newline. The string is valid only during the call.
pub type pinned_log_callback_t =
    Option<unsafe extern "C" fn(level: u32, message: *const c_char, user_data: *mut c_void)>;

/// Returns the version of the library that is loaded, to compare with the header's `PINNED_VERSION`. Never blocks.
#[unsafe(no_mangle)]
pub extern "C" fn pinned_version() -> u32 {
    let parts = [env!("CARGO_PKG_VERSION_MAJOR"), env!("CARGO_PKG_VERSION_MINOR"), env!("CARGO_PKG_VERSION_PATCH")];
    parts.iter().fold(0, |number, part| number * 1000 + part.parse().unwrap_or(0))
}

/// Returns the library's version as text, such as "1.2.3". The string is static. Never blocks.
#[unsafe(no_mangle)]
pub extern "C" fn pinned_version_string() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// Sends the log to `callback`. With NULL, the default, it goes nowhere unless `PINNED_LOG` is set. The callback runs
/// on the thread that caused the line, just before that call returns, and may call the library. A callback that was
/// replaced may still be running on another thread, so keep its `user_data` alive. Never blocks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinned_set_log_callback(
    callback: pinned_log_callback_t,
    user_data: *mut c_void,
) -> pinned_status_t {
    let user_data = user_data as usize;
    let sink = |callback: unsafe extern "C" fn(u32, *const c_char, *mut c_void)| -> Sink {
        Arc::new(move |level, line| {
            let level = if level == Level::Warning { PINNED_LOG_WARNING } else { PINNED_LOG_INFO };
            // SAFETY: the caller guarantees that the callback is valid, and the string outlives the call.
            unsafe { callback(level, CString::new(line).unwrap_or_default().as_ptr(), user_data as *mut c_void) };
        })
    };
    guard::configure(|| log::set_sink(callback.map(sink)))
}

/// Limits the bytes that all pools and registrations hold together, in place of `PINNED_LIMIT`. 0 restores that
/// variable's limit. Memory that is already held is not freed. With or without a limit, a request beyond what the
/// machine, a cgroup or the NUMA nodes that the process is bound to can spare is refused, unless `PINNED_HEADROOM` is
/// 0. A request that would fit but for other requests in progress is first retried for about half a second.
///
/// Never blocks.
#[unsafe(no_mangle)]
pub extern "C" fn pinned_set_limit(bytes: usize) -> pinned_status_t {
    guard::configure(|| budget::set_limit(nonzero(bytes)))
}

/// Like `pinned_pool_invalidate`, for every pool, including those behind `pinned_alloc`. Call it after a device reset.
///
/// WAITS as `pinned_pool_invalidate` does.
#[unsafe(no_mangle)]
pub extern "C" fn pinned_invalidate() -> pinned_status_t {
    guard::call(|| {
        copy::invalidate();
        Ok(())
    })
}

/// Frees idle memory until at most `keep_bytes` of it is left in all pools together. Memory is freed in whole pieces,
/// so a piece that holds a live block stays. `released` may be NULL; it receives the number of bytes freed, even if the
/// call partly fails.
///
/// WAITS for running kernels, if registered or host-alloc memory is freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinned_trim(keep_bytes: usize, released: *mut usize) -> pinned_status_t {
    // SAFETY: `released` is NULL or writable.
    unsafe { guard::trim(released, || Ok(pools::trim(keep_bytes))) }
}

/// Fills `out` for the whole process: every pool, `pinned_alloc` and the registrations. The pools are read one after
/// another, so the sum is not an atomic snapshot while other threads make calls. It takes a few microseconds for each
/// pool, and never waits for the GPU.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinned_stats(out: *mut pinned_stats_t) -> pinned_status_t {
    // SAFETY: `out` is NULL or as large as it says.
    guard::call(|| unsafe { extensible::write(out, || report::stats().map(pinned_stats_t::new)) })
}
