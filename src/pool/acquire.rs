//! Serving a request: from this thread's cache, then the shared one, then the heap, then new memory.

use super::Pool;
use super::block::Idle;
use super::central::{Locked, MAIN, OVERSIZE};
use super::config::{Fit, Request};
use super::grow::Order;
use crate::error::{Error, Kind, Result, ensure, error};
use crate::os::parallel;
use crate::units::Bytes;

/// Growing costs about as much as emptying the caches this often. A pool that is only short of room for its caches
/// grows after so many, which is never worse than twice the better choice.
const RECALLS_PER_GROWTH: u32 = 64;
/// The visits for which a pool that ran short does without caches, since taking blocks from them interrupts every core.
const COOL_DOWN: u32 = 256;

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
    pub fn acquire(&self, request: Request) -> Result<usize> {
        request.check()?;
        if request.size == 0 {
            return Ok(0);
        }
        let fit = self.config.fit(&request);
        let needed = fit.as_ref().ok().filter(|fit| fit.cacheable).map(|fit| fit.len);
        let cached =
            needed.and_then(|len| self.ticket.with_front(|front| front.acquire(request.size, len, &self.in_use)));
        let base = cached.flatten().map_or_else(|| self.acquire_centrally(&request, fit), Ok)?;
        if request.zero {
            // SAFETY: the block is ours until we return it, and holds `size` bytes.
            unsafe { parallel::fill(base..base + request.size, 0) };
        }
        Ok(base)
    }

    fn acquire_centrally(&self, request: &Request, fit: Result<Fit>) -> Result<usize> {
        let mut pool = self.lock();
        match fit.and_then(|fit| pool.obtain(&fit)) {
            Ok(idle) => {
                self.in_use.raise(idle.len);
                pool.tally.serve(request.size);
                Ok(idle.hand_out(request.size))
            }
            Err(error) => {
                pool.tally.failures += 1;
                Err(error.during(format_args!("{self} cannot serve {}", Bytes(request.size))))
            }
        }
    }
}

impl Locked<'_> {
    fn obtain(&mut self, fit: &Fit) -> Result<Idle> {
        let (mut grew, mut relieved) = (false, false);
        self.open_front();
        loop {
            self.check_open()?;
            if let Some(idle) = self.take(fit) {
                *(if grew { &mut self.tally.misses } else { &mut self.tally.hits }) += 1;
                return Ok(idle);
            }
            if self.resizing > 0 {
                self.wait();
                continue;
            }
            let order = Order::Block(*fit);
            let growth = self.plan(order);
            // A fixed-slot pool adds no slot while one is idle.
            let short = growth.is_none() || self.pool.config.slots.is_some();
            if (short || relieved || !fit.cacheable || self.recalls < RECALLS_PER_GROWTH) && self.recall() {
                self.recalls += u32::from(fit.cacheable && !short);
                self.cool_down = if short { COOL_DOWN } else { 0 };
                continue;
            }
            let Some(growth) = growth else {
                match self.borrow_slot(fit) {
                    Some(idle) => return Ok(idle).inspect(|_| self.tally.hits += 1),
                    None if self.make_room(order) => continue,
                    None => return Err(self.exhausted(fit)),
                }
            };
            match self.grow(order, growth) {
                Ok(()) => grew = true,
                Err(error) if error.kind() == Kind::OutOfMemory => self.relieve(error, fit.len, &mut relieved)?,
                Err(error) => return Err(error),
            }
        }
    }

    pub fn check_open(&self) -> Result<()> {
        ensure!(!self.closed, Cancelled, "it is closed; only releases work after pinned_pool_close");
        Ok(())
    }

    fn take(&mut self, fit: &Fit) -> Option<Idle> {
        let cached = if fit.cacheable { self.take_cached(fit.len) } else { None };
        cached.or_else(|| self.carve(if fit.oversize { OVERSIZE } else { MAIN }, fit))
    }

    /// Also restocks this thread's cache. Blocks that are too short for their class's demand are merged on the way.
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
        self.pool.config.slots.filter(|_| !fit.oversize).and_then(|_| self.carve(OVERSIZE, fit))
    }

    fn exhausted(&self, fit: &Fit) -> Error {
        let config = &self.pool.config;
        if let Some(slots) = config.slots.filter(|slots| !fit.oversize && self.carved.slots >= slots.max) {
            return error!(Exhausted, "all {} slots are out; release one or raise max_blocks", slots.max);
        }
        if self.could_never_hold(fit) {
            let granule = Bytes(self.source.granule);
            return error!(
                TooLarge,
                "mapped memory comes in units of {granule}, and max_bytes leaves too few; raise it"
            );
        }
        let remedy = match self.trimmable_bytes() {
            0 => "release blocks".into(),
            bytes => format!("release blocks, trim the pool to free {}", Bytes(bytes)),
        };
        error!(
            Exhausted,
            "{} of {} is held, {} of it in use, and the largest free block is {}; {remedy} or raise max_bytes",
            Bytes(self.pool.held.level()),
            Bytes(config.limit()),
            Bytes(self.carved.bytes),
            Bytes(self.main().heap().largest_free())
        )
    }
}
