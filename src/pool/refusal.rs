//! Why a pool cannot serve a request now, and whether it ever could.

use super::central::{Locked, MAIN, OVERSIZE};
use super::config::Fit;
use super::plan::Order;
use crate::base::error::{Error, Kind, error};
use crate::base::units::Bytes;
use crate::fence::State;
use crate::region::budget;
use std::ops::Range;

impl Locked<'_> {
    /// Whether `error` is one that releases to this pool can end.
    pub fn may_pass(&self, error: &Error, fit: &Fit) -> bool {
        let over_budget = error.kind() == Kind::OutOfMemory && !error.is_from_driver();
        // The budget's room is read from files, so it is asked only if the pool does not hold enough by itself.
        let lacking = fit.len.saturating_sub(self.pool.held.level());
        error.kind() == Kind::Exhausted || (over_budget && (lacking == 0 || lacking <= budget::room()))
    }

    /// Whether the request would fail even if every block that can come back did.
    pub fn is_hopeless(&self, fit: &Fit) -> bool {
        let lost = || self.pending.states().filter(|(_, state)| *state == State::Unknown).map(|(idle, _)| idle);
        let mut quarantined: Vec<_> = lost().map(|idle| idle.range()).collect();
        quarantined.sort_by_key(|block| block.start);
        let (mut listed, mut returnable, mut fits_in_place) = (0, 0, false);
        for (place, stock) in self.stocks.iter().enumerate() {
            let serves = place == OVERSIZE || (place == MAIN && !fit.oversize);
            for region in stock.regions() {
                let (len, clear) = (region.range().len(), longest_clear(region.range(), &quarantined));
                let may_go = !region.release_waits() || self.pool.config.acquire_may_unpin();
                let goes = may_go && clear == len && (place != MAIN || self.may_trade(Order::Block(*fit)));
                listed += len;
                returnable += if goes { len } else { 0 };
                fits_in_place |= serves && region.spans().any(|span| longest_clear(span, &quarantined) >= fit.len);
            }
        }
        let being_trimmed = listed < self.pool.held.level();
        let could_grow = self.cost(Order::Block(*fit)) <= self.room() + returnable;
        let slots = self.pool.config.slots.filter(|_| !fit.oversize);
        let no_slot = slots.is_some_and(|slots| lost().filter(|idle| idle.is_slot()).count() >= slots.max);
        let nothing_out = self.carved.blocks == quarantined.len();
        no_slot || (!being_trimmed && (nothing_out || !(could_grow || fits_in_place)))
    }

    /// Why a request fails at the limit.
    pub fn exhausted(&self, fit: &Fit) -> Error {
        if self.could_never_hold(fit) {
            let cost = Bytes(self.cost(Order::Block(*fit)));
            return error!(
                TooLarge,
                "in {} memory the block takes {cost}; raise max_bytes",
                self.source.backing.name()
            );
        }
        let (config, waiting) = (&self.pool.config, self.waiting());
        let part = |bytes, what| if bytes == 0 { String::new() } else { format!(", {} {what}", Bytes(bytes)) };
        let parts = part(waiting.pending, "waiting on the GPU") + &part(waiting.quarantined, "in quarantine");
        // The adapters wait for the GPU themselves, and their users have no timeout to pass.
        let remedy = if waiting.pending > waiting.in_graphs { "pass a timeout" } else { "release blocks" };
        if let Some(slots) = config.slots.filter(|slots| !fit.oversize && self.carved.slots >= slots.max) {
            return error!(Exhausted, "all {} slots are taken{parts}; {remedy} or raise max_blocks", slots.max);
        }
        let trim = match self.idle_region_bytes(true) {
            bytes if bytes > 0 && self.cost(Order::Block(*fit)) <= self.room() + bytes => {
                format!(", trim the pool to free {},", Bytes(bytes))
            }
            _ => String::new(),
        };
        error!(
            Exhausted,
            "{} of {} is held, {} of it in use{parts}, and the largest free block is {}; {remedy}{trim} or raise max_bytes",
            Bytes(self.pool.held.level()),
            Bytes(config.limit()),
            Bytes(self.carved.bytes - waiting.pending - waiting.quarantined),
            Bytes(self.main().heap().largest_free())
        )
    }
}

/// The longest part of `region` that none of the sorted `blocks` touches.
fn longest_clear(region: Range<usize>, blocks: &[Range<usize>]) -> usize {
    let inside = blocks[blocks.partition_point(|block| block.end <= region.start)..].iter();
    let (mut from, mut longest) = (region.start, 0);
    for block in inside.take_while(|block| block.start < region.end) {
        (from, longest) = (block.end, block.start.saturating_sub(from).max(longest));
    }
    region.end.saturating_sub(from).max(longest)
}
