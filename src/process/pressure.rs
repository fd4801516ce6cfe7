//! Takes idle memory from all pools and dedicated regions: when the process is out of memory, and in calls that wait
//! for the GPU anyway. No lock is held during these calls.

#![forbid(unsafe_code)]

use super::{dedicated, pool_list};
use crate::base::error::{Error, Result};
use crate::base::units::Bytes;
use crate::pool::{self, Config, PoolId, ProcessHooks, Upkeep};
use crate::region::budget;

/// How many pools with retired memory a call that may not wait visits.
const POOLS_PER_VISIT: usize = 8;

pub struct Hooks;

impl ProcessHooks for Hooks {
    fn set_upkeep(&self, pool: PoolId, upkeep: Upkeep) {
        pool_list::set_upkeep(pool, upkeep);
    }

    fn give_back_surplus(&self, may_wait: bool) {
        give_back_surplus(may_wait);
    }

    fn give_back_all_idle(&self, needed: usize) {
        if budget::could_ever_fit(needed) {
            for pool in pool_list::all() {
                pool::give_back_all_idle(&pool);
            }
            dedicated::trim(false).logged();
            dedicated::wait_for_releases(false);
        }
    }

    fn unpin_idle(&self, needed: usize) -> bool {
        unpin_idle(needed, Config::unpins_without_trim)
    }

    fn advise_trim(&self, error: Error) -> Error {
        let in_pools: usize = pool_list::all().iter().map(|pool| pool.idle_region_bytes()).sum();
        match in_pools + dedicated::idle_bytes() {
            0 => error.advise("no pool has idle memory to give back in whole regions"),
            bytes => error.advise(format_args!("pinned_trim would free {}", Bytes(bytes))),
        }
    }
}

/// Gives back what pools are not meant to keep, and idle dedicated regions. Without `may_wait`, only what needs no wait
/// for the GPU.
pub fn give_back_surplus(may_wait: bool) {
    let pools = if may_wait { pool_list::with_surplus() } else { pool_list::next_with_retired_memory(POOLS_PER_VISIT) };
    for pool in pools {
        pool::give_back_surplus(&pool, may_wait).logged();
    }
    if may_wait { dedicated::trim(true) } else { dedicated::shrink() }.logged();
}

/// Runs `charge`, which counts `bytes` of a registration against the budget. If that fails, it takes idle memory and
/// tries again. It waits for the GPU only to take memory whose own allocation could have waited.
pub fn charge_registration<T>(bytes: usize, charge: impl Fn() -> Result<T>) -> Result<T> {
    if let Ok(charged) = charge() {
        return Ok(charged);
    }
    Hooks.give_back_all_idle(bytes);
    if let Ok(charged) = charge() {
        return Ok(charged);
    }
    // Even if there are no idle regions, another thread may have just given them back.
    unpin_idle(bytes, Config::acquire_may_unpin);
    charge().map_err(|error| Hooks.advise_trim(error))
}

fn unpin_idle(needed: usize, is_eligible: fn(&Config) -> bool) -> bool {
    let mut pools = pool_list::all();
    pools.retain(|pool| is_eligible(pool.config()));
    // In this order, a region that another thread takes meanwhile is seen by one of the two.
    let mut idle = dedicated::idle_bytes();
    let mut gave_back = dedicated::wait_for_releases(true);
    for pool in &pools {
        let (bytes, waited) = pool::unpinnable_bytes(pool);
        idle += bytes;
        gave_back |= waited;
    }
    if idle > 0 && needed <= budget::room().saturating_add(idle) {
        for pool in &pools {
            gave_back |= pool::unpin_idle(pool);
        }
        gave_back |= dedicated::trim(true).logged() > 0;
        gave_back |= dedicated::wait_for_releases(true);
    }
    gave_back
}
