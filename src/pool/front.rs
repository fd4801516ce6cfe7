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
    /// Bytes released here that the pool's gauge still counts as in use. Acquires spend them first, which keeps the warm
    /// path off the shared gauge and the peak exact for one thread.
    credit: usize,
    hits: u64,
    served: usize,
    retired: usize,
}

impl Front {
    pub fn new(max_bytes: usize) -> Self {
        Self { shelf: Shelf::new(max_bytes, PER_CLASS), stock: 0, credit: 0, hits: 0, served: 0, retired: 0 }
    }

    /// Serves `size` bytes with a cached block of the class of `needed`, and at least that long.
    #[inline(always)]
    pub fn acquire(&mut self, size: usize, needed: usize, in_use: &Gauge) -> Option<usize> {
        let idle = self.shelf.take(needed)?;
        match self.credit.checked_sub(idle.len) {
            Some(left) => self.credit = left,
            None => in_use.raise(idle.len - std::mem::take(&mut self.credit)),
        }
        self.hits += 1;
        self.served = self.served.wrapping_add(size);
        Some(idle.hand_out(size))
    }

    #[inline(always)]
    pub fn admits(&self, idle: &Idle) -> bool {
        idle.is_cacheable() && idle.stock() == self.stock
    }

    /// Caches a block that the caller released, or gives it back.
    #[inline(always)]
    pub fn release(&mut self, idle: Idle) -> Result<(), Idle> {
        if !self.admits(&idle) {
            return Err(idle);
        }
        let (len, requested) = (idle.len, idle.requested());
        self.shelf.put_quickly(idle)?;
        self.credit += len;
        self.retired = self.retired.wrapping_add(requested);
        Ok(())
    }

    /// Moves what happened here into the pool's counts.
    pub fn settle(&mut self, in_use: &Gauge, tally: &mut Tally) {
        in_use.lower(std::mem::take(&mut self.credit));
        tally.hits += std::mem::take(&mut self.hits);
        tally.serve(std::mem::take(&mut self.served));
        tally.retire(std::mem::take(&mut self.retired));
    }
}
