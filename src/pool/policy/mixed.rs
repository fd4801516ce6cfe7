//! The growth policy of a pool of mixed sizes.

use super::snapshot::{Demand, Policy, Snapshot};
use super::steps::{self, Steps};
use crate::base::units::MIB;
use crate::region::Serves;

/// From this size, a block that other code will see has a region to itself.
pub const OWN_REGION_FROM: usize = 256 * MIB;
/// A pool with a `max_bytes` up to this gets all of it as one region, if separate regions would leave some unusable.
const SMALL_POOL: usize = 32 * MIB;

pub struct Mixed;

impl Policy for Mixed {
    /// Registered memory comes in pages, so it can add up to a limit that whole granules cannot.
    fn prefers_registered(&self, pool: &Snapshot) -> bool {
        let limit = pool.config.limit();
        limit <= SMALL_POOL && !limit.is_multiple_of(pool.memory.granule)
    }

    fn step(&self, pool: &Snapshot, in_place: bool) -> Option<usize> {
        Some(match pool.demand {
            _ if self.is_all_or_nothing(pool) => pool.config.limit(),
            Demand::Ahead(_) => 0,
            Demand::Block(_) if in_place => pool.memory.least_step,
            Demand::Block(fit) => Steps { near_miss: pool.heap.near_miss(fit.len), ..pool.steps() }.region_len(fit.len),
        })
    }

    fn is_all_or_nothing(&self, pool: &Snapshot) -> bool {
        let never_merges = pool.config.acquire_may_unpin() && !pool.memory.grows_in_place;
        let stands_in = pool.memory.may_register() && self.prefers_registered(pool);
        pool.config.limit() <= SMALL_POOL && (never_merges || stands_in)
    }

    fn uniform_block(&self, _: &Snapshot) -> Option<usize> {
        None
    }

    fn serves(&self, pool: &Snapshot, len: usize) -> Serves {
        let Demand::Block(fit) = pool.demand else { return Serves::AnyBlock };
        // All idle memory counts toward `spare_bytes`, so all of it has to serve any block.
        if !pool.config.spec.device_map || pool.config.spare_bytes > 0 || self.is_all_or_nothing(pool) {
            Serves::AnyBlock
        } else if fit.len >= OWN_REGION_FROM && len <= fit.longest_own_region(pool.memory.page) {
            Serves::OneBlock
        } else {
            steps::shortest_block(fit.len, len).map_or(Serves::AnyBlock, Serves::BlocksFrom)
        }
    }

    fn is_bulk(&self, _: &Snapshot) -> bool {
        false
    }
}
