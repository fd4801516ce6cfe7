//! What a pool, or the process, holds and has done.

#![forbid(unsafe_code)]

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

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
    /// Counts a request for `size` bytes that was served.
    #[inline]
    pub(crate) fn count_served(&mut self, size: usize) {
        // The sum wraps, since one thread's release may be counted before another's acquire.
        self.requested_bytes = self.requested_bytes.wrapping_add(size);
        self.served_bytes = self.served_bytes.saturating_add(size as u64);
    }

    /// Counts the release of a block of which `size` bytes were requested.
    #[inline]
    pub(crate) fn count_released(&mut self, size: usize) {
        self.requested_bytes = self.requested_bytes.wrapping_sub(size);
    }

    /// Adds another pool. Peaks and limits do not add up, and are left alone.
    pub(crate) fn add(&mut self, other: &Self) {
        self.held_bytes += other.held_bytes;
        self.in_use_bytes += other.in_use_bytes;
        self.cached_bytes += other.cached_bytes;
        self.pending_bytes += other.pending_bytes;
        self.quarantined_bytes += other.quarantined_bytes;
        self.pageable_bytes += other.pageable_bytes;
        self.graph_bytes += other.graph_bytes;
        self.largest_free_bytes = self.largest_free_bytes.max(other.largest_free_bytes);
        self.in_use_blocks += other.in_use_blocks;
        self.free_blocks += other.free_blocks;
        self.requested_bytes = self.requested_bytes.wrapping_add(other.requested_bytes);
        self.served_bytes = self.served_bytes.saturating_add(other.served_bytes);
        self.hits += other.hits;
        self.misses += other.misses;
        self.failures += other.failures;
        self.waits += other.waits;
        self.driver_ns += other.driver_ns;
    }

    pub(crate) fn set_peaks(&mut self, held: &Gauge, in_use: &Gauge) {
        self.peak_held_bytes = held.peak().max(self.held_bytes);
        self.peak_in_use_bytes = in_use.peak().clamp(self.in_use_bytes, self.peak_held_bytes);
    }
}

/// A level and its peak, on cache lines of their own. A pool's gauges also move those of the process.
#[repr(align(128))]
pub struct Gauge {
    level: AtomicUsize,
    peak: AtomicUsize,
    parent: Option<&'static Gauge>,
}

pub static PROCESS_HELD: Gauge = Gauge::new(None);
pub static PROCESS_IN_USE: Gauge = Gauge::new(None);

impl Gauge {
    pub const fn new(parent: Option<&'static Self>) -> Self {
        Self { level: AtomicUsize::new(0), peak: AtomicUsize::new(0), parent }
    }

    pub fn level(&self) -> usize {
        self.level.load(Relaxed)
    }

    pub fn peak(&self) -> usize {
        self.peak.load(Relaxed)
    }

    #[inline(always)]
    pub fn raise(&self, bytes: usize) {
        let raise = |gauge: &Self| {
            let level = gauge.level.fetch_add(bytes, Relaxed) + bytes;
            if level > gauge.peak.load(Relaxed) {
                gauge.peak.fetch_max(level, Relaxed);
            }
        };
        raise(self);
        self.parent.into_iter().for_each(raise);
    }

    pub fn lower(&self, bytes: usize) {
        for gauge in [self].into_iter().chain(self.parent).filter(|_| bytes != 0) {
            gauge.level.fetch_sub(bytes, Relaxed);
        }
    }

    pub fn reset_peak(&self) {
        self.peak.store(self.level(), Relaxed);
    }
}
