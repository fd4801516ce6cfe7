//! The caller's own memory, pinned where it is. Ranges are tracked by the byte, as the driver tracks them.

mod refusal;

use super::pools;
use crate::cuda::Driver;
use crate::cuda::host::Pin;
use crate::error::{Result, ensure, error};
use crate::fence::{self, Deadline, State, Uses};
use crate::os::{self, inspect, lock};
use crate::pool::{self, Stats};
use crate::region::budget::Charge;
use crate::region::directory::overlapping_in;
use crate::region::{self, Backing, Facts, Recipe};
use crate::sync::Unpoisoned;
use crate::units::Bytes;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Condvar, Mutex, MutexGuard};
use std::time::{Duration, Instant};

/// The driver tells that a graph is gone a little after it is destroyed.
const GRAPH_GRACE: Duration = Duration::from_millis(250);

struct Registration {
    facts: Facts,
    /// Absent while one thread registers or unregisters it, with the lock released.
    held: Option<Held>,
}

struct Held {
    pin: Option<Pin>,
    uses: Uses,
    _charge: Charge,
}

type Registrations = BTreeMap<usize, Registration>;

static REGISTRATIONS: Mutex<Registrations> = Mutex::new(BTreeMap::new());
/// Signalled when a registration has come or gone.
static SETTLED: Condvar = Condvar::new();
static DRIVER_NS: AtomicU64 = AtomicU64::new(0);

fn overlapping<'a>(all: &'a Registrations, range: &Range<usize>) -> impl Iterator<Item = &'a Registration> {
    overlapping_in(all, range, |registration| registration.facts.range.end)
}

/// Locks the registrations once no other thread is at work in `range`, so that every answer is a true one.
fn settled(range: &Range<usize>) -> MutexGuard<'static, Registrations> {
    let busy = |all: &mut Registrations| overlapping(all, range).any(|registration| registration.held.is_none());
    SETTLED.wait_while(REGISTRATIONS.lock().unpoisoned(), busy).unpoisoned()
}

/// Ends the work on the registration at `start`: it is then `outcome`, or gone.
fn conclude(start: usize, outcome: Option<(Facts, Held)>) {
    let mut all = REGISTRATIONS.lock().unpoisoned();
    match outcome {
        Some((facts, held)) => all.insert(start, Registration { facts, held: Some(held) }),
        None => all.remove(&start),
    };
    SETTLED.notify_all();
}

fn timed<R>(work: impl FnOnce() -> R) -> R {
    let start = Instant::now();
    let result = work();
    DRIVER_NS.fetch_add(start.elapsed().as_nanos() as u64, Relaxed);
    result
}

/// # Safety
/// The range stays mapped until it is unregistered.
pub unsafe fn register(start: usize, size: usize, read_only: bool, recipe: Recipe) -> Result<()> {
    if size == 0 {
        return Ok(());
    }
    let attempt = || {
        ensure!(start != 0, InvalidArgument, "ptr is NULL");
        pool::check_size(size).map_err(|error| error.with_kind(crate::error::Kind::InvalidArgument))?;
        ensure!(start < isize::MAX as usize - size, InvalidArgument, "the range runs past the end of memory");
        let range = start..start + size;
        let absent = inspect::absent_bytes(&range).ok_or_else(|| {
            error!(InvalidArgument, "part of the range is not mapped; check the pointer and the size")
        })?;
        let driver = recipe.driver()?;
        forget_reset(&range);
        claim(&range)?;
        // SAFETY: passed on to the caller.
        let pinned = timed(|| unsafe { pin(driver, &range, absent, read_only, recipe) });
        let failure = pinned.as_ref().err().cloned();
        conclude(start, pinned.ok());
        failure.map_or(Ok(()), Err)
    };
    attempt().map_err(|error| error.during(format_args!("cannot register {} at {start:#x}", Bytes(size))))
}

/// Drops the registrations in `range` that a device reset has unpinned, so that it can be registered again.
fn forget_reset(range: &Range<usize>) {
    let known: Vec<_> = overlapping(&settled(range), range).map(|registration| registration.facts.clone()).collect();
    for stale in known.into_iter().filter(|facts| facts.clone().refresh()) {
        // Another thread may have replaced it meanwhile. If this fails it stays, and is named in the refusal.
        let unchanged = |now: &Facts| now.context.zip(stale.context).is_some_and(|(now, then)| now.is_same(&then));
        let _ = unregister_if(stale.range.start, unchanged);
    }
}

fn claim(range: &Range<usize>) -> Result<()> {
    let mut all = settled(range);
    let registered: Vec<_> = overlapping(&all, range).map(|registration| registration.facts.clone()).collect();
    refusal::check_ours(range, &registered, &region::directory::overlapping(range))?;
    all.insert(range.start, Registration { facts: Facts::new(range.clone(), Backing::Pageable), held: None });
    Ok(())
}

/// # Safety
/// As for [`register`].
unsafe fn pin(
    driver: Option<&'static Driver>,
    range: &Range<usize>,
    absent: usize,
    read_only: bool,
    recipe: Recipe,
) -> Result<(Facts, Held)> {
    let charge = || Charge::new(range.len(), absent);
    let mut charge = charge().or_else(|_| {
        pool::relieve(pools::all, range.len());
        charge().map_err(|error| pool::advise_trim(pools::all, error))
    })?;
    let plain = |backing| Facts::new(range.clone(), backing);
    let pageable = |cause| {
        region::note_pageable(&cause);
        (plain(Backing::Pageable), None)
    };
    let (facts, pin) = match driver {
        Some(driver) => {
            let context = driver.primary(driver.default_device())?;
            // SAFETY: passed on to the caller.
            match unsafe { Pin::register(context, range, read_only) } {
                Ok(pin) => (Facts::of_pin(&pin, range.clone(), Backing::Registered), Some(pin)),
                Err(error) => match refusal::explain(&error, context, range, read_only) {
                    Some(explained) => return Err(explained),
                    None if recipe.allow_pageable => pageable(error),
                    None => return Err(error),
                },
            }
        }
        None => {
            refusal::check_access(range, read_only)?;
            // From here a neighbour that is unregistered leaves the pages that it shares with this range locked.
            REGISTRATIONS
                .lock()
                .unpoisoned()
                .entry(range.start)
                .and_modify(|own| own.facts.backing = Backing::OsLocked);
            lock::lock(&os::pages_of(range)).map_or_else(pageable, |()| (plain(Backing::OsLocked), None))
        }
    };
    Ok((Facts { read_only, ..facts }, Held { pin, uses: Uses::default(), _charge: charge.settle(range.len()) }))
}

pub fn unregister(start: usize) -> Result<()> {
    if start == 0 { Ok(()) } else { unregister_if(start, |_| true) }
}

fn unregister_if(start: usize, wanted: impl FnOnce(&Facts) -> bool) -> Result<()> {
    let byte = start..start.saturating_add(1);
    let mut all = settled(&byte);
    let Some(registration) = all.get_mut(&start).filter(|registration| wanted(&registration.facts)) else {
        return Err(refusal::not_a_start(
            start,
            overlapping(&all, &byte).next().map(|around| around.facts.range.start),
        ));
    };
    let (facts, held) = (registration.facts.clone(), registration.held.take().expect("it is settled"));
    drop(all);
    let unpinned = timed(|| {
        outlast(held.uses.clone())?;
        if facts.backing == Backing::OsLocked {
            unlock_own_pages(&facts.range);
        }
        // SAFETY: the memory is the caller's, not the driver's, and success drops the pin.
        held.pin.as_ref().map_or(Ok(()), |pin| unsafe { pin.unpin() })
    });
    let size = Bytes(facts.range.len());
    conclude(start, unpinned.is_err().then_some((facts, held)));
    unpinned.map_err(|error| {
        error.during(format_args!("{size} at {start:#x} stays registered")).advise("keep it mapped, and try again")
    })
}

/// Waits until the GPU has finished with a range. A graph that lives on makes it fail instead of waiting for ever.
fn outlast(mut uses: Uses) -> Result<()> {
    uses.poll();
    if uses.state() != State::Done {
        fence::drain()?;
        uses.keep_graphs();
    }
    uses.wait(Deadline::after(GRAPH_GRACE))
}

/// `mlock` does not count, so a page at either end stays locked while another registration lies on it.
fn unlock_own_pages(range: &Range<usize>) {
    let mut all = REGISTRATIONS.lock().unpoisoned();
    all.entry(range.start).and_modify(|own| own.facts.backing = Backing::Pageable);
    let (pages, page) = (os::pages_of(range), os::page_size());
    let shared = |part: Range<usize>| overlapping(&all, &part).any(|other| other.facts.backing == Backing::OsLocked);
    let start = if shared(pages.start..pages.start + page) { pages.start + page } else { pages.start };
    let end = if shared(pages.end - page..pages.end) { pages.end - page } else { pages.end };
    if start < end {
        lock::unlock(&(start..end));
    }
}

pub fn around(address: usize) -> Option<Facts> {
    let all = REGISTRATIONS.lock().unpoisoned();
    let found = overlapping(&all, &(address..address.saturating_add(1))).next()?;
    found.held.as_ref().map(|_| found.facts.clone())
}

/// Runs `work` on the recorded uses of the registration around `address`.
pub fn with_uses<R>(address: usize, work: impl FnOnce(&mut Uses) -> R) -> Option<R> {
    let mut all = REGISTRATIONS.lock().unpoisoned();
    let (_, found) = all.range_mut(..=address).next_back().filter(|(_, it)| it.facts.range.contains(&address))?;
    found.held.as_mut().map(|held| work(&mut held.uses))
}

pub fn stats() -> Stats {
    let mut stats = Stats::default();
    for Registration { facts, held } in REGISTRATIONS.lock().unpoisoned().values() {
        // A claim is listed as pageable until it is pinned.
        let pageable = facts.backing == Backing::Pageable;
        stats.registered_bytes += if held.is_some() || !pageable { facts.range.len() } else { 0 };
        stats.pageable_bytes += if held.is_some() && pageable { facts.range.len() } else { 0 };
    }
    stats
}

pub fn driver_ns() -> u64 {
    DRIVER_NS.load(Relaxed)
}
