//! Back-pressure: waiting at a pool's limit.

use super::Pool;
use super::acquire::{Effort, Unpin};
use super::block::Idle;
use super::central::Locked;
use super::config::{Fit, Request};
use super::line::Place;
use crate::base::error::{Kind, Result, ensure, error};
use crate::fence::Deadline;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

/// Trading idle pieces for room takes milliseconds. A waiter first gives the GPU this long to hand blocks back.
const PATIENCE: Duration = Duration::from_millis(5);
/// How often a waiter at the process's budget takes idle memory from other pools, which empties their caches.
const RELIEF_PERIOD: Duration = Duration::from_millis(100);
/// How often a waiter that may give back idle regions tries again after its wait has come to seem hopeless.
const LAST_TRIES: u32 = 2;

impl Pool {
    /// Without `max_bytes`, slots and oversize blocks take nothing from each other, so they wait in two lines.
    pub fn waits_apart(&self, size: usize) -> bool {
        self.config.slots.is_some_and(|slots| size > slots.size) && self.config.max_bytes.is_none()
    }

    /// Whether a checked request would fail however long it waited.
    pub fn could_never_serve(&self, request: &Request) -> bool {
        self.config.fit(request).map_or(true, |fit| self.lock().could_never_hold(&fit))
    }

    /// Ends the wait of [`Self::acquire_unless`] as soon as it would hold anyone up.
    pub fn withdraw(&self, withdrawn: &AtomicBool) {
        let mut pool = self.lock();
        withdrawn.store(true, Relaxed);
        pool.line.stir();
    }
}

impl Locked<'_> {
    pub fn obtain_in_turn(&mut self, fit: &Fit, request: &Request, withdrawn: Option<&AtomicBool>) -> Result<Idle> {
        let (apart, timeout) = (self.pool.waits_apart(request.size), request.timeout);
        self.serve_sleepers();
        let may_unpin = self.pool.config.acquire_may_unpin() && !request.never_unpins;
        let unpin = if may_unpin && timeout.is_zero() { Unpin::AsLastResort } else { Unpin::Never };
        let first = self.attempt(fit, None, apart, Effort { trade: timeout.is_zero(), relieve: true, unpin });
        match &first {
            Err(error) if !timeout.is_zero() && self.may_pass(error, fit) => {}
            // No release to this pool would help, but the other pools' idle regions may.
            Err(error) if !timeout.is_zero() && may_unpin && error.kind() == Kind::OutOfMemory => {
                return self.attempt(
                    fit,
                    None,
                    apart,
                    Effort { trade: true, relieve: true, unpin: Unpin::AsLastResort },
                );
            }
            _ => return first,
        }
        let (place, deadline) = (self.line.join(apart), Deadline::after(timeout));
        let outcome = self.wait_in_line(fit, &place, apart, deadline, withdrawn);
        self.line.leave(&place);
        self.serve_sleepers();
        outcome
    }

    /// Gives free memory to the sleeping waiters, in order, for as long as it lasts.
    #[inline]
    pub fn serve_sleepers(&mut self) {
        if self.line.is_empty() || self.closed {
            return;
        }
        for apart in [false, true] {
            while let Some(idle) = self.line.first_wish(apart).and_then(|fit| self.take(&fit)) {
                self.tally.hits += 1;
                self.line.serve_first(apart, idle);
            }
        }
    }

    fn attempt(&mut self, fit: &Fit, place: Option<&Place>, apart: bool, effort: Effort) -> Result<Idle> {
        self.check_open()?;
        match self.line.ahead_of(place, apart) {
            0 => self.obtain(fit, effort),
            _ if self.could_never_hold(fit) => Err(self.exhausted(fit)),
            ahead => {
                Err(error!(Exhausted, "it is at its limit, and {ahead} earlier requests are waiting; pass a timeout"))
            }
        }
    }

    fn wait_in_line(
        &mut self,
        fit: &Fit,
        place: &Place,
        apart: bool,
        deadline: Deadline,
        withdrawn: Option<&AtomicBool>,
    ) -> Result<Idle> {
        let (mut counted, mut faulted, mut next_relief, mut last_tries) = (false, false, PATIENCE, 0);
        loop {
            let waited = deadline.waited();
            let (trade, expired) = (waited >= PATIENCE.min(deadline.allowed), waited >= deadline.allowed);
            let unpin = match self.pool.config.acquire_may_unpin() {
                true if expired || last_tries > 0 => Unpin::AsLastResort,
                true if trade => Unpin::UnlessBlocksReturn,
                _ => Unpin::Never,
            };
            let effort = Effort { trade, relieve: waited >= next_relief, unpin };
            next_relief = if effort.relieve { waited + RELIEF_PERIOD } else { next_relief };
            let error = match self.attempt(fit, Some(place), apart, effort) {
                Err(error) if self.may_pass(&error, fit) => error,
                outcome => return outcome,
            };
            let first = self.line.ahead_of(Some(place), apart) == 0;
            let unrelieved = effort.trade && !effort.relieve && error.kind() == Kind::OutOfMemory;
            if unrelieved && (deadline.left().is_none() || self.is_hopeless(fit)) {
                next_relief = Duration::ZERO;
                continue;
            }
            if first && effort.trade {
                // One failed query is not yet a fault.
                match self.pending.fault() {
                    Some(fault) if faulted => {
                        return Err(fault.during("the GPU has failed, and its blocks are in quarantine"));
                    }
                    None if self.is_hopeless(fit) => {
                        // The last block may have come back after this try had looked for idle regions.
                        if unpin == Unpin::Never || last_tries == LAST_TRIES {
                            return Err(error.advise("no release could end a wait"));
                        }
                        (last_tries, next_relief) = (last_tries + 1, Duration::ZERO);
                        continue;
                    }
                    fault => faulted = fault.is_some(),
                }
            }
            if expired && !unrelieved {
                return Err(error.with_kind(Kind::Timeout).during(format_args!("after {:?}", deadline.allowed)));
            }
            ensure!(!withdrawn.is_some_and(|flag| flag.load(Relaxed)), Cancelled, "the request was withdrawn");
            self.tally.waits += u64::from(!std::mem::replace(&mut counted, true));
            // Nothing rings when the GPU moves on, or when another pool leaves room in the budget.
            let unheralded = first && (!effort.trade || !self.pending.is_empty() || error.kind() == Kind::OutOfMemory);
            self.line.doze(place, *fit);
            self.sleep(&place.bell, if unheralded { deadline.nap() } else { deadline.left() }.unwrap_or_default());
            if let Some(idle) = self.line.wake(place) {
                return Ok(idle);
            }
        }
    }
}
