//! Where a pool's regions and blocks lie at one moment.

#![forbid(unsafe_code)]

pub use super::arenas::Role;
pub use super::state::Status;

use crate::base::stats::Stats;
use crate::fence;
use crate::region::RegionInfo;
use std::ops::Range;

#[derive(Clone, Copy)]
pub enum Kind {
    Mixed,
    /// With the size of a slot, and the most that there may be.
    Slots(usize, Option<usize>),
    /// Not a pool, but all the dedicated regions.
    Dedicated,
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
    /// The address by which messages name a pool that has no name.
    pub address: usize,
    pub name: Option<String>,
    pub kind: Kind,
    pub status: Status,
    pub stats: Stats,
    /// By address. Those that are being given back are not among them, though `stats` counts them as cached.
    pub regions: Vec<(RegionInfo, Role)>,
    /// By address. They cover the regions exactly.
    pub parts: Vec<Part>,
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

impl Layout {
    /// Sorts its lists, and gives each part that starts at one of the `released` addresses that state.
    pub fn finish(mut self, released: Vec<(usize, State)>) -> Self {
        self.regions.sort_unstable_by_key(|(info, _)| info.range.start);
        self.parts.sort_unstable_by_key(|part| part.range.start);
        for (base, state) in released {
            let index = self.parts.binary_search_by_key(&base, |part| part.range.start).expect("it is still carved");
            self.parts[index].state = state;
        }
        self
    }
}
