//! A copier's staging memory: one pinned block, from which calls take buffers. A buffer is reused once the GPU has
//! finished with it.

use super::staging_queue::{CallerId, StagingQueue};
use super::staging_shares::{Share, Shares};
use crate::base::error::Result;
use crate::base::sync::Unpoisoned;
use crate::driver::Stream;
use crate::fence::{self, Fence, Poll, ReclaimQueue, Reclaimable};
use crate::heap::{Extent, Heap};
use crate::os;
use crate::pool::{self, Config, Pool, Request, SlotOptions};
use crate::process::pools;
use crate::process::release::{After, release};
use crate::region::{MemorySpec, Progress};
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

/// Before CUDA 12 each buffer waits on a timeline of its own. With this many, they are polled even if there is room.
const MAX_TIMELINES: usize = 64;
/// However many calls are waiting for staging, together they ask the driver about it this often at most.
const POLL_INTERVAL: Duration = Duration::from_micros(20);

pub struct Staging {
    pool: Arc<Pool>,
    base: usize,
    len: usize,
    page: usize,
    state: Mutex<State>,
    shares: Shares,
    next_client: AtomicU64,
}

#[derive(Default)]
struct State {
    heap: Heap,
    pending: ReclaimQueue<Slice>,
    peak: usize,
    queue: StagingQueue,
    /// The end of the last buffer that was placed in rotation.
    cursor: usize,
    /// When a waiting call last polled the driver.
    polled: Option<Instant>,
}

/// One call's use of the staging. The calls that run at once get equal shares, in the order in which they ask.
pub struct StagingClient<'a> {
    staging: &'a Staging,
    id: CallerId,
    placement: Placement,
    share: Share<'a>,
}

/// Where in the staging a buffer goes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Placement {
    ClosestFit,
    /// After the last such buffer, if that is free. The GPU writes at a third of its rate to memory that a core has just
    /// read and still caches, so downloads go round the whole staging.
    InRotation,
}

/// The memory of one buffer.
#[derive(Clone, Copy)]
struct Slice {
    extent: Extent,
    len: usize,
}

/// Staging memory that one call has to itself. Once dropped, it is reused after its fence.
pub struct StagingBuffer<'a> {
    staging: &'a Staging,
    slice: Slice,
    base: usize,
    fence: Option<Fence>,
}

/// How much of the staging is taken, in bytes.
pub struct Usage {
    pub in_use: usize,
    pub peak: usize,
    pub quarantined: usize,
}

impl Staging {
    pub fn new(len: usize, spec: MemorySpec) -> Result<Self> {
        let (name, page) = (Some("copier".into()), os::page_size());
        // It has to be pinned, whatever `PINNED_BACKING` says.
        let spec = MemorySpec { device_map: true, ..spec };
        let one_slot = SlotOptions { block_size: Some(len), initial_blocks: Some(1), ..SlotOptions::default() };
        let config = Config { name, spec, slots: one_slot.slots()?, ..Config::default() };
        let pool = pools::create(config, Progress::default(), None)?;
        let request = Request { size: len, alignment: page, ..Request::default() };
        let base = pool::acquire(&pool, request).inspect_err(|_| pools::destroy(&pool))?;
        let mut state = State::default();
        let all = state.heap.add_span(base..base + len);
        state.heap.free(all);
        let (state, shares) = (Mutex::new(state), Shares::new(len));
        Ok(Self { pool, base, len, page, state, shares, next_client: AtomicU64::new(0) })
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn client(&self, placement: Placement) -> StagingClient<'_> {
        StagingClient {
            staging: self,
            id: self.next_client.fetch_add(1, Relaxed),
            placement,
            share: self.shares.join(),
        }
    }

    pub fn client_count(&self) -> usize {
        self.shares.count()
    }

    /// Returns a buffer that starts and ends on a page and on a multiple of `alignment`, if there is room now. It is
    /// for small tables, and goes ahead of the calls that are waiting.
    pub fn take(&self, len: usize, alignment: usize) -> Option<StagingBuffer<'_>> {
        self.take_or_poll(|state| self.take_from(state, len, alignment, Placement::ClosestFit), |_| true)
    }

    /// Runs `take`. If that fails and `may_poll` agrees, it asks the driver what has ended and runs `take` again.
    fn take_or_poll<T>(
        &self,
        take: impl Fn(&mut State) -> Option<T>,
        may_poll: impl FnOnce(&mut State) -> bool,
    ) -> Option<T> {
        let mut state = self.state.lock().unpoisoned();
        if state.pending.timeline_count() < MAX_TIMELINES {
            state.free_done();
            let taken = take(&mut state);
            if taken.is_some() || !may_poll(&mut state) {
                return taken;
            }
        }
        drop(state);
        take(&mut self.poll())
    }

    fn take_from(
        &self,
        state: &mut State,
        len: usize,
        alignment: usize,
        placement: Placement,
    ) -> Option<StagingBuffer<'_>> {
        let alignment = alignment.max(self.page);
        let len = len.next_multiple_of(alignment);
        let extent = match placement {
            Placement::ClosestFit => state.heap.take(len, alignment),
            Placement::InRotation => state.take_in_rotation(len, alignment),
        }?;
        state.peak = state.peak.max(self.len - state.heap.free_bytes());
        let range = state.heap.range(extent);
        Some(StagingBuffer { staging: self, slice: Slice { extent, len: range.len() }, base: range.start, fence: None })
    }

    /// Asks the driver about every pending buffer, frees those that are done, and returns the locked state.
    fn poll(&self) -> MutexGuard<'_, State> {
        fence::poll_locked(&self.state, |state| state.pending.start_poll(usize::MAX), State::finish_poll)
    }

    pub fn usage(&self) -> Usage {
        let state = self.poll();
        let quarantined = state.pending.totals().quarantined_bytes;
        Usage { in_use: self.len - state.heap.free_bytes() - quarantined, peak: state.peak, quarantined }
    }

    /// Frees the memory, after the wait that ends its uses. If that fails, the memory is quarantined.
    pub fn close(self, after: After) -> Result<()> {
        let released = release(self.base, None, after);
        pools::destroy(&self.pool);
        released
    }
}

impl<'a> StagingClient<'a> {
    pub fn share(&self) -> &Share<'a> {
        &self.share
    }

    /// Like [`Staging::take`], but in turn. If it returns `None`, the call has a place in the queue.
    pub fn take(&mut self, len: usize, alignment: usize) -> Option<StagingBuffer<'a>> {
        let Self { staging, id, placement, .. } = *self;
        let is_waiting = self.share.is_waiting();
        let take = |state: &mut State| {
            let has_room = state.heap.free_bytes() >= state.queue.reserved_before(id) + len;
            let buffer = if has_room { staging.take_from(state, len, alignment, placement) } else { None };
            match buffer {
                Some(_) => state.queue.serve(id, Instant::now),
                None => state.queue.wait(id, len, Instant::now()),
            }
            buffer
        };
        let may_poll = |state: &mut State| {
            let is_due = !is_waiting || state.polled.is_none_or(|polled| polled.elapsed() >= POLL_INTERVAL);
            if is_due {
                state.polled = Some(Instant::now());
            }
            is_due
        };
        let buffer = staging.take_or_poll(take, may_poll);
        self.share.set_waiting(buffer.is_none());
        buffer
    }

    /// Leaves the queue if the staging seems to be stuck behind some stream, and returns whether it does.
    pub fn give_up(&mut self) -> bool {
        let gave_up = self.staging.state.lock().unpoisoned().queue.give_up(self.id, Instant::now());
        self.share.set_waiting(self.share.is_waiting() && !gave_up);
        gave_up
    }

    pub fn stop_waiting(&mut self) {
        if self.share.is_waiting() {
            self.staging.state.lock().unpoisoned().queue.leave(self.id);
            self.share.set_waiting(false);
        }
    }
}

impl Drop for StagingClient<'_> {
    fn drop(&mut self) {
        self.stop_waiting();
    }
}

impl State {
    /// Takes the first place from the cursor on, or else the lowest.
    fn take_in_rotation(&mut self, len: usize, alignment: usize) -> Option<Extent> {
        let first_from = |lowest: usize| {
            let places = self.heap.free_extents(len).filter_map(|extent| {
                let free = self.heap.range(extent);
                let start = free.start.max(lowest).next_multiple_of(alignment);
                (start + len <= free.end).then_some((start, extent))
            });
            places.min_by_key(|&(start, _)| start)
        };
        let (start, extent) = first_from(self.cursor).or_else(|| first_from(0))?;
        self.cursor = start + len;
        Some(self.heap.take_part(extent, start..start + len))
    }

    fn finish_poll(&mut self, poll: Poll) -> Option<Poll> {
        self.pending.finish_poll(poll, |slice| slice.free(&mut self.heap, &mut self.queue))
    }

    /// Frees the buffers that are already known to be done, without asking the driver.
    fn free_done(&mut self) {
        self.pending.take_done(|slice| slice.free(&mut self.heap, &mut self.queue));
    }
}

impl Slice {
    fn free(self, heap: &mut Heap, queue: &mut StagingQueue) {
        heap.free(self.extent);
        queue.note_freed();
    }
}

impl Reclaimable for Slice {
    fn bytes(&self) -> usize {
        self.len
    }
}

impl StagingBuffer<'_> {
    pub fn base(&self) -> usize {
        self.base
    }

    pub fn range(&self) -> Range<usize> {
        self.base..self.base + self.slice.len
    }

    /// Keeps the buffer from being reused until the work that is queued on `stream` has ended.
    pub fn record_fence(&mut self, stream: Stream) -> Result<()> {
        self.fence = Fence::record(stream);
        match self.fence.as_ref().and_then(Fence::record_error) {
            Some(error) => Err(error),
            None => Ok(()),
        }
    }

    pub fn fence(&self) -> Option<&Fence> {
        self.fence.as_ref()
    }

    /// Forgets a fence that has passed, so that dropping the buffer frees it at once.
    pub fn clear_fence(&mut self) {
        self.fence = None;
    }
}

impl Drop for StagingBuffer<'_> {
    fn drop(&mut self) {
        let state = &mut *self.staging.state.lock().unpoisoned();
        match self.fence.take() {
            Some(fence) => state.pending.push_after(self.slice, fence),
            None => self.slice.free(&mut state.heap, &mut state.queue),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buffers_in_rotation_go_round_the_staging_and_pass_over_those_in_use() {
        const PAGE: usize = 4096;
        let mut state = State::default();
        let all = state.heap.add_span(PAGE..9 * PAGE);
        state.heap.free(all);
        let kept = state.take_in_rotation(PAGE, PAGE).unwrap();
        let mut take_and_free = |pages: usize| {
            let extent = state.take_in_rotation(pages * PAGE, PAGE)?;
            let start = state.heap.range(extent).start / PAGE;
            state.heap.free(extent);
            Some(start)
        };
        assert_eq!([3, 3, 3, 7, 8].map(&mut take_and_free), [Some(2), Some(5), Some(2), Some(2), None]);
        assert_eq!(state.heap.range(kept).start, PAGE);
    }
}
