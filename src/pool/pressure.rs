//! What all pools give back when the process is out of memory.

#![forbid(unsafe_code)]

use super::{Neighbours, Pool};
use crate::base::error::Error;
use crate::base::units::Bytes;
use crate::region::budget;
use std::sync::Arc;

/// Frees what `pools` can spare without waiting, unless `needed` bytes would not fit even then. No lock is held.
pub fn relieve(pools: Neighbours, needed: usize) {
    for pool in if budget::could_ever_fit(needed) { pools() } else { Vec::new() } {
        let mut pool = pool.lock();
        pool.recall();
        pool.collect();
        pool.let_go_all();
        pool.give_back(usize::MAX, false).logged();
    }
}

/// Gives back the idle regions whose release waits, if that could make room for `needed` bytes. Reserved memory stays.
/// Returns whether this thread or another gave any back. No lock is held.
pub fn unpin_idle_regions(mut pools: Vec<Arc<Pool>>, needed: usize) -> bool {
    pools.retain(|pool| pool.config.others_may_unpin());
    let (mut idle, mut gave_back) = (0, false);
    for pool in &pools {
        let mut pool = pool.lock();
        pool.gather();
        gave_back |= pool.await_trims();
        idle += pool.idle_region_bytes(true);
    }
    if idle > 0 && needed <= budget::room().saturating_add(idle) {
        for pool in &pools {
            let mut pool = pool.lock();
            let above_floor = pool.above_floor();
            gave_back |= pool.give_back_excess(above_floor, above_floor, true).logged() > 0;
            gave_back |= pool.await_trims();
        }
    }
    gave_back
}

/// Adds to an out-of-memory error what a trim of `pools` would free. No lock is held.
pub fn advise_trim(pools: Neighbours, error: Error) -> Error {
    let trimmable = |pool: &Arc<Pool>| {
        let mut pool = pool.lock();
        pool.recall();
        pool.idle_region_bytes(false) + pool.idle_region_bytes(true)
    };
    match pools().iter().map(trimmable).sum() {
        0 => error.advise("no pool has idle memory to give back in whole regions"),
        bytes => error.advise(format_args!("pinned_trim would free {}", Bytes(bytes))),
    }
}
