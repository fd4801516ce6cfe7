//! The list of pools. It keeps a destroyed pool alive until its last block has come back.

use super::registrations;
use crate::base::error::Result;
use crate::base::stats::{PROCESS_HELD, PROCESS_IN_USE, Stats};
use crate::base::sync::Unpoisoned;
use crate::base::units::MIB;
use crate::base::{deferred, log, options};
use crate::fence;
use crate::pool::{self, Config, Keep, Pool, Released};
use crate::region::{MemorySpec, Progress, Source, Watcher, budget};
use std::sync::{Arc, LazyLock, Mutex};

/// The idle memory that an overflow pool keeps, so that a burst of requests does not map and unmap for each.
const OVERFLOW_KEEP: usize = 32 * MIB;

#[derive(Default)]
struct Pools {
    live: Vec<Arc<Pool>>,
    /// The counts of the pools that are gone, so that those of the process only rise.
    ended: Stats,
}

/// Taken before a pool's own lock, and never while one is held.
static POOLS: LazyLock<Mutex<Pools>> = LazyLock::new(Mutex::default);

pub(super) fn all() -> Vec<Arc<Pool>> {
    POOLS.lock().unpoisoned().live.clone()
}

/// Lists a new, empty pool.
pub(super) fn add(config: Config, source: Source) -> Arc<Pool> {
    let overflow = config.spec.pageable_at_limit.then(|| {
        let name = Some(config.name.as_ref().map_or("overflow".into(), |name| format!("{name} overflow")));
        let keep = Keep::Bytes(if config.dedicated { 0 } else { OVERFLOW_KEEP });
        let config = Config { name, spec: MemorySpec::past_limits(), keep, ..Config::default() };
        add(config, Source::past_limits())
    });
    let check = options::get().is_ok_and(|options| options.check);
    let pool = Pool::new(config.with_checks(check), source, all, overflow);
    POOLS.lock().unpoisoned().live.push(pool.clone());
    pool
}

pub fn create(config: Config, progress: Progress, watcher: Option<Watcher>) -> Result<Arc<Pool>> {
    config.check()?;
    let config = Config { spec: config.spec.unless_pinning_is_off()?, ..config };
    let mut source = Source::new(config.spec)?.on_current_gpu();
    config.check_in_pages_of(source.page)?;
    source.watcher = watcher;
    let pool = add(config, source);
    let initial = pool.config().initial();
    pool.start_up(progress, initial, || pool.reserve(initial)).inspect_err(|_| destroy(&pool))?;
    Ok(pool)
}

pub fn destroy(pool: &Pool) {
    pool.destroy();
    forget_finished();
}

/// Leaves at most `keep` idle bytes in `pool`. If that waits, the other pools' surplus goes too.
pub fn trim_one(pool: &Pool, keep: usize) -> Released {
    let mut released = pool.trim(keep);
    if let Some(overflow) = pool.overflow() {
        released.add(overflow.trim(0));
    }
    pool::give_back_surplus(released.waited);
    released
}

pub(super) fn forget_finished() {
    let mut pools = POOLS.lock().unpoisoned();
    let finished: Vec<_> = pools.live.extract_if(.., |pool| pool.is_finished()).collect();
    finished.iter().for_each(|pool| pools.ended.add(&pool.tally()));
    // Dropping a pool frees its addresses, which calls the driver.
    drop(pools);
}

/// Leaves at most `keep` idle bytes in all pools together, older pools first in line for them.
pub fn trim(mut keep: usize) -> Released {
    let mut released = Released::default();
    for pool in all() {
        released.add(pool.trim(keep));
        keep = keep.saturating_sub(pool.idle_bytes());
    }
    forget_finished();
    released.bytes += deferred::retry(true);
    released
}

/// Trusts no memory of `pool`, or of any pool, and no event, from before now, as after a device reset.
pub fn invalidate(pool: Option<&Pool>) {
    if let Err(error) = fence::start_afresh() {
        log::warn(format_args!("quarantined blocks stay so: {error}"));
    }
    match pool {
        Some(pool) => pool.invalidate(),
        None => all().iter().for_each(|pool| pool.invalidate()),
    }
}

/// How many blocks and free ranges all pools have.
pub fn extent_count() -> usize {
    all().iter().map(|pool| pool.extent_count()).sum()
}

pub fn stats() -> Result<Stats> {
    add_up(registrations::stats(), |pool| (pool.stats(), ())).map(|(stats, _)| stats)
}

/// The statistics of the process, from those of the registrations and those that `read` gives for each pool, and the
/// rest of the readings that went into them.
///
/// Pools are read one after another, so memory that goes from one to another meanwhile can count twice. A sum that is
/// more than the process ever held is taken again.
pub fn add_up<T>(registered: Stats, read: impl Fn(&Pool) -> (Stats, T)) -> Result<(Stats, Vec<T>)> {
    const RETRIES: usize = 16;
    for _ in 0..RETRIES {
        let (stats, rest) = add_up_once(registered, &read)?;
        if stats.held_bytes <= PROCESS_HELD.peak() + deferred::bytes() {
            return Ok((stats, rest));
        }
    }
    add_up_once(registered, read)
}

fn add_up_once<T>(registered: Stats, read: impl Fn(&Pool) -> (Stats, T)) -> Result<(Stats, Vec<T>)> {
    let (live, ended) = {
        let pools = POOLS.lock().unpoisoned();
        (pools.live.clone(), pools.ended)
    };
    let mut stats = Stats { limit_bytes: budget::limit()?, ..registered };
    stats.add(&ended);
    stats.driver_ns += registrations::driver_ns();
    stats.quarantined_bytes = deferred::bytes();
    stats.held_bytes = stats.quarantined_bytes;
    let rest =
        live.iter().map(|pool| read(pool)).inspect(|(of_pool, _)| stats.add(of_pool)).map(|(_, it)| it).collect();
    stats.set_peaks(&PROCESS_HELD, &PROCESS_IN_USE);
    Ok((stats, rest))
}
