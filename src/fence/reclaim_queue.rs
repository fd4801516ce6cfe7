//! Released items that wait until the GPU has finished with them.
//!
//! Thread caches, pools, staging memory and device buffers all reclaim in the same three steps:
//!
//! 1. Under the owner's lock, [`ReclaimQueue::start_poll`] chooses some timelines.
//! 2. Without the lock, [`Poll::run`] queries the driver.
//! 3. Under the lock, [`ReclaimQueue::finish_poll`] hands over the items that are done.
//!
//! An item is in one wait list at a time. It waits for its worst use first (a lost one, then graphs, then streams), and
//! moves to another list when that use ends. So the list alone says how to count the item in the statistics.

use super::fence::{Fence, Key};
use super::poll::Poll;
use super::state::State;
use super::timeline::Timeline;
use super::uses::Uses;
use super::wait_list::{Entry, Reclaimable, WaitList};
use super::wait_lists::WaitLists;
use crate::base::error::Error;
use crate::driver::Failure;
use std::sync::Arc;

pub struct ReclaimQueue<T> {
    timelines: WaitLists<T>,
    graphs: WaitLists<T>,
    lost: WaitLists<T>,
    /// Items that had no unfinished use when they were pushed. The next poll hands them over.
    ready: Vec<T>,
    ready_bytes: usize,
}

/// The sums over a [`ReclaimQueue`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Totals {
    pub count: usize,
    /// The bytes that wait for streams or graphs.
    pub pending_bytes: usize,
    /// The part of `pending_bytes` that waits for graphs.
    pub graph_bytes: usize,
    pub quarantined_bytes: usize,
}

impl Totals {
    pub fn add(&mut self, bytes: usize, state: State) {
        self.count += 1;
        if state == State::Unknown {
            self.quarantined_bytes += bytes
        } else {
            self.pending_bytes += bytes
        }
        if state == State::InGraph {
            self.graph_bytes += bytes
        }
    }
}

impl<T> Default for ReclaimQueue<T> {
    fn default() -> Self {
        Self {
            timelines: WaitLists::default(),
            graphs: WaitLists::default(),
            lost: WaitLists::default(),
            ready: Vec::new(),
            ready_bytes: 0,
        }
    }
}

impl<T: Reclaimable> ReclaimQueue<T> {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.timelines.len() + self.graphs.len() + self.lost.len() + self.ready.len() == 0
    }

    /// Returns the number of timelines that items are waiting for.
    #[inline]
    pub fn timeline_count(&self) -> usize {
        self.timelines.len()
    }

    /// Adds an item that waits for event number `count` of `timeline`.
    #[inline(always)]
    pub fn push(&mut self, item: T, timeline: &Arc<Timeline>, count: u64) {
        let entry = Entry { item, count, rest: None };
        self.timelines.push(timeline.id(), entry, || Fence::Stream(timeline.clone(), count));
    }

    /// Adds an item that waits for one use.
    pub fn push_after(&mut self, item: T, fence: Fence) {
        self.enqueue(item, fence, Uses::default());
    }

    /// Adds an item that waits for all of `uses`.
    pub fn push_all(&mut self, item: T, mut uses: Uses) {
        match uses.pop_unfinished() {
            Some(fence) => self.enqueue(item, fence, uses),
            None => {
                self.ready_bytes += item.bytes();
                self.ready.push(item);
            }
        }
    }

    fn enqueue(&mut self, item: T, fence: Fence, rest: Uses) {
        let count = if let Fence::Stream(_, count) = fence { count } else { 0 };
        let (lists, id) = match fence.key() {
            Key::Timeline(id) => (&mut self.timelines, id),
            Key::Graph(id) => (&mut self.graphs, id),
            Key::Lost(id) => (&mut self.lost, id),
        };
        let rest = (!rest.is_empty()).then(|| Box::new(rest));
        lists.push(id, Entry { item, count, rest }, || fence);
    }

    /// Moves all items here from `other`. A wait list moves as a whole, unless both queues have items in it.
    pub fn append(&mut self, other: &mut Self) {
        self.timelines.append(&mut other.timelines);
        self.graphs.append(&mut other.graphs);
        self.lost.append(&mut other.lost);
        self.ready.append(&mut other.ready);
        self.ready_bytes += std::mem::take(&mut other.ready_bytes);
    }

    /// Chooses up to `limit` timelines to query. Successive polls take the timelines in turn, and likewise check up to
    /// `limit` graphs and `limit` groups of lost uses. A limit of `usize::MAX` covers everything.
    pub fn start_poll(&mut self, limit: usize) -> Poll {
        let mut timelines = Vec::new();
        self.timelines.take_turns(limit, |_, list| {
            if let Fence::Stream(timeline, _) = list.fence() {
                timelines.push(timeline.clone());
            }
        });
        Poll::new(timelines, limit)
    }

    /// Passes the items whose uses have all ended to `done`. The queue may have changed in any way since the poll
    /// started, and the poll need not have been run.
    ///
    /// If items have moved on to other timelines, it returns a follow-up poll of those. All follow-ups together query
    /// no more timelines than the limit of the first poll.
    pub fn finish_poll(&mut self, poll: Poll, mut done: impl FnMut(T)) -> Option<Poll> {
        self.ready_bytes = 0;
        self.ready.drain(..).for_each(&mut done);

        let mut moving = Vec::new();
        let mut ended = |Entry { item, rest, .. }| match rest {
            None => done(item),
            Some(mut rest) => match rest.pop_unfinished() {
                Some(fence) => moving.push((item, fence, *rest)),
                None => done(item),
            },
        };
        let limit = poll.sweep_limit();
        if limit == usize::MAX {
            self.timelines.sweep_in_turn(limit, &mut ended);
        } else {
            for timeline in poll.timelines() {
                self.timelines.sweep(timeline.id(), &mut ended);
            }
        }
        self.graphs.sweep_in_turn(limit, &mut ended);
        self.lost.sweep_in_turn(limit, &mut ended);

        let mut next_timelines = Vec::new();
        for (item, fence, rest) in moving {
            if let Fence::Stream(timeline, _) = &fence {
                next_timelines.push(timeline.clone());
            }
            self.enqueue(item, fence, rest);
        }
        poll.follow_up(next_timelines)
    }

    /// Passes all items that are already known to be done to `done`. It makes no driver call, and does not allocate if
    /// each item has one use.
    pub fn take_done(&mut self, done: impl FnMut(T)) {
        self.finish_poll(Poll::new(Vec::new(), usize::MAX), done);
    }

    /// Returns the error of a timeline that can no longer be queried, or of a GPU fault that lost a use.
    pub fn fault(&self) -> Option<Error> {
        if let Some(error) = self.timelines.iter().find_map(|list| list.fence().failure()) {
            return Some(error);
        }
        self.lost.iter().filter_map(|list| list.fence().failure()).find(|error| Failure::GpuFault.caused(error))
    }

    /// Returns the sums. It visits each wait list, but no item.
    pub fn totals(&self) -> Totals {
        let mut totals = Totals { count: self.ready.len(), pending_bytes: self.ready_bytes, ..Totals::default() };
        for list in self.lists() {
            totals.count += list.len();
            match list.fence().state() {
                State::Done | State::Busy => totals.pending_bytes += list.bytes(),
                State::InGraph => {
                    totals.pending_bytes += list.bytes();
                    totals.graph_bytes += list.bytes();
                }
                State::Unknown => totals.quarantined_bytes += list.bytes(),
            }
        }
        totals
    }

    /// Returns every item, with the state under which [`Self::totals`] counts it. Only [`Self::finish_poll`] decides
    /// whether an item may be reused.
    pub fn states(&self) -> impl Iterator<Item = (&T, State)> {
        let waiting = self.lists().flat_map(|list| {
            let state = list.fence().state().max(State::Busy);
            list.items().map(move |item| (item, state))
        });
        waiting.chain(self.ready.iter().map(|item| (item, State::Done)))
    }

    fn lists(&self) -> impl Iterator<Item = &WaitList<T>> {
        self.timelines.iter().chain(self.graphs.iter()).chain(self.lost.iter())
    }
}
