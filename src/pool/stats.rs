//! What a pool, or the process, holds and has done.

use super::Pool;
use super::central::Locked;
use super::collect::Waiting;
use crate::base::stats::Stats;

impl Pool {
    /// An exact snapshot. Cached blocks are merged first, so that the free sizes are those an acquire would find.
    pub fn stats(&self) -> Stats {
        let mut pool = self.lock();
        pool.gather();
        pool.stats(&pool.waiting())
    }

    /// The counts of a pool that is finished.
    pub fn tally(&self) -> Stats {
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
            ..self.tally
        };
        stats.set_peaks(&self.pool.held, &self.pool.in_use);
        stats
    }
}
