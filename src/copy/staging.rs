//! A copier's staging memory: one pinned block, from which calls take buffers. A buffer is reused once the GPU has
//! finished with it.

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
use std::sync::{Arc, Mutex, MutexGuard};

/// Before CUDA 12 each buffer waits on a timeline of its own. With this many, they are polled even if there is room.
const MAX_TIMELINES: usize = 64;

pub struct Staging {
    pool: Arc<Pool>,
    base: usize,
    len: usize,
    page: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    heap: Heap,
    pending: ReclaimQueue<Slice>,
    peak: usize,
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
        Ok(Self { pool, base, len, page, state: Mutex::new(state) })
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// Returns a buffer that starts and ends on a page and on a multiple of `alignment`, if there is room now.
    pub fn take(&self, len: usize, alignment: usize) -> Option<StagingBuffer<'_>> {
        let alignment = alignment.max(self.page);
        let len = len.next_multiple_of(alignment);
        let mut state = self.state.lock().unpoisoned();
        if state.pending.timeline_count() < MAX_TIMELINES {
            state.free_done();
            if let Some(buffer) = self.take_from(&mut state, len, alignment) {
                return Some(buffer);
            }
        }
        drop(state);
        self.take_from(&mut self.poll(), len, alignment)
    }

    fn take_from(&self, state: &mut State, len: usize, alignment: usize) -> Option<StagingBuffer<'_>> {
        let extent = state.heap.take(len, alignment)?;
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

    /// Waits for all the work of every GPU, and frees the memory. If the wait fails, the memory is quarantined.
    pub fn close(self) -> Result<()> {
        let released = release(self.base, None, After::Everything);
        pools::destroy(&self.pool);
        released
    }
}

impl State {
    fn finish_poll(&mut self, poll: Poll) -> Option<Poll> {
        self.pending.finish_poll(poll, |slice| _ = self.heap.free(slice.extent))
    }

    /// Frees the buffers that are already known to be done, without asking the driver.
    fn free_done(&mut self) {
        self.pending.take_done(|slice| _ = self.heap.free(slice.extent));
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
        let mut state = self.staging.state.lock().unpoisoned();
        match self.fence.take() {
            Some(fence) => state.pending.push_after(self.slice, fence),
            None => _ = state.heap.free(self.slice.extent),
        }
    }
}
