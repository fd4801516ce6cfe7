//! Pools: front caches for each thread, over one locked heap that grows and shrinks.
//!
//! Locks are taken in this order: a pool's [`Central`], then any of the leaf locks (spare records, tickets, the region
//! directory, the budget). No thread holds two pools' locks, and none holds one across a call to the driver.

mod acquire;
mod biased;
pub mod block;
mod central;
mod config;
mod front;
mod grow;
mod lifecycle;
mod release;
mod seat;
mod shelf;
mod shortcut;
mod shrink;
mod stats;
mod stock;

pub use config::{Config, Keep, Request, Slots, check_size};
pub use release::{Unfinished, release_cached};
pub use shrink::Released;
pub use stats::{PROCESS_HELD, PROCESS_IN_USE, Stats, Tally};

use central::Central;
use seat::Ticket;
use shortcut::Shortcuts;
use stats::Gauge;
use std::fmt;
use std::sync::{Arc, Condvar, Mutex, Weak};

/// Lists every pool of the process, so that one that is out of memory can ask the others for theirs.
pub type Neighbours = fn() -> Vec<Arc<Pool>>;

/// A pool. Whoever makes one keeps it alive until [`Pool::is_finished`], since its blocks point to it.
pub struct Pool {
    ticket: Ticket,
    shortcuts: Shortcuts,
    config: Config,
    this: Weak<Pool>,
    neighbours: Neighbours,
    held: Gauge,
    in_use: Gauge,
    central: Mutex<Central>,
    /// Signalled when a resize ends.
    changed: Condvar,
}

impl fmt::Display for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.config.name {
            Some(name) => write!(f, "pool {name:?}"),
            None => write!(f, "the pool at {self:p}"),
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.ticket.give_back();
    }
}
