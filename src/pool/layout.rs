//! Where a pool's regions and blocks lie at one moment.

use super::central::{MAIN, OVERSIZE};
use super::collect::Waiting;
use super::{Pool, block};
use crate::base::stats::Stats;
use crate::fence;
use crate::region::RegionInfo;
use std::ops::Range;

/// What a region serves.
#[derive(Clone, Copy)]
pub enum Role {
    Main,
    /// Blocks that are larger than the pool's slots.
    Oversize,
    /// Nothing more: it is from before an invalidate or a destroy.
    Retired,
}

#[derive(Clone, Copy)]
pub enum State {
    /// With the bytes that were asked for.
    InUse(usize),
    Pending,
    InGraph,
    Quarantined,
    Free,
    /// Idle, but kept from the heap by the checking mode or by a growth.
    Withheld,
}

/// A block, or idle memory between blocks.
pub struct Part {
    pub range: Range<usize>,
    pub state: State,
}

pub struct Layout {
    pub stats: Stats,
    pub closed: bool,
    pub destroyed: bool,
    /// By address. Those that are being given back are not among them, though `stats` counts them as cached.
    pub regions: Vec<(RegionInfo, Role)>,
    /// By address. They cover the regions exactly.
    pub parts: Vec<Part>,
}

impl Pool {
    /// How many parts its layout would have.
    pub fn extent_count(&self) -> usize {
        let pool = self.lock();
        pool.carved.blocks + pool.stocks.iter().map(|stock| stock.heap().free_extent_count()).sum::<usize>()
    }

    /// What [`Pool::stats`] counts, part by part. The lock is held only to copy; the sorting comes after.
    pub fn layout(&self) -> Layout {
        let mut pool = self.lock();
        pool.gather();
        // The state of a use can change under the lock, so one reading serves both the list and the sums.
        let waiting: Vec<_> = pool.pending.states().collect();
        let stats = pool.stats(&Waiting::of(waiting.iter().copied()));
        let held_back = pool.held_back.bases().map(|base| (base, State::Withheld));
        let mut released: Vec<_> = waiting.iter().map(|&(idle, uses)| (idle.base, uses.into())).collect();
        released.extend(held_back);
        let (mut regions, mut parts) = (Vec::new(), Vec::with_capacity(pool.carved.blocks));
        for (place, stock) in pool.stocks.iter().enumerate() {
            let heap = stock.heap();
            regions.extend(stock.regions().map(|region| (region.info().clone(), Role::at(place))));
            parts.extend(heap.free_extents(1).map(|extent| Part { range: heap.range(extent), state: State::Free }));
            parts.extend(heap.maybe_taken().filter_map(|extent| {
                let range = heap.range(extent);
                let state = State::InUse(block::requested_of(self, stock.id, extent, range.start)?);
                Some(Part { range, state })
            }));
        }
        let (closed, destroyed) = (pool.closed, pool.destroyed);
        drop(pool);

        regions.sort_unstable_by_key(|(info, _)| info.range.start);
        parts.sort_unstable_by_key(|part| part.range.start);
        for (base, state) in released {
            let place = parts.binary_search_by_key(&base, |part| part.range.start).expect("it is still carved");
            parts[place].state = state;
        }
        let parts = cover(regions.iter().map(|(info, _)| info.range.clone()), parts);
        Layout { stats, closed, destroyed, regions, parts }
    }
}

impl Role {
    fn at(place: usize) -> Self {
        match place {
            MAIN => Self::Main,
            OVERSIZE => Self::Oversize,
            _ => Self::Retired,
        }
    }
}

impl From<fence::State> for State {
    fn from(uses: fence::State) -> Self {
        match uses {
            fence::State::Done | fence::State::Busy => Self::Pending,
            fence::State::InGraph => Self::InGraph,
            fence::State::Unknown => Self::Quarantined,
        }
    }
}

/// Adds what `parts` leave uncovered of `regions`: the free memory that a growth has claimed in order to extend it.
fn cover(regions: impl Iterator<Item = Range<usize>>, parts: Vec<Part>) -> Vec<Part> {
    let (mut all, mut parts, mut reached) = (Vec::with_capacity(parts.len()), parts.into_iter().peekable(), 0);
    for region in regions {
        reached = reached.max(region.start);
        while reached < region.end {
            let part = parts.next_if(|part| part.range.start == reached).unwrap_or_else(|| {
                let end = parts.peek().map_or(region.end, |next| next.range.start.min(region.end));
                assert!(reached < end, "a block lies outside the regions");
                Part { range: reached..end, state: State::Withheld }
            });
            reached = part.range.end;
            all.push(part);
        }
    }
    all
}
