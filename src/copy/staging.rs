//! A copier's staging memory: one pinned block, from which calls cut pieces. A piece comes back when its copy has
//! ended.

use crate::base::error::Result;
use crate::base::sync::Unpoisoned;
use crate::driver::stream::Stream;
use crate::fence::{Fence, ReclaimQueue, State, Uses};
use crate::heap::{Extent, Heap};
use crate::os;
use crate::pool::{self, After, Config, Keep, Pool, Request};
use crate::process::pools;
use crate::region::{MemorySpec, Progress};
use std::sync::{Arc, Mutex};

/// Before CUDA 12 each piece waits in a timeline of its own, so they are asked about before the staging is full.
const MOST_LANES: usize = 64;

pub struct Staging {
    pool: Arc<Pool>,
    base: usize,
    pub len: usize,
    page: usize,
    state: Mutex<Pieces>,
}

#[derive(Default)]
struct Pieces {
    heap: Heap,
    pending: ReclaimQueue<Extent>,
    peak: usize,
}

/// Staging memory that one call has to itself.
pub struct Piece<'a> {
    staging: &'a Staging,
    extent: Extent,
    pub base: usize,
    /// What it waits for once it is dropped.
    pub fence: Option<Fence>,
}

pub struct Usage {
    pub in_use: usize,
    pub peak: usize,
    pub quarantined: usize,
}

impl Staging {
    pub fn new(len: usize, spec: MemorySpec) -> Result<Self> {
        let (name, page) = (Some("copier".into()), os::page_size());
        // It has to be pinned whatever `PINNED_BACKING` says.
        let spec = MemorySpec { device_map: true, ..spec };
        let config = Config { name, spec, keep: Keep::Bytes(0), dedicated: true, ..Config::default() };
        let pool = pools::create(config, Progress::default(), None)?;
        let request = Request { size: len, alignment: page, ..Request::default() };
        let base = pool.acquire(request).inspect_err(|_| pools::destroy(&pool))?;
        let mut pieces = Pieces::default();
        let all = pieces.heap.add_span(base..base + len);
        pieces.heap.free(all);
        Ok(Self { pool, base, len, page, state: Mutex::new(pieces) })
    }

    /// A piece that starts and ends on a page and on a multiple of `alignment`, if there is room now.
    pub fn take(&self, len: usize, alignment: usize) -> Option<Piece<'_>> {
        let unit = alignment.max(self.page);
        if self.state.lock().unpoisoned().pending.timeline_count() >= MOST_LANES {
            self.poll();
        }
        let cut = || {
            let mut pieces = self.state.lock().unpoisoned();
            pieces.sweep();
            let extent = pieces.heap.take(len.next_multiple_of(unit), unit)?;
            pieces.peak = pieces.peak.max(self.len - pieces.heap.free_bytes());
            Some(Piece { staging: self, extent, base: pieces.heap.range(extent).start, fence: None })
        };
        cut().or_else(|| self.poll().then(cut)?)
    }

    /// Asks the driver about the pieces that wait, and gives whether there are any.
    fn poll(&self) -> bool {
        let timelines = self.state.lock().unpoisoned().pending.timelines();
        timelines.iter().for_each(|timeline| _ = timeline.poll());
        !timelines.is_empty()
    }

    pub fn usage(&self) -> Usage {
        self.poll();
        let mut pieces = self.state.lock().unpoisoned();
        pieces.sweep();
        let lost = pieces.pending.states().filter(|(_, state)| *state == State::Unknown);
        let quarantined = lost.map(|(&extent, _)| pieces.heap.range(extent).len()).sum();
        Usage { in_use: self.len - pieces.heap.free_bytes() - quarantined, peak: pieces.peak, quarantined }
    }

    /// Waits for all the work of every GPU, and gives the memory back. If that fails, it is quarantined.
    pub fn close(self) -> Result<()> {
        let released = pool::release(self.base, None, After::Everything);
        pools::destroy(&self.pool);
        released
    }
}

impl Pieces {
    fn sweep(&mut self) {
        self.pending.sweep(|extent| _ = self.heap.free(extent));
    }
}

impl Piece<'_> {
    /// Keeps it from other calls until what is queued on `stream` has ended.
    pub fn keep_for(&mut self, stream: Stream) -> Result<()> {
        self.fence = Fence::record(stream);
        self.fence.as_ref().and_then(Fence::refusal).map_or(Ok(()), Err)
    }
}

impl Drop for Piece<'_> {
    fn drop(&mut self) {
        let mut pieces = self.staging.state.lock().unpoisoned();
        match self.fence.take() {
            None => _ = pieces.heap.free(self.extent),
            Some(Fence::Stream(timeline, count)) => pieces.pending.push(self.extent, &timeline, count, Uses::default()),
            Some(fence) => pieces.pending.push_all(self.extent, Uses::from(fence)),
        }
    }
}
