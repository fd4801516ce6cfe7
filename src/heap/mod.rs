//! Splits and merges ranges of numbers by two-level segregated fit. It knows no memory and no driver.
//!
//! A heap holds *spans*, which never merge with each other. A span is cut into *extents*, each of them free, taken, or
//! a gap: addresses with no memory behind them, into which the span can grow.

#![forbid(unsafe_code)]

mod bins;
pub mod class;
mod gaps;
#[cfg(test)]
mod tests;

use bins::{Bins, NONE};
pub use gaps::{Need, Plan};
use std::collections::{BTreeSet, TryReserveError};
use std::ops::Range;

/// How many extents of a bin are compared. More gives a closer fit and a slower search.
const CANDIDATES: usize = 8;

/// From this length, the lowest fit that is at most half as long again as the closest one wins. That keeps the top of a
/// growing span clear for the largest requests, and holds several percent less than the closest fit alone.
const PACK_FROM: usize = 16 << 10;

const NODES_AHEAD: usize = 32;

/// Names an extent until it is freed, vacated or removed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent(pub u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Free,
    Taken,
    Gap,
}

#[derive(Clone, Copy)]
struct Node {
    start: usize,
    len: usize,
    state: State,
    /// The neighbours in the span.
    left: u32,
    right: u32,
    /// The neighbours in the bin, while free.
    previous: u32,
    next: u32,
}

#[derive(Default)]
pub struct Heap {
    nodes: Vec<Node>,
    spare_nodes: Vec<u32>,
    bins: Bins,
    gaps: BTreeSet<u32>,
    free_bytes: usize,
    free_extents: usize,
}

impl Heap {
    /// Adds a span as one taken extent, for the caller to free or vacate.
    pub fn add_span(&mut self, range: Range<usize>) -> Extent {
        Extent(self.new_node(range, NONE, NONE))
    }

    /// Forgets a taken extent that is a whole span.
    pub fn remove_span(&mut self, Extent(id): Extent) {
        debug_assert!(self.node(id).left == NONE && self.node(id).right == NONE);
        self.recycle(id);
    }

    /// Makes room for the extents that the next few calls may add.
    #[inline]
    pub fn try_reserve(&mut self) -> Result<(), TryReserveError> {
        self.nodes.try_reserve(NODES_AHEAD)
    }

    pub fn range(&self, Extent(id): Extent) -> Range<usize> {
        let node = self.node(id);
        node.start..node.start + node.len
    }

    /// Takes `len` bytes from a close fit. It fails only if no free extent can hold them.
    pub fn take(&mut self, len: usize, alignment: usize) -> Option<Extent> {
        self.take_where(len, alignment, |_| true)
    }

    /// The same, from a free extent whose range is `allowed`.
    pub fn take_where(
        &mut self,
        len: usize,
        alignment: usize,
        allowed: impl Fn(Range<usize>) -> bool,
    ) -> Option<Extent> {
        let find = |candidates| self.find(len, alignment, candidates, &allowed);
        let id = find(CANDIDATES).or_else(|| find(usize::MAX))?;
        let start = align_up(self.node(id).start, alignment);
        Some(self.take_part(Extent(id), start..start + len))
    }

    /// Takes `part` of a free extent or a gap. What is left below `part` keeps the old name.
    pub fn take_part(&mut self, Extent(mut id): Extent, part: Range<usize>) -> Extent {
        let (state, whole) = (self.node(id).state, self.range(Extent(id)));
        debug_assert!(state != State::Taken && whole.start <= part.start && part.end <= whole.end);
        self.unlist(id);
        if whole.start < part.start {
            let left = id;
            id = self.split(left, part.start);
            self.list(left, state);
        }
        if part.end < whole.end {
            let rest = self.split(id, part.end);
            self.list(rest, state);
        }
        Extent(id)
    }

    /// Frees a taken extent. Gives the length of the free extent that it became part of.
    pub fn free(&mut self, extent: Extent) -> usize {
        self.merge_as(extent, State::Free)
    }

    /// Turns a taken extent into a gap.
    pub fn vacate(&mut self, extent: Extent) {
        self.merge_as(extent, State::Gap);
    }

    pub fn free_bytes(&self) -> usize {
        self.free_bytes
    }

    pub fn free_extent_count(&self) -> usize {
        self.free_extents
    }

    pub fn largest_free(&self) -> usize {
        let last = self.bins.last_occupied().into_iter().flat_map(|bin| self.members(bin));
        last.map(|id| self.node(id).len).max().unwrap_or(0)
    }

    /// The free extents of at least `len` bytes.
    pub fn free_extents(&self, len: usize) -> impl Iterator<Item = Extent> {
        let ids = self.bins.occupied_from(bins::of(len)).flat_map(|bin| self.members(bin));
        ids.filter(move |&id| self.node(id).len >= len).map(Extent)
    }

    /// The length of the longest free extent that is shorter than `len`, if that is at least half as long.
    pub fn near_miss(&self, len: usize) -> Option<usize> {
        self.free_extents(len / 2).map(|Extent(id)| self.node(id).len).filter(|&free| free < len).max()
    }

    /// Every taken extent, among names that are out of use.
    pub fn maybe_taken(&self) -> impl Iterator<Item = Extent> {
        (0..self.nodes.len() as u32).filter(|&id| self.is(id, State::Taken)).map(Extent)
    }

    fn find(
        &self,
        len: usize,
        alignment: usize,
        candidates: usize,
        allowed: impl Fn(Range<usize>) -> bool,
    ) -> Option<u32> {
        let fits = |&id: &u32| {
            let node = self.node(id);
            align_up(node.start, alignment) + len <= node.start + node.len && allowed(node.start..node.start + node.len)
        };
        let fitting = |bin| self.members(bin).take(candidates).filter(fits);
        let mut bins = self.bins.occupied_from(bins::of(len));
        let closest = bins.find_map(|bin| fitting(bin).min_by_key(|&id| self.node(id).start))?;
        if len < PACK_FROM || self.gaps.is_empty() {
            return Some(closest);
        }
        let roomiest = bins::of(self.node(closest).len / 2 * 3);
        bins.take_while(|&bin| bin <= roomiest).flat_map(fitting).chain([closest]).min_by_key(|&id| self.node(id).start)
    }

    fn members(&self, bin: usize) -> impl Iterator<Item = u32> {
        let present = |id| (id != NONE).then_some(id);
        std::iter::successors(present(self.bins.head(bin)), move |&id| present(self.node(id).next))
    }

    fn merge_as(&mut self, Extent(mut id): Extent, state: State) -> usize {
        debug_assert_eq!(self.node(id).state, State::Taken);
        let Node { left, right, .. } = *self.node(id);
        if self.is(right, state) {
            self.unlist(right);
            self.absorb_right(id);
        }
        if self.is(left, state) {
            self.unlist(left);
            self.absorb_right(left);
            id = left;
        }
        self.list(id, state);
        self.node(id).len
    }

    fn is(&self, id: u32, state: State) -> bool {
        id != NONE && self.node(id).state == state
    }

    /// Cuts a taken node in two at `at`, and gives the right one.
    fn split(&mut self, id: u32, at: usize) -> u32 {
        let Node { start, len, right, .. } = *self.node(id);
        let new = self.new_node(at..start + len, id, right);
        let node = self.node_mut(id);
        (node.len, node.right) = (at - start, new);
        if right != NONE {
            self.node_mut(right).left = new;
        }
        new
    }

    fn absorb_right(&mut self, id: u32) {
        let gone = self.node(id).right;
        let Node { len, right, .. } = *self.node(gone);
        let node = self.node_mut(id);
        (node.len, node.right) = (node.len + len, right);
        if right != NONE {
            self.node_mut(right).left = id;
        }
        self.recycle(gone);
    }

    /// Freeing must not fail, so a node for which the list has no room is never used again.
    fn recycle(&mut self, id: u32) {
        if self.spare_nodes.try_reserve(1).is_ok() {
            self.spare_nodes.push(id);
        }
    }

    /// Makes a taken node free or a gap, and findable as such.
    fn list(&mut self, id: u32, state: State) {
        self.node_mut(id).state = state;
        if state == State::Gap {
            self.gaps.insert(id);
            return;
        }
        let len = self.node(id).len;
        let bin = bins::of(len);
        let head = self.bins.head(bin);
        let node = self.node_mut(id);
        (node.previous, node.next) = (NONE, head);
        if head != NONE {
            self.node_mut(head).previous = id;
        }
        self.bins.set_head(bin, id);
        self.free_bytes += len;
        self.free_extents += 1;
    }

    /// Undoes [`Self::list`].
    fn unlist(&mut self, id: u32) {
        let Node { len, state, previous, next, .. } = *self.node(id);
        self.node_mut(id).state = State::Taken;
        if state == State::Gap {
            self.gaps.remove(&id);
            return;
        }
        match previous {
            NONE => self.bins.set_head(bins::of(len), next),
            _ => self.node_mut(previous).next = next,
        }
        if next != NONE {
            self.node_mut(next).previous = previous;
        }
        self.free_bytes -= len;
        self.free_extents -= 1;
    }

    fn new_node(&mut self, range: Range<usize>, left: u32, right: u32) -> u32 {
        let node =
            Node { start: range.start, len: range.len(), state: State::Taken, left, right, previous: NONE, next: NONE };
        if let Some(id) = self.spare_nodes.pop() {
            *self.node_mut(id) = node;
            return id;
        }
        self.nodes.push(node);
        u32::try_from(self.nodes.len()).expect("a heap has fewer than 2^32 extents") - 1
    }

    fn node(&self, id: u32) -> &Node {
        &self.nodes[id as usize]
    }

    fn node_mut(&mut self, id: u32) -> &mut Node {
        &mut self.nodes[id as usize]
    }
}

/// Rounds up to a power of two, without the division of `next_multiple_of`.
fn align_up(address: usize, alignment: usize) -> usize {
    (address + alignment - 1) & !(alignment - 1)
}
