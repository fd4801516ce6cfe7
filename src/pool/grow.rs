//! Adding memory to a pool. One thread grows at a time, with the lock released.

use super::central::{Central, Locked};
use super::plan::{Growth, Order};
use super::stock::StockId;
use super::{advise_trim, block, give_back_surplus, policy, relieve, unpin_idle_regions};
use crate::base::error::{Error, Kind, Result, ensure};
use crate::base::log;
use crate::base::units::{Bytes, GIB, round_down};
use crate::fence;
use crate::heap::Plan;
use crate::os;
use crate::region::budget;
use crate::region::{self, Backing, Region};
use std::ops::Range;
use std::panic::AssertUnwindSafe;
use std::time::{Duration, Instant};

/// Free blocks merge only within one reservation of addresses, so a pool reserves this many times what it needs.
const SPACE_FACTOR: usize = 32;
/// Above this many addresses, it reserves only twice what it needs.
const LARGE_SPACE: usize = 64 * GIB;
/// Under `ulimit -v`, the same holds above this fraction of the limit.
const ADDRESS_LIMIT_DIVISOR: usize = 64;

/// Other threads may take the room that a wait for idle regions has made, so a request waits up to this often.
const MAX_WAITING_RELIEFS: u32 = 16;

/// What the pools may be asked to give back for a request that lacks memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Relief {
    None,
    WithoutWaiting,
    /// Also the idle regions whose release waits for running kernels.
    WithWaiting,
}

/// What came of a remedy for a lack of memory.
pub enum Shortage {
    /// The pools have given back what they could spare.
    Relieved,
    /// The pool has grown by what was left.
    Scraped,
    Final(Error),
}

/// What new memory needs besides itself.
fn prepare(range: &Range<usize>) -> Result<()> {
    fence::note_current_context();
    block::prepare(range)
}

impl Locked<'_> {
    /// Takes one step. Success means that it is worth looking at the heap again.
    pub fn grow(&mut self, order: Order, growth: Growth) -> Result<()> {
        let (usual, stock) = (self.source.backing, self.stocks[order.place()].id);
        let (backing, grown) = match growth {
            Growth::Addresses => (usual, self.add_addresses(stock, order)),
            Growth::InPlace(plan) => (usual, self.fill(stock, plan)),
            Growth::Region(backing, len) => (backing, self.add_region_up_to(stock, backing, len, order)),
        };
        grown.or_else(|error| self.fall_back(error, backing, order))
    }

    /// Takes the next step after a growth has failed with `error`, if that was for a lack of memory. `needed` bytes are
    /// wanted in all. `shortages` counts the calls for one request.
    pub fn make_do(
        &mut self,
        order: Order,
        needed: usize,
        error: Error,
        shortages: &mut u32,
        allowed: Relief,
    ) -> Result<Shortage> {
        let (neighbours, others) = (self.pool.neighbours, allowed != Relief::None);
        if error.kind() != Kind::OutOfMemory {
            return Err(error);
        }
        *shortages += 1;
        if *shortages == 1 {
            if others {
                self.unlocked(|| relieve(neighbours, needed));
            }
            return Ok(Shortage::Relieved);
        }
        if self.grow_into_scraps(order, &error)? {
            return Ok(Shortage::Scraped);
        }
        if allowed == Relief::WithWaiting && *shortages <= MAX_WAITING_RELIEFS {
            // Another thread may have made room since the budget refused.
            let has_room = || !error.is_from_driver() && needed <= budget::room();
            if self.unlocked(|| unpin_idle_regions(neighbours(), needed) || has_room()) {
                return Ok(Shortage::Relieved);
            }
        }
        Ok(Shortage::Final(if others { self.unlocked(|| advise_trim(neighbours, error)) } else { error }))
    }

    /// After the budget refused the usual step with `error`, tries what it has left. Gives whether that worked.
    fn grow_into_scraps(&mut self, order: Order, error: &Error) -> Result<bool> {
        let scraps = round_down(budget::room(), os::page_size()).min(self.room());
        let possible = !error.is_from_driver() && self.resizers.is_empty();
        match self.plan(order, scraps).filter(|_| possible).map(|growth| self.grow(order, growth)) {
            Some(Err(error)) if error.kind() == Kind::Cancelled => Err(error),
            grown => Ok(matches!(grown, Some(Ok(())))),
        }
    }

    /// After `failed` gave `error`, tries the next backing, and at last pageable memory if that is allowed.
    fn fall_back(&mut self, error: Error, failed: Backing, order: Order) -> Result<()> {
        if let Some(next) = self.source.step_down(failed, &error) {
            if self.source.backing == next {
                return Ok(());
            }
            if let Some(growth) = self.plan_region(order, next, self.room()) {
                return self.grow(order, growth);
            }
        }
        match self.plan_region(order, Backing::Pageable, self.room()) {
            Some(growth) if self.source.may_page(&error) => {
                self.grow(order, growth).inspect(|()| region::note_pageable(&error))
            }
            _ => Err(error),
        }
    }

    fn add_addresses(&mut self, stock: StockId, order: Order) -> Result<()> {
        let (source, limit) = (self.source.clone(), self.pool.config.limit());
        let needed = order.len().max(source.step(0));
        let total = self.pool.held.level() + needed;
        let most = LARGE_SPACE.min(os::mapping::address_limit() / ADDRESS_LIMIT_DIVISOR);
        let wanted = (SPACE_FACTOR * total).min(most).max(2 * total).min(4 * limit);
        // Addresses are kept, so a request that the budget refuses must not reserve any.
        let affordable = || source.charge(order.len()).map(drop);
        let space = self.resize(|| affordable().and_then(|()| source.reserve(needed, wanted, order.alignment())))?;
        self.stock(stock).add_space(space);
        Ok(())
    }

    fn fill(&mut self, id: StockId, plan: Plan) -> Result<()> {
        let (source, stock) = (self.source.clone(), self.stock(id));
        let claim = stock.heap_mut().claim(plan);
        let range = stock.heap().range(claim.gap);
        let space = stock.space_at(range.start).expect("a gap lies in a space").clone();
        let regions = self.resize(move || {
            give_back_surplus(false);
            source.fill(&space, range.clone()).and_then(|regions| prepare(&range).map(|()| regions))
        });
        self.stock(id).heap_mut().settle(claim, regions.is_ok());
        regions.map(|regions| self.adopt(id, regions))
    }

    /// Adds a region of `len` bytes, or one without slack if memory is short.
    fn add_region_up_to(&mut self, id: StockId, backing: Backing, mut len: usize, order: Order) -> Result<()> {
        let shortest = self.shortest_region(order, backing);
        let has_slack = shortest < len && !self.is_one_region(order);
        if has_slack && !policy::is_affordable(len - shortest, self.resize(budget::room)) {
            len = shortest;
        }
        match self.add_region(id, backing, len, order) {
            Err(error) if error.kind() == Kind::OutOfMemory && shortest < len => {
                self.add_region(id, backing, shortest, order)
            }
            outcome => outcome,
        }
    }

    fn add_region(&mut self, id: StockId, backing: Backing, len: usize, order: Order) -> Result<()> {
        let (source, shape) = (self.source.clone(), self.shape(order, len));
        let region = self.resize(|| -> Result<_> {
            give_back_surplus(false);
            let mut region = source.region(backing, shape)?;
            prepare(&region.range())?;
            source.watcher.iter().try_for_each(|watcher| region.announce(watcher))?;
            Ok(region)
        })?;
        self.adopt(id, vec![region]);
        self.previous_block = order.len();
        Ok(())
    }

    fn adopt(&mut self, stock: StockId, regions: Vec<Region>) {
        let bytes = regions.iter().map(|region| region.range().len()).sum();
        let backing = regions[0].info().backing.name();
        log::info(format_args!("{} grew by {} of {backing} memory", self.pool, Bytes(bytes)));
        self.pool.held.raise(bytes);
        self.least_carved = usize::MAX;
        regions.into_iter().for_each(|region| self.stock(stock).add(region));
    }

    /// Runs `work` unlocked. Threads that find no memory meanwhile wait to see what comes of it.
    pub fn resize<R>(&mut self, work: impl FnOnce() -> R) -> R {
        self.listed_in(|central| &mut central.resizers, work)
    }

    /// Runs `work` unlocked, with this thread in a list of those that others may wait for.
    pub fn listed_in<R>(&mut self, list: fn(&mut Central) -> &mut Vec<usize>, work: impl FnOnce() -> R) -> R {
        let (thread, start) = (os::thread::identity(), Instant::now());
        list(self).push(thread);
        let (result, time) = self.unlocked(|| (std::panic::catch_unwind(AssertUnwindSafe(work)), start.elapsed()));
        self.line.stir();
        self.tally.driver_ns += time.as_nanos() as u64;
        let place = list(self).iter().position(|&other| other == thread).expect("it was added above");
        list(self).swap_remove(place);
        self.pool.resized.notify_all();
        result.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }

    /// If a resize is under way, sleeps until one ends and gives true.
    pub fn await_resize(&mut self) -> Result<bool> {
        ensure!(
            !self.resizers.contains(&os::thread::identity()),
            InvalidArgument,
            "it would have to grow inside its own callback; take the block after the callback has returned"
        );
        let resizing = !self.resizers.is_empty();
        if resizing {
            self.sleep(&self.pool.resized, Duration::MAX);
        }
        Ok(resizing)
    }
}
