//! Carries out a growth plan. One thread grows a pool at a time, and others are served from idle memory meanwhile.

#![forbid(unsafe_code)]

use super::instance::{Guard, Pool};
use super::policy::growth::{self, Growth, RegionPlan};
use super::policy::{self, Demand, Purpose, Snapshot};
use super::resize;
use super::resizes::ResizeKind::Ordinary;
use super::shortage::{Relief, Shortage};
use super::state::PoolState;
use crate::base::error::{Error, Kind, Result};
use crate::base::log;
use crate::base::units::{Bytes, round_down};
use crate::block::{self, ArenaId};
use crate::region::{self, Backing, Region, Shape, Source, budget};
use crate::{fence, heap, os};
use std::ops::Range;

/// What came of [`grow_or_relieve`].
pub enum Outcome {
    Grew,
    /// The process was out of memory, and the pools have given back what they could.
    Relieved,
    /// The process is out of memory, and nothing more can be done about it.
    OutOfMemory(Error),
}

/// Takes one step toward `demand`. If the process is out of memory, takes the next step of `shortage` instead.
pub fn grow_or_relieve(
    pool: &Pool,
    state: &mut Guard,
    (demand, growth): (Demand, Growth),
    shortage: &mut Shortage,
    allowed: Relief,
) -> Result<Outcome> {
    let error = match grow(pool, state, demand, growth) {
        Ok(_) => return Ok(Outcome::Grew),
        Err(error) if error.kind() == Kind::OutOfMemory => error,
        Err(error) => return Err(error),
    };
    if shortage.has_begun() && !error.is_from_driver() && grow_by_remainder(pool, state, demand)? {
        return Ok(Outcome::Grew);
    }
    Ok(match state.unlocked(|| shortage.relieve(pool.process, allowed, demand.len(), error)) {
        Ok(()) => Outcome::Relieved,
        Err(error) => Outcome::OutOfMemory(error),
    })
}

/// After the budget has refused the usual step, tries to grow by what it has left. Returns whether that worked.
fn grow_by_remainder(pool: &Pool, state: &mut Guard, demand: Demand) -> Result<bool> {
    let room = round_down(budget::room(), os::page_size()).min(pool.shared.room());
    let plan = growth::plan(&Snapshot { room, ..state.snapshot(&pool.shared, demand) });
    let Some(growth) = plan else { return Ok(false) };
    match grow(pool, state, demand, growth) {
        Err(error) if error.kind() == Kind::Cancelled => Err(error),
        outcome => Ok(outcome.is_ok()),
    }
}

/// Carries out `growth`, or failing that a growth of another backing. Success means that the heap is worth a new look.
/// Returns the range of the memory that it added, if any.
pub fn grow(pool: &Pool, state: &mut Guard, demand: Demand, growth: Growth) -> Result<Option<Range<usize>>> {
    let (arena, usual) = (state.arenas.serving(demand.is_oversize()).id(), state.source.backing());
    let (backing, outcome) = match growth {
        Growth::Addresses(needed) => (usual, add_addresses(pool, state, arena, demand, needed).map(|()| None)),
        Growth::InPlace(plan) => (usual, fill(pool, state, arena, plan).map(Some)),
        Growth::Region(plan) => (plan.backing, add_region(pool, state, arena, demand, plan).map(Some)),
    };
    let Err(error) = outcome else { return outcome };

    let plan_region = |state: &PoolState, backing| growth::plan_region(&state.snapshot(&pool.shared, demand), backing);
    if let Some(next) = state.source.step_down(backing, &error) {
        if state.source.backing() == next {
            return Ok(None);
        }
        if let Some(growth) = plan_region(state, next) {
            return grow(pool, state, demand, growth);
        }
    }
    // A later request may still get pinned memory, so none of the spare is pageable.
    if state.source.may_page(&error)
        && !demand.is_for(Purpose::Spare)
        && let Some(growth) = plan_region(state, Backing::Pageable)
    {
        let added = grow(pool, state, demand, growth)?;
        region::note_pageable(&error);
        return Ok(added);
    }
    Err(error)
}

fn add_addresses(pool: &Pool, state: &mut Guard, arena: ArenaId, demand: Demand, needed: usize) -> Result<()> {
    let (source, total) = (state.source.clone(), pool.shared.held.level() + needed);
    let space = resize::run_unlocked(pool, state, Ordinary, || {
        // Addresses are kept, so a request that the budget refuses must not reserve any.
        source.charge(demand.len())?;
        let wanted = growth::address_space(total, pool.config().limit(), os::mapping::address_limit());
        source.reserve(needed, wanted, demand.alignment())
    })?;
    state.arenas.get(arena).add_space(space);
    Ok(())
}

fn fill(pool: &Pool, state: &mut Guard, arena: ArenaId, plan: heap::Plan) -> Result<Range<usize>> {
    let source = state.source.clone();
    let (space, range) = state.arenas.get(arena).begin_fill(plan);
    let pieces = resize::run_unlocked(pool, state, Ordinary, move || -> Result<_> {
        pool.process.give_back_surplus(false);
        let pieces = source.fill(&space, range.clone())?;
        prepare_for_blocks(&range)?;
        Ok(pieces)
    });
    state.arenas.get(arena).end_fill(pieces.is_ok());
    Ok(commit(pool, state, arena, pieces?))
}

fn add_region(
    pool: &Pool,
    state: &mut Guard,
    arena: ArenaId,
    demand: Demand,
    plan: RegionPlan,
) -> Result<Range<usize>> {
    let source = state.source.clone();
    let region = resize::run_unlocked(pool, state, Ordinary, || {
        pool.process.give_back_surplus(false);
        pin_with_slack(&source, plan)
    })?;
    state.history.previous_block = demand.len();
    Ok(commit(pool, state, arena, vec![region]))
}

/// Pins the planned region, or the shorter one if memory is short.
fn pin_with_slack(source: &Source, plan: RegionPlan) -> Result<Region> {
    let Some(shorter) = plan.shorter else { return pin(source, plan.backing, plan.shape) };
    if plan.all_or_nothing || policy::is_affordable(plan.shape.len - shorter.len, budget::room()) {
        match pin(source, plan.backing, plan.shape) {
            Err(error) if error.kind() == Kind::OutOfMemory => {}
            outcome => return outcome,
        }
    }
    pin(source, plan.backing, shorter)
}

fn pin(source: &Source, backing: Backing, shape: Shape) -> Result<Region> {
    let mut region = source.region(backing, shape)?;
    prepare_for_blocks(&region.range())?;
    if let Some(callback) = source.callback() {
        region.announce(callback)?;
    }
    Ok(region)
}

/// Readies new memory for blocks: the page map covers it, and a wait for every GPU covers the current context.
pub fn prepare_for_blocks(range: &Range<usize>) -> Result<()> {
    fence::note_current_context();
    block::prepare(range)
}

/// Adds regions that follow one another, and returns their range.
fn commit(pool: &Pool, state: &mut PoolState, arena: ArenaId, regions: Vec<Region>) -> Range<usize> {
    let start = regions[0].range().start;
    let bytes = regions.iter().map(|region| region.range().len()).sum();
    log::info(format_args!("{pool} grew by {} of {} memory", Bytes(bytes), regions[0].info().backing.name()));
    pool.shared.held.raise(bytes);
    state.history.least_carved = usize::MAX;
    for region in regions {
        state.arenas.get(arena).add(region);
    }
    start..start + bytes
}
