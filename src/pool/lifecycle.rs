//! Retires all of a pool's memory: on an invalidate, and when the pool is destroyed.

#![forbid(unsafe_code)]

use super::instance::{Guard, Pool};
use super::state::Status;
use super::{resize, shrink};
use crate::fence;
use crate::region::{Region, RegionInfo};

/// Makes sure that no memory which the pool holds now is handed out again.
pub fn invalidate(pool: &Pool) {
    let waited = retire(pool, &mut pool.lock());
    pool.process.give_back_surplus(waited);
}

/// Closes the pool and gives back all that is idle. The rest follows as its blocks come back.
pub fn destroy(pool: &Pool) {
    pool.close();
    let mut state = pool.lock();
    end_spare_thread(pool, &mut state);
    // A region callback may be gone once this returns, so no region is left for a later call, or another thread, to
    // remove.
    let has_callback = state.source.callback().is_some();
    if has_callback && !state.pending.is_empty() {
        // After a failure, what the GPU has not finished with stays, as the header says.
        let _ = state.unlocked(fence::drain);
    }
    let waited = retire(pool, &mut state);
    if has_callback {
        resize::wait_for_unpins(pool, &mut state);
    }
    state.status = Status::Destroyed;
    pool.raise_upkeep(&mut state);
    drop(state);
    if let Some(overflow) = pool.overflow() {
        destroy(overflow);
    }
    pool.process.give_back_surplus(waited);
}

/// Waits for the spare thread of a closed pool to end, unless this is called from a callback that it waits for.
fn end_spare_thread(pool: &Pool, state: &mut Guard) {
    let Some(thread) = state.spare.take_thread() else { return };
    if resize::suspend_spare_thread(pool, state) && !thread.is_current() {
        state.unlocked(|| drop(thread));
    } else {
        thread.detach();
    }
}

/// Retires the arenas, and gives back their idle regions. Returns whether the pool had regions whose release waits, in
/// which case the caller expects a wait.
fn retire(pool: &Pool, state: &mut Guard) -> bool {
    resize::suspend_spare_thread(pool, state);
    state.flush_caches(&pool.shared);
    state.arenas.retire_all();
    state.history.floor = 0;
    notice_resets(state);
    let waits = state.arenas.iter().any(|(_, arena)| arena.has_regions(true));
    shrink::trim_locked(pool, state, 0).logged();
    pool.raise_upkeep(state);
    state.notify_waiters();
    waits
}

/// Finds the retired regions that a device reset has unpinned. They count as pageable, and go back without a wait.
fn notice_resets(state: &mut Guard) {
    let regions = state.arenas.retired().iter().flat_map(|arena| arena.regions());
    let mut pinned: Vec<_> = regions.map(Region::info).filter(|info| info.context.is_some()).cloned().collect();
    state.unlocked(|| pinned.retain_mut(RegionInfo::refresh));
    for unpinned in pinned {
        state.arenas.mark_unpinned(unpinned.range.start);
    }
}
