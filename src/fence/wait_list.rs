//! The items of a reclaim queue that wait for one timeline, one graph or one group of lost uses.

use super::fence::Fence;
use super::state::State;
use super::uses::Uses;
use std::cmp::Ordering;
use std::collections::{BinaryHeap, VecDeque};

/// An item of a [`ReclaimQueue`](super::ReclaimQueue).
pub trait Reclaimable {
    /// Returns the item's size, which must not change while it is queued.
    fn bytes(&self) -> usize;
}

pub struct Entry<T> {
    pub item: T,
    /// The number of the event that it waits for, or 0 if the list is not a timeline's.
    pub count: u64,
    /// What it waits for next. Nearly all items have one use, and the box keeps their entries short.
    pub rest: Option<Box<Uses>>,
}

pub struct WaitList<T> {
    /// The fence that ends last, and so covers every entry.
    fence: Fence,
    /// The entries that arrived in order of `count`, as nearly all do.
    in_order: VecDeque<Entry<T>>,
    /// The other entries, with the lowest `count` on top.
    out_of_order: BinaryHeap<Entry<T>>,
    bytes: usize,
}

impl<T: Reclaimable> WaitList<T> {
    /// `storage` must be empty. Its capacity is reused.
    pub fn new(fence: Fence, storage: VecDeque<Entry<T>>) -> Self {
        Self { fence, in_order: storage, out_of_order: BinaryHeap::new(), bytes: 0 }
    }

    /// Returns the storage of an empty list, for [`Self::new`].
    pub fn take_storage(&mut self) -> VecDeque<Entry<T>> {
        std::mem::take(&mut self.in_order)
    }

    pub fn fence(&self) -> &Fence {
        &self.fence
    }

    pub fn len(&self) -> usize {
        self.in_order.len() + self.out_of_order.len()
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn items(&self) -> impl Iterator<Item = &T> {
        self.in_order.iter().chain(&self.out_of_order).map(|entry| &entry.item)
    }

    #[inline(always)]
    pub fn push(&mut self, entry: Entry<T>) {
        self.bytes += entry.item.bytes();
        if let Fence::Stream(_, newest) = &mut self.fence {
            if entry.count < *newest {
                return self.push_out_of_order(entry);
            }
            *newest = entry.count;
        }
        self.in_order.push_back(entry);
    }

    #[inline(never)]
    fn push_out_of_order(&mut self, entry: Entry<T>) {
        self.out_of_order.push(entry);
    }

    /// Adds the entries of another list with the same key. Only those of the shorter list are moved.
    pub fn merge(&mut self, mut other: Self) {
        if other.len() > self.len() {
            std::mem::swap(self, &mut other);
        }
        for entry in other.in_order.into_iter().chain(other.out_of_order) {
            self.push(entry);
        }
    }

    /// Removes the entries whose wait here has ended, and passes each to `ended`.
    #[inline]
    pub fn sweep(&mut self, mut ended: impl FnMut(Entry<T>)) {
        let has_ended = |entry: &Entry<T>| match &self.fence {
            Fence::Stream(timeline, _) => timeline.state(entry.count) == State::Done,
            Fence::Hold(hold) => !hold.is_open(),
            fence => fence.state() == State::Done,
        };
        loop {
            let next = if self.in_order.front().is_some_and(has_ended) {
                self.in_order.pop_front()
            } else if self.out_of_order.peek().is_some_and(has_ended) {
                self.out_of_order.pop()
            } else {
                None
            };
            let Some(mut entry) = next else { return };
            if let Fence::Hold(hold) = &self.fence {
                entry.rest.get_or_insert_default().add_all(hold.fences());
            }
            self.bytes -= entry.item.bytes();
            ended(entry);
        }
    }
}

/// Reversed, because `BinaryHeap` puts the greatest entry on top.
impl<T> Ord for Entry<T> {
    fn cmp(&self, other: &Self) -> Ordering {
        other.count.cmp(&self.count)
    }
}

impl<T> PartialOrd for Entry<T> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl<T> PartialEq for Entry<T> {
    fn eq(&self, other: &Self) -> bool {
        self.count == other.count
    }
}

impl<T> Eq for Entry<T> {}
