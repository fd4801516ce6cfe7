//! Creates and destroys pools, and trims or invalidates one or all of them.

#![forbid(unsafe_code)]

use super::pressure::{self, Hooks};
use super::{dedicated, pool_list};
use crate::base::error::Result;
use crate::base::units::MIB;
use crate::base::{deferred, log, options};
use crate::fence;
use crate::pool::{self, Config, Keep, Pool, Released};
use crate::region::{MemorySpec, Progress, RegionCallback, Source};
use std::sync::Arc;

/// The idle memory that an overflow pool keeps, so that a burst of requests does not map and unmap for each.
const OVERFLOW_KEEP: usize = 32 * MIB;

/// Makes a pool, with its initial memory.
pub fn create(config: Config, progress: Progress, callback: Option<RegionCallback>) -> Result<Arc<Pool>> {
    config.check()?;
    let config = Config { spec: config.spec.unless_pinning_is_off()?, ..config };
    let mut source = Source::new(config.spec)?.on_current_gpu();
    config.check_page_size(source.page())?;
    source.set_callback(callback);
    let pool = create_empty(config, source);
    let outcome = reserve_initial(&pool, progress).and_then(|()| pool::start_spare_thread(&pool));
    outcome.inspect_err(|_| destroy(&pool))?;
    Ok(pool)
}

pub(super) fn create_empty(config: Config, source: Source) -> Arc<Pool> {
    let overflow = config.spec.pageable_at_limit.then(|| {
        let name = Some(config.name.as_ref().map_or("overflow".into(), |name| format!("{name} overflow")));
        let (spec, keep) = (MemorySpec::past_limits(), Keep::Bytes(OVERFLOW_KEEP));
        create_empty(Config { name, spec, keep, ..Config::default() }, Source::past_limits())
    });
    let pool = Pool::new(config.with_checks(options::is_checking()), source, &Hooks, overflow);
    pool_list::add(&pool);
    pool
}

/// The progress callback hears only of the initial memory. The number of threads holds for later growths too.
fn reserve_initial(pool: &Pool, progress: Progress) -> Result<()> {
    let later = Progress::new(progress.threads(), None);
    let progress = progress.begin(pool.config().initial())?;
    pool.set_progress(progress.clone());
    let outcome = pool::reserve_initial(pool);
    pool.set_progress(later);
    outcome?;
    progress.finish()
}

pub fn destroy(pool: &Pool) {
    pool::destroy(pool);
    pool_list::drop_finished();
}

/// Leaves at most `keep` idle bytes in `pool`. If that waits, the other pools' surplus goes too.
pub fn trim_one(pool: &Pool, keep: usize) -> Released {
    let mut released = pool::trim(pool, keep);
    if let Some(overflow) = pool.overflow() {
        released.add(pool::trim(overflow, 0));
    }
    pressure::give_back_surplus(released.waited);
    released
}

/// Leaves at most `keep` idle bytes in the process. Older pools keep theirs first.
pub fn trim(mut keep: usize) -> Released {
    let mut released = Released::default();
    for pool in pool_list::all() {
        released.add(pool::trim(&pool, keep));
        keep = keep.saturating_sub(pool.idle_bytes());
    }
    released.add(dedicated::trim(true));
    pool_list::drop_finished();
    released.bytes += deferred::retry(true);
    released
}

/// Trusts no event from before now, and no memory of `pool` or of the whole process, as after a device reset.
pub fn invalidate(pool: Option<&Pool>) {
    if let Err(error) = fence::end_epoch() {
        log::warn(format_args!("quarantined blocks stay so: {error}"));
    }
    if let Some(pool) = pool {
        return pool::invalidate(pool);
    }
    dedicated::invalidate();
    for pool in pool_list::all() {
        pool::invalidate(&pool);
    }
}
