//! One thread's cache for one pool: the warm path.

#![forbid(unsafe_code)]

use super::bins::Bins;
use crate::base::stats::{Gauge, Stats};
use crate::block::{ArenaId, Block, RecordPool};
use crate::fence::{Poll, ReclaimQueue, Timeline};
use std::sync::Arc;

/// The most blocks of one class that a thread keeps.
pub const MAX_PER_BIN: usize = 128;

const MAX_PENDING: usize = 1024;
/// The most streams that one acquire polls.
const STREAMS_PER_POLL: usize = 2;
/// After a poll that found nothing done, one poll is skipped for every so many pending blocks.
const BACKOFF_DIVISOR: usize = 8;
const MAX_BACKOFF: usize = 16;

pub struct ThreadCache {
    bins: Bins,
    /// Only blocks of this arena are cached. Others are oversize, or from before an invalidate.
    arena: ArenaId,
    /// Bytes released here that the pool's gauge still counts as in use. Acquires spend them first, which keeps the
    /// warm path off the shared gauge and the peak exact for one thread.
    credit: usize,
    hits: u64,
    served_bytes: usize,
    released_bytes: usize,
    /// Blocks released on a stream, which the GPU may still use.
    pending: ReclaimQueue<Block>,
    pending_blocks: usize,
    pending_bytes: usize,
    /// How many polls are still to be skipped.
    backoff: usize,
    /// Blocks that the GPU has finished with, and that the bins had no room for.
    unbinned: Vec<Block>,
    /// One block that is too long for the bins. It is kept only if the thread's last two long blocks from the heap had
    /// its length, since the thread is otherwise unlikely to ask for it again.
    long: Option<Block>,
    long_lens: [usize; 2],
    records: RecordPool,
}

impl ThreadCache {
    pub fn new(max_bytes: usize) -> Self {
        Self {
            bins: Bins::new(max_bytes, MAX_PER_BIN),
            arena: 0,
            credit: 0,
            hits: 0,
            served_bytes: 0,
            released_bytes: 0,
            pending: ReclaimQueue::default(),
            pending_blocks: 0,
            pending_bytes: 0,
            backoff: 0,
            unbinned: Vec::new(),
            long: None,
            long_lens: [0; 2],
            records: RecordPool::new(),
        }
    }

    pub(super) fn set_arena(&mut self, arena: ArenaId) {
        self.arena = arena;
    }

    pub(super) fn bins(&mut self) -> &mut Bins {
        &mut self.bins
    }

    pub fn records(&mut self) -> &mut RecordPool {
        &mut self.records
    }

    /// Serves a request for `size` bytes with a cached block that holds `needed` bytes. Returns its address.
    #[inline(always)]
    pub fn acquire(&mut self, size: usize, needed: usize, in_use: &Gauge) -> Option<usize> {
        let block = self.bins.take(needed)?;
        Some(self.serve(block, size, in_use))
    }

    /// The same, but a somewhat longer block will do.
    pub fn acquire_or_longer(&mut self, size: usize, needed: usize, in_use: &Gauge) -> Option<usize> {
        let block = self.bins.take_or_longer(needed)?;
        Some(self.serve(block, size, in_use))
    }

    /// The same with the long block, if its length is `len`.
    pub fn acquire_long(&mut self, size: usize, len: usize, in_use: &Gauge) -> Option<usize> {
        let block = self.long.take_if(|block| block.len() == len)?;
        Some(self.serve(block, size, in_use))
    }

    #[inline(always)]
    fn serve(&mut self, block: Block, size: usize, in_use: &Gauge) -> usize {
        match self.credit.checked_sub(block.len()) {
            Some(left) => self.credit = left,
            None => in_use.raise(block.len() - std::mem::take(&mut self.credit)),
        }
        self.hits += 1;
        self.served_bytes = self.served_bytes.wrapping_add(size);
        block.hand_out(size)
    }

    #[inline(always)]
    pub fn accepts(&self, block: &Block) -> bool {
        block.class().is_some() && block.arena() == self.arena
    }

    /// Caches a block that the caller released and the GPU does not use, or returns it.
    #[inline(always)]
    pub fn release(&mut self, block: Block) -> Result<(), Block> {
        if block.arena() != self.arena {
            return Err(block);
        }
        let (len, requested) = (block.len(), block.requested());
        self.bins.put_within_capacity(block)?;
        self.count_release(len, requested);
        Ok(())
    }

    /// The same for the long block. It lowers the gauge at once, since so much credit would inflate the peak.
    pub fn release_long(&mut self, block: Block, in_use: &Gauge) -> Result<(), Block> {
        if self.long.is_some() || self.long_lens != [block.len(); 2] || block.arena() != self.arena {
            return Err(block);
        }
        in_use.lower(block.len());
        self.count_release(0, block.requested());
        self.long = Some(block);
        Ok(())
    }

    /// Keeps a released block until `timeline` has passed event number `event`, or returns it.
    #[inline(always)]
    pub fn release_after(&mut self, block: Block, timeline: &Arc<Timeline>, event: u64) -> Result<(), Block> {
        let pending_bytes = self.pending_bytes + block.len();
        if self.pending_blocks >= MAX_PENDING || pending_bytes > self.bins.max_bytes() || !self.accepts(&block) {
            return Err(block);
        }
        self.count_release(block.len(), block.requested());
        self.pending_blocks += 1;
        self.pending_bytes = pending_bytes;
        self.pending.push(block, timeline, event);
        Ok(())
    }

    #[inline(always)]
    fn count_release(&mut self, credit: usize, requested: usize) {
        self.credit += credit;
        self.released_bytes = self.released_bytes.wrapping_add(requested);
    }

    pub fn take_long(&mut self) -> Option<Block> {
        self.long.take()
    }

    /// Notes that this thread got a long block from the heap.
    pub fn note_long(&mut self, len: usize) {
        self.long_lens = [self.long_lens[1], len];
    }

    /// Starts a poll if `batch` blocks are pending, or `len` more bytes would exceed the pending bytes allowed.
    #[inline]
    pub fn start_poll(&mut self, len: usize, batch: usize) -> Option<Poll> {
        let is_due = self.pending_blocks >= batch || self.pending_bytes + len > self.bins.max_bytes();
        if !is_due || self.pending_blocks == 0 {
            return None;
        }
        if self.backoff > 0 {
            self.backoff -= 1;
            return None;
        }
        Some(self.pending.start_poll(STREAMS_PER_POLL))
    }

    /// Caches the blocks that the GPU has finished with. Returns whether some are left for [`Self::evict_unbinned`].
    pub fn finish_poll(&mut self, poll: Poll) -> bool {
        let before = self.pending_blocks;
        // A block here waits for one event, so no poll has to follow.
        let _ = self.pending.finish_poll(poll, |block| {
            self.pending_blocks -= 1;
            self.pending_bytes -= block.len();
            self.bins.put_evicting_longer(block, |evicted| self.unbinned.push(evicted));
        });
        if self.pending_blocks == before {
            self.backoff = (before / BACKOFF_DIVISOR).min(MAX_BACKOFF);
        }
        !self.unbinned.is_empty()
    }

    pub fn evict_unbinned(&mut self, evict: impl FnMut(Block)) {
        self.unbinned.drain(..).for_each(evict);
    }

    /// Passes every block that the GPU does not use to `evict`.
    pub fn evict_all(&mut self, mut evict: impl FnMut(Block)) {
        self.bins.evict_all(&mut evict);
        self.evict_unbinned(&mut evict);
        self.long.take().into_iter().for_each(evict);
    }

    /// Moves the pending blocks to `queue`. Returns whether there were any.
    pub fn move_pending(&mut self, queue: &mut ReclaimQueue<Block>) -> bool {
        queue.append(&mut self.pending);
        (self.pending_bytes, self.backoff) = (0, 0);
        std::mem::take(&mut self.pending_blocks) > 0
    }

    /// Moves its counts into the pool's, apart from `kept_credit` bytes of its credit.
    #[inline]
    pub fn move_counts(&mut self, in_use: &Gauge, counts: &mut Stats, kept_credit: usize) {
        in_use.lower(self.credit.saturating_sub(kept_credit));
        self.credit = self.credit.min(kept_credit);
        counts.hits += std::mem::take(&mut self.hits);
        counts.count_served(std::mem::take(&mut self.served_bytes));
        counts.count_released(std::mem::take(&mut self.released_bytes));
    }
}
