//! The unused events of each context. Events are reused, and never destroyed.

use super::epoch::{self, Epoch};
use crate::base::error::Result;
use crate::base::sync::Unpoisoned;
use crate::driver::{Context, Event};
use std::sync::{Arc, Mutex};

/// One for each context that the library has seen.
static POOLS: Mutex<Vec<Arc<EventPool>>> = Mutex::new(Vec::new());

pub struct EventPool {
    context: Context,
    created_in: Epoch,
    unused: Mutex<Vec<Event>>,
}

/// Whether a pool's events may be passed to the driver, which crashes on an event of a destroyed or reset context.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Validity {
    Valid,
    /// The context may have been reset. A drain is waiting for its work.
    Draining,
    /// The context may have been reset. The drain failed, so its work may still be running.
    DrainFailed,
    /// The events must not be used again, and all the work before them has finished.
    Expired,
}

impl EventPool {
    /// Returns the pool of `context`, and creates it at first use.
    pub fn of(context: Context) -> Arc<Self> {
        let find = |pools: &[Arc<Self>]| {
            pools.iter().find(|pool| pool.context.is_same(&context) && !pool.may_have_been_reset()).cloned()
        };
        if let Some(pool) = find(&POOLS.lock().unpoisoned()) {
            return pool;
        }
        // A new context often replaces an old one. Finding those calls the driver, so it is done without the lock.
        let mut expired = Self::all();
        expired.retain(|pool| matches!(pool.validity(), Ok(Validity::Expired)));

        let mut pools = POOLS.lock().unpoisoned();
        pools.retain(|pool| !expired.iter().any(|other| Arc::ptr_eq(pool, other)));
        if let Some(pool) = find(&pools) {
            return pool;
        }
        let pool = Arc::new(Self { context, created_in: Epoch::current(), unused: Mutex::default() });
        pools.push(pool.clone());
        pool
    }

    pub(super) fn all() -> Vec<Arc<Self>> {
        POOLS.lock().unpoisoned().clone()
    }

    pub fn context(&self) -> Context {
        self.context
    }

    /// Returns whether events of this context may be passed to the driver.
    pub fn is_usable(&self) -> Result<bool> {
        Ok(self.validity()? == Validity::Valid)
    }

    pub(super) fn validity(&self) -> Result<Validity> {
        if !self.may_have_been_reset() {
            return Ok(if self.context.is_gone()? { Validity::Expired } else { Validity::Valid });
        }
        // This is read first, or a drain that succeeds between the two reads would look as if it had failed.
        let draining = epoch::is_draining();
        if self.created_in.is_drained() {
            Ok(Validity::Expired)
        } else if draining {
            Ok(Validity::Draining)
        } else {
            Ok(Validity::DrainFailed)
        }
    }

    /// Without context ids a reset cannot be detected, so every new epoch is assumed to follow one.
    fn may_have_been_reset(&self) -> bool {
        !self.context.has_unique_id() && self.created_in != Epoch::current()
    }

    /// Returns whether only a drain can make this pool expire.
    pub(super) fn needs_drain_to_expire(&self) -> bool {
        !self.context.has_unique_id() && !self.created_in.is_drained()
    }

    pub(super) fn take_event(&self) -> Result<Event> {
        let unused = self.unused.lock().unpoisoned().pop();
        match unused {
            Some(event) => Ok(event),
            None => self.context.new_event(),
        }
    }

    pub(super) fn return_events(&self, events: impl IntoIterator<Item = Event>) {
        self.unused.lock().unpoisoned().extend(events);
    }
}
