//! The pools behind `pinned_alloc`: one for each kind of memory that has been asked for, so that kinds never mix.

use super::{pools, query};
use crate::base::error::Result;
use crate::base::units::{Bytes, MIB};
use crate::base::{log, options};
use crate::driver::{self, Driver};
use crate::os::fork;
use crate::pool::{self, After, Config, DEDICATED, Keep, Pool, Request, Tailored};
use crate::region::chunks::{self, CHUNK};
use crate::region::{Backing, MemorySpec, Progress, Source};
use std::cell::Cell;
use std::sync::{Arc, OnceLock};

/// Keeping this much idle, or as much as is in use, a pool neither hoards nor thrashes.
const KEEP: usize = 256 * MIB;

/// A list that only grows, so that it is read without a lock.
struct Entry {
    key: (MemorySpec, bool),
    pool: Arc<Pool>,
    next: OnceLock<Box<Entry>>,
}

/// The pool for plain requests, where all threads share one.
static ORDINARY: OnceLock<Arc<Pool>> = OnceLock::new();
static OTHERS: OnceLock<Box<Entry>> = OnceLock::new();

thread_local! {
    /// Where GPUs are on different NUMA nodes: the context that was current at this thread's last plain request, and
    /// the pool that served it.
    static NEAR: Cell<Option<(&'static Driver, usize, &'static Pool)>> = const { Cell::new(None) };
}

/// The pool for this thread's plain requests, if it is known without a lock.
#[inline(always)]
pub fn ordinary() -> Option<&'static Pool> {
    match ORDINARY.get() {
        Some(pool) => Some(pool),
        None => near_current_gpu(),
    }
}

#[inline(never)]
fn near_current_gpu() -> Option<&'static Pool> {
    let (driver, context, pool) = NEAR.get()?;
    (!fork::is_child() && driver.current_handle() == context).then_some(pool)
}

/// With a `block_size`, only each multiple of that from the block's start has to be copied in one call.
pub fn allocate(request: Request, spec: MemorySpec, block_size: Option<usize>, progress: Progress) -> Result<usize> {
    request.check()?;
    spec.check()?;
    let Request { size, alignment, .. } = request;
    if size == 0 {
        return Ok(0);
    }
    chunks::check_block_size(block_size, size)?;
    if spec.require_cuda {
        spec.driver()?;
    }
    // Requests that can share a pool get the same spec.
    let asked = MemorySpec { require_cuda: false, ..spec.unless_pinning_is_off()? };
    let device_map = asked.device_map || can_behave_as_cudas(&asked, block_size.unwrap_or(size));
    let general = MemorySpec { device_map, ..asked };
    let spec = general.for_this_thread()?;
    if spec.shareable || (size > CHUNK && (block_size.is_some() || !progress.is_default())) {
        return tailor(request, spec, Tailored { size, alignment, block_size }, progress);
    }
    let (pool, progress) = (pool(spec, size >= DEDICATED)?, progress.begin(size)?);
    if size < DEDICATED && spec != general && is_plain(&general) {
        NEAR.set(driver::if_loaded().map(|driver| (driver, driver.current_handle(), pool)));
    }
    let block = pool.acquire(request)?;
    keep_if(progress.finish(), block)
}

/// Whether memory of which one copy has to span `span` bytes can be registered or host-alloc memory. Where the kernel
/// forbids both, mapped memory is better than none, unless the caller has asked for `PINNED_DEVICE_MAP`.
fn can_behave_as_cudas(spec: &MemorySpec, span: usize) -> bool {
    let (largest, who) = chunks::largest_host_alloc();
    if span > largest && spec.backing.is_none() && spec.needs_own_mapping().is_none() {
        log::warn(format_args!(
            "{who} cannot pin more than {} at once, so {} can only be mapped memory, for which \
             cudaHostGetDevicePointer is wrong; use device_ptr from pinned_query, or set a block_size",
            Bytes(largest),
            Bytes(span)
        ));
    }
    span <= largest
}

/// Whether `spec` is that of `pinned_alloc` with no flags.
fn is_plain(spec: &MemorySpec) -> bool {
    *spec == MemorySpec { device_map: true, ..MemorySpec::default() } && !options::names_backing(Backing::Pageable)
}

/// Gives the block, or releases it if the work has failed after all.
fn keep_if(outcome: Result<()>, block: usize) -> Result<usize> {
    outcome.map(|()| block).or_else(|error| pool::release(block, None, After::Nothing).and(Err(error)))
}

/// Serves a request from a pool that is made for it, so that it waits for no other, and shares its region with none.
fn tailor(request: Request, spec: MemorySpec, tailored: Tailored, progress: Progress) -> Result<usize> {
    pools::forget_finished();
    // A region that `pinned_free_after` left is used again, unless another process may still map it.
    let serves = |made: Tailored| {
        made.block_size == tailored.block_size && made.alignment == tailored.alignment && made.size / 2 < tailored.size
    };
    let alike =
        |pool: &&Arc<Pool>| !spec.shareable && pool.config().spec == spec && pool.config().tailored.is_some_and(serves);
    if let Some(block) = pools::all().iter().filter(alike).find_map(|pool| pool.acquire_idle(request)) {
        return keep_if(progress.begin(request.size).and_then(|begun| begun.finish()), block);
    }
    let pool = pools::add(Config { tailored: Some(tailored), ..config(spec, true) }, Source::new(spec)?);
    let mut block = 0;
    let acquire = || pool.acquire(Request { zero: false, ..request }).map(|base| block = base);
    let outcome = pool.start_up(progress, request.size, acquire);
    pool.abandon();
    // The kernel has zeroed the pages that the driver did not make.
    let zero = || match query::query(block)?.region.backing {
        // SAFETY: nobody has seen the block.
        Backing::Mapped | Backing::HostAlloc => unsafe { query::fill(block, 0, request.size) },
        _ => Ok(()),
    };
    let outcome = outcome.and_then(|()| if request.zero { zero() } else { Ok(()) });
    keep_if(outcome, block).inspect_err(|_| pools::destroy(&pool))
}

fn config(spec: MemorySpec, dedicated: bool) -> Config {
    let (name, keep) = if dedicated { ("dedicated", Keep::Bytes(0)) } else { ("default", Keep::InUseOr(KEEP)) };
    Config { name: Some(name.into()), spec, keep, dedicated, ..Config::default() }
}

fn pool(spec: MemorySpec, dedicated: bool) -> Result<&'static Pool> {
    let make = |source| pools::add(config(spec, dedicated), source);
    if is_plain(&spec) && !dedicated {
        return match ORDINARY.get() {
            Some(pool) => Ok(pool),
            None => Source::new(spec).map(|source| &**ORDINARY.get_or_init(|| make(source))),
        };
    }
    let (key, mut link) = ((spec, dedicated), &OTHERS);
    loop {
        if link.get().is_none() {
            let source = Source::new(spec)?;
            link.get_or_init(|| Box::new(Entry { key, pool: make(source), next: OnceLock::new() }));
        }
        match link.wait() {
            entry if entry.key == key => return Ok(&entry.pool),
            entry => link = &entry.next,
        }
    }
}
