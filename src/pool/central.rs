//! The part of a pool that all threads share, and the moves of blocks between it and their caches.

use super::Pool;
use super::biased::{self, Owner, Warden};
use super::block::{Idle, Records};
use super::check::HeldBack;
use super::config::{Config, Fit};
use super::front::{self, Front};
use super::line::Line;
use super::shelf::Shelf;
use super::stock::{Stock, StockId};
use crate::base::stats::Stats;
use crate::base::sync::Unpoisoned;
use crate::fence::ReclaimQueue;
use crate::region::Source;
use std::ops::{Deref, DerefMut};
use std::sync::{Condvar, MutexGuard};
use std::time::Duration;

/// Places in [`Central::stocks`]. Those after these two are of earlier generations.
pub const MAIN: usize = 0;
pub const OVERSIZE: usize = 1;

/// The visits for which a pool does without caches after they got in the way, since emptying them interrupts every
/// core.
pub const COOL_DOWN: u32 = 256;
const VISITS_PER_COLLECTION: u32 = 32;
const LOCK_TRIES: u32 = 8;

pub struct Central {
    pub source: Source,
    pub stocks: Vec<Stock>,
    next_stock: StockId,
    records: Records,
    /// Blocks that are cut from a heap, whether out, cached or pending.
    pub carved: Carved,
    wardens: Vec<Warden<Front>>,
    /// Carries blocks from threads that release to threads that acquire.
    pub shelf: Shelf,
    /// Released blocks that the GPU may still use.
    pub pending: ReclaimQueue<Idle>,
    pub held_back: HeldBack,
    pub line: Line<Fit, Idle>,
    visits: u32,
    pub tally: Stats,
    /// The threads that are growing or shrinking it, which wait for the GPU only to undo a failure.
    pub resizers: Vec<usize>,
    /// The threads that are giving back regions whose release waits.
    pub trimmers: Vec<usize>,
    /// What was reserved. Only a trim, or memory pressure, takes the pool below it.
    pub floor: usize,
    /// How often emptying the caches has stood in for growth.
    pub recalls: u32,
    /// How many more visits pass before caches are used again.
    pub cool_down: u32,
    /// The least that was carved since the pool came to hold more than it is meant to keep.
    pub least_carved: usize,
    /// The length of the block that it last added a region for.
    pub previous_block: usize,
    /// Whether it is among the pools that have a surplus.
    pub listed: bool,
    pub closed: bool,
    /// Whether it is finished once it holds nothing.
    pub destroyed: bool,
}

#[derive(Default)]
pub struct Carved {
    pub bytes: usize,
    pub blocks: usize,
    pub slots: usize,
}

/// A pool with its lock held.
pub struct Locked<'a> {
    pub pool: &'a Pool,
    guard: Option<MutexGuard<'a, Central>>,
}

impl Pool {
    pub(super) fn lock(&self) -> Locked<'_> {
        Locked { pool: self, guard: Some(self.lock_central()) }
    }

    /// A visit is far shorter than a sleep and a wake-up, so a few tries with growing pauses come first.
    fn lock_central(&self) -> MutexGuard<'_, Central> {
        let pause = |round: u32| (0..1 << round).for_each(|_| std::hint::spin_loop());
        let early = (1..=LOCK_TRIES).find_map(|round| self.central.try_lock().inspect_err(|_| pause(round)).ok());
        early.unwrap_or_else(|| self.central.lock().unpoisoned())
    }
}

impl Deref for Locked<'_> {
    type Target = Central;

    fn deref(&self) -> &Central {
        self.guard.as_ref().expect("the lock is held")
    }
}

impl DerefMut for Locked<'_> {
    fn deref_mut(&mut self) -> &mut Central {
        self.guard.as_mut().expect("the lock is held")
    }
}

impl Drop for Locked<'_> {
    fn drop(&mut self) {
        if let Some(central) = &mut self.guard {
            central.line.ring();
        }
    }
}

impl Central {
    pub fn new(config: &Config, source: Source) -> Self {
        let mut central = Self {
            source,
            stocks: Vec::new(),
            next_stock: 0,
            records: Records::default(),
            carved: Carved::default(),
            wardens: Vec::new(),
            shelf: Shelf::new(config.front_bytes(), 4 * front::PER_CLASS),
            pending: ReclaimQueue::default(),
            held_back: HeldBack::default(),
            line: Line::new(),
            visits: 0,
            tally: Stats::default(),
            resizers: Vec::new(),
            trimmers: Vec::new(),
            floor: 0,
            recalls: 0,
            cool_down: 0,
            least_carved: usize::MAX,
            previous_block: 0,
            listed: false,
            closed: false,
            destroyed: false,
        };
        central.new_generation();
        central
    }

    /// Starts new stocks. The old ones serve nothing more, and go as their blocks come back.
    pub fn new_generation(&mut self) {
        self.stocks.splice(..0, [Stock::new(self.next_stock), Stock::new(self.next_stock + 1)]);
        self.next_stock += 2;
    }

    pub fn main(&self) -> &Stock {
        &self.stocks[MAIN]
    }

    /// A stock stays for as long as it holds a region, and every stock stays during a resize.
    pub fn stock(&mut self, id: StockId) -> &mut Stock {
        self.stocks.iter_mut().find(|stock| stock.id == id).expect("the stock is still there")
    }

    pub fn dissolve(&mut self, idle: Idle) {
        self.carved.bytes -= idle.len;
        self.carved.blocks -= 1;
        self.carved.slots -= usize::from(idle.is_slot());
        let (stock, extent) = (idle.stock(), self.records.dissolve(idle));
        self.stock(stock).free(extent);
        self.line.stir();
    }

    /// True now and then while blocks are pending, so that they come back even if the pool never runs short.
    pub fn is_time_to_collect(&mut self) -> bool {
        self.visits = self.visits.wrapping_add(1);
        self.visits.is_multiple_of(VISITS_PER_COLLECTION) && !self.pending.is_empty()
    }

    /// Keeps a block for any thread, or merges it if there is no room.
    pub fn shelve(&mut self, idle: Idle) {
        self.shelf.put(idle).unwrap_or_else(|idle| self.dissolve(idle));
    }
}

impl Locked<'_> {
    /// Lets go of the lock for the length of `work`.
    pub fn unlocked<R>(&mut self, work: impl FnOnce() -> R) -> R {
        self.line.ring();
        self.guard = None;
        let result = work();
        self.guard = Some(self.pool.lock_central());
        result
    }

    pub fn sleep(&mut self, bell: &Condvar, at_most: Duration) {
        self.line.ring();
        self.guard = self.guard.take().map(|guard| bell.wait_timeout(guard, at_most).unpoisoned().0);
    }

    /// With `anywhere`, a region may serve a block that it is not kept for.
    pub fn carve(&mut self, place: usize, fit: &Fit, anywhere: bool) -> Option<Idle> {
        let (pool, central) = (self.pool, &mut **self);
        let slots = pool.config.slots.filter(|_| !fit.oversize);
        if slots.is_some_and(|slots| central.carved.slots >= slots.max) {
            return None;
        }
        let stock = &mut central.stocks[place];
        let extent = if anywhere {
            stock.heap_mut().take(fit.len, fit.alignment)?
        } else {
            stock.take(fit.len, fit.alignment, fit.longest_own_region(central.source.page))?
        };
        central.carved.bytes += fit.len;
        central.carved.blocks += 1;
        central.carved.slots += usize::from(slots.is_some());
        let (id, range) = (stock.id, stock.heap().range(extent));
        let carve =
            |records: &mut Records| records.carve(pool, id, extent, range.clone(), slots.map(|slots| slots.size));
        let own = pool.ticket.with_front(|front| {
            front.records.stock_up(&mut central.records);
            carve(&mut front.records)
        });
        Some(own.unwrap_or_else(|| carve(&mut central.records)))
    }

    /// Readies this thread's cache, if the pool is using caches now, and squares its account.
    pub fn open_front(&mut self) {
        let (pool, front_bytes) = (self.pool, self.pool.config.front_bytes());
        self.cool_down = self.cool_down.saturating_sub(1);
        if self.closed || self.cool_down > 0 || front_bytes == 0 || !self.line.is_empty() {
            return;
        }
        if pool.ticket.with_owner(|owner| owner.is_none()) {
            pool.ticket.sit(pool.this.clone(), || {
                let (owner, warden) = biased::new(Front::new(front_bytes));
                self.wardens.push(warden);
                // SAFETY: the seat is this thread's, and the warden keeps the cell until `dismiss`.
                unsafe { pool.shortcuts.add(&owner) };
                owner
            });
        }
        pool.ticket.with_owner(|owner| {
            let (owner, stock) = (owner?, self.main().id);
            if owner.is_frozen() {
                let warden = self.wardens.iter_mut().find(|warden| warden.guards(owner))?;
                warden.with(|front| front.stock = stock)?;
                warden.thaw();
            }
            owner.with(|front| front.settle(&pool.in_use, &mut self.tally))
        });
    }

    /// Merges every cached block, of any thread, back into the heap, and takes over the parked ones. Gives whether
    /// there was one of either.
    ///
    /// The caches stay frozen, and so empty, until their threads next come here.
    pub fn recall(&mut self) -> bool {
        let before = self.carved.blocks;
        let mut wardens = std::mem::take(&mut self.wardens);
        self.pool.ticket.with_owner(|mine| Warden::freeze_all(&mut wardens, mine));
        let parked =
            wardens.iter_mut().filter_map(|warden| warden.with(|front| self.empty(front))).filter(|&any| any).count();
        self.wardens = wardens;
        if self.shelf.bytes() > 0 {
            let shelved: Vec<_> = self.shelf.drain().collect();
            shelved.into_iter().for_each(|idle| self.dissolve(idle));
        }
        parked > 0 || self.carved.blocks != before
    }

    /// Takes over the cache of a thread that is ending.
    pub fn dismiss(&mut self, owner: &mut Owner<Front>) {
        self.pool.shortcuts.remove();
        if let Some(place) = self.wardens.iter().position(|warden| warden.guards(owner)) {
            let mut warden = [self.wardens.swap_remove(place)];
            Warden::freeze_all(&mut warden, Some(owner));
            warden[0].with(|front| self.empty(front));
        }
    }

    /// Gives whether anything was parked.
    fn empty(&mut self, front: &mut Front) -> bool {
        front.settle(&self.pool.in_use, &mut self.tally);
        if front.shelf.bytes() > 0 {
            front.shelf.drain().for_each(|idle| self.dissolve(idle));
        }
        front.take_long().into_iter().for_each(|idle| self.dissolve(idle));
        self.records.append(&mut front.records);
        front.hand_over_parked(&mut self.pending)
    }
}
