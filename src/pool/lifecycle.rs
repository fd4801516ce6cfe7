//! Reserves memory ahead of need, and retires all of a pool's memory.

#![forbid(unsafe_code)]

use super::grow::{self, Outcome};
use super::instance::{Guard, Pool};
use super::policy::{Demand, growth};
use super::request::check_size;
use super::resizes::ResizeKind;
use super::shortage::{Relief, Shortage};
use super::state::Status;
use super::{resize, shrink};
use crate::base::error::{Result, ensure, error};
use crate::base::units::{Bytes, round_down};
use crate::fence;
use crate::region::{Region, RegionInfo};
use std::time::Duration;

/// Grows until the pool holds `bytes`.
pub fn reserve(pool: &Pool, bytes: usize) -> Result<()> {
    let outcome = check_reserve(pool, bytes).and_then(|()| grow_to(pool, &mut pool.lock(), bytes));
    outcome.map_err(|error| error.during(format_args!("{pool} cannot reserve {}", Bytes(bytes))))
}

fn check_reserve(pool: &Pool, bytes: usize) -> Result<()> {
    check_size(bytes)?;
    let in_slots = pool.config().slots.map_or(usize::MAX, |slots| slots.max.saturating_mul(slots.len()));
    let most = pool.config().max_bytes.unwrap_or(usize::MAX).min(in_slots);
    ensure!(bytes <= most, TooLarge, "it holds {most} bytes at most; raise max_bytes or max_blocks");
    Ok(())
}

fn grow_to(pool: &Pool, state: &mut Guard, bytes: usize) -> Result<()> {
    let (shared, config) = (&pool.shared, pool.config());
    let block_len = config.slots.map_or(1, |slots| slots.len());
    let allowed = if config.acquire_may_unpin() { Relief::WithWaiting } else { Relief::WithoutWaiting };
    let mut shortage = Shortage::default();
    loop {
        state.check_open()?;
        let unit = growth::cost(&state.snapshot(shared, Demand::Reserve(1)));
        let (reachable, held) = (round_down(round_down(config.limit(), unit), block_len), state.arenas.main().held());
        let missing = bytes.min(reachable).saturating_sub(held);
        if missing == 0 {
            state.history.floor = state.history.floor.max(bytes.next_multiple_of(state.source.granule()).min(held));
            shrink::shrink(pool, state);
            return Ok(());
        }
        if state.resizes.any(ResizeKind::Ordinary) {
            resize::wait(pool, state, Duration::MAX)?;
            continue;
        }
        let demand = Demand::Reserve(missing.next_multiple_of(block_len).min(shared.room()).max(missing));
        let Some(growth) = growth::plan(&state.snapshot(shared, demand)) else {
            let other = Bytes(shared.held.level() - held);
            return Err(error!(
                Exhausted,
                "oversize or invalidated blocks hold {other} of max_bytes; release them and trim"
            ));
        };
        if let Outcome::OutOfMemory(error) =
            grow::grow_or_relieve(pool, state, (demand, growth), &mut shortage, allowed)?
        {
            return Err(error);
        }
    }
}

/// Makes sure that no memory which the pool holds now is handed out again.
pub fn invalidate(pool: &Pool) {
    let waited = retire(pool, &mut pool.lock());
    pool.process.give_back_surplus(waited);
}

/// Closes the pool and gives back all that is idle. The rest follows as its blocks come back.
pub fn destroy(pool: &Pool) {
    pool.close();
    let mut state = pool.lock();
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

/// Retires the arenas, and gives back their idle regions. Returns whether the pool had regions whose release waits, in
/// which case the caller expects a wait.
fn retire(pool: &Pool, state: &mut Guard) -> bool {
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
