//! What a pool, or the process, holds and has done.

use super::Pool;
use super::central::Locked;
use super::collect::Waiting;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// A snapshot. [`pinned_stats_t`](crate::ffi::pinned_stats_t) documents the fields.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stats {
    pub held_bytes: usize,
    pub in_use_bytes: usize,
    pub cached_bytes: usize,
    pub pending_bytes: usize,
    pub quarantined_bytes: usize,
    pub peak_held_bytes: usize,
    pub peak_in_use_bytes: usize,
    pub limit_bytes: usize,
    pub registered_bytes: usize,
    pub pageable_bytes: usize,
    pub graph_bytes: usize,
    pub largest_free_bytes: usize,
    pub in_use_blocks: usize,
    pub free_blocks: usize,
    pub tally: Tally,
}

/// The counts of requests, which threads keep apart and which add up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    // One thread's count wraps, since it may release what another acquired.
    pub requested_bytes: usize,
    pub hits: u64,
    pub served_bytes: u64,
    pub misses: u64,
    pub failures: u64,
    pub waits: u64,
    pub driver_ns: u64,
}

impl Tally {
    #[inline]
    pub(crate) fn serve(&mut self, size: usize) {
        self.requested_bytes = self.requested_bytes.wrapping_add(size);
        self.served_bytes = self.served_bytes.saturating_add(size as u64);
    }

    #[inline]
    pub(crate) fn retire(&mut self, size: usize) {
        self.requested_bytes = self.requested_bytes.wrapping_sub(size);
    }

    pub(crate) fn add(&mut self, other: &Self) {
        self.requested_bytes = self.requested_bytes.wrapping_add(other.requested_bytes);
        self.served_bytes = self.served_bytes.saturating_add(other.served_bytes);
        self.hits += other.hits;
        self.misses += other.misses;
        self.failures += other.failures;
        self.waits += other.waits;
        self.driver_ns += other.driver_ns;
    }
}

impl Stats {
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
        self.tally.add(&other.tally);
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

    fn reset_peak(&self) {
        self.peak.store(self.level(), Relaxed);
    }
}

impl Pool {
    /// An exact snapshot. Cached blocks are merged first, so that the free sizes are those an acquire would find.
    pub fn stats(&self) -> Stats {
        let mut pool = self.lock();
        pool.gather();
        pool.stats(&pool.waiting())
    }

    /// The counts of a pool that is finished.
    pub fn tally(&self) -> Tally {
        self.lock().tally
    }

    pub fn reset_peaks(&self) {
        let mut pool = self.lock();
        pool.recall();
        self.held.reset_peak();
        self.in_use.reset_peak();
    }
}

impl Locked<'_> {
    /// The statistics of a pool whose caches were just gathered.
    pub fn stats(&self, waiting: &Waiting) -> Stats {
        let (held_back, heap) = (&self.held_back, self.main().heap());
        let free_blocks = match self.pool.config.slots {
            None => heap.free_extent_count(),
            Some(slots) => {
                let fitting = heap.free_extents(slots.len()).map(|extent| heap.range(extent).len() / slots.len());
                fitting.sum::<usize>().min(slots.max - self.carved.slots) + held_back.slots()
            }
        };
        let held_bytes = self.pool.held.level();
        let mut stats = Stats {
            held_bytes,
            in_use_bytes: self.carved.bytes - held_back.bytes() - waiting.pending - waiting.quarantined,
            cached_bytes: held_bytes - self.carved.bytes + held_back.bytes(),
            pending_bytes: waiting.pending,
            quarantined_bytes: waiting.quarantined,
            graph_bytes: waiting.in_graphs,
            limit_bytes: self.pool.config.max_bytes.unwrap_or(0),
            pageable_bytes: self.stocks.iter().map(|stock| stock.pageable_bytes()).sum(),
            largest_free_bytes: heap.largest_free(),
            in_use_blocks: self.carved.blocks - held_back.blocks() - waiting.blocks,
            free_blocks,
            tally: self.tally,
            ..Stats::default()
        };
        stats.set_peaks(&self.pool.held, &self.pool.in_use);
        stats
    }
}
