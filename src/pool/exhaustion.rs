//! Why a pool at its limit cannot serve a request, and whether it ever could.

#![forbid(unsafe_code)]

use super::arenas::Role;
use super::policy::{Demand, growth};
use super::request::Fit;
use super::shared::Shared;
use super::state::PoolState;
use crate::base::error::{Error, Kind, error};
use crate::base::units::Bytes;
use crate::block::Block;
use crate::fence::State;
use crate::region::budget;
use std::ops::Range;

/// The most that growing for the block takes from the limit.
pub fn cost(shared: &Shared, state: &PoolState, fit: &Fit) -> usize {
    growth::cost(&state.snapshot(shared, Demand::Block(*fit)))
}

pub fn exceeds_limit(shared: &Shared, state: &PoolState, fit: &Fit) -> bool {
    cost(shared, state, fit) > shared.config.limit()
}

/// Whether the main arena's idle regions may be traded for the block. Reserved slots are not, for an oversize block.
pub fn may_trade(state: &PoolState, fit: &Fit) -> bool {
    !fit.oversize || state.history.floor == 0
}

/// Whether releases to this pool could end `error`.
pub fn is_temporary(shared: &Shared, error: &Error, fit: &Fit) -> bool {
    match error.kind() {
        Kind::Exhausted => true,
        Kind::OutOfMemory if !error.is_from_driver() => {
            // The budget's room is read from files, so it is asked only if the pool does not hold enough by itself.
            let lacking = fit.len.saturating_sub(shared.held.level());
            lacking == 0 || lacking <= budget::room()
        }
        _ => false,
    }
}

/// Whether the request would fail even if every block that is not quarantined came back.
pub fn is_hopeless(shared: &Shared, state: &PoolState, fit: &Fit) -> bool {
    let quarantined = quarantined(state);
    if !fit.oversize
        && let Some(slots) = shared.config.slots
        && quarantined.iter().filter(|block| block.is_slot()).count() >= slots.max
    {
        return true;
    }
    let (mut attached, mut tradable, mut fits_in_place) = (0, 0, false);
    for (role, arena) in state.arenas.iter() {
        let serves = role == Role::Oversize || (role == Role::Main && !fit.oversize);
        for region in arena.regions() {
            let len = region.range().len();
            let may_go = !region.release_waits() || shared.config.acquire_may_unpin();
            let is_clear = longest_clear(region.range(), &quarantined) == len;
            attached += len;
            if may_go && is_clear && (role != Role::Main || may_trade(state, fit)) {
                tradable += len;
            }
            fits_in_place |= serves && region.spans().any(|span| longest_clear(span, &quarantined) >= fit.len);
        }
    }
    if attached < shared.held.level() {
        // Another thread is giving regions back, which will leave room.
        return false;
    }
    let none_can_return = state.arenas.carved().blocks == quarantined.len();
    let could_grow = cost(shared, state, fit) <= shared.room() + tradable;
    none_can_return || !(could_grow || fits_in_place)
}

/// The quarantined blocks, by address.
fn quarantined(state: &PoolState) -> Vec<&Block> {
    if state.pending.totals().quarantined_bytes == 0 {
        return Vec::new();
    }
    let unknown = state.pending.states().filter(|(_, uses)| *uses == State::Unknown);
    let mut blocks: Vec<_> = unknown.map(|(block, _)| block).collect();
    blocks.sort_by_key(|block| block.base());
    blocks
}

/// The longest part of `range` that none of the sorted `blocks` touches.
fn longest_clear(range: Range<usize>, blocks: &[&Block]) -> usize {
    let first = blocks.partition_point(|block| block.range().end <= range.start);
    let (mut from, mut longest) = (range.start, 0);
    for block in blocks[first..].iter().take_while(|block| block.base() < range.end) {
        longest = longest.max(block.base().saturating_sub(from));
        from = block.range().end;
    }
    longest.max(range.end.saturating_sub(from))
}

/// The error of a request that fails at the limit.
pub fn error(shared: &Shared, state: &PoolState, fit: &Fit, has_timeout: bool) -> Error {
    let cost = cost(shared, state, fit);
    if cost > shared.config.limit() {
        let backing = state.source.backing().name();
        return error!(TooLarge, "in {backing} memory the block takes {}; raise max_bytes", Bytes(cost));
    }
    let pending = state.pending.totals();
    let part = |bytes, what| if bytes == 0 { String::new() } else { format!(", {} {what}", Bytes(bytes)) };
    let parts = part(pending.pending_bytes, "waiting on the GPU") + &part(pending.quarantined_bytes, "in quarantine");
    // The adapters wait for the GPU themselves, and their users have no timeout to pass.
    let remedy = match pending.pending_bytes > pending.graph_bytes {
        true if has_timeout => "wait longer",
        true => "pass a timeout",
        false => "release blocks",
    };
    if state.arenas.is_out_of_slots(fit) {
        let slots = state.arenas.carved().slots;
        return error!(Exhausted, "all {slots} slots are taken{parts}; {remedy} or raise max_blocks");
    }
    let trimmable = state.arenas.sum(|arena| arena.idle_region_bytes(true));
    let trim_helps = trimmable > 0 && cost <= shared.room() + trimmable;
    let trim = if trim_helps { format!(", trim the pool to free {},", Bytes(trimmable)) } else { String::new() };
    let outside = if fit.oversize { " outside the slots" } else { "" };
    error!(
        Exhausted,
        "{} of {} is held, {} of it in use{parts}, and the largest free block{outside} is {}; \
         {remedy}{trim} or raise max_bytes",
        Bytes(shared.held.level()),
        Bytes(shared.config.limit()),
        Bytes(state.arenas.carved().bytes - pending.pending_bytes - pending.quarantined_bytes),
        Bytes(state.arenas.serving(fit.oversize).heap().largest_free())
    )
}
