//! Adding memory to a pool. One thread grows at a time, with the lock released.

use super::block;
use super::central::{Locked, MAIN, OVERSIZE};
use super::config::Fit;
use super::stock::StockId;
use crate::error::{Error, Result};
use crate::heap::{Need, Plan, class};
use crate::os;
use crate::region::budget::{self, Charge};
use crate::region::{self, Backing, Region, Source};
use crate::units::{Bytes, GIB, MIB, round_down};
use crate::{fence, log};
use std::ops::Range;
use std::time::Instant;

/// The addresses that a pool reserves at a time, unless it holds more already. They cost no memory.
const SPACE: usize = 64 * GIB;
/// A pool up to this size whose limit mapped memory cannot reach is registered in one piece instead.
const SMALL_POOL: usize = 32 * MIB;

/// Why the pool grows.
#[derive(Clone, Copy)]
pub enum Order {
    Block(Fit),
    /// By this many bytes, ahead of need.
    Reserve(usize),
}

/// How it grows next.
#[derive(Clone, Copy)]
pub enum Growth {
    Addresses,
    InPlace(Plan),
    Region(Backing, usize),
}

impl Order {
    pub fn len(self) -> usize {
        match self {
            Self::Block(fit) => fit.len,
            Self::Reserve(bytes) => bytes,
        }
    }

    fn alignment(self) -> usize {
        match self {
            Self::Block(fit) => fit.alignment,
            Self::Reserve(_) => class::UNIT,
        }
    }

    /// The driver aligns its own allocations to a page at best, so they need room to align the block in.
    fn padded_len(self, backing: Backing) -> usize {
        self.len() + if backing == Backing::HostAlloc { self.alignment().saturating_sub(class::IO_UNIT) } else { 0 }
    }

    pub fn place(self) -> usize {
        if matches!(self, Self::Block(Fit { oversize: true, .. })) { OVERSIZE } else { MAIN }
    }
}

/// What new memory needs besides itself.
fn prepare(range: &Range<usize>) -> Result<()> {
    fence::note_current_context();
    block::prepare(range)
}

impl Locked<'_> {
    pub fn room(&self) -> usize {
        self.pool.config.limit() - self.pool.held.level()
    }

    /// The next step toward `order` that adds no more than `room`, if there is one.
    pub fn plan(&self, order: Order, room: usize) -> Option<Growth> {
        let source = &self.source;
        let worthwhile = self.worthwhile(order)?.min(room);
        let region = |backing, room: usize| {
            let len = order.padded_len(backing).max(worthwhile).max(self.in_whole_slots(order).min(room));
            Some(len.next_multiple_of(os::page_size()))
                .filter(|&len| len <= room)
                .map(|len| Growth::Region(backing, len))
        };
        if !source.backing.grows_in_place() {
            return region(source.backing, room);
        }
        if self.prefers_registered(order) {
            return region(Backing::Registered, room);
        }
        let at_least = if let Order::Reserve(bytes) = order { bytes } else { worthwhile };
        let len = if let Order::Block(fit) = order { fit.len } else { 0 };
        let need = Need { len, alignment: order.alignment(), at_least };
        match self.stocks[order.place()].heap().plan(need, source.granule) {
            Some(plan) if plan.len <= room => Some(Growth::InPlace(plan)),
            _ if order.len().next_multiple_of(source.granule) <= room => Some(Growth::Addresses),
            // What is left below the limit is no whole granule.
            _ => region(Backing::Registered, room).filter(|_| self.may_register_rest(order)),
        }
    }

    /// Whether registered memory may serve `order` where whole granules would pass the limit. It can neither merge nor
    /// be traded, so a block that mapped memory could serve later is not given it.
    fn may_register_rest(&self, order: Order) -> bool {
        let granule = self.source.granule;
        let mappable = (granule..=round_down(self.pool.config.limit(), granule)).contains(&order.len());
        self.source.may_register() && (!mappable || matches!(order, Order::Reserve(_)))
    }

    /// For an oversize region that stays until a trim, a length of which slots can later use all, if `max_bytes` is so
    /// tight that they may have to.
    fn in_whole_slots(&self, order: Order) -> usize {
        let config = &self.pool.config;
        let Some(slots) = config.slots.filter(|_| order.place() == OVERSIZE && config.max_bytes.is_some()) else {
            return 0;
        };
        let tight = slots.max.saturating_mul(slots.len()).saturating_add(order.len()) > config.limit();
        if tight { order.len().next_multiple_of(slots.len()) } else { 0 }
    }

    /// How much is worth adding for `order`, or `None` if all slots exist.
    fn worthwhile(&self, order: Order) -> Option<usize> {
        let config = &self.pool.config;
        let fit = match order {
            Order::Block(fit) if !fit.oversize && !config.dedicated => fit,
            Order::Reserve(_) if config.slots.is_none() && self.prefers_registered(order) => {
                return Some(config.limit());
            }
            _ => return Some(0),
        };
        let step = self.source.step();
        match config.slots {
            Some(slots) => {
                let unmade = slots.max - self.carved.slots;
                (unmade > 0).then(|| (step / fit.len).min(unmade) * fit.len)
            }
            None if self.prefers_registered(order) => Some(config.limit()),
            None if self.source.backing.grows_in_place() => Some(step),
            None => Some(round_down(step, fit.len)),
        }
    }

    /// Registered memory is faster to get in bulk, and comes in pages where granules would not add up to `max_bytes`.
    fn prefers_registered(&self, order: Order) -> bool {
        let (config, granule) = (&self.pool.config, self.source.granule);
        let limit = config.limit();
        self.source.may_register()
            && match config.slots {
                _ if config.dedicated => true,
                None => limit <= SMALL_POOL && !limit.is_multiple_of(granule),
                Some(_) if order.place() == OVERSIZE => false,
                Some(_) if matches!(order, Order::Reserve(_)) && self.main().held() == 0 => true,
                Some(slots) => {
                    let tight = limit < slots.max.saturating_mul(slots.len()).saturating_add(2 * granule);
                    config.max_bytes.is_some() && tight && !slots.len().is_multiple_of(granule)
                }
            }
    }

    /// The bytes that `order` takes from the limit at most.
    pub fn cost(&self, order: Order) -> usize {
        let whole_granules =
            self.source.backing == Backing::Mapped && !self.may_register_rest(order) && !self.prefers_registered(order);
        order.padded_len(self.source.backing).next_multiple_of(if whole_granules {
            self.source.granule
        } else {
            os::page_size()
        })
    }

    pub fn could_never_hold(&self, fit: &Fit) -> bool {
        self.cost(Order::Block(*fit)) > self.pool.config.limit()
    }

    /// Takes one step. Success means that it is worth looking at the heap again.
    pub fn grow(&mut self, order: Order, growth: Growth) -> Result<()> {
        let (source, stock) = (self.source, self.stocks[order.place()].id);
        let (backing, grown) = match growth {
            Growth::Addresses => (source.backing, self.add_addresses(source, stock, order)),
            Growth::InPlace(plan) => (source.backing, self.fill(source, stock, plan)),
            Growth::Region(backing, len) => (backing, self.add_region(source, stock, backing, len, order)),
        };
        grown.or_else(|error| self.fall_back(error, backing, stock, order))
    }

    /// After the budget refused the usual step with `error`, tries what it has left. Gives whether that worked.
    pub fn grow_into_scraps(&mut self, order: Order, error: &Error) -> bool {
        let scraps = round_down(budget::room(), os::page_size()).min(self.room());
        let possible = error.cuda_code() == 0 && self.resizing == 0;
        self.plan(order, scraps).filter(|_| possible).is_some_and(|growth| self.grow(order, growth).is_ok())
    }

    fn fall_back(&mut self, error: Error, failed: Backing, stock: StockId, order: Order) -> Result<()> {
        if self.source.step_down(failed, &error) {
            return Ok(());
        }
        let len = order.len().max(self.worthwhile(order).unwrap_or(0).min(self.room()));
        let len = len.next_multiple_of(os::page_size());
        if !self.source.may_page(&error) || len > self.room() {
            return Err(error);
        }
        self.add_region(self.source, stock, Backing::Pageable, len, order)?;
        region::note_pageable(&error);
        Ok(())
    }

    fn add_addresses(&mut self, source: Source, stock: StockId, order: Order) -> Result<()> {
        let limit = self.pool.config.limit();
        let needed = order.len().max(source.step());
        let wanted = SPACE.min(4 * limit).max(2 * self.pool.held.level());
        // Addresses are kept, so a request that the budget refuses must not reserve any.
        let affordable = || Charge::new(order.len(), order.len()).map(drop);
        let space = self.resize(|| affordable().and_then(|()| source.reserve(needed, wanted, order.alignment())))?;
        self.stock(stock).add_space(space);
        Ok(())
    }

    fn fill(&mut self, source: Source, id: StockId, plan: Plan) -> Result<()> {
        let stock = self.stock(id);
        let claim = stock.heap_mut().claim(plan);
        let range = stock.heap().range(claim.gap);
        let space = stock.space_at(range.start).expect("a gap lies in a space").clone();
        let regions = self
            .resize(move || source.fill(&space, range.clone()).and_then(|regions| prepare(&range).map(|()| regions)));
        self.stock(id).heap_mut().settle(claim, regions.is_ok());
        regions.map(|regions| self.adopt(id, regions))
    }

    fn add_region(&mut self, source: Source, id: StockId, backing: Backing, len: usize, order: Order) -> Result<()> {
        let make = || source.region(backing, len, order.alignment());
        let region = self.resize(|| make().and_then(|region| prepare(&region.range()).map(|()| region)))?;
        self.adopt(id, vec![region]);
        Ok(())
    }

    fn adopt(&mut self, stock: StockId, regions: Vec<Region>) {
        let bytes = regions.iter().map(|region| region.range().len()).sum();
        let backing = regions[0].facts().backing.name();
        log::info(format_args!("{} grew by {} of {backing} memory", self.pool, Bytes(bytes)));
        self.pool.held.raise(bytes);
        self.least_carved = usize::MAX;
        regions.into_iter().for_each(|region| self.stock(stock).add(region));
    }

    /// Runs `work` unlocked. Threads that find no memory meanwhile wait to see what comes of it.
    pub fn resize<R>(&mut self, work: impl FnOnce() -> R) -> R {
        self.resizing += 1;
        let result = self.in_driver(|| std::panic::catch_unwind(std::panic::AssertUnwindSafe(work)));
        self.resizing -= 1;
        self.pool.resized.notify_all();
        result.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }

    /// Runs `work` unlocked, and counts its time.
    pub fn in_driver<R>(&mut self, work: impl FnOnce() -> R) -> R {
        let start = Instant::now();
        let (result, time) = self.unlocked(|| (work(), start.elapsed()));
        self.line.stir();
        self.tally.driver_ns += time.as_nanos() as u64;
        result
    }
}
