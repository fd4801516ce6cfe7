//! The growth policy of a fixed-slot pool.

use super::snapshot::{Demand, Policy, Purpose, Snapshot};
use crate::pool::config::{Keep, Slots};
use crate::region::Serves;

impl Policy for Slots {
    fn prefers_registered(&self, pool: &Snapshot) -> bool {
        if pool.demand.is_oversize() {
            return false;
        }
        // Slots never need to merge, and without `keep_bytes` no release has to give them back.
        let never_shrinks = pool.config.keep == Keep::Everything && !pool.memory.mapped_by_variable;
        let granule = pool.memory.granule;
        let granules_would_cost_a_slot = leave_less_than(pool, 2 * granule) && !self.len().is_multiple_of(granule);
        self.is_bulk(pool) || never_shrinks || granules_would_cost_a_slot
    }

    fn step(&self, pool: &Snapshot, in_place: bool) -> Option<usize> {
        match pool.demand {
            Demand::Block(fit) if !fit.oversize => {
                let step = if in_place { pool.memory.least_step } else { pool.steps().step() };
                let missing = self.max - pool.slots_carved;
                (missing > 0).then(|| (step / fit.len).min(missing) * fit.len)
            }
            // An oversize region stays until a trim. Under a tight limit, slots may have to use all of it later.
            Demand::Block(fit) if !in_place && leave_less_than(pool, fit.len) => {
                Some(fit.len.next_multiple_of(self.len()))
            }
            _ => Some(0),
        }
    }

    fn is_all_or_nothing(&self, _: &Snapshot) -> bool {
        false
    }

    fn uniform_block(&self, pool: &Snapshot) -> Option<usize> {
        (!pool.demand.is_oversize()).then(|| self.len())
    }

    fn serves(&self, _: &Snapshot, _: usize) -> Serves {
        Serves::AnyBlock
    }

    /// Only the initial slots are bulk memory.
    fn is_bulk(&self, pool: &Snapshot) -> bool {
        pool.demand.is_for(Purpose::FirstReserve)
    }
}

/// Whether all the slots that the pool may have would leave less than `bytes` of its `max_bytes`.
fn leave_less_than(pool: &Snapshot, bytes: usize) -> bool {
    pool.config.max_bytes.is_some() && pool.config.limit() < pool.config.all_slots_bytes().saturating_add(bytes)
}
