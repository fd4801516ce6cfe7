//! One try at serving a request under the lock. It never waits at the pool's limit.
//!
//! It looks for a free block. While there is none, it applies the cheapest remedy that is left, and looks again: a
//! flush of the caches, a poll of the pending blocks, a growth, and at the limit a trade of idle regions for room.

#![forbid(unsafe_code)]

use super::collect::{self, collect, collect_if_due};
use super::exhaustion;
use super::grow::{self, Outcome};
use super::instance::{Guard, Pool};
use super::policy::Demand;
use super::policy::growth::{self, Growth};
use super::request::Fit;
use super::resize::{self, RECHECK_PERIOD};
use super::resizes::ResizeKind;
use super::shortage::{Relief, Shortage};
use super::shrink;
use super::spare::PAUSE_AFTER_SHORTAGE;
use super::state::PoolState;
use crate::base::bookkeeping;
use crate::base::error::{Error, Result, error};
use crate::block::Block;
use crate::fence::Deadline;

/// A pool flushes its caches instead of growing this many times, which together cost about as much as one growth. After
/// that it grows at every [`FLUSHES_BETWEEN_GROWTHS`] flushes, until the next trim.
const FLUSHES_BEFORE_GROWTH: u32 = 64;
const FLUSHES_BETWEEN_GROWTHS: u32 = 2;
/// Other threads release more blocks while the lock is released, so the rounds of polls are bounded.
const MAX_POLL_ROUNDS: u32 = 4;
/// A round of polls starts with this many streams, and each later poll takes four times as many as the one before.
const FIRST_POLL: usize = 2;

/// What a try may do besides looking and growing.
#[derive(Clone, Copy)]
pub struct Effort {
    /// At the limit, trade idle pieces for room even if pending blocks may make that needless.
    pub trade: bool,
    /// If the process is out of memory, take idle memory from every pool.
    pub relieve: bool,
    pub unpin: Unpin,
    /// When to stop waiting for another thread's resize.
    pub deadline: Option<Deadline>,
}

/// When a try may wait for running kernels, to give back idle regions for room to grow.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Unpin {
    Never,
    /// If no stream has blocks of this pool to hand back.
    UnlessBlocksReturn,
    /// The request fails if this try does.
    AsLastResort,
}

#[inline]
pub fn attempt(pool: &Pool, state: &mut Guard, fit: &Fit, effort: Effort) -> Result<Block> {
    bookkeeping::check()?;
    if !state.arenas.serving_mut(fit.oversize).reserve_bookkeeping() {
        return Err(bookkeeping::exhausted());
    }
    state.enable_cache(&pool.shared);
    collect_if_due(pool, state);
    state.check_open()?;
    match state.take(&pool.shared, fit) {
        Some(block) => {
            state.counts.hits += 1;
            Ok(block)
        }
        None => Attempt::new(pool, *fit, effort).run(state),
    }
}

/// A try whose first look has found nothing.
struct Attempt<'a> {
    pool: &'a Pool,
    fit: Fit,
    effort: Effort,
    grew: bool,
    /// Whether the block may come from a region that is kept for other blocks.
    anywhere: bool,
    /// How many streams the next poll takes, or `None` if all that is pending has been polled.
    next_poll: Option<usize>,
    poll_rounds: u32,
    /// Whether the caches and the pending blocks have been searched since the last sleep beside a resize.
    searched_beside_resize: bool,
    /// Whether it has waited for another thread's resize.
    was_delayed: bool,
    shortage: Shortage,
    /// The error to return if one last look finds nothing.
    failure: Option<Error>,
}

impl<'a> Attempt<'a> {
    fn new(pool: &'a Pool, fit: Fit, effort: Effort) -> Self {
        Self {
            pool,
            fit,
            effort,
            grew: false,
            anywhere: false,
            next_poll: Some(FIRST_POLL),
            poll_rounds: 0,
            searched_beside_resize: false,
            was_delayed: false,
            shortage: Shortage::default(),
            failure: None,
        }
    }

    #[inline(never)]
    fn run(mut self, state: &mut Guard) -> Result<Block> {
        let outcome = self.search(state);
        if self.was_delayed {
            state.resizes.remove_delayed_acquire();
            self.pool.resized.notify_all();
        }
        outcome
    }

    fn search(&mut self, state: &mut Guard) -> Result<Block> {
        loop {
            self.apply_remedy(state)?;
            state.check_open()?;
            if let Some(block) = self.take(state) {
                if self.grew {
                    state.counts.misses += 1
                } else {
                    state.counts.hits += 1
                }
                return Ok(block);
            }
            if let Some(error) = self.failure.take() {
                return Err(error);
            }
        }
    }

    fn take(&self, state: &mut PoolState) -> Option<Block> {
        let shared = &self.pool.shared;
        match state.take(shared, &self.fit) {
            None if self.anywhere => state.arenas.carve_anywhere(&self.fit, &shared.caches),
            block => block,
        }
    }

    /// Does one thing that may let the next look succeed, or fails.
    fn apply_remedy(&mut self, state: &mut Guard) -> Result<()> {
        if state.resizes.any(ResizeKind::Ordinary) {
            return self.search_or_wait_beside_resize(state);
        }
        let growth = growth::plan(&state.snapshot(&self.pool.shared, Demand::Block(self.fit)));
        if self.flush(state, growth.is_none() || self.shortage.has_begun()) || self.poll(state) {
            return Ok(());
        }
        match growth {
            Some(growth) => self.grow(state, growth),
            None => self.make_room(state),
        }
    }

    /// Idle memory is served at once, from all the caches that [`Self::flush`] would empty. Only a request that it cannot
    /// serve waits for the resize.
    fn search_or_wait_beside_resize(&mut self, state: &mut Guard) -> Result<()> {
        if !self.searched_beside_resize {
            self.searched_beside_resize = true;
            if self.may_flush_below_the_limit(state) {
                state.flush_caches(&self.pool.shared);
            }
            collect(self.pool, state, collect::ALL);
            return Ok(());
        }
        if state.arenas.serving_mut(self.fit.oversize).free_claimed(self.fit.len) {
            return Ok(());
        }
        let timeout = match self.effort.deadline {
            None => RECHECK_PERIOD,
            Some(deadline) => match deadline.left() {
                Some(left) => left.min(RECHECK_PERIOD),
                None => {
                    let allowed = deadline.allowed();
                    return Err(error!(Timeout, "after {allowed:?}, another thread is still resizing it; wait longer"));
                }
            },
        };
        self.searched_beside_resize = false;
        self.restart_polls();
        if !std::mem::replace(&mut self.was_delayed, true) {
            state.resizes.add_delayed_acquire();
        }
        resize::wait(self.pool, state, timeout)
    }

    /// Flushes the caches, where that is better than growing. Returns whether they held anything.
    fn flush(&mut self, state: &mut PoolState, cannot_grow: bool) -> bool {
        // A fixed-slot pool adds no slot while one is idle.
        let must = cannot_grow || self.pool.config().slots.is_some();
        let is_cheaper = !self.fit.cacheable || state.history.flushes_for_growth < FLUSHES_BEFORE_GROWTH;
        let should = must || (is_cheaper && self.may_flush_below_the_limit(state));
        if !should || !state.flush_caches(&self.pool.shared) {
            return false;
        }
        if must {
            state.caches.pause();
        } else {
            state.caches.resume();
            state.history.flushes_for_growth += u32::from(self.fit.cacheable);
        }
        self.restart_polls();
        true
    }

    /// A flush slows the next acquires of every thread, which a pool with `spare_bytes` is meant to keep fast.
    fn may_flush_below_the_limit(&self, state: &PoolState) -> bool {
        !state.spare.is_running() || self.pool.config().slots.is_some()
    }

    /// Polls the next few streams, and at last all. So a block that is done is found after few queries, and the pool
    /// does not grow while there is one. Returns false if there is nothing left to poll.
    fn poll(&mut self, state: &mut Guard) -> bool {
        let Some(streams) = self.next_poll else { return false };
        if state.pending.is_empty() || self.poll_rounds == MAX_POLL_ROUNDS {
            return false;
        }
        if streams < state.pending.timeline_count() {
            self.next_poll = Some(4 * streams);
            collect(self.pool, state, streams);
        } else {
            (self.next_poll, self.poll_rounds) = (None, self.poll_rounds + 1);
            collect(self.pool, state, collect::ALL);
        }
        true
    }

    fn restart_polls(&mut self) {
        self.next_poll.get_or_insert(FIRST_POLL);
    }

    fn grow(&mut self, state: &mut Guard, mut growth: Growth) -> Result<()> {
        if let Growth::InPlace(plan) = &mut growth {
            // Others have taken some of what the first growth relied on. They could do so for ever.
            plan.exclusive = self.grew;
        }
        let flushes = &mut state.history.flushes_for_growth;
        *flushes = (*flushes).min(FLUSHES_BEFORE_GROWTH - FLUSHES_BETWEEN_GROWTHS);
        let allowed = match self.effort.relieve {
            false => Relief::None,
            true if self.may_unpin(state) => Relief::WithWaiting,
            true => Relief::WithoutWaiting,
        };
        let step = (Demand::Block(self.fit), growth);
        match grow::grow_or_relieve(self.pool, state, step, &mut self.shortage, allowed)? {
            Outcome::Grew => self.grew = true,
            Outcome::Relieved => self.restart_polls(),
            Outcome::OutOfMemory(error) => {
                // Blocks may have come back while the lock was released.
                state.flush_caches(&self.pool.shared);
                self.failure = Some(error);
            }
        }
        self.anywhere |= self.shortage.has_begun();
        Ok(())
    }

    /// At the limit: frees memory that is idle but cannot serve the block where it is.
    fn make_room(&mut self, state: &mut Guard) -> Result<()> {
        if !self.anywhere {
            self.anywhere = true;
            return Ok(());
        }
        if state.free_held_back(&self.pool.shared) {
            return Ok(());
        }
        if (self.effort.trade || state.pending.is_empty()) && self.trade(state, false) {
            return Ok(());
        }
        if self.may_unpin(state) && (resize::wait_for_unpins(self.pool, state) || self.trade(state, true)) {
            return Ok(());
        }
        Err(exhaustion::error(&self.pool.shared, state, &self.fit, self.effort.deadline.is_some()))
    }

    /// Gives back idle regions, if that leaves room to grow. Returns whether any went back.
    fn trade(&self, state: &mut Guard, waits: bool) -> bool {
        let shared = &self.pool.shared;
        let lacking = exhaustion::cost(shared, state, &self.fit).saturating_sub(shared.room());
        let mut idle = state.arenas.sum(|arena| arena.idle_region_bytes(false));
        if waits {
            idle += state.arenas.sum(|arena| arena.idle_region_bytes(true));
        }
        if !exhaustion::may_trade(state, &self.fit) || !(1..=idle).contains(&lacking) {
            return false;
        }
        // The spare thread would otherwise take the room.
        state.spare.suspend(PAUSE_AFTER_SHORTAGE);
        shrink::give_back_idle(self.pool, state, lacking, waits).logged() > 0
    }

    fn may_unpin(&self, state: &PoolState) -> bool {
        match self.effort.unpin {
            Unpin::Never => false,
            Unpin::UnlessBlocksReturn => state.pending.timeline_count() == 0,
            Unpin::AsLastResort => true,
        }
    }
}
