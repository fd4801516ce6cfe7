//! The pools behind `pinned_alloc`. There is one for each kind of memory that has been asked for, so kinds never mix.

#![forbid(unsafe_code)]

use super::pools;
use crate::base::error::Result;
use crate::base::options;
use crate::base::units::MIB;
use crate::driver::{self, Driver};
use crate::os::fork;
use crate::pool::{Config, Keep, Pool};
use crate::region::{Backing, MemorySpec, Source};
use std::cell::Cell;
use std::sync::{Arc, OnceLock};

/// A pool that keeps this much idle, or as much as is in use, neither hoards nor thrashes.
const KEEP: usize = 256 * MIB;

/// A node of a list that only grows, so that it is read without a lock.
struct Node {
    pool: Arc<Pool>,
    next: OnceLock<Box<Node>>,
}

/// The pool for requests with no flags, where all threads share one.
static PLAIN: OnceLock<Arc<Pool>> = OnceLock::new();
static OTHERS: OnceLock<Box<Node>> = OnceLock::new();

thread_local! {
    /// Where GPUs are on different NUMA nodes: the context that was current at this thread's last plain request, and
    /// the pool that served it.
    static NEAR_GPU: Cell<Option<(&'static Driver, usize, &'static Pool)>> = const { Cell::new(None) };
}

/// The pool for this thread's requests with no flags, if it is known without a lock.
#[inline(always)]
pub fn plain_pool() -> Option<&'static Pool> {
    shared_plain_pool().or_else(near_current_gpu)
}

/// The same, if all threads share one.
#[inline(always)]
pub fn shared_plain_pool() -> Option<&'static Pool> {
    PLAIN.get().map(|pool| &**pool)
}

#[inline(never)]
fn near_current_gpu() -> Option<&'static Pool> {
    let (driver, context, pool) = NEAR_GPU.get()?;
    (!fork::is_child() && driver.current_handle() == context).then_some(pool)
}

/// The pool for `spec`, on the NUMA node of this thread's GPU.
pub fn pool_for(spec: MemorySpec) -> Result<&'static Pool> {
    let local = spec.for_this_thread()?;
    let pool = find_or_create(local)?;
    if local != spec && is_plain(&spec) {
        NEAR_GPU.set(driver::if_loaded().map(|driver| (driver, driver.current_handle(), pool)));
    }
    Ok(pool)
}

/// Whether `spec` is that of `pinned_alloc` with no flags.
fn is_plain(spec: &MemorySpec) -> bool {
    *spec == MemorySpec { device_map: true, ..MemorySpec::default() } && !options::names_backing(Backing::Pageable)
}

fn find_or_create(spec: MemorySpec) -> Result<&'static Pool> {
    let create = |source| {
        let config = Config { name: Some("default".into()), spec, keep: Keep::InUseOr(KEEP), ..Config::default() };
        pools::create_empty(config, source)
    };
    if is_plain(&spec) {
        if PLAIN.get().is_none() {
            let source = Source::new(spec)?;
            PLAIN.get_or_init(|| create(source));
        }
        return Ok(PLAIN.wait());
    }
    let mut link = &OTHERS;
    loop {
        if link.get().is_none() {
            let source = Source::new(spec)?;
            link.get_or_init(|| Box::new(Node { pool: create(source), next: OnceLock::new() }));
        }
        let node = link.wait();
        if node.pool.config().spec == spec {
            return Ok(&node.pool);
        }
        link = &node.next;
    }
}
