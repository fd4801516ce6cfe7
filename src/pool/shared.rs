//! The part of a pool that threads use without its lock.

#![forbid(unsafe_code)]

use super::config::Config;
use crate::base::stats::{Gauge, PROCESS_HELD, PROCESS_IN_USE};
use crate::cache::CacheTable;
use std::fmt;

pub struct Shared {
    pub config: Config,
    pub caches: CacheTable,
    pub held: Gauge,
    pub in_use: Gauge,
    /// The pool's address, by which messages name it if it has no name.
    address: usize,
}

impl Shared {
    pub fn new(config: Config, address: usize) -> Self {
        let (held, in_use) = (Gauge::new(Some(&PROCESS_HELD)), Gauge::new(Some(&PROCESS_IN_USE)));
        Self { config, caches: CacheTable::new(), held, in_use, address }
    }

    /// What `max_bytes` leaves.
    pub fn room(&self) -> usize {
        self.config.limit() - self.held.level()
    }
}

impl fmt::Display for Shared {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.config.name {
            Some(name) => write!(f, "pool {name:?}"),
            None => write!(f, "the pool at {:#x}", self.address),
        }
    }
}
