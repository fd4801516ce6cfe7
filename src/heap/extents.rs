//! The heap: extents, their neighbours in a span, and the free lists.

use super::bins::{self, Bins, NONE};
use super::class::align_up;
use super::gaps::{Gap, Need, Plan};
use super::largest::{Crowding, Largest};
use std::collections::{BTreeSet, TryReserveError};
use std::num::NonZeroUsize;
use std::ops::Range;

/// How many extents of a bin are compared. More gives a closer fit and a slower search.
const CANDIDATES: usize = 8;

/// Requests from this length take the lowest extent that is up to 1.5 times as long as the best fit. That keeps the top
/// of a growing span free for the largest requests, and holds several percent less memory than best fit alone.
const PACK_FROM: usize = 16 << 10;

/// More nodes than one acquire can add.
const NODES_AHEAD: usize = 32;

/// Identifies an extent until it is freed, vacated or removed.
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

/// The extents of a [`Plan`], taken while memory is put behind its gap.
pub struct Claim {
    gap: Extent,
    /// The free extents beside the gap that the planned block will reach into.
    neighbours: [Option<Extent>; 2],
    exclusive: bool,
}

impl Claim {
    pub fn is_exclusive(&self) -> bool {
        self.exclusive
    }

    pub fn gap(&self) -> Extent {
        self.gap
    }

    pub fn neighbours(&self) -> impl Iterator<Item = Extent> {
        self.neighbours.into_iter().flatten()
    }
}

#[derive(Default)]
pub struct Heap {
    nodes: Vec<Node>,
    spare_nodes: Vec<u32>,
    bins: Bins,
    gaps: BTreeSet<u32>,
    free_bytes: usize,
    free_extents: usize,
    largest: Largest,
    /// The length of the slots that `free_slots` counts, if any.
    slot_len: Option<NonZeroUsize>,
    free_slots: usize,
}

impl Heap {
    /// A heap that also counts how many blocks of `slot_len` its free extents could hold.
    pub fn with_slots(slot_len: usize) -> Self {
        Self { slot_len: NonZeroUsize::new(slot_len), ..Self::default() }
    }

    /// Counts blocks of `slot_len` from now on.
    pub fn set_slot_len(&mut self, slot_len: usize) {
        self.slot_len = NonZeroUsize::new(slot_len);
        self.free_slots = self.free_extents(slot_len).map(|Extent(id)| self.node(id).len / slot_len).sum();
    }

    /// The length of the blocks that [`Self::free_slots`] counts, or 0.
    #[inline]
    pub fn slot_len(&self) -> usize {
        self.slot_len.map_or(0, NonZeroUsize::get)
    }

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

    /// Takes `part` of a free extent or a gap. What is left below `part` keeps the old id.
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

    /// Frees a taken extent. Returns the length of the free extent that it became part of.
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

    pub fn free_slots(&self) -> usize {
        self.free_slots
    }

    /// The length of the longest free extent. Its cost does not depend on how many there are.
    pub fn largest_free(&self) -> usize {
        let Some(bin) = self.bins.last_occupied() else { return 0 };
        self.largest.in_last_bin(bin, self.members(bin).map(|id| self.node(id).len))
    }

    /// The cheapest way to meet `need` with a multiple of `granule`, and the lowest one among equals. A way that starts
    /// at `preferred` comes before all others.
    pub fn plan(&self, need: Need, granule: usize, preferred: Option<usize>) -> Option<Plan> {
        let free_len = |id| if self.is(id, State::Free) { self.node(id).len } else { 0 };
        let plans = self.gaps.iter().filter_map(|&id| {
            let Node { left, right, .. } = *self.node(id);
            let gap =
                Gap { id, range: self.range(Extent(id)), free_below: free_len(left), free_above: free_len(right) };
            gap.plan(need, granule)
        });
        plans.min_by_key(|plan| (Some(plan.start) != preferred, plan.len, plan.start))
    }

    /// Takes the extents of a plan. The heap has not changed since the plan was made.
    pub fn claim(&mut self, plan: Plan) -> Claim {
        let Node { left, right, .. } = *self.node(plan.gap);
        let neighbours = [plan.uses_below.then_some(Extent(left)), plan.uses_above.then_some(Extent(right))];
        for Extent(id) in neighbours.into_iter().flatten() {
            self.unlist(id);
        }
        let gap = self.take_part(Extent(plan.gap), plan.start..plan.start + plan.len);
        Claim { gap, neighbours, exclusive: plan.exclusive }
    }

    /// Frees a claim's neighbours early, so that other requests can use them.
    pub fn free_neighbours(&mut self, claim: &mut Claim) {
        for neighbour in std::mem::take(&mut claim.neighbours).into_iter().flatten() {
            self.free(neighbour);
        }
    }

    /// Ends a claim. Its gap becomes free if it was `filled`, and a gap again if not.
    pub fn end_claim(&mut self, mut claim: Claim, filled: bool) {
        self.merge_as(claim.gap, if filled { State::Free } else { State::Gap });
        self.free_neighbours(&mut claim);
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

    /// Every taken extent. Recycled nodes also look taken, so the caller has to check each.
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

    /// Cuts a taken node in two at `at`, and returns the right one.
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
        self.free_slots += self.slot_len.map_or(0, |slot| len / slot);
        if self.largest.add(bin, len) == Crowding::Began {
            let lens: Vec<_> = self.members(bin).map(|id| self.node(id).len).collect();
            self.largest.index(lens);
        }
    }

    /// Undoes [`Self::list`].
    fn unlist(&mut self, id: u32) {
        let Node { len, state, previous, next, .. } = *self.node(id);
        self.node_mut(id).state = State::Taken;
        if state == State::Gap {
            self.gaps.remove(&id);
            return;
        }
        let bin = bins::of(len);
        match previous {
            NONE => self.bins.set_head(bin, next),
            _ => self.node_mut(previous).next = next,
        }
        if next != NONE {
            self.node_mut(next).previous = previous;
        }
        self.free_bytes -= len;
        self.free_extents -= 1;
        self.free_slots -= self.slot_len.map_or(0, |slot| len / slot);
        self.largest.remove(bin, len, previous == NONE && next == NONE);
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
