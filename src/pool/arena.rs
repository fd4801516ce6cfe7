//! An arena: one heap, and the regions behind it.

#![forbid(unsafe_code)]

use super::policy::shrink::{self, Quota};
use crate::block::ArenaId;
use crate::heap::{Claim, Extent, Heap, Plan};
use crate::region::{Backing, Region, Serves, Space};
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;

pub struct Arena {
    id: ArenaId,
    heap: Heap,
    /// By start.
    regions: BTreeMap<usize, Region>,
    /// The regions that do not serve every block, by start, with their lengths.
    restricted: BTreeMap<usize, (usize, Serves)>,
    /// The bytes of those regions, by the shortest block that may share them.
    restricted_bytes: BTreeMap<usize, usize>,
    spaces: Vec<Space>,
    /// The part of a space that a growth is filling.
    claim: Option<Claim>,
    /// The bytes of its regions, the detached ones included.
    held: usize,
    detached: usize,
    pageable: usize,
    /// How many of `regions` have a release that waits.
    waiting_regions: usize,
    shortest_span: usize,
    /// For regions whose release does not wait, and for those whose release does: false only if none is idle. It spares
    /// a search at each release.
    maybe_idle: [bool; 2],
}

/// The addresses of a detached region. They stay taken in the heap until the region is gone or restored.
pub struct Hole {
    arena: ArenaId,
    extents: Vec<Extent>,
    // By the time that the region is gone, a new space may cover its addresses. So these are noted beforehand.
    in_space: bool,
    pageable: bool,
}

impl Hole {
    pub fn arena(&self) -> ArenaId {
        self.arena
    }
}

/// A region with no block in it, and the free extents that cover it.
struct IdleRegion {
    range: Range<usize>,
    extents: Vec<Extent>,
}

impl Arena {
    pub fn new(id: ArenaId, heap: Heap) -> Self {
        Self {
            id,
            heap,
            regions: BTreeMap::new(),
            restricted: BTreeMap::new(),
            restricted_bytes: BTreeMap::new(),
            spaces: Vec::new(),
            claim: None,
            held: 0,
            detached: 0,
            pageable: 0,
            waiting_regions: 0,
            shortest_span: usize::MAX,
            maybe_idle: [false; 2],
        }
    }

    #[inline]
    pub fn id(&self) -> ArenaId {
        self.id
    }

    pub fn heap(&self) -> &Heap {
        &self.heap
    }

    /// Makes the heap count how many blocks of `len` bytes it could serve, unless it counts longer ones.
    #[inline]
    pub fn count_blocks_of(&mut self, len: usize) {
        if len > self.heap.slot_len() {
            self.heap.set_slot_len(len);
        }
    }

    pub fn regions(&self) -> impl Iterator<Item = &Region> {
        self.regions.values()
    }

    pub fn held(&self) -> usize {
        self.held
    }

    /// What it holds that is not being given back.
    pub fn attached(&self) -> usize {
        self.held - self.detached
    }

    /// What it holds in regions that a block of `len` bytes may share with others.
    pub fn held_for(&self, len: usize) -> usize {
        self.held - self.restricted_bytes.range(len + 1..).map(|(_, bytes)| bytes).sum::<usize>()
    }

    pub fn pageable_bytes(&self) -> usize {
        self.pageable
    }

    /// Whether it has regions whose release does, or does not, wait.
    #[inline]
    pub fn has_regions(&self, waits: bool) -> bool {
        if waits { self.waiting_regions > 0 } else { self.waiting_regions < self.regions.len() }
    }

    #[inline]
    pub fn may_have_idle_regions(&self, waits: bool) -> bool {
        self.maybe_idle[usize::from(waits)] && self.has_regions(waits)
    }

    /// Makes sure that the next [`Self::take`] allocates nothing. Returns false if `malloc` fails.
    #[inline]
    pub fn reserve_bookkeeping(&mut self) -> bool {
        self.heap.try_reserve().is_ok()
    }

    /// Takes `len` bytes from a region that serves such a block. A region for one block may be `longest` at most.
    #[inline]
    pub fn take(&mut self, len: usize, alignment: usize, longest: usize) -> Option<Extent> {
        if self.restricted.is_empty() {
            return self.heap.take(len, alignment);
        }
        self.heap.take_where(len, alignment, |free| match self.restricted.range(..=free.start).next_back() {
            Some((&start, &(whole, serves))) if free.start < start + whole => match serves {
                Serves::AnyBlock => true,
                Serves::BlocksFrom(shortest) => shortest <= len,
                Serves::OneBlock => free.len() == whole && whole <= longest,
            },
            _ => true,
        })
    }

    /// Takes `len` bytes from any region, whatever it is kept for.
    pub fn take_anywhere(&mut self, len: usize, alignment: usize) -> Option<Extent> {
        self.heap.take(len, alignment)
    }

    #[inline]
    pub fn free(&mut self, extent: Extent) {
        if self.heap.free(extent) >= self.shortest_span {
            self.maybe_idle = [true; 2];
        }
    }

    pub fn add_space(&mut self, space: Space) {
        let extent = self.heap.add_span(space.range());
        self.heap.vacate(extent);
        self.spaces.push(space);
    }

    fn space_at(&self, address: usize) -> Option<&Space> {
        self.spaces.iter().find(|space| space.range().contains(&address))
    }

    /// Claims the addresses of `plan` until [`Self::end_fill`]. Returns them, and their space.
    pub fn begin_fill(&mut self, plan: Plan) -> (Space, Range<usize>) {
        let claim = self.claim.insert(self.heap.claim(plan));
        let range = self.heap.range(claim.gap());
        (self.space_at(range.start).expect("a gap lies in a space").clone(), range)
    }

    /// Ends the claim. The pieces that fill it, if it was filled, are then passed to [`Self::add`].
    pub fn end_fill(&mut self, filled: bool) {
        let claim = self.claim.take().expect("a fill has begun");
        self.heap.end_claim(claim, filled);
        self.maybe_idle = [true; 2];
    }

    /// The free memory that a growth has claimed in order to extend it.
    pub fn claimed(&self) -> impl Iterator<Item = Range<usize>> {
        self.claim.iter().flat_map(Claim::neighbours).map(|extent| self.heap.range(extent))
    }

    pub fn is_filling(&self) -> bool {
        self.claim.is_some()
    }

    /// Frees [`Self::claimed`], if a block of `len` bytes could use it and the claim allows that. Returns whether it
    /// did.
    pub fn free_claimed(&mut self, len: usize) -> bool {
        let is_useful = self.claimed().any(|range| range.len() >= len);
        match &mut self.claim {
            Some(claim) if is_useful && !claim.is_exclusive() => {
                self.heap.free_neighbours(claim);
                true
            }
            _ => false,
        }
    }

    pub fn add(&mut self, region: Region) {
        let range = region.range();
        let is_piece = self.space_at(range.start).is_some();
        for span in region.spans() {
            self.shortest_span = self.shortest_span.min(span.len());
            if !is_piece {
                let extent = self.heap.add_span(span);
                self.heap.free(extent);
            }
        }
        self.held += range.len();
        if region.info().backing == Backing::Pageable {
            self.pageable += range.len();
        }
        self.maybe_idle = [true; 2];
        self.insert(region);
    }

    fn insert(&mut self, region: Region) {
        let range = region.range();
        if let Some(shortest) = shortest_sharer(region.serves()) {
            self.restricted.insert(range.start, (range.len(), region.serves()));
            *self.restricted_bytes.entry(shortest).or_default() += range.len();
        }
        self.waiting_regions += usize::from(region.release_waits());
        self.regions.insert(range.start, region);
    }

    fn remove(&mut self, start: usize) -> Region {
        let region = self.regions.remove(&start).expect("it is one of this arena's");
        if let Some(shortest) = shortest_sharer(region.serves()) {
            self.restricted.remove(&start);
            let left = self.restricted_bytes.remove(&shortest).unwrap_or(0) - region.range().len();
            self.restricted_bytes.extend((left > 0).then_some((shortest, left)));
        }
        self.waiting_regions -= usize::from(region.release_waits());
        region
    }

    /// Notes that a device reset has unpinned the region at `start`, if that is one of this arena's.
    pub fn mark_unpinned(&mut self, start: usize) {
        if let Some(region) = self.regions.get_mut(&start)
            && region.info().context.is_some()
        {
            region.mark_unpinned();
            self.waiting_regions -= usize::from(!region.release_waits());
            self.pageable += region.range().len();
            self.maybe_idle = [true; 2];
        }
    }

    /// The bytes of the idle regions whose release does, or does not, wait.
    pub fn idle_region_bytes(&self, waits: bool) -> usize {
        self.idle_regions(waits).iter().map(|idle| idle.range.len()).sum()
    }

    fn idle_regions(&self, waits: bool) -> Vec<IdleRegion> {
        let mut idle = Vec::new();
        if !self.may_have_idle_regions(waits) {
            return idle;
        }
        // A region in chunks has a span for each, so it is idle if the free extents in it add up to its length.
        let mut chunks = BTreeMap::<usize, Vec<Extent>>::new();
        for extent in self.heap.free_extents(self.shortest_span) {
            let free = self.heap.range(extent);
            for (&start, region) in self.regions.range(..free.end).rev() {
                let range = region.range();
                if range.end <= free.start {
                    break;
                } else if region.release_waits() != waits {
                    continue;
                } else if region.spans().len() > 1 {
                    chunks.entry(start).or_default().push(extent);
                } else if free.start <= range.start && range.end <= free.end {
                    idle.push(IdleRegion { range, extents: vec![extent] });
                }
            }
        }
        for (start, extents) in chunks {
            let range = self.regions[&start].range();
            if self.len_of(&extents) == range.len() {
                idle.push(IdleRegion { range, extents });
            }
        }
        idle
    }

    fn len_of(&self, extents: &[Extent]) -> usize {
        extents.iter().map(|&extent| self.heap.range(extent).len()).sum()
    }

    /// Takes out idle regions whose release does, or does not, wait. Each hole goes to [`Self::forget`] or
    /// [`Self::restore`].
    pub fn detach(&mut self, quota: Quota, waits: bool) -> Vec<(Hole, Region)> {
        self.detach_where(quota, waits, |_| true)
    }

    /// The same, among the regions whose start is `allowed`.
    pub fn detach_where(&mut self, quota: Quota, waits: bool, allowed: impl Fn(usize) -> bool) -> Vec<(Hole, Region)> {
        let mut idle = self.idle_regions(waits);
        let (count, range) = (idle.len(), |idle: &IdleRegion| idle.range.clone());
        idle.retain(|idle| allowed(idle.range.start));
        let mut chosen =
            if waits { shrink::choose_regions(idle, range, quota) } else { shrink::choose_pieces(idle, range, quota) };
        self.maybe_idle[usize::from(waits)] = chosen.len() < count;
        // A cut leaves a free extent's id with its lower part, so the cuts go from the top down.
        chosen.sort_by_key(|idle| Reverse(idle.range.start));
        chosen.into_iter().map(|idle| self.detach_one(idle)).collect()
    }

    fn detach_one(&mut self, IdleRegion { range, mut extents }: IdleRegion) -> (Hole, Region) {
        for extent in &mut extents {
            let free = self.heap.range(*extent);
            *extent = self.heap.take_part(*extent, free.start.max(range.start)..free.end.min(range.end));
        }
        let region = self.remove(range.start);
        self.detached += range.len();
        let (in_space, pageable) = (self.space_at(range.start).is_some(), region.info().backing == Backing::Pageable);
        (Hole { arena: self.id, extents, in_space, pageable }, region)
    }

    /// Drops the addresses of a region that is gone.
    pub fn forget(&mut self, hole: Hole) {
        let len = self.len_of(&hole.extents);
        for extent in hole.extents {
            if hole.in_space { self.heap.vacate(extent) } else { self.heap.remove_span(extent) }
        }
        self.held -= len;
        self.detached -= len;
        if hole.pageable {
            self.pageable -= len;
        }
    }

    /// Puts back a region that could not be given back.
    pub fn restore(&mut self, hole: Hole, region: Region) {
        self.detached -= region.range().len();
        self.insert(region);
        for extent in hole.extents {
            self.free(extent);
        }
    }
}

/// The shortest block that may share a region with others, unless any may.
fn shortest_sharer(serves: Serves) -> Option<usize> {
    match serves {
        Serves::AnyBlock => None,
        Serves::BlocksFrom(shortest) => Some(shortest),
        Serves::OneBlock => Some(usize::MAX),
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;
    use crate::base::units::{KIB, MIB};
    use crate::region::{Shape, Source};

    pub fn pageable_region(len: usize, serves: Serves) -> Region {
        let shape = Shape { len, registered_len: None, alignment: 4 * KIB, block_size: len, serves, inherit: false };
        let region = Source::past_limits().region(Backing::Pageable, shape).unwrap();
        crate::block::prepare(&region.range()).unwrap();
        region
    }

    #[test]
    fn a_restricted_region_serves_a_short_block_only_on_request() {
        let mut arena = Arena::new(0, Heap::default());
        arena.add(pageable_region(MIB, Serves::BlocksFrom(64 * KIB)));
        assert_eq!((arena.held_for(4 * KIB), arena.held_for(64 * KIB)), (0, MIB));
        assert!(arena.take(4 * KIB, 256, usize::MAX).is_none());
        assert!(arena.take(64 * KIB, 256, usize::MAX).is_some() && arena.take_anywhere(4 * KIB, 256).is_some());
    }

    #[test]
    fn only_a_region_with_no_block_is_detached_and_it_counts_until_it_is_forgotten() {
        let mut arena = Arena::new(0, Heap::default());
        arena.add(pageable_region(MIB, Serves::AnyBlock));
        let extent = arena.take(KIB, 256, 0).unwrap();
        assert!(arena.detach(Quota::ALL, false).is_empty() && !arena.may_have_idle_regions(false));
        arena.free(extent);

        let (hole, region) = arena.detach(Quota::ALL, false).pop().unwrap();
        assert_eq!((arena.held(), arena.attached(), arena.take(KIB, 256, 0)), (MIB, 0, None));
        arena.restore(hole, region);
        assert_eq!(arena.idle_region_bytes(false), MIB);

        let (hole, _) = arena.detach(Quota::ALL, false).pop().unwrap();
        arena.forget(hole);
        assert_eq!((arena.held(), arena.pageable_bytes(), arena.heap().free_bytes()), (0, 0, 0));
    }
}
