//! Back-pressure: requests are served in order of arrival, and one with a timeout sleeps at the pool's limit.

#![forbid(unsafe_code)]

use super::attempt::{Effort, Unpin, attempt};
use super::instance::{Guard, Pool};
use super::request::{Fit, Request};
use super::state::PoolState;
use super::wait_queue::Waiter;
use super::{exhaustion, resize, resizes};
use crate::base::error::{Error, Kind, Result, ensure, error};
use crate::block::Block;
use crate::fence::Deadline;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

/// Trading idle pieces for room takes milliseconds, so a waiter first gives the GPU this long to hand blocks back.
const TRADE_AFTER: Duration = Duration::from_millis(5);
/// How often a waiter at the process's budget takes idle memory from other pools, which flushes their caches.
const RELIEF_PERIOD: Duration = Duration::from_millis(100);
/// How often a waiter that may unpin idle regions tries again after its wait has come to look hopeless.
const LAST_TRIES: u32 = 2;

/// Why a request was not served.
pub struct Refusal {
    pub error: Error,
    /// Whether it waited at a limit, as opposed to only beside another thread's resize.
    pub was_queued: bool,
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self { error, was_queued: false }
    }
}

/// Serves a request once the earlier ones are served. A wait ends early if `cancelled` is set.
#[inline]
pub fn obtain(
    pool: &Pool,
    state: &mut Guard,
    request: &Request,
    fit: &Fit,
    cancelled: Option<&AtomicBool>,
) -> Result<Block, Refusal> {
    state.serve_waiters(&pool.shared);
    let queue = pool.config().wait_queue(request.size);
    let may_unpin = pool.config().acquire_may_unpin() && !request.never_unpins;
    let unpin = if may_unpin { Unpin::AsLastResort } else { Unpin::Never };
    let last_try = Effort { trade: true, relieve: true, unpin, deadline: None };
    if request.timeout.is_zero() {
        return Ok(attempt_in_turn(pool, state, fit, (queue, None), last_try)?);
    }

    let deadline = Deadline::after(request.timeout);
    let first_try = Effort { trade: false, relieve: true, unpin: Unpin::Never, deadline: Some(deadline) };
    match attempt_in_turn(pool, state, fit, (queue, None), first_try) {
        Err(error) if exhaustion::is_temporary(&pool.shared, &error, fit) => {}
        // No release to this pool would help, but the other pools' idle regions may.
        Err(error) if may_unpin && error.kind() == Kind::OutOfMemory => {
            let last_try = Effort { deadline: Some(deadline), ..last_try };
            return Ok(attempt_in_turn(pool, state, fit, (queue, None), last_try)?);
        }
        outcome => return Ok(outcome?),
    }
    let waiter = state.waiters[queue].join();
    let outcome = Wait::new(pool, *fit, queue, &waiter, deadline).run(state, cancelled);
    state.waiters[queue].leave(&waiter);
    state.serve_waiters(&pool.shared);
    outcome.map_err(|error| Refusal { error, was_queued: true })
}

/// Makes an attempt if no waiter is ahead of the given one, or of a newcomer, in the given queue.
#[inline]
fn attempt_in_turn(
    pool: &Pool,
    state: &mut Guard,
    fit: &Fit,
    (queue, waiter): (usize, Option<&Waiter>),
    effort: Effort,
) -> Result<Block> {
    state.check_open()?;
    let has_timeout = effort.deadline.is_some();
    match state.waiters[queue].ahead_of(waiter) {
        0 => attempt(pool, state, fit, effort),
        _ if exhaustion::exceeds_limit(&pool.shared, state, fit) => {
            Err(exhaustion::error(&pool.shared, state, fit, has_timeout))
        }
        ahead => {
            let remedy = if has_timeout { "wait longer" } else { "pass a timeout" };
            Err(error!(Exhausted, "it is at its limit, and {ahead} earlier requests are waiting; {remedy}"))
        }
    }
}

/// A request in a wait queue. Its effort rises with the time that it has waited.
struct Wait<'a> {
    pool: &'a Pool,
    fit: Fit,
    queue: usize,
    waiter: &'a Waiter,
    deadline: Deadline,
    /// After how long a wait the next attempt takes idle memory from other pools.
    next_relief: Duration,
    last_tries: u32,
    /// Whether the previous look saw a failing stream. One failed query is not yet a fault.
    saw_fault: bool,
    has_slept: bool,
}

/// What follows a failed attempt, unless the request fails.
enum Next {
    Retry,
    Sleep(Duration),
}

impl<'a> Wait<'a> {
    fn new(pool: &'a Pool, fit: Fit, queue: usize, waiter: &'a Waiter, deadline: Deadline) -> Self {
        let next_relief = TRADE_AFTER;
        Self { pool, fit, queue, waiter, deadline, next_relief, last_tries: 0, saw_fault: false, has_slept: false }
    }

    #[inline(never)]
    fn run(mut self, state: &mut Guard, cancelled: Option<&AtomicBool>) -> Result<Block> {
        loop {
            let waited = self.deadline.waited();
            let effort = self.effort_after(waited);
            let error = match attempt_in_turn(self.pool, state, &self.fit, (self.queue, Some(self.waiter)), effort) {
                Err(error) if exhaustion::is_temporary(&self.pool.shared, &error, &self.fit) => error,
                outcome => return outcome,
            };
            if let Next::Sleep(timeout) = self.decide(state, effort, waited, error)? {
                ensure!(!cancelled.is_some_and(|flag| flag.load(Relaxed)), Cancelled, "the request was cancelled");
                if let Some(granted) = self.sleep(state, timeout)? {
                    return Ok(granted);
                }
            }
        }
    }

    fn effort_after(&mut self, waited: Duration) -> Effort {
        let allowed = self.deadline.allowed();
        let (trade, relieve) = (waited >= TRADE_AFTER.min(allowed), waited >= self.next_relief);
        if relieve {
            self.next_relief = waited + RELIEF_PERIOD;
        }
        let unpin = match self.pool.config().acquire_may_unpin() {
            true if waited >= allowed || self.last_tries > 0 => Unpin::AsLastResort,
            true if trade => Unpin::UnlessBlocksReturn,
            _ => Unpin::Never,
        };
        Effort { trade, relieve, unpin, deadline: Some(self.deadline) }
    }

    /// Decides what follows an attempt that began after `waited`, and failed with `error`.
    fn decide(&mut self, state: &PoolState, effort: Effort, waited: Duration, error: Error) -> Result<Next> {
        let is_hopeless = || exhaustion::is_hopeless(&self.pool.shared, state, &self.fit);
        let is_first = state.waiters[self.queue].ahead_of(Some(self.waiter)) == 0;
        let is_over_budget = error.kind() == Kind::OutOfMemory;
        // A request does not fail before other pools have been asked for their idle memory.
        let relief_is_untried = is_over_budget && effort.trade && !effort.relieve;
        if relief_is_untried && (self.deadline.left().is_none() || is_hopeless()) {
            self.next_relief = Duration::ZERO;
            return Ok(Next::Retry);
        }
        if is_first && effort.trade {
            match state.pending.fault() {
                Some(fault) if self.saw_fault => {
                    return Err(fault.during("the GPU has failed, and its blocks are in quarantine"));
                }
                None if is_hopeless() => {
                    if effort.unpin == Unpin::Never || self.last_tries == LAST_TRIES {
                        return Err(error.advise("no release could end a wait"));
                    }
                    // The last block may have come back after the attempt had looked for idle regions.
                    (self.last_tries, self.next_relief) = (self.last_tries + 1, Duration::ZERO);
                    return Ok(Next::Retry);
                }
                fault => self.saw_fault = fault.is_some(),
            }
        }
        if waited >= self.deadline.allowed() {
            return Err(error.with_kind(Kind::Timeout).during(format_args!("after {:?}", self.deadline.allowed())));
        }
        // Neither the GPU nor another pool can notify the condition variable, so the first waiter polls for them.
        let polls = is_first && (!effort.trade || !state.pending.is_empty() || is_over_budget);
        let timeout = if polls { self.deadline.next_sleep() } else { self.deadline.left() };
        Ok(Next::Sleep(timeout.unwrap_or_default()))
    }

    /// Returns the block that another thread granted meanwhile.
    fn sleep(&mut self, state: &mut Guard, mut timeout: Duration) -> Result<Option<Block>> {
        // Inside a callback, this thread may be holding up a growth by an earlier waiter, now or later.
        let mut _waiting = None;
        if resizes::is_inside_resize() {
            _waiting = Some(resize::start_waiting(state)?);
            timeout = timeout.min(resize::RECHECK_PERIOD);
        }
        if !self.has_slept {
            self.has_slept = true;
            state.counts.waits += 1;
        }
        state.waiters[self.queue].before_sleep(self.waiter, self.fit);
        state.wait(self.waiter.condvar(), timeout);
        Ok(state.waiters[self.queue].after_sleep(self.waiter))
    }
}
