//! The input of a growth policy, and the questions that each kind of pool answers.

use super::steps::Steps;
use crate::heap::{Heap, class};
use crate::pool::config::Config;
use crate::pool::request::Fit;
use crate::region::{Backing, Serves};

/// Why a pool grows.
#[derive(Clone, Copy, Debug)]
pub enum Demand {
    Block(Fit),
    Ahead(Ahead),
}

/// A growth ahead of need.
#[derive(Clone, Copy, Debug)]
pub struct Ahead {
    pub bytes: usize,
    pub purpose: Purpose,
    /// Where the previous step ended, if the memory should follow it.
    pub follows: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// A reserve that began when the pool was empty.
    FirstReserve,
    LaterReserve,
    Spare,
}

impl Ahead {
    pub fn new(bytes: usize, purpose: Purpose) -> Self {
        Self { bytes, purpose, follows: None }
    }
}

impl Demand {
    pub fn len(self) -> usize {
        match self {
            Self::Block(fit) => fit.len,
            Self::Ahead(ahead) => ahead.bytes,
        }
    }

    pub fn alignment(self) -> usize {
        match self {
            Self::Block(fit) => fit.alignment,
            Self::Ahead(_) => class::UNIT,
        }
    }

    pub fn is_for(self, purpose: Purpose) -> bool {
        matches!(self, Self::Ahead(ahead) if ahead.purpose == purpose)
    }

    pub fn is_oversize(self) -> bool {
        matches!(self, Self::Block(Fit { oversize: true, .. }))
    }
}

/// The memory that a pool's source offers.
#[derive(Clone, Copy, Debug)]
pub struct Memory {
    pub backing: Backing,
    /// Whether it fills reserved addresses piece by piece, in units of `granule`.
    pub grows_in_place: bool,
    pub granule: usize,
    /// The unit of a separate region.
    pub page: usize,
    /// Whether the caller left the choice of backing to the library.
    pub free_to_choose: bool,
    /// Whether `PINNED_BACKING` asks for mapped memory.
    pub mapped_by_variable: bool,
    pub largest_registration: usize,
    /// The least that is worth adding to an empty pool, and to this one.
    pub first_step: usize,
    pub least_step: usize,
}

impl Memory {
    /// Whether registered memory may stand in for mapped memory.
    pub fn may_register(&self) -> bool {
        self.free_to_choose && self.backing == Backing::Mapped
    }
}

/// A pool at the moment when it has to grow.
#[derive(Clone, Copy)]
pub struct Snapshot<'a> {
    pub config: &'a Config,
    pub memory: Memory,
    pub demand: Demand,
    /// The heap that has to serve the demand.
    pub heap: &'a Heap,
    /// The most that may be added.
    pub room: usize,
    /// What the main arena holds.
    pub held: usize,
    /// The part of that in regions which such a block may share.
    pub held_for_demand: usize,
    pub slots_carved: usize,
    /// The length of the block that the pool last added a region for.
    pub previous_block: usize,
}

impl Snapshot<'_> {
    pub fn steps(&self) -> Steps {
        Steps {
            held: self.held_for_demand,
            room: self.room,
            least_step: self.memory.least_step,
            previous_block: self.previous_block,
            near_miss: None,
        }
    }
}

/// What differs between a pool of mixed sizes and a fixed-slot pool.
pub trait Policy {
    /// Whether registered memory is better than mapped memory, where both are possible.
    fn prefers_registered(&self, pool: &Snapshot) -> bool;

    /// How much is worth adding, `in_place` or as a region, if that is more than the demand. `None` forbids growth.
    fn step(&self, pool: &Snapshot, in_place: bool) -> Option<usize>;

    /// Whether the step has to be added whole, even if memory is short.
    fn is_all_or_nothing(&self, pool: &Snapshot) -> bool;

    /// The length of the blocks that a region is cut into, if they all have one.
    fn uniform_block(&self, pool: &Snapshot) -> Option<usize>;

    /// Which blocks a region of `len` bytes is kept for.
    fn serves(&self, pool: &Snapshot, len: usize) -> Serves;

    /// Whether the region is bulk memory, for which the speed of pinning matters most.
    fn is_bulk(&self, pool: &Snapshot) -> bool;
}
