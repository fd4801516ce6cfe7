//! Serving a request: from this thread's cache, then the shared one, then the heap, then new memory.

use super::Pool;
use super::block::Idle;
use super::central::{COOL_DOWN, Locked, MAIN, OVERSIZE};
use super::config::{Fit, Request};
use super::front::Front;
use super::grow::{Relief, Shortage};
use super::plan::Order;
use crate::base::bookkeeping;
use crate::base::error::{Result, ensure};
use crate::base::units::Bytes;
use crate::os::parallel;
use std::sync::atomic::AtomicBool;

/// A pool that is only short of room for its caches empties them this often before it grows, which by then has cost
/// about as much. Once that has shown that the caches are too small, it grows more readily until the next trim.
const RECALLS_BEFORE_GROWTH: u32 = 64;
const RECALLS_BETWEEN_GROWTHS: u32 = 2;
const MAX_COLLECTIONS: u32 = 4;

/// What one try at serving a request may do besides looking and growing.
#[derive(Clone, Copy)]
pub struct Effort {
    /// Give up idle pieces for room to grow, even though blocks are pending that may make this needless.
    pub trade: bool,
    /// When the process is out of memory, take idle memory from every pool.
    pub relieve: bool,
    pub unpin: Unpin,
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

impl Pool {
    /// The warm path alone: a block from this thread's cache. It takes no lock, and cannot fail or log.
    #[inline(always)]
    pub fn acquire_cached(&self, size: usize) -> Option<usize> {
        let needed = self.config.cached_size(size)?;
        // SAFETY: the entrance is this thread's, which is not in its cache now.
        unsafe {
            (*self.shortcuts.get()?).with(
                #[inline(always)]
                |front| front.acquire(size, needed, &self.in_use),
            )?
        }
    }

    /// Gives the address of a block, or 0 for an empty request.
    #[inline]
    pub fn acquire(&self, request: Request) -> Result<usize> {
        self.acquire_unless(request, None)
    }

    /// The same, but a wait at the limit ends once [`Self::withdraw`] sets the flag.
    pub fn acquire_unless(&self, request: Request, withdrawn: Option<&AtomicBool>) -> Result<usize> {
        request.check()?;
        if request.size == 0 {
            return Ok(0);
        }
        let fit = self.config.fit(&request);
        let base = fit.as_ref().ok().and_then(|fit| self.acquire_own(request.size, fit));
        let base = base.map_or_else(|| self.acquire_centrally(&request, fit, withdrawn), Ok)?;
        // SAFETY: the block is ours until we return it.
        Ok(unsafe { ready(base, &request) })
    }

    /// Looks in this thread's cache, and among the blocks that are parked there.
    #[inline(always)]
    fn acquire_own(&self, size: usize, fit: &Fit) -> Option<usize> {
        if self.config.is_long(fit) {
            return self.ticket.with_front(|front| front.acquire_long(size, fit.len, &self.in_use))?;
        }
        let cached = || self.ticket.with_front(|front| front.acquire(size, fit.len, &self.in_use))?;
        fit.cacheable.then(cached)?.or_else(|| {
            self.collect_own(fit.len);
            cached()
        })
    }

    /// A block for a checked request, if the pool holds enough and all of it is idle.
    pub fn acquire_idle(&self, request: Request) -> Option<usize> {
        self.acquire_held_if(request, |pool| {
            pool.collect();
            pool.carved.blocks == 0
        })
    }

    /// A block for a checked request, if one is free now and nobody waits. The pool does not grow for it.
    pub fn acquire_held(&self, request: Request) -> Option<usize> {
        self.acquire_held_if(request, |pool| {
            pool.open_front();
            !pool.closed && pool.line.is_empty()
        })
    }

    fn acquire_held_if(&self, request: Request, allowed: impl FnOnce(&mut Locked) -> bool) -> Option<usize> {
        let (fit, mut pool) = (self.config.fit(&request).ok()?, self.lock());
        let idle = allowed(&mut pool).then(|| pool.take(&fit))?;
        // Another thread's cache may hold a long block.
        let idle = idle.or_else(|| (self.config.is_long(&fit) && pool.recall()).then(|| pool.take(&fit))?)?;
        pool.tally.hits += 1;
        let base = pool.serve(idle, request.size);
        drop(pool);
        // SAFETY: the block is ours until we return it.
        Some(unsafe { ready(base, &request) })
    }

    fn acquire_centrally(&self, request: &Request, fit: Result<Fit>, withdrawn: Option<&AtomicBool>) -> Result<usize> {
        let mut pool = self.lock();
        let error = match fit.and_then(|fit| pool.obtain_in_turn(&fit, request, withdrawn)) {
            Ok(idle) => return Ok(pool.serve(idle, request.size)),
            Err(error) => error,
        };
        if let Some(overflow) = self.overflow()
            && !pool.closed
            && self.config.is_refusal_by_a_limit(&error, request.size)
        {
            drop(pool);
            // All of a slot may be used, whatever was asked.
            let size = self.config.slots.map_or(0, |slots| slots.size).max(request.size);
            let alignment = request.alignment.max(self.config.in_units(1));
            return overflow.acquire(Request { size, alignment, ..Request::default() });
        }
        pool.tally.failures += 1;
        Err(error.during(format_args!("{self} cannot serve {}", Bytes(request.size))))
    }
}

/// # Safety
/// The block at `base` serves `request`, and nobody else has it. A reset takes host-alloc memory away, which is why the
/// header has the program call `pinned_invalidate` after one.
#[inline(always)]
unsafe fn ready(base: usize, request: &Request) -> usize {
    if request.zero {
        // SAFETY: passed on to the caller.
        unsafe { parallel::fill(base..base + request.size, 0) };
    }
    base
}

impl Locked<'_> {
    fn serve(&mut self, idle: Idle, size: usize) -> usize {
        if self.pool.config.check {
            self.pool.set_guard(&idle, size);
        }
        self.pool.in_use.raise(idle.len);
        self.tally.count_served(size);
        self.shrink();
        idle.hand_out(size)
    }

    /// One try, which never waits at the limit.
    pub fn obtain(&mut self, fit: &Fit, effort: Effort) -> Result<Idle> {
        let (mut grew, mut shortages, mut failure) = (false, 0, None);
        let (mut uncollected, mut collections) = (true, 0);
        bookkeeping::check()?;
        self.stocks[Order::Block(*fit).place()].heap_mut().try_reserve().map_err(|_| bookkeeping::exhausted())?;
        self.open_front();
        if self.is_time_to_collect() {
            self.collect();
        }
        loop {
            self.check_open()?;
            let short_of_memory = shortages > 0;
            if let Some(idle) = self.take(fit).or_else(|| short_of_memory.then(|| self.take_anywhere(fit))?) {
                *(if grew { &mut self.tally.misses } else { &mut self.tally.hits }) += 1;
                return Ok(idle);
            }
            if let Some(error) = failure {
                return Err(error);
            }
            if self.await_resize()? {
                uncollected = true;
                continue;
            }
            let order = Order::Block(*fit);
            let growth = self.plan(order, self.room());
            if self.recall_before_growth(fit, growth.is_none() || short_of_memory) {
                uncollected = true;
                continue;
            }
            // Other threads park more while the lock is released, so this is bounded.
            if uncollected && collections < MAX_COLLECTIONS && !self.pending.is_empty() {
                (uncollected, collections) = (false, collections + 1);
                self.collect();
                continue;
            }
            let Some(growth) = growth else {
                match self.borrow_slot(fit).or_else(|| self.take_anywhere(fit)) {
                    Some(idle) => return Ok(idle).inspect(|_| self.tally.hits += 1),
                    None if self.let_go_all() => continue,
                    None if (effort.trade || self.pending.is_empty()) && self.make_room(order, false) => continue,
                    None if self.may_unpin(effort) && (self.await_trims() || self.make_room(order, true)) => continue,
                    None => return Err(self.exhausted(fit)),
                }
            };
            self.recalls = self.recalls.min(RECALLS_BEFORE_GROWTH - RECALLS_BETWEEN_GROWTHS);
            let Err(error) = self.grow(order, growth).map(|()| grew = true) else { continue };
            let allowed = match effort.relieve {
                false => Relief::None,
                true if self.may_unpin(effort) => Relief::WithWaiting,
                true => Relief::WithoutWaiting,
            };
            match self.make_do(order, fit.len, error, &mut shortages, allowed)? {
                Shortage::Relieved => uncollected = true,
                Shortage::Scraped => grew = true,
                Shortage::Final(error) => {
                    // Blocks may have come back while the lock was released, so the last word is a look under it.
                    failure = Some(error);
                    self.recall();
                }
            }
        }
    }

    fn may_unpin(&self, effort: Effort) -> bool {
        match effort.unpin {
            Unpin::Never => false,
            Unpin::UnlessBlocksReturn => self.pending.timeline_count() == 0,
            Unpin::AsLastResort => true,
        }
    }

    /// Empties the caches where that is better than growing. Gives whether they held anything.
    fn recall_before_growth(&mut self, fit: &Fit, cannot_grow: bool) -> bool {
        // A fixed-slot pool adds no slot while one is idle.
        let short = cannot_grow || self.pool.config.slots.is_some();
        let recalled = (short || !fit.cacheable || self.recalls < RECALLS_BEFORE_GROWTH) && self.recall();
        if recalled {
            self.recalls += u32::from(fit.cacheable && !short);
            self.cool_down = if short { COOL_DOWN } else { 0 };
        }
        recalled
    }

    pub fn check_open(&self) -> Result<()> {
        ensure!(!self.closed, Cancelled, "it is closed; only releases work after pinned_pool_close");
        Ok(())
    }

    pub fn take(&mut self, fit: &Fit) -> Option<Idle> {
        let cached = if fit.cacheable { self.take_cached(fit.len) } else { None };
        cached.or_else(|| {
            // The heap then places the block as if no long one had been kept.
            if let Some(long) = self.pool.ticket.with_front(Front::take_long).flatten() {
                self.dissolve(long);
            }
            let idle = self.carve(if fit.oversize { OVERSIZE } else { MAIN }, fit, false)?;
            if self.pool.config.is_long(fit) {
                self.pool.ticket.with_front(|front| front.note_long(fit.len));
            }
            Some(idle)
        })
    }

    /// Also restocks this thread's cache. Blocks that do not fit their class's demand are merged on the way.
    fn take_cached(&mut self, len: usize) -> Option<Idle> {
        let (ticket, central) = (self.pool.ticket, &mut **self);
        while let Some(misfit) = central.shelf.take_misfit(len) {
            central.dissolve(misfit);
        }
        let own = ticket.with_front(|front| {
            while let Some(misfit) = front.shelf.take_misfit(len) {
                central.dissolve(misfit);
            }
            front.shelf.refill(len, &mut central.shelf).or_else(|| front.shelf.take(len))
        });
        own.flatten().or_else(|| central.shelf.take(len))
    }

    /// Cuts a slot from memory that an oversize block left behind, so that `max_bytes` never costs a slot for good.
    fn borrow_slot(&mut self, fit: &Fit) -> Option<Idle> {
        self.pool.config.slots.filter(|_| !fit.oversize).and_then(|_| self.carve(OVERSIZE, fit, true))
    }

    /// Cuts a block from a region that is kept for longer ones, which is better than failing. A dedicated block
    /// never shares its region, since freeing it has to give that back.
    fn take_anywhere(&mut self, fit: &Fit) -> Option<Idle> {
        if self.pool.config.dedicated || fit.oversize { None } else { self.carve(MAIN, fit, true) }
    }
}
