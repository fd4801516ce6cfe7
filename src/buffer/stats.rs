//! Statistics, as a program reads them.

#![forbid(unsafe_code)]

use crate::pool;

/// A snapshot. It has the fields of [`pinned_stats_t`](crate::ffi::pinned_stats_t), which documents them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    pub held_bytes: usize,
    pub in_use_bytes: usize,
    pub cached_bytes: usize,
    pub pending_bytes: usize,
    pub quarantined_bytes: usize,
    pub peak_held_bytes: usize,
    pub peak_in_use_bytes: usize,
    pub limit_bytes: usize,
    pub requested_bytes: usize,
    pub registered_bytes: usize,
    pub pageable_bytes: usize,
    pub graph_bytes: usize,
    pub largest_free_bytes: usize,
    pub in_use_blocks: usize,
    pub free_blocks: usize,
    pub hits: u64,
    pub misses: u64,
    pub failures: u64,
    pub waits: u64,
    pub served_bytes: u64,
    pub driver_ns: u64,
}

impl Stats {
    pub(super) fn of(stats: pool::Stats) -> Self {
        let tally = stats.tally;
        Self {
            held_bytes: stats.held_bytes,
            in_use_bytes: stats.in_use_bytes,
            cached_bytes: stats.cached_bytes,
            pending_bytes: stats.pending_bytes,
            quarantined_bytes: stats.quarantined_bytes,
            peak_held_bytes: stats.peak_held_bytes,
            peak_in_use_bytes: stats.peak_in_use_bytes,
            limit_bytes: stats.limit_bytes,
            requested_bytes: tally.requested_bytes,
            registered_bytes: stats.registered_bytes,
            pageable_bytes: stats.pageable_bytes,
            graph_bytes: stats.graph_bytes,
            largest_free_bytes: stats.largest_free_bytes,
            in_use_blocks: stats.in_use_blocks,
            free_blocks: stats.free_blocks,
            hits: tally.hits,
            misses: tally.misses,
            failures: tally.failures,
            waits: tally.waits,
            served_bytes: tally.served_bytes,
            driver_ns: tally.driver_ns,
        }
    }
}
