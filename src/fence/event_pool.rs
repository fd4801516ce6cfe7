//! The contexts that we have seen, each with its pool of events, and waiting for all of them.

use crate::base::error::Result;
use crate::base::sync::Unpoisoned;
use crate::driver::stream::Event;
use crate::driver::{self, Context, Driver};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

/// The time between two calls of [`start_afresh`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Epoch(u64);

static EPOCH: AtomicU64 = AtomicU64::new(0);
/// All the work that was queued in an epoch below this one has ended.
static DRAINED: AtomicU64 = AtomicU64::new(0);
/// The epoch after the latest in which a use was lost.
static LOST: AtomicU64 = AtomicU64::new(0);
static DRAINS_UNDER_WAY: AtomicU64 = AtomicU64::new(0);
static STATIONS: Mutex<Vec<Arc<EventPool>>> = Mutex::new(Vec::new());

impl Epoch {
    pub fn now() -> Self {
        Self(EPOCH.load(SeqCst))
    }

    /// The present epoch, which the next [`start_afresh`] has to drain.
    pub fn with_a_loss() -> Self {
        let now = Self::now();
        LOST.fetch_max(now.0 + 1, SeqCst);
        now
    }

    pub fn is_drained(self) -> bool {
        self.0 < DRAINED.load(SeqCst)
    }
}

pub struct EventPool {
    pub context: Context,
    epoch: Epoch,
    spare: Mutex<Vec<Event>>,
}

/// Whether a event_pool's events may be used.
#[derive(PartialEq, Eq)]
pub enum Standing {
    Alive,
    /// They may be stale, and a drain is waiting for their work.
    Draining,
    /// They may be stale, and their work may be running.
    Doubtful,
    /// They are stale, and their work has ended.
    Gone,
}

impl EventPool {
    pub fn of(context: Context) -> Arc<Self> {
        let find = |all: &[Arc<Self>]| all.iter().find(|it| it.context.is_same(&context) && !it.is_outdated()).cloned();
        let known = STATIONS.lock().unpoisoned().clone();
        find(&known).unwrap_or_else(|| {
            let gone: Vec<_> = known.iter().filter(|it| it.standing().is_ok_and(|it| it == Standing::Gone)).collect();
            let mut all = STATIONS.lock().unpoisoned();
            all.retain(|event_pool| !gone.iter().any(|gone| Arc::ptr_eq(gone, event_pool)));
            find(&all).unwrap_or_else(|| {
                let event_pool = Arc::new(Self { context, epoch: Epoch::now(), spare: Mutex::default() });
                all.push(event_pool.clone());
                event_pool
            })
        })
    }

    /// A driver before 12.0 cannot tell that a context was reset, so each new epoch is taken as word that it was.
    fn is_outdated(&self) -> bool {
        self.context.id().is_none() && self.epoch != Epoch::now()
    }

    pub fn standing(&self) -> Result<Standing> {
        let outdated = self.is_outdated();
        let draining = DRAINS_UNDER_WAY.load(SeqCst) > 0;
        Ok(match outdated {
            true if self.epoch.is_drained() => Standing::Gone,
            true if draining => Standing::Draining,
            true => Standing::Doubtful,
            false if self.context.is_gone()? => Standing::Gone,
            false => Standing::Alive,
        })
    }

    pub fn take_event(&self) -> Result<Event> {
        let spare = self.spare.lock().unpoisoned().pop();
        spare.map_or_else(|| self.context.new_event(), Ok)
    }

    pub fn return_events(&self, events: impl IntoIterator<Item = Event>) {
        self.spare.lock().unpoisoned().extend(events);
    }
}

/// Remembers this thread's context for [`drain`]. The driver cannot list the contexts that are not primary.
pub fn note_current_context() {
    if let Some(Ok(Some(context))) = driver::if_loaded().map(Driver::current_full_context) {
        EventPool::of(context);
    }
}

/// Waits for all the work that is queued on any GPU that the process uses.
pub fn drain() -> Result<()> {
    let Some(driver) = driver::if_present()? else { return Ok(()) };
    match known_contexts(driver)? {
        // There may be a context that we have not seen, and any context's drain covers its whole GPU.
        none if none.is_empty() => driver.primary(driver.default_device())?.drain(),
        contexts => contexts.iter().try_for_each(Context::drain),
    }
}

fn known_contexts(driver: &'static Driver) -> Result<Vec<Context>> {
    let mut contexts = driver.active_primaries()?;
    let followed: Vec<_> = STATIONS.lock().unpoisoned().iter().map(|event_pool| event_pool.context).collect();
    for context in followed.into_iter().chain(driver.current_full_context()?) {
        // A green context keeps its primary one active, whose drain covers it.
        if !context.is_green() && !contexts.iter().any(|other| other.is_same(&context)) && !context.is_gone()? {
            contexts.push(context);
        }
    }
    Ok(contexts)
}

/// Ends the epoch, as after a device reset. Where that leaves uses that cannot be followed, it drains the GPUs to end
/// them.
pub fn start_afresh() -> Result<()> {
    let lost = LOST.load(SeqCst) > DRAINED.load(SeqCst);
    let undated = STATIONS.lock().unpoisoned().iter().any(|it| it.context.id().is_none() && !it.epoch.is_drained());
    let Some(driver) = driver::if_loaded().filter(|_| lost || undated) else { return Ok(()) };
    DRAINS_UNDER_WAY.fetch_add(1, SeqCst);
    let new = EPOCH.fetch_add(1, SeqCst) + 1;
    // An old driver could not tell a context that `drain` made from the one before a reset.
    let drained = if driver.dates_contexts() {
        drain()
    } else {
        known_contexts(driver).and_then(|all| all.iter().try_for_each(Context::drain))
    };
    let drained = drained.map(|()| DRAINED.fetch_max(new, SeqCst));
    DRAINS_UNDER_WAY.fetch_sub(1, SeqCst);
    drained.map(drop)
}
