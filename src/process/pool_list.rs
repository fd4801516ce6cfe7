//! The list of pools. It keeps a destroyed pool alive until its last block has come back.

#![forbid(unsafe_code)]

use crate::base::stats::Stats;
use crate::base::sync::Unpoisoned;
use crate::pool::{Pool, PoolId, Upkeep};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, LazyLock, Mutex};

#[derive(Default)]
struct Pools {
    live: BTreeMap<PoolId, Arc<Pool>>,
    /// The counts of the pools that are gone, so that those of the process only rise.
    ended: Stats,
}

/// The pools that need each kind of [`Upkeep`].
#[derive(Default)]
struct Due {
    surplus: BTreeSet<PoolId>,
    retired: BTreeSet<PoolId>,
    finished: BTreeSet<PoolId>,
    /// Where the next turn among `retired` starts.
    cursor: PoolId,
}

/// It is taken before a pool's own lock, and never while one is held.
static POOLS: LazyLock<Mutex<Pools>> = LazyLock::new(Mutex::default);
/// It is a leaf lock.
static DUE: LazyLock<Mutex<Due>> = LazyLock::new(Mutex::default);

pub fn add(pool: &Arc<Pool>) {
    POOLS.lock().unpoisoned().live.insert(pool.id(), pool.clone());
}

/// Every pool, oldest first.
pub fn all() -> Vec<Arc<Pool>> {
    all_and_ended().0
}

/// Every pool, and the counts of those that are gone.
pub fn all_and_ended() -> (Vec<Arc<Pool>>, Stats) {
    let pools = POOLS.lock().unpoisoned();
    (pools.live.values().cloned().collect(), pools.ended)
}

pub fn set_upkeep(pool: PoolId, upkeep: Upkeep) {
    let Due { surplus, retired, finished, .. } = &mut *DUE.lock().unpoisoned();
    for (kind, list) in [(Upkeep::Surplus, surplus), (Upkeep::Retired, retired), (Upkeep::Finished, finished)] {
        if kind == upkeep {
            list.insert(pool);
        } else {
            list.remove(&pool);
        }
    }
}

/// The pools that have a surplus or retired memory.
pub fn with_surplus() -> Vec<Arc<Pool>> {
    let due = DUE.lock().unpoisoned();
    let ids = due.surplus.union(&due.retired).copied().collect();
    drop(due);
    find(ids)
}

/// Up to `limit` of the pools that have retired memory. Successive calls take them in turn.
pub fn next_with_retired_memory(limit: usize) -> Vec<Arc<Pool>> {
    let mut due = DUE.lock().unpoisoned();
    let in_turn = due.retired.range(due.cursor..).chain(due.retired.range(..due.cursor));
    let ids: Vec<_> = in_turn.take(limit).copied().collect();
    due.cursor = ids.last().map_or(0, |last| last + 1);
    drop(due);
    find(ids)
}

fn find(ids: Vec<PoolId>) -> Vec<Arc<Pool>> {
    if ids.is_empty() {
        return Vec::new();
    }
    let pools = POOLS.lock().unpoisoned();
    ids.iter().filter_map(|id| pools.live.get(id).cloned()).collect()
}

/// Drops the pools that are finished. That frees their addresses, which calls the driver, so releases do not do it.
pub fn drop_finished() {
    let ids = std::mem::take(&mut DUE.lock().unpoisoned().finished);
    let mut pools = POOLS.lock().unpoisoned();
    let finished: Vec<_> = ids.iter().filter_map(|id| pools.live.remove(id)).collect();
    for pool in &finished {
        pools.ended.add(&pool.final_counts());
    }
    // The lock is released before the pools are dropped.
    drop(pools);
}
