//! The process's one registry, and the queries that the rest of the library makes of it.

#![forbid(unsafe_code)]

use super::registry::Registry;
use crate::base::stats::Stats;
use crate::fence::Uses;
use crate::region::RegionInfo;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

pub(super) static REGISTRY: Registry = Registry::new();
static DRIVER_NS: AtomicU64 = AtomicU64::new(0);

/// Runs `work`, and adds its duration to [`driver_ns`].
pub(super) fn timed<R>(work: impl FnOnce() -> R) -> R {
    let start = Instant::now();
    let result = work();
    DRIVER_NS.fetch_add(start.elapsed().as_nanos() as u64, Relaxed);
    result
}

/// Returns the time spent in pinning and unpinning registrations.
pub fn driver_ns() -> u64 {
    DRIVER_NS.load(Relaxed)
}

/// Describes the registration that contains `address`.
pub fn info(address: usize) -> Option<RegionInfo> {
    REGISTRY.read(address, RegionInfo::clone)
}

/// Returns the start of the registration that contains `address`.
pub fn start_of(address: usize) -> Option<usize> {
    REGISTRY.read(address, |info| info.range.start)
}

/// Runs `work` on the recorded uses of the registration at `start`, if there is one.
pub fn with_uses<R>(start: usize, work: impl FnOnce(&mut Uses) -> R) -> Option<R> {
    REGISTRY.with_uses(start, work)
}

pub fn stats() -> Stats {
    REGISTRY.stats()
}

/// Returns the registrations by address, and the statistics of the same moment.
pub fn list() -> (Vec<RegionInfo>, Stats) {
    REGISTRY.list()
}
