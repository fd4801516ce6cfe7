//! Things that wait for their uses to end, in a queue for each timeline.

use super::{Fence, State, Timeline, Uses};
use crate::base::error::Error;
use crate::driver::code;
use std::collections::VecDeque;
use std::sync::Arc;

/// An item of a [`ReclaimQueue`].
pub trait Reclaimable {
    fn bytes(&self) -> usize;
}

/// The sums of a [`ReclaimQueue`].
#[derive(Clone, Copy, Default)]
pub struct Totals {
    pub count: usize,
    /// What streams or graphs still use.
    pub pending_bytes: usize,
    /// The part of that which graphs use.
    pub graph_bytes: usize,
    pub quarantined_bytes: usize,
}

/// The timelines to ask the driver about while no lock is held.
#[must_use]
pub struct Poll(Vec<Arc<Timeline>>);

impl Poll {
    /// Whether [`Self::run`] would do nothing.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn run(&self) {
        let _ = self.0.iter().all(|timeline| timeline.poll());
    }
}

impl<T: Reclaimable> ReclaimQueue<T> {
    /// Chooses up to `limit` timelines. Successive polls take them in turn.
    pub fn start_poll(&mut self, limit: usize) -> Poll {
        let count = limit.min(self.queues.len());
        let poll = Poll(self.queues[..count].iter().map(|(timeline, _)| timeline.clone()).collect());
        self.queues.rotate_left(count);
        poll
    }

    /// Hands the items whose uses have ended to `done`. Returns the poll that has to follow, if an item has moved on to
    /// another timeline.
    pub fn finish_poll(&mut self, poll: Poll, done: impl FnMut(T)) -> Option<Poll> {
        drop(poll);
        self.sweep(done).then(|| self.start_poll(usize::MAX))
    }

    pub fn totals(&self) -> Totals {
        let mut totals = Totals::default();
        for (item, state) in self.states() {
            totals.count += 1;
            match state {
                State::Unknown => totals.quarantined_bytes += item.bytes(),
                _ => totals.pending_bytes += item.bytes(),
            }
            totals.graph_bytes += if state == State::InGraph { item.bytes() } else { 0 };
        }
        totals
    }
}

struct Entry<T> {
    count: u64,
    item: T,
    /// What it waits for after this timeline.
    rest: Uses,
}

pub struct ReclaimQueue<T> {
    /// Each is in order of `count`, and none is empty.
    queues: Vec<(Arc<Timeline>, VecDeque<Entry<T>>)>,
    /// What waits for no stream: for a graph, or in quarantine.
    others: Vec<(T, Uses)>,
    /// An emptied queue, kept so that a steady flow allocates nothing.
    spare: VecDeque<Entry<T>>,
}

impl<T> Default for ReclaimQueue<T> {
    fn default() -> Self {
        Self { queues: Vec::new(), others: Vec::new(), spare: VecDeque::new() }
    }
}

impl<T> ReclaimQueue<T> {
    pub fn is_empty(&self) -> bool {
        self.queues.is_empty() && self.others.is_empty()
    }

    /// Adds an item that waits for event number `count` of `timeline`, and then for `rest`.
    #[inline(always)]
    pub fn push(&mut self, item: T, timeline: &Arc<Timeline>, count: u64, rest: Uses) {
        let place = self.queues.iter().position(|(known, _)| Arc::ptr_eq(known, timeline)).unwrap_or_else(|| {
            self.queues.push((timeline.clone(), std::mem::take(&mut self.spare)));
            self.queues.len() - 1
        });
        let queue = &mut self.queues[place].1;
        if queue.back().is_some_and(|last| last.count > count) {
            return queue.insert(queue.partition_point(|it| it.count <= count), Entry { count, item, rest });
        }
        queue.push_back(Entry { count, item, rest });
    }

    pub fn push_all(&mut self, item: T, mut uses: Uses) {
        let busy = uses.0.iter().position(|fence| matches!(fence, Fence::Stream(..)) && fence.state() != State::Done);
        match busy.map(|place| uses.0.swap_remove(place)) {
            Some(Fence::Stream(timeline, count)) => self.push(item, &timeline, count, uses),
            _ => self.others.push((item, uses)),
        }
    }

    pub fn timeline_count(&self) -> usize {
        self.queues.len()
    }

    /// The timelines to poll, with no lock held, before a [`Self::sweep`].
    pub fn timelines(&self) -> Vec<Arc<Timeline>> {
        self.queues.iter().map(|(timeline, _)| timeline.clone()).collect()
    }

    /// Hands over what is known to be done. Gives whether an item moved on to a timeline that may not have been polled.
    pub fn sweep(&mut self, mut done: impl FnMut(T)) -> bool {
        let mut moving = Vec::new();
        self.queues.retain_mut(|(timeline, queue)| {
            let passed = queue.partition_point(|entry| timeline.state(entry.count) == State::Done);
            for Entry { item, rest, .. } in queue.drain(..passed) {
                if rest.state() == State::Done { done(item) } else { moving.push((item, rest)) }
            }
            let waiting = !queue.is_empty();
            if !waiting && queue.capacity() <= 256 {
                self.spare = std::mem::take(queue);
            }
            waiting
        });
        let moved = !moving.is_empty();
        moving.into_iter().for_each(|(item, rest)| self.push_all(item, rest));
        self.others.extract_if(.., |(_, uses)| uses.state() == State::Done).for_each(|(item, _)| done(item));
        moved
    }

    /// Moves everything here from `other`.
    pub fn append(&mut self, other: &mut Self) {
        for (timeline, queue) in other.queues.drain(..) {
            queue.into_iter().for_each(|it| self.push(it.item, &timeline, it.count, it.rest));
        }
        self.others.append(&mut other.others);
    }

    /// Why a stream can no longer be followed, or the fault of the GPU that lost a use.
    pub fn fault(&self) -> Option<Error> {
        let sticky = |uses: &Uses| uses.failure().filter(|error| code::is_sticky(error.cuda_code()));
        let failing = |(timeline, queue): &(Arc<Timeline>, VecDeque<Entry<T>>)| {
            queue.back().filter(|last| timeline.state(last.count) == State::Unknown).and_then(|_| timeline.failure())
        };
        self.queues.iter().find_map(failing).or_else(|| self.others.iter().find_map(|(_, uses)| sticky(uses)))
    }

    /// Every item, with the worst state of its uses.
    pub fn states(&self) -> impl Iterator<Item = (&T, State)> {
        let queued = self.queues.iter().flat_map(|(timeline, queue)| {
            queue.iter().map(|entry| (&entry.item, timeline.state(entry.count).max(entry.rest.state())))
        });
        queued.chain(self.others.iter().map(|(item, uses)| (item, uses.state())))
    }
}
