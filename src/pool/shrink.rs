//! Giving idle memory back.

use super::central::{COOL_DOWN, Locked, MAIN, OVERSIZE};
use super::config::Keep;
use super::plan::Order;
use super::stock::Leaving;
use super::surplus;
use crate::base::error::Error;
use crate::base::log;
use crate::base::units::Bytes;
use crate::os;
use std::time::Duration;

/// The default pool tolerates this fraction more than it keeps in whole regions. A block of nearly the amount that it
/// keeps would otherwise be pinned anew after every wait.
const TOLERANCE_DIVISOR: usize = 8;

/// What came of giving memory back. What could not go stays cached.
#[derive(Default)]
pub struct Released {
    pub bytes: usize,
    pub error: Option<Error>,
    /// Whether it waited for running kernels.
    pub waited: bool,
}

impl Released {
    pub fn add(&mut self, other: Self) {
        self.bytes += other.bytes;
        self.waited |= other.waited;
        self.error = self.error.take().or(other.error);
    }

    pub fn into_result(self) -> Result<usize, Error> {
        self.error.map_or(Ok(self.bytes), Err)
    }

    /// For calls that succeed even if memory has to stay.
    pub fn logged(self) -> usize {
        if let Some(error) = self.error {
            log::warn(format_args!("{error}"));
        }
        self.bytes
    }
}

impl Locked<'_> {
    /// Gives back what the pool is not meant to keep, as far as that needs no wait for the GPU.
    pub fn shrink(&mut self) {
        self.give_back_excess(self.excess(), self.above_floor(), false).logged();
        if self.excess() <= self.pool.config.front_bytes() || !self.source.grows_in_place() {
            self.least_carved = usize::MAX;
        } else if self.carved.bytes < self.least_carved {
            // A few cached blocks can lie in every piece. So while use keeps falling, blocks are merged and not cached.
            self.recall();
            (self.least_carved, self.cool_down) = (self.carved.bytes, COOL_DOWN);
            self.give_back_excess(self.excess(), self.above_floor(), false).logged();
        }
        self.list_if_surplus();
    }

    /// Gives back what the pool is not meant to keep, pending blocks that the GPU has finished with included.
    pub fn give_back_surplus(&mut self, may_wait: bool) -> Released {
        let mut released = Released::default();
        let has_retired_memory = self.stocks[OVERSIZE + 1..].iter().any(|stock| stock.held() > 0);
        if self.listed && (may_wait || has_retired_memory) {
            self.collect();
            if self.excess_of_whole_regions() > 0 {
                self.recall();
            }
            released.add(self.give_back_excess(self.excess(), self.above_floor(), false));
            if may_wait && (self.closed || self.pool.config.others_may_unpin()) {
                released.add(self.give_back_excess(self.excess_of_whole_regions(), self.above_floor(), true));
            }
        }
        if self.listed && !self.has_surplus() {
            self.listed = false;
            surplus::unlist(self.pool);
        }
        released
    }

    pub fn list_if_surplus(&mut self) {
        if !self.listed && self.has_surplus() {
            self.listed = true;
            surplus::list(self.pool);
        }
    }

    /// Whether it has memory that it is not meant to keep, or may once its pending blocks are collected.
    fn has_surplus(&self) -> bool {
        let (config, pending) = (&self.pool.config, !self.pending.is_empty());
        let in_main = config.keep != Keep::Everything
            && self.main().has_regions_whose_release_waits()
            && (pending || self.excess_of_whole_regions() > 0);
        let mut others = self.stocks[OVERSIZE..].iter().filter(|stock| stock.held() > 0);
        // Only a trim takes a region away from a transport.
        !config.spec.transport
            && ((in_main && config.others_may_unpin()) || others.any(|stock| pending || stock.heap().free_bytes() > 0))
    }

    /// Gives back `wanted` bytes of the main stock but no more than `most`, and all that is idle in the others.
    #[inline]
    pub fn give_back_excess(&mut self, wanted: usize, most: usize, waits: bool) -> Released {
        let mut leaving = Vec::new();
        for (place, stock) in self.stocks.iter_mut().enumerate() {
            let (wanted, most) = if place == MAIN { (wanted, most) } else { (usize::MAX, usize::MAX) };
            if wanted > 0 && (waits || stock.may_shrink()) {
                leaving.extend(stock.detach(wanted, most, waits));
            }
        }
        if leaving.is_empty() { Released::default() } else { self.send_off(leaving, waits) }
    }

    /// Sleeps while other threads give back regions whose release waits. Returns whether there were any.
    pub fn await_trims(&mut self) -> bool {
        let mut slept = false;
        while self.trimmers.iter().any(|&thread| thread != os::thread::identity()) {
            self.sleep(&self.pool.resized, Duration::MAX);
            slept = true;
        }
        slept
    }

    pub fn above_floor(&self) -> usize {
        self.main().staying().saturating_sub(self.floor)
    }

    fn excess_of_whole_regions(&self) -> usize {
        match self.pool.config.keep {
            Keep::InUseOr(bytes) => self.excess().saturating_sub(bytes / TOLERANCE_DIVISOR),
            _ => self.excess(),
        }
    }

    fn excess(&self) -> usize {
        let (main, keep) = (self.main(), self.pool.config.keep);
        let idle = main.heap().free_bytes() + self.shelf.bytes();
        let kept = match keep {
            Keep::Everything => return 0,
            Keep::Bytes(bytes) => bytes,
            Keep::InUseOr(bytes) => bytes.max(main.staying() - idle),
        };
        idle.saturating_sub(kept).min(self.above_floor())
    }

    /// Gives back at least `bytes` of the idle regions whose release does or does not wait, if there are so many.
    pub fn give_back(&mut self, mut bytes: usize, waits: bool) -> Released {
        let mut leaving = Vec::new();
        for stock in self.stocks.iter_mut().rev() {
            if bytes > 0 {
                let detached = stock.detach(bytes, usize::MAX, waits);
                bytes = bytes.saturating_sub(detached.iter().map(|leaving| leaving.region.range().len()).sum());
                leaving.extend(detached);
            }
        }
        self.send_off(leaving, waits)
    }

    /// Gives back idle memory until no more than `keep` is left, as far as whole regions allow.
    pub fn trim(&mut self, keep: usize) -> Released {
        let mut released = Released::default();
        for waits in [false, true] {
            self.recall();
            self.collect();
            self.let_go_all();
            released.add(self.give_back(self.idle_bytes().saturating_sub(keep), waits));
        }
        self.recalls = 0;
        self.floor = self.floor.min(self.main().staying());
        self.drop_empty_stocks();
        released
    }

    /// At the limit, trades idle regions that lie apart for room to grow: with `may_wait`, also those whose release
    /// waits. Returns whether it gave any back.
    pub fn make_room(&mut self, order: Order, may_wait: bool) -> bool {
        let lacking = self.cost(order).saturating_sub(self.room());
        let idle = self.idle_region_bytes(false) + if may_wait { self.idle_region_bytes(true) } else { 0 };
        self.may_trade(order) && (1..=idle).contains(&lacking) && self.give_back(lacking, may_wait).logged() > 0
    }

    /// Slots that were reserved are not given up for an oversize block.
    pub fn may_trade(&self, order: Order) -> bool {
        order.place() == MAIN || self.floor == 0
    }

    pub fn idle_bytes(&self) -> usize {
        self.stocks.iter().map(|stock| stock.heap().free_bytes()).sum()
    }

    pub fn idle_region_bytes(&self, waits: bool) -> usize {
        self.stocks.iter().flat_map(|stock| stock.idle_regions(waits)).map(|(_, range)| range.len()).sum()
    }

    fn send_off(&mut self, leaving: Vec<Leaving>, waits: bool) -> Released {
        let mut released = Released::default();
        if leaving.is_empty() {
            return released;
        }
        released.waited = waits;
        let release = |Leaving { stock, hole, region }| (stock, hole, region.range().len(), region.release());
        let release_all = || leaving.into_iter().map(release).collect::<Vec<_>>();
        // No acquire may wait for a release that itself waits for the GPU.
        let results =
            if waits { self.listed_in(|central| &mut central.trimmers, release_all) } else { self.resize(release_all) };
        for (stock, hole, len, result) in results {
            match result.map_err(|failure| *failure) {
                // The budget's room opens only once the statistics show it, so that no peak passes the limit.
                Ok(_charge) => {
                    self.stock(stock).forget(hole);
                    self.pool.held.lower(len);
                    released.bytes += len;
                }
                Err((region, error)) => {
                    match region {
                        Some(region) => self.stock(stock).restore(hole, region),
                        None => {
                            self.stock(stock).forget(hole);
                            self.pool.held.lower(len);
                        }
                    }
                    let work = format!("{} keeps {} that it could not give back", self.pool, Bytes(len));
                    released.error.get_or_insert(error.during(work).advise("a later pinned_trim tries again"));
                }
            }
        }
        log::info(format_args!("{} gave back {}", self.pool, Bytes(released.bytes)));
        released
    }

    /// Frees the addresses of earlier generations. It may wait for the driver, so releases leave it to a trim.
    fn drop_empty_stocks(&mut self) {
        if self.resizers.is_empty() {
            let empty: Vec<_> = self.stocks.extract_if(OVERSIZE + 1.., |stock| stock.held() == 0).collect();
            self.unlocked(|| drop(empty));
        }
    }
}
