//! One thread's cache for one pool: the warm path.

use super::block::Idle;
use super::shelf::Shelf;
use super::stats::{Gauge, Tally};
use super::stock::StockId;

/// The most blocks of one class that a thread keeps.
pub const PER_CLASS: usize = 128;

pub struct Front {
    pub shelf: Shelf,
    /// Blocks of other stocks, oversize or of an earlier generation, are not cached.
    pub stock: StockId,
    pub largest: usize,
    /// Bytes released here that the pool's gauge still counts as in use. Acquires spend them first, which keeps the warm
    /// path off the shared gauge and the peak exact for one thread.
    pub credit: usize,
    pub tally: Tally,
}

impl Front {
    pub fn new(max_bytes: usize, largest: usize) -> Self {
        Self { shelf: Shelf::new(max_bytes, PER_CLASS), stock: 0, largest, credit: 0, tally: Tally::default() }
    }

    /// Serves `size` bytes with a cached block of at least `len`.
    #[inline]
    pub fn acquire(&mut self, size: usize, len: usize, in_use: &Gauge) -> Option<usize> {
        let idle = self.shelf.take(len)?;
        if idle.len > self.credit {
            in_use.raise(idle.len - self.credit);
        }
        self.credit = self.credit.saturating_sub(idle.len);
        self.tally.hits += 1;
        self.tally.serve(size);
        Some(idle.hand_out(size))
    }

    #[inline]
    pub fn admits(&self, idle: &Idle) -> bool {
        idle.len <= self.largest && idle.stock() == self.stock
    }

    /// Caches a block that the caller released, or gives it back.
    #[inline]
    pub fn release(&mut self, idle: Idle) -> Result<(), Idle> {
        if !self.admits(&idle) {
            return Err(idle);
        }
        let (len, requested) = (idle.len, idle.requested());
        self.shelf.put(idle)?;
        self.credit += len;
        self.tally.retire(requested);
        Ok(())
    }
}
