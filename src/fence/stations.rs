//! The contexts whose streams we have followed, each with its pool of events, and waiting for all of them.

use crate::cuda::stream::Event;
use crate::cuda::{self, Context};
use crate::error::Result;
use crate::sync::Unpoisoned;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

/// The time between two calls of [`start_afresh`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Epoch(u64);

static EPOCH: AtomicU64 = AtomicU64::new(0);
/// All the work that was queued in an epoch below this one has ended.
static DRAINED: AtomicU64 = AtomicU64::new(0);
static STATIONS: Mutex<Vec<Arc<Station>>> = Mutex::new(Vec::new());

impl Epoch {
    pub fn now() -> Self {
        Self(EPOCH.load(SeqCst))
    }

    pub fn is_drained(self) -> bool {
        self.0 < DRAINED.load(SeqCst)
    }
}

pub struct Station {
    pub context: Context,
    epoch: Epoch,
    spare: Mutex<Vec<Event>>,
}

/// Whether a station's events may be used.
#[derive(PartialEq, Eq)]
pub enum Standing {
    Alive,
    /// They may be stale, and their work may be running.
    Doubtful,
    /// They are stale, and their work has ended.
    Gone,
}

impl Station {
    pub fn of(context: Context) -> Arc<Self> {
        let find = |all: &[Arc<Self>]| all.iter().find(|it| it.context.is_same(&context) && !it.is_outdated()).cloned();
        let known = STATIONS.lock().unpoisoned().clone();
        find(&known).unwrap_or_else(|| {
            let gone: Vec<_> = known.iter().filter(|it| it.standing().is_ok_and(|it| it == Standing::Gone)).collect();
            let mut all = STATIONS.lock().unpoisoned();
            all.retain(|station| !gone.iter().any(|gone| Arc::ptr_eq(gone, station)));
            find(&all).unwrap_or_else(|| {
                let station = Arc::new(Self { context, epoch: Epoch::now(), spare: Mutex::default() });
                all.push(station.clone());
                station
            })
        })
    }

    /// A driver before 12.0 cannot tell that a context was reset, so each new epoch is taken as word that it was.
    fn is_outdated(&self) -> bool {
        self.context.id().is_none() && self.epoch != Epoch::now()
    }

    pub fn standing(&self) -> Result<Standing> {
        Ok(match self.is_outdated() {
            true if !self.epoch.is_drained() => Standing::Doubtful,
            false if !self.context.is_gone()? => Standing::Alive,
            _ => Standing::Gone,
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

/// Waits for all the work that is queued on any GPU that the process uses.
pub fn drain() -> Result<()> {
    let Some(driver) = cuda::driver_if_any()? else { return Ok(()) };
    let mut contexts = driver.contexts_in_use()?;
    let followed = STATIONS.lock().unpoisoned().clone();
    for Station { context, .. } in followed.iter().map(|station| &**station) {
        if !contexts.iter().any(|other| other.is_same(context)) && !context.is_gone()? {
            contexts.push(*context);
        }
    }
    contexts.iter().try_for_each(Context::drain)
}

/// Ends the epoch, as after a device reset. With `wait`, it then drains the GPUs, which ends the uses that were lost.
pub fn start_afresh(wait: bool) -> Result<()> {
    let undated = STATIONS.lock().unpoisoned().iter().any(|it| it.context.id().is_none() && !it.epoch.is_drained());
    if wait || undated {
        let new = EPOCH.fetch_add(1, SeqCst) + 1;
        drain()?;
        DRAINED.fetch_max(new, SeqCst);
    }
    Ok(())
}
