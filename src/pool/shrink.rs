//! Giving idle memory back.

use super::central::{COOL_DOWN, Locked, MAIN, OVERSIZE};
use super::config::Keep;
use super::plan::Order;
use super::stock::Leaving;
use super::{Neighbours, Pool};
use crate::error::Error;
use crate::log;
use crate::region::budget;
use crate::units::Bytes;
use std::sync::Arc;

/// What came of giving memory back. What could not go stays cached.
#[derive(Default)]
pub struct Released {
    pub bytes: usize,
    pub error: Option<Error>,
}

impl Released {
    pub fn add(&mut self, other: Self) {
        self.bytes += other.bytes;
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

/// Frees what `pools` can spare without waiting, unless `needed` bytes would not fit even then. No lock is held.
pub fn relieve(pools: Neighbours, needed: usize) {
    for pool in if budget::could_ever_fit(needed) { pools() } else { Vec::new() } {
        let mut pool = pool.lock();
        pool.recall();
        pool.collect();
        pool.let_go_all();
        pool.give_back(usize::MAX, false).logged();
    }
}

/// Adds to an out-of-memory error what a trim of `pools` would free. No lock is held.
pub fn advise_trim(pools: Neighbours, error: Error) -> Error {
    let trimmable = |pool: &Arc<Pool>| {
        let mut pool = pool.lock();
        pool.recall();
        pool.idle_region_bytes(false) + pool.idle_region_bytes(true)
    };
    match pools().iter().map(trimmable).sum() {
        0 => error.advise("no pool has idle memory to give back"),
        bytes => error.advise(format_args!("pinned_trim would free {}", Bytes(bytes))),
    }
}

impl Locked<'_> {
    /// Gives back what the pool is not meant to keep, as far as that needs no wait for the GPU.
    pub fn shrink(&mut self) {
        self.give_back_excess();
        if self.excess() <= self.pool.config.front_bytes() {
            self.least_carved = usize::MAX;
        } else if self.carved.bytes < self.least_carved {
            // A few cached blocks can lie in every piece. So while use keeps falling, blocks are merged and not cached.
            self.recall();
            (self.least_carved, self.cool_down) = (self.carved.bytes, COOL_DOWN);
            self.give_back_excess();
        }
    }

    fn give_back_excess(&mut self) {
        let (excess, above_floor) = (self.excess(), self.above_floor());
        let mut leaving = Vec::new();
        for (place, stock) in self.stocks.iter_mut().enumerate().filter(|(_, stock)| stock.may_shrink()) {
            let (wanted, most) = if place == MAIN { (excess, above_floor) } else { (usize::MAX, usize::MAX) };
            if wanted > 0 {
                leaving.extend(stock.detach(wanted, most, false));
            }
        }
        if !leaving.is_empty() {
            self.send_off(leaving, false).logged();
        }
    }

    fn above_floor(&self) -> usize {
        self.main().staying().saturating_sub(self.floor)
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

    /// At the limit, trades idle pieces that lie apart for room to grow. Gives whether it did.
    pub fn make_room(&mut self, order: Order) -> bool {
        let lacking = self.cost(order).saturating_sub(self.room());
        let enough = (1..=self.idle_region_bytes(false)).contains(&lacking);
        self.may_trade(order) && enough && self.give_back(lacking, false).logged() > 0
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
