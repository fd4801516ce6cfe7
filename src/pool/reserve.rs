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
use crate::base::error::{Kind, Result, ensure, error};
use crate::base::units::{Bytes, round_down};
use crate::block::ArenaId;
use crate::region::budget;
use std::ops::Range;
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
        state.history.reserves += 1;
        let outcome = Reserve::new(pool, &state, bytes, in_steps).run(&mut state);
        state.history.reserves -= 1;
        if outcome.is_ok() {
            let reserved = bytes.next_multiple_of(state.source.granule()).min(state.arenas.main().held());
            state.history.floor = state.history.floor.max(reserved);
        }
        shrink::shrink(pool, &mut state);
        outcome
    });
    outcome.map_err(|error| error.during(format_args!("{pool} cannot reserve {}", Bytes(bytes))))
}

fn check(pool: &Pool, bytes: usize) -> Result<()> {
    check_size(bytes)?;
    let config = pool.config();
    for (setting, most) in
        [("max_bytes", config.max_bytes.unwrap_or(usize::MAX)), ("max_blocks", config.all_slots_bytes())]
    {
        ensure!(bytes <= most, TooLarge, "it holds {most} bytes at most; raise {setting}");
    }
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
    steps: Vec<Range<usize>>,
    shortage: Shortage,
}

impl<'a> Reserve<'a> {
    fn new(pool: &'a Pool, state: &PoolState, bytes: usize, in_steps: bool) -> Self {
        let main = state.arenas.main();
        let purpose = if main.held() == 0 { Purpose::FirstReserve } else { Purpose::LaterReserve };
        let (steps, shortage) = Default::default();
        Self { pool, bytes, in_steps, purpose, arena: main.id(), steps, shortage }
    }

    fn run(mut self, state: &mut Guard) -> Result<()> {
        // A reserve that the budget refuses must fail before it has pinned anything, and so is asked for whole.
        let missing = self.missing(state);
        self.in_steps = self.in_steps && missing > 0 && missing <= state.unlocked(budget::room);
        loop {
            state.check_open()?;
            if state.arenas.main().id() != self.arena {
                self = Self::new(self.pool, state, self.bytes, self.in_steps);
            }
            if self.missing(state) == 0 {
                return Ok(());
            }
            if state.resizes.any(ResizeKind::Ordinary) {
                resize::wait(self.pool, state, Duration::MAX)?;
            } else if !self.in_steps {
                self.grow_whole(state)?;
            } else if let Err(error) = self.grow_by_a_step(state) {
                shrink::give_back_ranges(self.pool, state, &self.steps);
                if error.kind() != Kind::OutOfMemory {
                    return Err(error);
                }
                // Only a request for the whole can tell whether the other pools' idle memory would be enough.
                self = Self::new(self.pool, state, self.bytes, false);
            }
        }
    }

    /// What is still to be added. A trim may take steps away meanwhile, but cannot keep the reserve going for ever.
    fn missing(&self, state: &PoolState) -> usize {
        let (shared, config) = (&self.pool.shared, self.pool.config());
        let unit = growth::cost(&state.snapshot(shared, Demand::Ahead(Ahead::new(1, self.purpose))));
        let reachable = round_down(round_down(config.limit(), unit), config.growth_unit());
        self.bytes.min(reachable).saturating_sub(state.arenas.main().held().max(self.added()))
    }

    fn added(&self) -> usize {
        self.steps.iter().map(Range::len).sum()
    }

    /// Plans a growth by all that is missing.
    fn plan(&self, state: &PoolState) -> Result<(Demand, Growth)> {
        let (shared, missing) = (&self.pool.shared, self.missing(state));
        let bytes = missing.next_multiple_of(self.pool.config().growth_unit()).min(shared.room()).max(missing);
        let follows = self.steps.last().map(|step| step.end);
        let demand = Demand::Ahead(Ahead { bytes, purpose: self.purpose, follows });
        let Some(growth) = growth::plan(&state.snapshot(shared, demand)) else {
            let other = Bytes(shared.held.level() - state.arenas.main().held());
            return Err(error!(
                Exhausted,
                "oversize or invalidated blocks hold {other} of max_bytes; release them and trim"
            ));
        };
        Ok((demand, growth))
    }

    fn grow_whole(&mut self, state: &mut Guard) -> Result<()> {
        let may_unpin = self.pool.config().acquire_may_unpin();
        let (plan, allowed) = (self.plan(state)?, if may_unpin { Relief::WithWaiting } else { Relief::WithoutWaiting });
        match grow::grow_or_relieve(self.pool, state, plan, &mut self.shortage, allowed)? {
            Outcome::OutOfMemory(error) => Err(error),
            Outcome::Grew | Outcome::Relieved => Ok(()),
        }
    }

    fn grow_by_a_step(&mut self, state: &mut Guard) -> Result<()> {
        let (demand, whole) = self.plan(state)?;
        let step = growth::reserve_step(&state.snapshot(&self.pool.shared, demand), whole, self.added());
        let range = grow::grow(self.pool, state, demand, step).map_err(|error| match self.added() {
            0 => error,
            added => error.during(format_args!("in the step after {}", Bytes(added))),
        })?;
        self.steps.extend(range);
        if self.missing(state) > 0 {
            resize::yield_to_acquires(self.pool, state);
        }
        Ok(())
    }
}
