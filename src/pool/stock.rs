//! A heap and the regions behind it.

use crate::heap::{Extent, Heap};
use crate::region::{Backing, Region, Space};
use std::collections::BTreeMap;
use std::ops::Range;

pub type StockId = u32;

pub struct Stock {
    pub id: StockId,
    heap: Heap,
    regions: BTreeMap<usize, Region>,
    spaces: Vec<Space>,
    /// The bytes of its regions, and of those that are on their way out.
    held: usize,
    leaving: usize,
    pageable: usize,
    smallest_region: usize,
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
    extent: Extent,
    pageable: bool,
    in_space: bool,
}

impl Stock {
    pub fn new(id: StockId) -> Self {
        let (heap, regions, spaces) = Default::default();
        Self {
            id,
            heap,
            regions,
            spaces,
            held: 0,
            leaving: 0,
            pageable: 0,
            smallest_region: usize::MAX,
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
        self.may_shrink
    }

    pub fn free(&mut self, extent: Extent) {
        self.may_shrink |= self.heap.free(extent) >= self.smallest_region;
    }

    pub fn add_space(&mut self, space: Space) {
        let extent = self.heap.add_span(space.range());
        self.heap.vacate(extent);
        self.spaces.push(space);
    }

    pub fn space_at(&self, address: usize) -> Option<&Space> {
        self.spaces.iter().find(|space| space.range().contains(&address))
    }

    /// Adds a region. A piece of a space is made free by settling its claim; any other becomes a span here.
    pub fn add(&mut self, region: Region) {
        let range = region.range();
        if self.space_at(range.start).is_none() {
            let extent = self.heap.add_span(range.clone());
            self.heap.free(extent);
        }
        self.held += range.len();
        self.pageable += if region.facts().backing == Backing::Pageable { range.len() } else { 0 };
        self.smallest_region = self.smallest_region.min(range.len());
        self.may_shrink = true;
        self.regions.insert(range.start, region);
    }

    pub fn regions(&self) -> impl Iterator<Item = &Region> {
        self.regions.values()
    }

    /// Notes that a device reset has unpinned the region at `start`.
    pub fn mark_unpinned(&mut self, start: usize) {
        if let Some(region) = self.regions.get_mut(&start).filter(|region| region.release_waits()) {
            region.mark_unpinned();
            self.pageable += region.range().len();
            self.may_shrink = true;
        }
    }

    /// The idle regions whose release does or does not wait, each with the free extent that it lies in.
    pub fn idle_regions(&self, waits: bool) -> impl Iterator<Item = (Extent, Range<usize>)> {
        self.heap.free_extents(self.smallest_region.min(self.held).max(1)).flat_map(move |extent| {
            let free = self.heap.range(extent);
            let inside = self.regions.range(free.clone()).map(|(_, region)| region);
            let idle = inside.filter(move |region| region.range().end <= free.end && region.release_waits() == waits);
            idle.map(move |region| (extent, region.range()))
        })
    }

    /// Takes out idle regions of at least `bytes` in all if it has them, highest first. It overshoots as little as it
    /// can, and never past `most`.
    pub fn detach(&mut self, mut bytes: usize, most: usize, waits: bool) -> Vec<Leaving> {
        let slack = most - bytes;
        let mut idle: Vec<_> = self.idle_regions(waits).collect();
        idle.sort_by_key(|(_, range)| std::cmp::Reverse(range.start));
        let (mut chosen, spared): (Vec<_>, Vec<_>) =
            idle.into_iter().partition(|(_, range)| bytes.checked_sub(range.len()).map(|left| bytes = left).is_some());
        let spared_count = spared.len();
        let last = spared
            .into_iter()
            .filter(|(_, range)| bytes > 0 && range.len() - bytes <= slack)
            .min_by_key(|(_, range)| range.len());
        if !waits {
            self.may_shrink = spared_count > usize::from(last.is_some());
        }
        chosen.extend(last);
        // Cutting from the top leaves each free extent's name with its lower part, where the next cut is.
        chosen.sort_by_key(|(_, range)| std::cmp::Reverse(range.start));
        let leave = |(free, range): (Extent, Range<usize>)| {
            let region = self.regions.remove(&range.start).expect("it was just found");
            let pageable = region.facts().backing == Backing::Pageable;
            self.leaving += range.len();
            let in_space = self.space_at(range.start).is_some();
            Leaving {
                stock: self.id,
                hole: Hole { extent: self.heap.take_part(free, range), pageable, in_space },
                region,
            }
        };
        chosen.into_iter().map(leave).collect()
    }

    /// Ends a [`Leaving`] whose region is gone.
    pub fn forget(&mut self, Hole { extent, pageable, in_space }: Hole) {
        let range = self.heap.range(extent);
        if in_space {
            self.heap.vacate(extent)
        } else {
            self.heap.remove_span(extent)
        }
        self.held -= range.len();
        self.leaving -= range.len();
        self.pageable -= if pageable { range.len() } else { 0 };
    }

    /// Ends a [`Leaving`] whose region could not be given back.
    pub fn restore(&mut self, Hole { extent, .. }: Hole, region: Region) {
        self.leaving -= region.range().len();
        self.regions.insert(region.range().start, region);
        self.free(extent);
    }
}
