//! Making, sizing and ending a pool.

use super::central::{Central, Locked};
use super::config::{self, Config};
use super::grow::{Relief, Shortage};
use super::plan::Order;
use super::seat::Ticket;
use super::shortcut::Shortcuts;
use super::shrink::Released;
use super::{Neighbours, Pool, give_back_surplus};
use crate::base::error::{Kind, Result, ensure};
use crate::base::stats::{Gauge, PROCESS_HELD, PROCESS_IN_USE};
use crate::base::units::{Bytes, round_down};
use crate::fence;
use crate::os::barrier;
use crate::region::{Progress, Region, RegionInfo, Source};
use std::ops::Range;
use std::sync::{Arc, Condvar, Mutex};

impl Pool {
    /// An empty pool for a checked configuration.
    pub fn new(config: Config, source: Source, neighbours: Neighbours, overflow: Option<Arc<Self>>) -> Arc<Self> {
        barrier::prepare();
        Arc::new_cyclic(|this| Self {
            ticket: Ticket::issue(),
            shortcuts: Shortcuts::new(),
            this: this.clone(),
            neighbours,
            overflow,
            held: Gauge::new(Some(&PROCESS_HELD)),
            in_use: Gauge::new(Some(&PROCESS_IN_USE)),
            central: Mutex::new(Central::new(&config, source)),
            resized: Condvar::new(),
            config,
        })
    }

    pub fn config(&self) -> &Config {
        &self.config
    }

    pub fn overflow(&self) -> Option<&Self> {
        self.overflow.as_deref()
    }

    /// Runs `work`, which gets the first `bytes` of a new pool, as `progress` says.
    pub fn start_up(&self, progress: Progress, bytes: usize, work: impl FnOnce() -> Result<()>) -> Result<()> {
        let (later, progress) = (Progress::new(progress.threads, None), progress.begin(bytes)?);
        self.lock().source.progress = progress.clone();
        let outcome = work();
        self.lock().source.progress = later;
        outcome.and_then(|()| progress.finish())
    }

    /// Its regions, by address.
    pub fn regions(&self) -> Vec<Range<usize>> {
        let mut all: Vec<_> = self.lock().stocks.iter().flat_map(|stock| stock.regions()).map(Region::range).collect();
        all.sort_by_key(|range| range.start);
        all
    }

    /// Grows until the pool holds `bytes`.
    pub fn reserve(&self, bytes: usize) -> Result<()> {
        let reserve = || {
            config::check_size(bytes)?;
            let in_slots = self.config.slots.map_or(usize::MAX, |slots| slots.max.saturating_mul(slots.len()));
            let most = self.config.max_bytes.unwrap_or(usize::MAX).min(in_slots);
            ensure!(bytes <= most, TooLarge, "it holds {most} bytes at most; raise max_bytes or max_blocks");
            self.lock().reserve(bytes)
        };
        reserve().map_err(|error| error.during(format_args!("{self} cannot reserve {}", Bytes(bytes))))
    }

    /// Gives back idle memory beyond `keep` bytes. It may wait for the GPU.
    pub fn trim(&self, keep: usize) -> Released {
        let mut pool = self.lock();
        let mut released = pool.trim(keep);
        released.add(pool.give_back_surplus(true));
        released
    }

    pub fn idle_bytes(&self) -> usize {
        let mut pool = self.lock();
        pool.recall();
        pool.idle_bytes()
    }

    pub fn close(&self) {
        let mut pool = self.lock();
        pool.closed = true;
        pool.recall();
        pool.line.stir();
    }

    /// Starts a new generation: no memory of the present one is handed out again.
    pub fn invalidate(&self) {
        let waited = self.lock().retire();
        give_back_surplus(waited);
    }

    /// Closes the pool and gives back all that is idle. The rest follows when its blocks come back.
    pub fn destroy(&self) {
        self.close();
        let mut pool = self.lock();
        // A watcher may be gone once this returns, so no region is left for a later trim, or another thread's, to
        // remove.
        let watched = pool.source.watcher.is_some();
        if watched && !pool.pending.is_empty() {
            // What the GPU has not finished with after a failure stays, as the header says.
            let _ = pool.unlocked(fence::drain);
        }
        let may_wait = pool.retire();
        if watched {
            pool.await_trims();
        }
        pool.destroyed = true;
        drop(pool);
        if let Some(overflow) = self.overflow() {
            overflow.destroy();
        }
        give_back_surplus(may_wait);
    }

    /// Lets the pool be finished as soon as it holds nothing, though it still serves what it holds.
    pub fn abandon(&self) {
        self.lock().destroyed = true;
        if let Some(overflow) = self.overflow() {
            overflow.abandon();
        }
    }

    /// Whether it is destroyed and holds nothing, so that no block points to it.
    pub fn is_finished(&self) -> bool {
        let pool = self.lock();
        pool.destroyed && self.held.level() == 0
    }
}

impl Locked<'_> {
    fn reserve(&mut self, bytes: usize) -> Result<()> {
        let config = &self.pool.config;
        let unit = config.slots.map_or(1, |slots| slots.len());
        let allowed = if config.acquire_may_unpin() { Relief::WithWaiting } else { Relief::WithoutWaiting };
        let mut shortages = 0;
        loop {
            self.check_open()?;
            let whole_granules = round_down(config.limit(), self.cost(Order::Reserve(1)));
            let missing = bytes.min(round_down(whole_granules, unit)).saturating_sub(self.main().held());
            if missing == 0 {
                self.floor = self.floor.max(bytes.next_multiple_of(self.source.granule).min(self.main().held()));
                return Ok(());
            }
            if self.await_resize()? {
                continue;
            }
            let order = Order::Reserve(missing.next_multiple_of(unit).min(self.room()).max(missing));
            let Some(growth) = self.plan(order, self.room()) else {
                let other = Bytes(self.pool.held.level() - self.main().held());
                let cause = format!("oversize or invalidated blocks hold {other} of max_bytes; release them and trim");
                return Err(crate::base::error::Error::new(Kind::Exhausted, cause));
            };
            if let Err(error) = self.grow(order, growth)
                && let Shortage::Final(error) = self.make_do(order, missing, error, &mut shortages, allowed)?
            {
                return Err(error);
            }
        }
    }

    /// Gives up the present stocks. Memory that cannot be given back now stays counted, and is a surplus. Returns
    /// whether the pool had memory whose release waits, in which case its caller expects a wait.
    fn retire(&mut self) -> bool {
        self.recall();
        self.new_generation();
        self.floor = 0;
        self.notice_resets();
        let waits = self.stocks.iter().any(|stock| stock.has_regions_whose_release_waits());
        self.trim(0).logged();
        self.list_if_surplus();
        self.line.stir();
        waits
    }

    /// Finds the regions that a device reset has unpinned. They count as pageable, and go back without waiting.
    fn notice_resets(&mut self) {
        let regions = self.stocks.iter().flat_map(|stock| stock.regions());
        let mut info: Vec<RegionInfo> =
            regions.map(Region::info).filter(|info| info.context.is_some()).cloned().collect();
        self.unlocked(|| info.retain_mut(RegionInfo::refresh));
        for gone in info {
            self.stocks
                .iter_mut()
                .skip(super::central::OVERSIZE + 1)
                .for_each(|old| old.mark_unpinned(gone.range.start));
        }
    }
}
