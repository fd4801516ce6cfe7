//! Gives idle regions back to the system.

#![forbid(unsafe_code)]

use super::arena::Hole;
use super::collect::{self, collect};
use super::config::Keep;
use super::instance::{Guard, Pool};
use super::policy::shrink::Quota;
use super::released::Released;
use super::resize;
use super::resizes::ResizeKind;
use super::spare::PAUSE_AFTER_SHORTAGE;
use crate::base::log;
use crate::base::units::Bytes;
use crate::region::Region;
use std::ops::Range;

/// Gives back what the pool is not meant to keep, as far as that needs no wait for the GPU. It ends each locked
/// acquire and release.
#[inline]
pub fn shrink(pool: &Pool, state: &mut Guard) {
    let has_secondary_memory = state.arenas.secondary().iter().any(|arena| arena.held() > 0);
    if pool.config().keep != Keep::Everything || has_secondary_memory {
        shrink_to_setting(pool, state);
    }
}

fn shrink_to_setting(pool: &Pool, state: &mut Guard) {
    // The idle memory may be what a growth is extending. That thread shrinks the pool once it has its block.
    if state.arenas.main().is_filling() {
        return pool.raise_upkeep(state);
    }
    give_back_excess(pool, state, false).logged();
    let excess = state.usage(&pool.shared).excess(false).wanted;
    if excess <= pool.config().thread_cache_bytes() || !state.source.grows_in_place() {
        state.history.least_carved = usize::MAX;
    } else if state.arenas.carved().bytes < state.history.least_carved {
        // A few cached blocks can keep every piece in use. So while use keeps falling, blocks are not cached.
        state.flush_caches(&pool.shared);
        state.caches.pause();
        state.history.least_carved = state.arenas.carved().bytes;
        give_back_excess(pool, state, false).logged();
    }
    pool.raise_upkeep(state);
}

/// Leaves the caches empty, and only blocks that the GPU still uses pending.
pub fn flush_and_collect(pool: &Pool, state: &mut Guard) {
    state.flush_caches(&pool.shared);
    if !state.pending.is_empty() {
        collect(pool, state, collect::ALL);
        shrink(pool, state);
        state.flush_caches(&pool.shared);
    }
}

/// Gives back idle memory beyond `keep` bytes, as far as whole regions allow. It may wait for the GPU.
pub fn trim(pool: &Pool, keep: usize) -> Released {
    let mut state = pool.lock();
    let mut released = trim_locked(pool, &mut state, keep);
    released.add(do_upkeep(pool, &mut state, true));
    // The thread may have begun to poll the blocks that came out of the caches.
    resize::suspend_spare_thread(pool, &mut state);
    released
}

pub fn trim_locked(pool: &Pool, state: &mut Guard, keep: usize) -> Released {
    resize::suspend_spare_thread(pool, state);
    let mut released = Released::default();
    for waits in [false, true] {
        make_all_idle_memory_free(pool, state);
        let free = state.arenas.sum(|arena| arena.heap().free_bytes());
        released.add(give_back_idle(pool, state, free.saturating_sub(keep), waits));
    }
    state.history.flushes_for_growth = 0;
    state.history.floor = state.history.floor.min(state.arenas.main().attached());
    // Freeing addresses may wait for the driver, so releases leave it to a trim.
    if !state.resizes.any(ResizeKind::Ordinary) {
        let empty = state.arenas.take_empty_retired();
        state.unlocked(|| drop(empty));
    }
    released
}

/// Does the pool's upkeep: it gives back what the pool is not meant to keep. Without `may_wait`, only what needs no
/// wait for the GPU.
pub fn give_back_surplus(pool: &Pool, may_wait: bool) -> Released {
    do_upkeep(pool, &mut pool.lock(), may_wait)
}

fn do_upkeep(pool: &Pool, state: &mut Guard, may_wait: bool) -> Released {
    collect(pool, state, collect::ALL);
    if state.usage(&pool.shared).excess(true).wanted > 0 {
        state.flush_caches(&pool.shared);
    }
    let mut released = give_back_excess(pool, state, false);
    if may_wait && state.may_be_unpinned(&pool.shared) && !pool.config().spec.transport {
        released.add(give_back_excess(pool, state, true));
    }
    let upkeep = state.upkeep(&pool.shared);
    pool.report_upkeep(state, upkeep);
    released
}

/// Under memory pressure: gives back all idle memory that needs no wait for the GPU.
pub fn give_back_all_idle(pool: &Pool) {
    let mut state = pool.lock();
    resize::suspend_spare_thread_in_a_shortage(pool, &mut state);
    make_all_idle_memory_free(pool, &mut state);
    give_back_idle(pool, &mut state, usize::MAX, false).logged();
}

/// Under memory pressure: the bytes of the idle regions whose release waits. It first waits for other threads that are
/// giving such regions back, and also returns whether there were any.
pub fn unpinnable_bytes(pool: &Pool) -> (usize, bool) {
    let mut state = pool.lock();
    flush_and_collect(pool, &mut state);
    let waited = resize::wait_for_unpins(pool, &mut state);
    (state.arenas.sum(|arena| arena.idle_region_bytes(true)), waited)
}

/// Under memory pressure: gives back those regions, unless they were reserved. Returns whether this thread or another
/// gave any back.
pub fn unpin_idle(pool: &Pool) -> bool {
    let mut state = pool.lock();
    state.spare.suspend(PAUSE_AFTER_SHORTAGE);
    let quota = state.usage(&pool.shared).above_floor();
    let released = give_back_quota(pool, &mut state, quota, true).logged();
    resize::wait_for_unpins(pool, &mut state) || released > 0
}

fn make_all_idle_memory_free(pool: &Pool, state: &mut Guard) {
    state.flush_caches(&pool.shared);
    collect(pool, state, collect::ALL);
    state.free_held_back(&pool.shared);
}

/// Gives back at least `bytes` of the idle regions whose release does, or does not, wait, if there are so many.
pub fn give_back_idle(pool: &Pool, state: &mut Guard, bytes: usize, waits: bool) -> Released {
    let detached = state.arenas.detach(bytes, waits);
    give_back_regions(pool, state, detached, waits)
}

/// Gives back the idle regions of the main arena that start in one of `ranges`, unless they were reserved. It may wait
/// for the GPU.
pub fn give_back_ranges(pool: &Pool, state: &mut Guard, ranges: &[Range<usize>]) {
    state.flush_caches(&pool.shared);
    for waits in [false, true] {
        let quota = state.usage(&pool.shared).above_floor();
        let is_in_ranges = |start| ranges.iter().any(|range| range.contains(&start));
        let detached = state.arenas.serving_mut(false).detach_where(quota, waits, is_in_ranges);
        give_back_regions(pool, state, detached, waits).logged();
    }
}

#[inline]
fn give_back_excess(pool: &Pool, state: &mut Guard, waits: bool) -> Released {
    let quota = state.usage(&pool.shared).excess(waits);
    give_back_quota(pool, state, quota, waits)
}

#[inline]
fn give_back_quota(pool: &Pool, state: &mut Guard, quota: Quota, waits: bool) -> Released {
    let detached = state.arenas.detach_excess(quota, waits);
    if detached.is_empty() { Released::default() } else { give_back_regions(pool, state, detached, waits) }
}

fn give_back_regions(pool: &Pool, state: &mut Guard, detached: Vec<(Hole, Region)>, waits: bool) -> Released {
    if detached.is_empty() {
        return Released::default();
    }
    let kind = if waits { ResizeKind::Unpin } else { ResizeKind::Ordinary };
    let outcomes: Vec<_> = resize::run_unlocked(pool, state, kind, || {
        detached.into_iter().map(|(hole, region)| (hole, region.range().len(), region.release())).collect()
    });
    let mut released = Released { waited: waits, ..Released::default() };
    for (hole, len, outcome) in outcomes {
        let arena = state.arenas.get(hole.arena());
        // The budget's room opens only once the statistics show it, so that no peak exceeds the limit.
        let (_charge, kept) = match outcome {
            Ok(charge) => {
                released.bytes += len;
                (Some(charge), None)
            }
            Err(failure) => {
                let (kept, error) = *failure;
                released.add_failure(pool, len, error);
                (None, kept)
            }
        };
        if let Some(region) = kept {
            arena.restore(hole, region);
        } else {
            arena.forget(hole);
            pool.shared.held.lower(len);
        }
    }
    log::info(format_args!("{pool} gave back {}", Bytes(released.bytes)));
    pool.raise_upkeep(state);
    released
}
