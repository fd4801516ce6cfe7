//! Calls about the process as a whole.

#![forbid(unsafe_code)]

use super::entry::{call, configure};
use super::memory::to_ordinal;
use crate::base::error::Result;
use crate::base::log::{self, Level as LogLevel, Sink};
use crate::base::stats::Stats;
use crate::process::pools;
use crate::region::budget;
use crate::{copy, device};
use std::io::Write;
use std::sync::Arc;

/// A snapshot of every pool and registration.
pub fn stats() -> Result<Stats> {
    call(pools::stats)
}

/// Writes every pool, region, block and registration as versioned JSON, which `pinnedctl report` draws. No lock of the
/// library's is held while `out` is written.
pub fn dump(out: impl Write) -> Result<()> {
    call(|| crate::dump::to_writer(out))
}

/// Gives idle memory back until at most `keep_bytes` of it is left in all pools together, and tells how much went. It
/// waits for running kernels, if that is registered or host-alloc memory.
pub fn trim(keep_bytes: usize) -> Result<usize> {
    call(|| pools::trim(keep_bytes).into_result())
}

/// Has every pool start on new memory, which brings back what is in quarantine. It waits as [`trim`] does, and for all
/// the work of every GPU if a use could not be recorded.
pub fn invalidate() -> Result<()> {
    call(|| {
        copy::invalidate();
        Ok(())
    })
}

/// Limits the bytes that all pools and registrations hold together. `None` goes back to `PINNED_LIMIT`.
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

/// A snapshot of a GPU's [`DeviceBuffer`](crate::DeviceBuffer)s, which [`stats`] leaves out.
pub fn device_stats(gpu: usize) -> Result<Stats> {
    call(|| device::stats(to_ordinal(gpu)))
}

/// [`trim`] for a GPU's device buffers. It waits for running kernels, if memory is given back.
pub fn device_trim(gpu: usize, keep_bytes: usize) -> Result<usize> {
    call(|| device::trim(to_ordinal(gpu), keep_bytes)?.into_result())
}

/// Limits the bytes that a GPU's device buffers hold, and those that stay idle. Both act when a new one is made.
pub fn device_set_limits(gpu: usize, max_bytes: Option<usize>, keep_bytes: Option<usize>) -> Result<()> {
    call(|| device::set_limits(to_ordinal(gpu), max_bytes, keep_bytes))
}
