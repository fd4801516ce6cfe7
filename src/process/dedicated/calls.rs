//! The calls on dedicated regions. They pin, unpin and poll with the list's lock released.

use super::list::{DedicatedList, NAME};
use super::region::{DedicatedRegion, Need, Unreleased};
use crate::base::error::{Kind, Result};
use crate::base::stats::Stats;
use crate::base::sync::Unpoisoned;
use crate::base::units::Bytes;
use crate::base::{log, options};
use crate::block::Block;
use crate::fence::{self, Uses};
use crate::heap::class;
use crate::os::parallel;
use crate::pool::layout::Layout;
use crate::pool::{self, ProcessHooks, Released, Relief, Request, Shortage};
use crate::region::{MemorySpec, Progress, Source};
use std::sync::{Condvar, LazyLock, Mutex, MutexGuard};
use std::time::Instant;

/// What the checking mode adds to a block.
const GUARD: usize = 2 * class::UNIT;
const STREAMS_PER_SHRINK: usize = 2;

static LIST: LazyLock<Mutex<DedicatedList>> = LazyLock::new(|| Mutex::new(DedicatedList::new()));
/// How many regions are on their way back to the system: those whose release does not wait, and those whose does.
static LEAVING: Mutex<[usize; 2]> = Mutex::new([0; 2]);
static LEFT: Condvar = Condvar::new();

/// Polls up to `streams` streams, and returns the locked list.
fn collect(streams: usize) -> MutexGuard<'static, DedicatedList> {
    fence::poll_locked(&LIST, |list| list.start_poll(streams), DedicatedList::finish_poll)
}

fn lock() -> MutexGuard<'static, DedicatedList> {
    LIST.lock().unpoisoned()
}

/// Serves a checked request from an idle region, or a new one.
pub fn allocate(
    process: &dyn ProcessHooks,
    request: Request,
    spec: MemorySpec,
    block_size: Option<usize>,
    progress: &Progress,
) -> Result<usize> {
    let size = request.size;
    let len = class::block_len(size + if options::is_checking() { GUARD } else { 0 });
    let registered_len = spec.current_context.then_some(size);
    let need = Need { spec, len, registered_len, alignment: request.alignment.max(class::alignment(len)), block_size };
    let (base, is_zeroed) = match reuse(&need, size) {
        Some(base) => (base, false),
        None => pin(process, &request, need, progress)
            .map_err(|error| error.during(format_args!("a dedicated region cannot serve {}", Bytes(size))))?,
    };
    if request.zero && !is_zeroed {
        // SAFETY: nobody has seen the block yet.
        unsafe { parallel::fill(base..base + size, 0) };
    }
    Ok(base)
}

fn reuse(need: &Need, size: usize) -> Option<usize> {
    if !need.allows_reuse() {
        return None;
    }
    let mut list = collect(usize::MAX);
    let region = list.take_idle(need)?;
    list.counts().hits += 1;
    Some(list.hand_out(region, need.len, size))
}

/// Serves the request from a new region. Returns the block's address, and whether its pages are known to be zero.
fn pin(process: &dyn ProcessHooks, request: &Request, need: Need, progress: &Progress) -> Result<(usize, bool)> {
    let mut source = Source::new(need.spec)?;
    source.set_progress(progress.clone());
    let start = Instant::now();
    process.give_back_surplus(false);
    let may_wait = need.spec.device_map && !request.never_unpins;
    let mut outcome = pin_with_relief(process, &source, need, may_wait);
    if need.spec.pageable_at_limit && outcome.as_ref().is_err_and(|error| error.kind() == Kind::OutOfMemory) {
        outcome =
            pin_with_relief(process, &Source::past_limits(), Need { spec: MemorySpec::past_limits(), ..need }, false);
    }

    let mut list = lock();
    list.counts().driver_ns += start.elapsed().as_nanos() as u64;
    let region = outcome.inspect_err(|_| list.counts().failures += 1)?;
    log::info(format_args!(
        "pinned a dedicated region of {} of {} memory",
        Bytes(region.len()),
        region.backing().name()
    ));
    let is_zeroed = region.backing().starts_zeroed();
    list.counts().misses += 1;
    list.count(&region);
    Ok((list.hand_out(region, need.len, request.size), is_zeroed))
}

fn pin_with_relief(process: &dyn ProcessHooks, source: &Source, need: Need, may_wait: bool) -> Result<DedicatedRegion> {
    let (mut shortage, allowed) =
        (Shortage::default(), if may_wait { Relief::WithWaiting } else { Relief::WithoutWaiting });
    loop {
        match DedicatedRegion::pin(source.clone(), need) {
            Err(error) if error.kind() == Kind::OutOfMemory => shortage.relieve(process, allowed, need.len, error)?,
            outcome => return outcome,
        }
    }
}

/// Takes a released block. With `may_wait`, its region goes back now unless the GPU still uses it. Returns whether that
/// waited for running kernels.
pub fn release(block: Block, uses: Uses, may_wait: bool) -> bool {
    if may_wait {
        uses.poll();
    }
    // The lock is held from here until the region is taken, so no other thread returns it in this call's place.
    let mut list = collect(if may_wait { usize::MAX } else { STREAMS_PER_SHRINK });
    list.put(block, uses);
    let released = give_back_idle(list, may_wait);
    let waited = released.waited;
    released.logged();
    waited
}

/// Gives back the idle regions. Without `may_wait`, only those whose release does not wait.
pub fn trim(may_wait: bool) -> Released {
    give_back_idle(collect(usize::MAX), may_wait)
}

/// Polls a few streams, and gives back the idle regions whose release does not wait.
pub fn shrink() -> Released {
    give_back_idle(collect(STREAMS_PER_SHRINK), false)
}

fn give_back_idle(mut list: MutexGuard<DedicatedList>, may_wait: bool) -> Released {
    let regions = list.take_all_idle(may_wait);
    let mut released = Released { waited: regions.iter().any(DedicatedRegion::release_waits), ..Released::default() };
    let regions: Vec<_> = regions.into_iter().map(|region| (Leaving::new(region.release_waits()), region)).collect();
    drop(list);
    for (_leaving, region) in regions {
        let (len, pageable_bytes, start) = (region.len(), region.pageable_bytes(), Instant::now());
        // The budget's room opens only once the statistics show it, so that no peak exceeds the limit.
        let (_charges, unreleased) = region.release();
        let mut list = lock();
        list.counts().driver_ns += start.elapsed().as_nanos() as u64;
        list.forget(len, pageable_bytes);
        let Some(Unreleased { rest, error }) = unreleased else {
            log::info(format_args!("gave back a dedicated region of {}", Bytes(len)));
            released.bytes += len;
            continue;
        };
        released.add_failure(&"a dedicated region", len, error);
        if let Some(rest) = rest {
            list.count(&rest);
            list.put_idle(rest);
        }
    }
    released
}

/// Counts a region in [`LEAVING`].
struct Leaving(usize);

impl Leaving {
    fn new(waits: bool) -> Self {
        LEAVING.lock().unpoisoned()[usize::from(waits)] += 1;
        Self(usize::from(waits))
    }
}

impl Drop for Leaving {
    fn drop(&mut self) {
        LEAVING.lock().unpoisoned()[self.0] -= 1;
        LEFT.notify_all();
    }
}

/// Sleeps while other threads give back regions whose release does, or does not, wait for running kernels. Returns
/// whether there were any.
pub fn wait_for_releases(waits: bool) -> bool {
    let (leaving, index) = (LEAVING.lock().unpoisoned(), usize::from(waits));
    let any = leaving[index] > 0;
    drop(LEFT.wait_while(leaving, |leaving| leaving[index] > 0));
    any
}

pub fn idle_bytes() -> usize {
    collect(usize::MAX).idle_bytes()
}

/// Makes sure that no present region is handed out again, and gives back those that are idle.
pub fn invalidate() {
    let mut pinned = lock().retire_all();
    pinned.retain_mut(|(_, info)| info.refresh());
    let mut bases: Vec<_> = pinned.into_iter().map(|(base, _)| base).collect();
    bases.sort_unstable();
    lock().mark_unpinned(&bases);
    trim(true).logged();
}

pub fn stats() -> Stats {
    trim(false).logged();
    lock().stats()
}

pub fn layout() -> Layout {
    trim(false).logged();
    lock().layout()
}

/// The most parts that [`layout`] would have, unless regions are mapped memory.
pub fn part_count() -> usize {
    3 * lock().region_count()
}

/// Reports leaks. It makes no CUDA call.
pub fn check_at_exit() {
    let stats = lock().stats();
    pool::report_leaks(&NAME, stats.in_use_blocks, stats.requested_bytes);
}
