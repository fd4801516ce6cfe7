//! Grows a pool ahead of need, in steps that other threads can use at once.

#![forbid(unsafe_code)]

use super::grow::{self, Outcome};
use super::instance::{Guard, Pool};
use super::policy::growth::{self, Growth};
use super::policy::{Ahead, Demand, Purpose};
use super::request::check_size;
use super::resizes::ResizeKind;
use super::shortage::{Relief, Shortage};
use super::state::PoolState;
use super::{resize, shrink};
use crate::base::error::{Error, Kind, Result, ensure, error};
use crate::base::units::{Bytes, round_down};
use crate::block::ArenaId;
use crate::region::budget;
use std::time::Duration;

/// Grows until the pool holds `bytes`.
pub fn reserve(pool: &Pool, bytes: usize) -> Result<()> {
    run(pool, bytes, true)
}

/// Pins a new pool's initial memory, in one step.
pub fn reserve_initial(pool: &Pool) -> Result<()> {
    run(pool, pool.config().initial(), false)
}

fn run(pool: &Pool, bytes: usize, in_steps: bool) -> Result<()> {
    let outcome = check(pool, bytes).and_then(|()| {
        let mut state = pool.lock();
        let mut reserve = Reserve::new(pool, &state, bytes, in_steps);
        reserve.run(&mut state).inspect_err(|error| reserve.undo(&mut state, error))
    });
    outcome.map_err(|error| error.during(format_args!("{pool} cannot reserve {}", Bytes(bytes))))
}

fn check(pool: &Pool, bytes: usize) -> Result<()> {
    check_size(bytes)?;
    let most = pool.config().max_bytes.unwrap_or(usize::MAX).min(pool.config().all_slots_bytes());
    ensure!(bytes <= most, TooLarge, "it holds {most} bytes at most; raise max_bytes or max_blocks");
    Ok(())
}

struct Reserve<'a> {
    pool: &'a Pool,
    /// What the pool is to hold.
    bytes: usize,
    in_steps: bool,
    purpose: Purpose,
    /// The main arena. After an invalidate, the reserve starts again in the new one.
    arena: ArenaId,
    /// What the steps so far have added to it.
    added: usize,
    /// Where the last step ended, if it was in place.
    end: Option<usize>,
    floor_before: usize,
    shortage: Shortage,
}

impl<'a> Reserve<'a> {
    fn new(pool: &'a Pool, state: &PoolState, bytes: usize, in_steps: bool) -> Self {
        let main = state.arenas.main();
        let purpose = if main.held() == 0 { Purpose::FirstReserve } else { Purpose::LaterReserve };
        let (arena, floor_before, shortage) = (main.id(), state.history.floor, Shortage::default());
        Self { pool, bytes, in_steps, purpose, arena, added: 0, end: None, floor_before, shortage }
    }

    fn run(&mut self, state: &mut Guard) -> Result<()> {
        // A reserve that the budget refuses must fail before it has pinned anything, and so is asked for whole.
        let missing = self.missing(state);
        self.in_steps = self.in_steps && missing > 0 && missing <= state.unlocked(budget::room);
        loop {
            state.check_open()?;
            if state.arenas.main().id() != self.arena {
                *self = Self::new(self.pool, state, self.bytes, self.in_steps);
            }
            let missing = self.missing(state);
            if missing == 0 {
                self.raise_floor(state);
                shrink::shrink(self.pool, state);
                return Ok(());
            }
            if self.added > 0 {
                resize::yield_to_acquires(self.pool, state);
            }
            if state.resizes.any(ResizeKind::Ordinary) {
                resize::wait(self.pool, state, Duration::MAX)?;
            } else if state.arenas.main().id() == self.arena {
                self.step(state)?;
            }
        }
    }

    /// What is still to be added. A trim may take steps away meanwhile, but cannot keep the reserve going for ever.
    fn missing(&self, state: &PoolState) -> usize {
        let (shared, config) = (&self.pool.shared, self.pool.config());
        let unit = growth::cost(&state.snapshot(shared, Demand::Ahead(Ahead::new(1, self.purpose))));
        let reachable = round_down(round_down(config.limit(), unit), config.growth_unit());
        self.bytes.min(reachable).saturating_sub(state.arenas.main().held().max(self.added))
    }

    fn step(&mut self, state: &mut Guard) -> Result<()> {
        let (shared, config) = (&self.pool.shared, self.pool.config());
        let missing = self.missing(state);
        if missing == 0 {
            return Ok(());
        }
        let bytes = missing.next_multiple_of(config.growth_unit()).min(shared.room()).max(missing);
        let demand = Demand::Ahead(Ahead { bytes, purpose: self.purpose, follows: self.end });
        let snapshot = state.snapshot(shared, demand);
        let Some(whole) = growth::plan(&snapshot) else {
            let other = Bytes(shared.held.level() - state.arenas.main().held());
            return Err(error!(
                Exhausted,
                "oversize or invalidated blocks hold {other} of max_bytes; release them and trim"
            ));
        };
        let growth = if self.in_steps { growth::reserve_step(&snapshot, whole, self.added) } else { whole };
        let allowed = if config.acquire_may_unpin() { Relief::WithWaiting } else { Relief::WithoutWaiting };
        let grown = state.history.grown;
        match grow::grow_or_relieve(self.pool, state, (demand, growth), &mut self.shortage, allowed)? {
            Outcome::OutOfMemory(error) => return Err(error),
            Outcome::Relieved => {}
            Outcome::Grew => {
                self.added += state.history.grown.wrapping_sub(grown);
                self.end = if let Growth::InPlace(plan) = growth { Some(plan.start + plan.len) } else { None };
                if self.added > 0 {
                    self.raise_floor(state);
                }
            }
        }
        Ok(())
    }

    /// Protects what has been reserved so far from `keep_bytes`.
    fn raise_floor(&self, state: &mut PoolState) {
        let reserved = self.bytes.next_multiple_of(state.source.granule()).min(state.arenas.main().held());
        state.history.floor = state.history.floor.max(reserved);
    }

    /// After a failure, gives back as much as the steps have added, if that is idle.
    fn undo(&self, state: &mut Guard, error: &Error) {
        // A closed pool keeps its memory until it is destroyed.
        if self.added == 0 || error.kind() == Kind::Cancelled {
            return;
        }
        state.history.floor = state.history.floor.min(self.floor_before);
        state.flush_caches(&self.pool.shared);
        let waits = self.end.is_none() && state.arenas.main().has_regions(true);
        shrink::give_back_idle(self.pool, state, self.added, waits).logged();
    }
}
