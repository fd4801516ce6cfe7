//! Calls about the process as a whole.

#![forbid(unsafe_code)]

use super::entry::{call, configure};
use super::memory::to_ordinal;
use crate::base::error::Result;
use crate::base::log::{self, Level as LogLevel, Sink};
use crate::base::stats::Stats;
use crate::process::{pools, report};
use crate::region::budget;
use crate::{copy, device};
use std::io::Write;
use std::sync::Arc;

/// Returns the statistics of every pool and registration.
pub fn stats() -> Result<Stats> {
    call(report::stats)
}

/// Writes every pool, region, block and registration as versioned JSON, which `pinnedctl report` draws. The library
/// holds no lock while `out` is written.
pub fn dump(out: impl Write) -> Result<()> {
    call(|| crate::dump::to_writer(out))
}

/// Frees idle memory until at most `keep_bytes` of it is left in all pools together, and returns the number of bytes
/// freed. Waits for running kernels if it frees registered or host-alloc memory.
pub fn trim(keep_bytes: usize) -> Result<usize> {
    call(|| pools::trim(keep_bytes).into_result())
}

/// Makes every pool start again with new memory, which recovers quarantined blocks. Waits as [`trim`] does, and for all
/// the work of every GPU if a use could not be recorded.
pub fn invalidate() -> Result<()> {
    call(|| {
        copy::invalidate();
        Ok(())
    })
}

/// Limits the bytes that all pools and registrations hold together. `None` restores `PINNED_LIMIT`.
pub fn set_limit(bytes: Option<usize>) -> Result<()> {
    configure(|| budget::set_limit(bytes))
}

/// Sends the log to `callback`, which runs on the thread that caused a line, with no lock of the library held.
pub fn set_log_callback(callback: impl Fn(LogLevel, &str) + Send + Sync + 'static) -> Result<()> {
    configure(|| log::set_sink(Some(Arc::new(callback) as Sink)))
}

/// Drops the callback, once no thread runs it. The log then goes nowhere, unless `PINNED_LOG` is set.
pub fn remove_log_callback() -> Result<()> {
    configure(|| log::set_sink(None))
}

/// Returns the statistics of a GPU's [`DeviceBuffer`](crate::DeviceBuffer)s, which [`stats`] leaves out.
pub fn device_stats(gpu: usize) -> Result<Stats> {
    call(|| device::stats(to_ordinal(gpu)))
}

/// Like [`trim`], for a GPU's device buffers. Waits for running kernels if it frees any.
pub fn device_trim(gpu: usize, keep_bytes: usize) -> Result<usize> {
    call(|| device::trim(to_ordinal(gpu), keep_bytes)?.into_result())
}

/// Limits the bytes that a GPU's device buffers hold, and those that stay idle. Both are enforced when a new buffer is
/// allocated.
pub fn device_set_limits(gpu: usize, max_bytes: Option<usize>, keep_bytes: Option<usize>) -> Result<()> {
    call(|| device::set_limits(to_ordinal(gpu), max_bytes, keep_bytes))
}
