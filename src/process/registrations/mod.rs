//! The caller's own memory, pinned where it is. Ranges are tracked by the byte, as the driver tracks them.

mod pinning;
mod refusal;

pub use pinning::Options;

use crate::base::bookkeeping;
use crate::base::error::{Kind, Result, ensure};
use crate::base::stats::Stats;
use crate::base::sync::Unpoisoned;
use crate::base::units::Bytes;
use crate::fence::{self, State, Uses};
use crate::os::{self, inspect, lock, mapping::Mapping, shared::Sealed};
use crate::pool::{self};
use crate::region::budget::Charge;
use crate::region::chunks::{self, Pins};
use crate::region::directory::overlapping_in;
use crate::region::{self, Backing, RegionInfo};
use std::collections::BTreeMap;
use std::ops::Range;
use std::os::fd::RawFd;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Condvar, Mutex, MutexGuard};
use std::time::Instant;

struct Registration {
    info: RegionInfo,
    /// Absent while one thread registers or unregisters it, with the lock released.
    held: Option<Held>,
    /// The thread that was last at work on it.
    worker: usize,
}

struct Held {
    pins: Pins,
    uses: Uses,
    /// For an import, the mapping that goes with it.
    mapping: Option<Mapping>,
    _charge: Charge,
}

type Registrations = BTreeMap<usize, Registration>;

static REGISTRATIONS: Mutex<Registrations> = Mutex::new(BTreeMap::new());
/// Signalled when a registration has come or gone.
static SETTLED: Condvar = Condvar::new();
static DRIVER_NS: AtomicU64 = AtomicU64::new(0);

fn overlapping<'a>(all: &'a Registrations, range: &Range<usize>) -> impl Iterator<Item = &'a Registration> {
    overlapping_in(all, range, |registration| registration.info.range.end)
}

/// Locks the registrations once no other thread is at work in `range`, so that every answer is a true one.
fn settled(range: &Range<usize>) -> Result<MutexGuard<'static, Registrations>> {
    let this = os::thread::identity();
    let busy =
        |all: &Registrations, own| overlapping(all, range).any(|it| it.held.is_none() && (it.worker == this) == own);
    let all = REGISTRATIONS.lock().unpoisoned();
    ensure!(
        !busy(&all, true),
        InvalidArgument,
        "the range is still being registered; let the progress callback return first"
    );
    Ok(SETTLED.wait_while(all, |all| busy(all, false)).unpoisoned())
}

/// Ends the work on the registration at `start`: it is then `outcome`, or gone.
fn conclude(start: usize, outcome: Option<(RegionInfo, Held)>) {
    let mut all = REGISTRATIONS.lock().unpoisoned();
    match outcome {
        Some((info, held)) => all.insert(start, Registration { info, held: Some(held), worker: 0 }),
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
pub unsafe fn register(start: usize, size: usize, options: Options) -> Result<()> {
    if size == 0 {
        return Ok(());
    }
    let attempt = || {
        ensure!(start != 0, InvalidArgument, "ptr is NULL");
        pool::check_size(size).map_err(|error| error.with_kind(Kind::InvalidArgument))?;
        ensure!(start < isize::MAX as usize - size, InvalidArgument, "the range runs past the end of memory");
        // SAFETY: passed on to the caller.
        unsafe { add(start..start + size, options, None) }
    };
    attempt().map_err(|error| error.during(format_args!("cannot register {} at {start:#x}", Bytes(size))))
}

/// Maps and registers all of a file that another process shares.
///
/// # Safety
/// `fd` is not closed during the call.
pub unsafe fn import(fd: RawFd, options: Options) -> Result<Range<usize>> {
    let attempt = || {
        // SAFETY: passed on to the caller.
        let file = unsafe { Sealed::new(fd) }?;
        pool::check_size(file.len)?;
        let mapping = Mapping::of_file(file.fd, file.len, file.reserved_size.unwrap_or(1), options.read_only)?;
        if !options.spec.inherit {
            mapping.hide_from_children();
        }
        let range = mapping.range();
        // SAFETY: the registration keeps the mapping.
        unsafe { add(range.clone(), options, Some((mapping, file.reserved_size))) }.map(|()| range)
    };
    attempt().map_err(|error: crate::base::error::Error| error.during(format_args!("cannot import descriptor {fd}")))
}

/// `imported` is the range's mapping, and the size of its pages if they are reserved huge ones.
///
/// # Safety
/// The range stays mapped until it is unregistered.
unsafe fn add(range: Range<usize>, options: Options, imported: Option<(Mapping, Option<usize>)>) -> Result<()> {
    chunks::check_block_size(options.block_size, range.len())?;
    ensure!(
        inspect::is_mapped(&range),
        InvalidArgument,
        "part of the range is not mapped; check the pointer and the size"
    );
    options.spec.check()?;
    bookkeeping::check()?;
    let driver = options.spec.driver()?;
    forget_reset(&range)?;
    claim(&range)?;
    // SAFETY: passed on to the caller.
    let pinned = timed(|| unsafe { pinning::pin(driver, &range, options, imported) });
    let failure = pinned.as_ref().err().cloned();
    conclude(range.start, pinned.ok());
    failure.map_or(Ok(()), Err)
}

/// Drops the registrations in `range` that a device reset has unpinned, so that it can be registered again.
fn forget_reset(range: &Range<usize>) -> Result<()> {
    let is_import = |it: &Registration| it.held.as_ref().is_some_and(|held| held.mapping.is_some());
    let known: Vec<_> = overlapping(&*settled(range)?, range).map(|it| (it.info.clone(), is_import(it))).collect();
    for (stale, is_import) in known.into_iter().filter(|(info, _)| info.clone().refresh()) {
        // Dropping it would unmap it.
        ensure!(
            !is_import,
            InvalidArgument,
            "it is an import from before a device reset; unregister it, and import it again"
        );
        // Another thread may have replaced it meanwhile. If this fails it stays, and is named in the refusal.
        let unchanged = |now: &RegionInfo| now.context.zip(stale.context).is_some_and(|(now, then)| now.is_same(&then));
        let _ = unregister_if(stale.range.start, unchanged);
    }
    Ok(())
}

fn claim(range: &Range<usize>) -> Result<()> {
    let mut all = settled(range)?;
    let registered: Vec<_> = overlapping(&all, range).map(|registration| registration.info.clone()).collect();
    refusal::check_ours(range, &registered, &region::directory::overlapping(range))?;
    let (info, worker) = (RegionInfo::new(range.clone(), Backing::Pageable), os::thread::identity());
    all.insert(range.start, Registration { info, held: None, worker });
    Ok(())
}

/// Whether one of the pages of `range` holds a registration that is read-only, or one that is not.
fn shares_a_page_with(range: &Range<usize>, read_only: bool) -> bool {
    let all = REGISTRATIONS.lock().unpoisoned();
    overlapping(&all, &os::pages_of(range))
        .any(|other| other.info.backing == Backing::Registered && other.info.read_only == read_only)
}

/// Locks the pages of a claimed range.
fn lock_own_pages(range: &Range<usize>) -> Result<()> {
    // From here a neighbour that is unregistered leaves the pages that it shares with this range locked.
    REGISTRATIONS.lock().unpoisoned().entry(range.start).and_modify(|own| own.info.backing = Backing::OsLocked);
    lock::lock(&os::pages_of(range))
}

pub fn unregister(start: usize) -> Result<()> {
    if start == 0 {
        return Ok(());
    }
    let mut waits = false;
    unregister_if(start, |info| {
        waits = info.backing == Backing::Registered;
        true
    })?;
    pool::give_back_surplus(waits);
    Ok(())
}

fn unregister_if(start: usize, wanted: impl FnOnce(&RegionInfo) -> bool) -> Result<()> {
    let byte = start..start.saturating_add(1);
    let mut all = settled(&byte)?;
    let Some(registration) = all.get_mut(&start).filter(|registration| wanted(&registration.info)) else {
        return Err(refusal::not_a_start(start, overlapping(&all, &byte).next().map(|around| around.info.range.start)));
    };
    registration.worker = os::thread::identity();
    let (mut info, mut held) = (registration.info.clone(), registration.held.take().expect("it is settled"));
    drop(all);
    let unpinned = timed(|| {
        outlast(held.uses.clone())?;
        if info.backing == Backing::OsLocked {
            unlock_own_pages(&info.range);
        }
        held.pins.unpin()
    });
    let size = Bytes(info.range.len());
    if held.pins.is_broken() {
        info.backing = Backing::Pageable;
    }
    // An import is unmapped only once it is no longer listed, since its addresses may be used again at once.
    let mut outcome = Some((info, held));
    conclude(start, outcome.take_if(|_| unpinned.is_err()));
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
    uses.outlast()
}

/// `mlock` does not count, so a page at either end stays locked while another registration lies on it.
fn unlock_own_pages(range: &Range<usize>) {
    let mut all = REGISTRATIONS.lock().unpoisoned();
    all.entry(range.start).and_modify(|own| own.info.backing = Backing::Pageable);
    let (pages, page) = (os::pages_of(range), os::page_size());
    let shared = |part: Range<usize>| overlapping(&all, &part).any(|other| other.info.backing == Backing::OsLocked);
    let start = if shared(pages.start..pages.start + page) { pages.start + page } else { pages.start };
    let end = if shared(pages.end - page..pages.end) { pages.end - page } else { pages.end };
    if start < end {
        lock::unlock(&(start..end));
    }
}

pub fn around(address: usize) -> Option<RegionInfo> {
    let all = REGISTRATIONS.lock().unpoisoned();
    let found = overlapping(&all, &(address..address.saturating_add(1))).next()?;
    found.held.as_ref().map(|_| found.info.clone())
}

/// The range that holds `address`, or else where the next one starts.
pub fn range_around(address: usize) -> Result<Range<usize>, usize> {
    region::directory::around_in(&REGISTRATIONS.lock().unpoisoned(), address, |it| it.info.range.clone())
}

/// Runs `work` on the recorded uses of the registration around `address`.
pub fn with_uses<R>(address: usize, work: impl FnOnce(&mut Uses) -> R) -> Option<R> {
    let mut all = REGISTRATIONS.lock().unpoisoned();
    let (_, found) = all.range_mut(..=address).next_back().filter(|(_, it)| it.info.range.contains(&address))?;
    found.held.as_mut().map(|held| work(&mut held.uses))
}

/// Leaves out a claim, which is listed as pageable until it is pinned.
fn counted(all: &Registrations) -> impl Iterator<Item = &RegionInfo> {
    all.values().filter(|it| it.held.is_some() || it.info.backing != Backing::Pageable).map(|it| &it.info)
}

fn add_up(all: &Registrations) -> Stats {
    let mut stats = Stats::default();
    for RegionInfo { range, backing, .. } in counted(all) {
        stats.registered_bytes += range.len();
        stats.pageable_bytes += if *backing == Backing::Pageable { range.len() } else { 0 };
    }
    stats
}

pub fn stats() -> Stats {
    add_up(&REGISTRATIONS.lock().unpoisoned())
}

/// The registrations by address, and the statistics of the same moment.
pub fn list() -> (Vec<RegionInfo>, Stats) {
    let all = REGISTRATIONS.lock().unpoisoned();
    (counted(&all).cloned().collect(), add_up(&all))
}

pub fn driver_ns() -> u64 {
    DRIVER_NS.load(Relaxed)
}
