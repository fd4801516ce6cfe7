//! One thread's cache for one pool: the warm path.

use super::block::{Idle, Records};
use super::shelf::Shelf;
use super::stock::StockId;
use crate::base::stats::{Gauge, Stats};
use crate::fence::{ReclaimQueue, Timeline, Uses};
use std::sync::Arc;

/// The most blocks of one class that a thread keeps.
pub const PER_CLASS: usize = 128;

/// One query of the driver answers for a batch of this many parked blocks, or of as many bytes as may be parked.
const BATCH: usize = 64;
const MAX_PARKED: usize = 1024;

pub struct Front {
    pub shelf: Shelf,
    pub records: Records,
    /// One block that is too long for the shelf. It is kept only if the thread's last two such blocks from the heap
    /// had its length, since the thread is otherwise unlikely to ask for it again.
    long: Option<Idle>,
    long_lens: [usize; 2],
    /// Released on a stream, and not yet known to be done.
    parked: ReclaimQueue<Idle>,
    parked_blocks: usize,
    parked_bytes: usize,
    /// Blocks of other stocks, oversize or of an earlier generation, are not cached.
    pub stock: StockId,
    /// Bytes released here that the pool's gauge still counts as in use. Acquires spend them first, which keeps the
    /// warm path off the shared gauge and the peak exact for one thread.
    credit: usize,
    hits: u64,
    served: usize,
    retired: usize,
}

impl Front {
    pub fn new(max_bytes: usize) -> Self {
        Self {
            shelf: Shelf::new(max_bytes, PER_CLASS),
            records: Records::default(),
            long: None,
            long_lens: [0; 2],
            parked: ReclaimQueue::default(),
            parked_blocks: 0,
            parked_bytes: 0,
            stock: 0,
            credit: 0,
            hits: 0,
            served: 0,
            retired: 0,
        }
    }

    /// Serves `size` bytes with a cached block of the class of `needed`, and at least that long.
    #[inline(always)]
    pub fn acquire(&mut self, size: usize, needed: usize, in_use: &Gauge) -> Option<usize> {
        self.shelf.take(needed).map(|idle| self.serve(idle, size, in_use))
    }

    /// Serves `size` bytes with the long block, if it has `len`.
    pub fn acquire_long(&mut self, size: usize, len: usize, in_use: &Gauge) -> Option<usize> {
        self.long.take_if(|idle| idle.len == len).map(|idle| self.serve(idle, size, in_use))
    }

    #[inline(always)]
    fn serve(&mut self, idle: Idle, size: usize, in_use: &Gauge) -> usize {
        match self.credit.checked_sub(idle.len) {
            Some(left) => self.credit = left,
            None => in_use.raise(idle.len - std::mem::take(&mut self.credit)),
        }
        self.hits += 1;
        self.served = self.served.wrapping_add(size);
        idle.hand_out(size)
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
        self.retire(len, requested);
        Ok(())
    }

    /// The same for the long block. It earns no credit, which could raise the peak by any amount.
    pub fn release_long(&mut self, idle: Idle, in_use: &Gauge) -> Result<(), Idle> {
        if self.long.is_some() || self.long_lens != [idle.len; 2] || idle.stock() != self.stock {
            return Err(idle);
        }
        in_use.lower(idle.len);
        self.retire(0, idle.requested());
        self.long = Some(idle);
        Ok(())
    }

    pub fn take_long(&mut self) -> Option<Idle> {
        self.long.take()
    }

    /// Notes that this thread got a long block from the heap.
    pub fn note_long(&mut self, len: usize) {
        self.long_lens = [self.long_lens[1], len];
    }

    #[inline(always)]
    fn retire(&mut self, len: usize, requested: usize) {
        self.credit += len;
        self.retired = self.retired.wrapping_add(requested);
    }

    /// Takes a released block out of `block`, to wait for an event, if there is room. Gives whether there was.
    #[inline(always)]
    pub fn park(&mut self, block: &mut Option<Idle>, timeline: &Arc<Timeline>, count: u64) -> bool {
        let fits = |idle: &mut Idle| self.parked_bytes + idle.len <= self.shelf.max_bytes() && self.admits(idle);
        let Some(idle) = block.take_if(|idle| self.parked_blocks < MAX_PARKED && fits(idle)) else { return false };
        self.retire(idle.len, idle.requested());
        self.parked_blocks += 1;
        self.parked_bytes += idle.len;
        self.parked.push(idle, timeline, count, Uses::default());
        true
    }

    /// The timelines to poll, if a batch has gathered, or a block of `len` bytes could not join it.
    pub fn due_timelines(&self, len: usize) -> Option<Vec<Arc<Timeline>>> {
        (self.parked_blocks >= BATCH || self.parked_bytes + len > self.shelf.max_bytes())
            .then(|| self.parked.timelines())
    }

    /// Shelves the parked blocks that are done. Gives whether there was room for all of them.
    pub fn unpark(&mut self) -> bool {
        let mut surplus = Vec::new();
        self.parked.sweep(|idle| {
            let len = idle.len;
            match self.shelf.put(idle) {
                Ok(()) => (self.parked_blocks, self.parked_bytes) = (self.parked_blocks - 1, self.parked_bytes - len),
                Err(idle) => surplus.push(idle),
            }
        });
        let all = surplus.is_empty();
        surplus.into_iter().for_each(|idle| self.parked.push_all(idle, Uses::default()));
        all
    }

    /// Gives whether anything was parked.
    pub fn hand_over_parked(&mut self, pending: &mut ReclaimQueue<Idle>) -> bool {
        pending.append(&mut self.parked);
        self.parked_bytes = 0;
        std::mem::take(&mut self.parked_blocks) > 0
    }

    /// Moves what happened here into the pool's counts.
    pub fn settle(&mut self, in_use: &Gauge, tally: &mut Stats) {
        in_use.lower(std::mem::take(&mut self.credit));
        tally.hits += std::mem::take(&mut self.hits);
        tally.count_served(std::mem::take(&mut self.served));
        tally.count_released(std::mem::take(&mut self.retired));
    }
}
