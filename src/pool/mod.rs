//! Pools: front caches for each thread, over one locked heap that grows and shrinks.
//!
//! Locks are taken in this order: the list of pools or the registrations; one pool's [`Central`]; a block's uses; then
//! the leaves (a timeline, a event_pool, spare records, tickets, the pools with a surplus, the region directory, the budget).
//! None is held across a call to the driver, except in the checking mode, which has no warm path.

mod acquire;
mod biased;
pub mod block;
mod central;
mod check;
mod collect;
mod config;
mod custody;
mod front;
mod grow;
pub mod layout;
mod lifecycle;
mod line;
mod plan;
mod policy;
mod pressure;
mod refusal;
mod release;
mod seat;
mod shelf;
mod shortcut;
mod shrink;
mod stats;
mod stock;
mod surplus;
mod wait;

pub use config::{Config, DEDICATED, Keep, Request, SlotOptions, Tailored, check_size};
pub use pressure::{advise_trim, relieve, unpin_idle_regions};
pub use release::{After, Unfinished, release, release_cached};
pub use shrink::Released;
pub use surplus::give_back_surplus;

use crate::base::stats::Gauge;
use central::Central;
use seat::Ticket;
use shortcut::Shortcuts;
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
    /// With `PINNED_PAGEABLE_AT_LIMIT`, the pool of pageable memory that serves what a limit refuses.
    overflow: Option<Arc<Pool>>,
    held: Gauge,
    in_use: Gauge,
    central: Mutex<Central>,
    /// Signalled when a resize or a trim ends.
    resized: Condvar,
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
        surplus::unlist(self);
        self.ticket.give_back();
    }
}
