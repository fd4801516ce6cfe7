//! A heap and the regions behind it.

use super::policy;
use crate::heap::{Extent, Heap};
use crate::region::{Backing, Region, Serves, Space};
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

pub type StockId = u32;
/// The free extents that a region lies in, and its range.
type IdleRegion = (Vec<Extent>, Range<usize>);

pub struct Stock {
    pub id: StockId,
    heap: Heap,
    regions: BTreeMap<usize, Region>,
    /// The starts of the regions that are several spans.
    chunked: BTreeSet<usize>,
    /// The regions that do not serve every block, by their start, with their lengths.
    restricted: BTreeMap<usize, (usize, Serves)>,
    spaces: Vec<Space>,
    /// The bytes of its regions, and of those that are on their way out.
    held: usize,
    leaving: usize,
    pageable: usize,
    /// How many of `regions` go back only in a call that may wait.
    waiting_regions: usize,
    smallest_span: usize,
    /// False only if no region that goes without waiting is idle. It spares a search at each release.
    may_shrink: bool,
}

/// An idle region that is being given back.
pub struct Leaving {
    pub stock: StockId,
    pub hole: Hole,
    pub region: Region,
}

/// Keeps a leaving region's addresses from being used. It remembers what the region was, since by the time that it is
/// gone a new space may cover them.
pub struct Hole {
    extents: Vec<Extent>,
    pageable: bool,
    in_space: bool,
}

impl Stock {
    pub fn new(id: StockId) -> Self {
        let (heap, regions, chunked, restricted, spaces) = Default::default();
        Self {
            id,
            heap,
            regions,
            chunked,
            restricted,
            spaces,
            held: 0,
            leaving: 0,
            pageable: 0,
            waiting_regions: 0,
            smallest_span: usize::MAX,
            may_shrink: false,
        }
    }

    pub fn heap(&self) -> &Heap {
        &self.heap
    }

    pub fn heap_mut(&mut self) -> &mut Heap {
        &mut self.heap
    }

    pub fn held(&self) -> usize {
        self.held
    }

    /// What it holds that is not on its way out.
    pub fn staying(&self) -> usize {
        self.held - self.leaving
    }

    pub fn pageable_bytes(&self) -> usize {
        self.pageable
    }

    pub fn may_shrink(&self) -> bool {
        self.may_shrink && self.waiting_regions < self.regions.len()
    }

    pub fn has_regions_whose_release_waits(&self) -> bool {
        self.waiting_regions > 0
    }

    /// Takes `len` bytes from a region that serves such a block. One that serves one block may be `longest` at most.
    pub fn take(&mut self, len: usize, alignment: usize, longest: usize) -> Option<Extent> {
        if self.restricted.is_empty() {
            return self.heap.take(len, alignment);
        }
        let allowed = |free: Range<usize>| match self.restricted.range(..=free.start).next_back() {
            Some((&start, &(whole, serves))) if free.start < start + whole => match serves {
                Serves::AnyBlock => true,
                Serves::BlocksFrom(shortest) => shortest <= len,
                Serves::OneBlock => free.len() == whole && whole <= longest,
            },
            _ => true,
        };
        self.heap.take_where(len, alignment, allowed)
    }

    /// The bytes of the regions that blocks of `len` bytes share with others.
    pub fn held_for(&self, len: usize) -> usize {
        let shares = |serves| matches!(serves, Serves::BlocksFrom(shortest) if shortest <= len);
        self.held - self.restricted.values().filter(|&&(_, serves)| !shares(serves)).map(|(len, _)| len).sum::<usize>()
    }

    pub fn free(&mut self, extent: Extent) {
        self.may_shrink |= self.heap.free(extent) >= self.smallest_span;
    }

    pub fn add_space(&mut self, space: Space) {
        let extent = self.heap.add_span(space.range());
        self.heap.vacate(extent);
        self.spaces.push(space);
    }

    pub fn space_at(&self, address: usize) -> Option<&Space> {
        self.spaces.iter().find(|space| space.range().contains(&address))
    }

    /// Adds a region. A piece of a space is made free by settling its claim; any other gets its spans here.
    pub fn add(&mut self, region: Region) {
        let range = region.range();
        for span in region.spans() {
            self.smallest_span = self.smallest_span.min(span.len());
            if self.space_at(range.start).is_none() {
                let extent = self.heap.add_span(span);
                self.heap.free(extent);
            }
        }
        self.held += range.len();
        self.pageable += if region.info().backing == Backing::Pageable { range.len() } else { 0 };
        self.may_shrink = true;
        self.insert(region);
    }

    fn insert(&mut self, region: Region) {
        let range = region.range();
        if region.spans().len() > 1 {
            self.chunked.insert(range.start);
        }
        if region.serves() != Serves::AnyBlock {
            self.restricted.insert(range.start, (range.len(), region.serves()));
        }
        self.waiting_regions += usize::from(region.release_waits());
        self.regions.insert(range.start, region);
    }

    fn remove(&mut self, start: usize) -> Region {
        let region = self.regions.remove(&start).expect("it is one of this stock's");
        self.chunked.remove(&start);
        self.restricted.remove(&start);
        self.waiting_regions -= usize::from(region.release_waits());
        region
    }

    pub fn regions(&self) -> impl Iterator<Item = &Region> {
        self.regions.values()
    }

    /// Notes that a device reset has unpinned the region at `start`.
    pub fn mark_unpinned(&mut self, start: usize) {
        if let Some(region) = self.regions.get_mut(&start).filter(|region| region.info().context.is_some()) {
            region.mark_unpinned();
            self.waiting_regions -= usize::from(!region.release_waits());
            self.pageable += region.range().len();
            self.may_shrink = true;
        }
    }

    /// The idle regions whose release does or does not wait.
    pub fn idle_regions(&self, waits: bool) -> impl Iterator<Item = IdleRegion> {
        let free = || self.heap.free_extents(self.smallest_span.min(self.held).max(1));
        let in_one_extent = free().flat_map(move |extent| {
            let free = self.heap.range(extent);
            let inside = self.regions.range(free.clone()).map(|(_, region)| region);
            let idle = inside.filter(move |region| region.range().end <= free.end && region.release_waits() == waits);
            idle.map(move |region| (vec![extent], region.range()))
        });
        let chunked = self.chunked.iter().map(|start| &self.regions[start]);
        in_one_extent.chain(chunked.filter(move |region| region.release_waits() == waits).filter_map(move |region| {
            let range = region.range();
            let extents: Vec<_> = free().filter(|&extent| range.contains(&self.heap.range(extent).start)).collect();
            (self.len_of(&extents) == range.len()).then_some((extents, range))
        }))
    }

    fn len_of(&self, extents: &[Extent]) -> usize {
        extents.iter().map(|&extent| self.heap.range(extent).len()).sum()
    }

    /// Takes out idle regions of at least `bytes` in all if it has them. It overshoots as little as it can, and never
    /// past `most`.
    pub fn detach(&mut self, bytes: usize, most: usize, waits: bool) -> Vec<Leaving> {
        let idle: Vec<_> = self.idle_regions(waits).collect();
        let count = idle.len();
        let mut chosen = if waits {
            policy::regions_to_give_back(idle, |(_, range)| range.len(), bytes, most)
        } else {
            highest_pieces(idle, bytes, most)
        };
        if !waits {
            self.may_shrink = chosen.len() < count;
        }
        // Cutting from the top leaves each free extent's name with its lower part, where the next cut is.
        chosen.sort_by_key(|(_, range)| std::cmp::Reverse(range.start));
        let leave = |(free, range): IdleRegion| {
            let region = self.remove(range.start);
            self.leaving += range.len();
            let pageable = region.info().backing == Backing::Pageable;
            let in_space = self.space_at(range.start).is_some();
            let take = |extent| {
                let free = self.heap.range(extent);
                self.heap.take_part(extent, free.start.max(range.start)..free.end.min(range.end))
            };
            let hole = Hole { extents: free.into_iter().map(take).collect(), pageable, in_space };
            Leaving { stock: self.id, hole, region }
        };
        chosen.into_iter().map(leave).collect()
    }

    /// Ends a [`Leaving`] whose region is gone.
    pub fn forget(&mut self, Hole { extents, pageable, in_space }: Hole) {
        let len = self.len_of(&extents);
        for extent in extents {
            if in_space { self.heap.vacate(extent) } else { self.heap.remove_span(extent) }
        }
        self.held -= len;
        self.leaving -= len;
        self.pageable -= if pageable { len } else { 0 };
    }

    /// Ends a [`Leaving`] whose region could not be given back.
    pub fn restore(&mut self, Hole { extents, .. }: Hole, region: Region) {
        self.leaving -= region.range().len();
        self.insert(region);
        extents.into_iter().for_each(|extent| self.free(extent));
    }
}

/// Chooses at least `bytes` of idle pieces, but no more than `most`, from the top of their spaces.
fn highest_pieces(mut idle: Vec<IdleRegion>, mut bytes: usize, most: usize) -> Vec<IdleRegion> {
    let slack = most - bytes;
    idle.sort_by_key(|(_, range)| std::cmp::Reverse(range.start));
    let (mut chosen, spared): (Vec<_>, Vec<_>) =
        idle.into_iter().partition(|(_, range)| bytes.checked_sub(range.len()).map(|left| bytes = left).is_some());
    let last = spared.into_iter().filter(|(_, range)| bytes > 0 && range.len() - bytes <= slack);
    chosen.extend(last.min_by_key(|(_, range)| range.len()));
    chosen
}
