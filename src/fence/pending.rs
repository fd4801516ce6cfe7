//! Things that wait for their uses to end, in a queue for each lane.

use super::{Fence, Lane, State, Uses};
use crate::cuda::code;
use crate::error::Error;
use std::collections::VecDeque;
use std::sync::Arc;

struct Entry<T> {
    count: u64,
    item: T,
    /// What it waits for after this lane.
    rest: Uses,
}

pub struct Pending<T> {
    /// Each is in order of `count`, and none is empty.
    queues: Vec<(Arc<Lane>, VecDeque<Entry<T>>)>,
    /// What waits for no stream: for a graph, or in quarantine.
    others: Vec<(T, Uses)>,
    /// An emptied queue, kept so that a steady flow allocates nothing.
    spare: VecDeque<Entry<T>>,
}

impl<T> Default for Pending<T> {
    fn default() -> Self {
        Self { queues: Vec::new(), others: Vec::new(), spare: VecDeque::new() }
    }
}

impl<T> Pending<T> {
    pub fn is_empty(&self) -> bool {
        self.queues.is_empty() && self.others.is_empty()
    }

    /// Adds an item that waits for event number `count` of `lane`, and then for `rest`.
    #[inline(always)]
    pub fn push(&mut self, item: T, lane: &Arc<Lane>, count: u64, rest: Uses) {
        let place = self.queues.iter().position(|(known, _)| Arc::ptr_eq(known, lane)).unwrap_or_else(|| {
            self.queues.push((lane.clone(), std::mem::take(&mut self.spare)));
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
            Some(Fence::Stream(lane, count)) => self.push(item, &lane, count, uses),
            _ => self.others.push((item, uses)),
        }
    }

    pub fn lane_count(&self) -> usize {
        self.queues.len()
    }

    /// The lanes to poll, with no lock held, before a [`Self::sweep`].
    pub fn lanes(&self) -> Vec<Arc<Lane>> {
        self.queues.iter().map(|(lane, _)| lane.clone()).collect()
    }

    /// Hands over what is known to be done. Gives whether an item moved on to a lane that may not have been polled.
    pub fn sweep(&mut self, mut done: impl FnMut(T)) -> bool {
        let mut moving = Vec::new();
        self.queues.retain_mut(|(lane, queue)| {
            let passed = queue.partition_point(|entry| lane.state(entry.count) == State::Done);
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
        for (lane, queue) in other.queues.drain(..) {
            queue.into_iter().for_each(|it| self.push(it.item, &lane, it.count, it.rest));
        }
        self.others.append(&mut other.others);
    }

    /// Why a stream can no longer be followed, or the fault of the GPU that lost a use.
    pub fn fault(&self) -> Option<Error> {
        let sticky = |uses: &Uses| uses.failure().filter(|error| code::is_sticky(error.cuda_code()));
        let failing = |(lane, queue): &(Arc<Lane>, VecDeque<Entry<T>>)| {
            queue.back().filter(|last| lane.state(last.count) == State::Unknown).and_then(|_| lane.failure())
        };
        self.queues.iter().find_map(failing).or_else(|| self.others.iter().find_map(|(_, uses)| sticky(uses)))
    }

    /// Every item, with the worst state of its uses.
    pub fn states(&self) -> impl Iterator<Item = (&T, State)> {
        let queued = self.queues.iter().flat_map(|(lane, queue)| {
            queue.iter().map(|entry| (&entry.item, lane.state(entry.count).max(entry.rest.state())))
        });
        queued.chain(self.others.iter().map(|(item, uses)| (item, uses.state())))
    }
}
