//! The uses of one block, registration or device buffer, and waiting for them.

use super::deadline::Deadline;
use super::fence::Fence;
use super::poll::Poll;
use super::state::State;
use crate::base::error::{Result, ensure, error};
use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

/// A list shorter than this is pruned whenever it grows, and is not polled.
const SHORT_LIST: usize = 16;
/// How many fences of a longer list are polled for each one that is added. At two, a pass ends before the list doubles.
const POLLED_PER_ADD: usize = 2;
/// [`Uses::poll`] stops after this many busy streams.
const MAX_BUSY_STREAMS: usize = 4;
/// How long to wait for a graph's user object, which the driver destroys a little later than the graph.
const GRAPH_GRACE: Duration = Duration::from_millis(250);

#[derive(Clone, Default)]
pub struct Uses {
    /// Sorted by key, with one fence for each key.
    fences: Vec<Fence>,
    /// How far the current pass of polls has come. Finished uses are removed at the end of each pass.
    cursor: usize,
}

impl From<Fence> for Uses {
    fn from(fence: Fence) -> Self {
        Self { fences: vec![fence], cursor: 0 }
    }
}

impl Uses {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.fences.is_empty()
    }

    pub(super) fn fences(&self) -> &[Fence] {
        &self.fences
    }

    /// Returns whether a layout holds the memory, and so may add uses at any time.
    pub fn has_open_hold(&self) -> bool {
        self.fences.iter().any(|fence| matches!(fence, Fence::Hold(hold) if hold.is_open()))
    }

    /// Returns these uses, with each hold replaced by the uses that it has so far.
    fn without_holds(&self) -> Cow<'_, Self> {
        if !self.fences.iter().any(|fence| matches!(fence, Fence::Hold(_))) {
            return Cow::Borrowed(self);
        }
        let mut uses = Self::default();
        for fence in &self.fences {
            match fence {
                Fence::Hold(hold) => uses.add_all(hold.fences()),
                _ => uses.add(fence.clone()),
            }
        }
        Cow::Owned(uses)
    }

    pub(super) fn add_all(&mut self, fences: Vec<Fence>) {
        fences.into_iter().for_each(|fence| self.add(fence));
    }

    /// Adds a use, or extends the one on the same timeline.
    pub fn add(&mut self, fence: Fence) {
        if !self.merge(&fence) {
            self.insert(fence);
        }
    }

    /// Like [`Self::add`], for memory that may stay in use for long. The caller runs the poll once it holds no lock,
    /// which keeps the list in proportion to the unfinished uses. The poll has at most two timelines.
    #[inline]
    pub fn add_and_start_poll(&mut self, fence: &Fence) -> Poll {
        // A block that is copied again and again on one stream needs no search.
        if let ([Fence::Stream(timeline, count)], Fence::Stream(new_timeline, new_count)) =
            (&mut self.fences[..], fence)
            && Arc::ptr_eq(timeline, new_timeline)
        {
            *count = (*count).max(*new_count);
            return Poll::default();
        }
        self.add_among_others(fence)
    }

    fn add_among_others(&mut self, fence: &Fence) -> Poll {
        if self.merge(fence) {
            return Poll::default();
        }
        self.insert(fence.clone());
        if self.fences.len() < SHORT_LIST {
            return Poll::default();
        }
        let due = self.fences.iter().skip(self.cursor).take(POLLED_PER_ADD);
        self.cursor += POLLED_PER_ADD;
        Poll::new(due.filter_map(Fence::unfinished_timeline).cloned().collect(), 0)
    }

    /// Folds `fence` into the one with the same key. Returns false if there is none.
    fn merge(&mut self, fence: &Fence) -> bool {
        let Ok(index) = self.fences.binary_search_by_key(&fence.key(), Fence::key) else { return false };
        if let (Fence::Stream(_, count), Fence::Stream(_, new_count)) = (&mut self.fences[index], fence) {
            *count = (*count).max(*new_count);
        }
        true
    }

    fn insert(&mut self, fence: Fence) {
        if self.fences.len() < SHORT_LIST || self.cursor >= self.fences.len() {
            self.fences.retain(|old| old.state() != State::Done);
            self.cursor = 0;
        }
        let key = fence.key();
        let index = self.fences.partition_point(|old| old.key() < key);
        self.fences.insert(index, fence);
    }

    /// Removes and returns the worst unfinished use: a lost one before a graph, and a graph before a stream. Finished
    /// uses that it meets are dropped, and a closed hold is replaced by its uses.
    #[inline]
    pub(super) fn pop_unfinished(&mut self) -> Option<Fence> {
        while let Some(fence) = self.fences.pop() {
            match fence {
                Fence::Hold(hold) if !hold.is_open() => self.add_all(hold.fences()),
                _ if fence.state() != State::Done => return Some(fence),
                _ => {}
            }
        }
        None
    }

    /// Returns the worst state of any use.
    pub fn state(&self) -> State {
        self.fences.iter().map(Fence::state).max().unwrap_or(State::Done)
    }

    /// Asks the driver whether all uses have ended. A few busy streams settle that, so the rest are not queried.
    /// Returns false in a stream callback, where the driver may not be called.
    pub fn poll(&self) -> bool {
        let mut busy = 0;
        for fence in &self.fences {
            if !fence.poll() {
                return false;
            }
            busy += usize::from(fence.state() == State::Busy);
            if busy == MAX_BUSY_STREAMS {
                break;
            }
        }
        true
    }

    /// Keeps only the uses by graphs and holds, which are all that a drain of the GPUs does not end.
    pub fn keep_graphs(&mut self) {
        self.fences.retain(|fence| matches!(fence, Fence::Graph(_) | Fence::Hold(_) | Fence::Lost(None, _)));
    }

    /// Sleeps until all uses have ended. Fails as soon as one is found that cannot be tracked. Of a hold, only the uses
    /// so far are waited for.
    pub fn wait(&self, deadline: Deadline) -> Result<()> {
        self.without_holds().wait_for_fences(deadline)
    }

    fn wait_for_fences(&self, deadline: Deadline) -> Result<()> {
        loop {
            ensure!(self.poll(), Unsupported, "a stream callback cannot query the GPU; wait on another thread");
            let state = self.state();
            if state == State::Done {
                return Ok(());
            }
            if let Some(error) = self.fences.iter().find_map(Fence::failure) {
                return Err(error.during("a use by the GPU cannot be followed"));
            }
            match deadline.next_sleep() {
                Some(sleep) => {
                    std::thread::sleep(sleep);
                    // A call that sleeps anyway queries every stream, so that it notices a fault on any.
                    if self.fences.len() > MAX_BUSY_STREAMS {
                        self.fences.iter().for_each(|fence| _ = fence.poll());
                    }
                }
                None if state == State::InGraph => {
                    return Err(error!(Timeout, "a CUDA graph uses it; destroy the graph and its executables first"));
                }
                None => {
                    return Err(error!(Timeout, "the GPU still uses it after {:?}; wait longer", deadline.allowed()));
                }
            }
        }
    }

    /// Sleeps for as long as the streams take. A graph might never be destroyed, so a live one makes it time out.
    pub fn wait_without_deadline(&self) -> Result<()> {
        let all = self.without_holds();
        let mut streams = Self::clone(&all);
        streams.fences.retain(|fence| !matches!(fence, Fence::Graph(_)));
        streams.wait(Deadline::after(Duration::MAX))?;
        all.wait(Deadline::after(GRAPH_GRACE))
    }
}
