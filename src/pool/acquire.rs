//! Serves a request: from this thread's cache if it can, and else under the pool's lock.

use super::collect::collect_local;
use super::exhaustion;
use super::instance::Pool;
use super::request::{Fit, Request};
use super::shrink::shrink;
use super::state::Status;
use super::wait::{self, Refusal};
use crate::base::error::{Kind, Result};
use crate::base::units::Bytes;
use crate::os::parallel;
use std::sync::atomic::AtomicBool;

/// Returns the address of a block, or 0 for an empty request.
#[inline]
pub fn acquire(pool: &Pool, request: Request) -> Result<usize> {
    acquire_cancellable(pool, request, None)
}

/// The same, but a wait at the limit ends once [`Pool::cancel`] sets the flag.
pub fn acquire_cancellable(pool: &Pool, request: Request, cancelled: Option<&AtomicBool>) -> Result<usize> {
    request.check()?;
    if request.size == 0 {
        return Ok(0);
    }
    let fit = pool.config().fit(&request);
    let cached = fit.as_ref().ok().and_then(|fit| acquire_local(pool, request.size, fit));
    let base = match cached {
        Some(base) => base,
        None => acquire_locked(pool, &request, fit, cancelled)?,
    };
    if request.zero {
        // SAFETY: the block is ours until we return it. A device reset takes host-alloc memory away, which is why the
        // header has the program call `pinned_invalidate` after one.
        unsafe { parallel::fill(base..base + pool.config().usable_size(request.size), 0) };
    }
    Ok(base)
}

/// Returns a block of `size` bytes, if one is free now and nobody waits. The pool does not grow for it.
pub fn try_acquire(pool: &Pool, size: usize) -> Option<usize> {
    let shared = &pool.shared;
    let fit = shared.config.fit(&Request { size, ..Request::default() }).ok()?;
    let mut state = pool.lock();
    if state.status != Status::Open || state.has_waiters() {
        return None;
    }
    state.enable_cache(shared);
    let block = match state.take(shared, &fit) {
        // Another thread's cache may hold a long block.
        None if shared.config.is_long(&fit) && state.flush_caches(shared) => state.take(shared, &fit),
        block => block,
    }?;
    state.counts.hits += 1;
    let base = state.hand_out(shared, block, size);
    shrink(pool, &mut state);
    pool.wake_spare_thread(&mut state);
    Some(base)
}

/// Whether a checked request would fail however long it waited.
pub fn could_never_serve(pool: &Pool, request: &Request) -> bool {
    match pool.config().fit(request) {
        Ok(fit) => exhaustion::exceeds_limit(&pool.shared, &pool.lock(), &fit),
        Err(_) => true,
    }
}

/// Looks in this thread's cache, and then among the blocks that are pending there. With `spare_bytes`, releases poll
/// those instead.
#[inline(always)]
fn acquire_local(pool: &Pool, size: usize, fit: &Fit) -> Option<usize> {
    let (caches, in_use) = (&pool.shared.caches, &pool.shared.in_use);
    if pool.config().is_long(fit) {
        return caches.with_local(|cache| cache.acquire_long(size, fit.len, in_use))?;
    }
    if !fit.cacheable {
        return None;
    }
    if pool.config().spare_bytes > 0 {
        // `fit.len` may be rounded up already, and a longer block's waste would add to that.
        let needed = pool.config().cached_size(size)?;
        return caches.with_local(|cache| cache.acquire_or_longer(size, needed, in_use))?;
    }
    let take = || caches.with_local(|cache| cache.acquire(size, fit.len, in_use))?;
    match take() {
        None if collect_local(pool, fit.len) => take(),
        base => base,
    }
}

fn acquire_locked(pool: &Pool, request: &Request, fit: Result<Fit>, cancelled: Option<&AtomicBool>) -> Result<usize> {
    let (config, mut state) = (pool.config(), pool.lock());
    let outcome = fit.map_err(Refusal::from).and_then(|fit| wait::obtain(pool, &mut state, request, &fit, cancelled));
    let Refusal { error, was_queued } = match outcome {
        Ok(block) => {
            let base = state.hand_out(&pool.shared, block, request.size);
            shrink(pool, &mut state);
            pool.wake_spare_thread(&mut state);
            return Ok(base);
        }
        Err(refusal) => refusal,
    };
    if let Some(overflow) = pool.overflow()
        && state.status == Status::Open
        && (config.is_limit_error(&error, request.size) || (was_queued && error.kind() == Kind::Timeout))
    {
        drop(state);
        let size = config.usable_size(request.size);
        let alignment = request.alignment.max(config.round_size(1));
        return acquire(overflow, Request { size, alignment, ..Request::default() });
    }
    state.counts.failures += 1;
    Err(error.during(format_args!("{pool} cannot serve {}", Bytes(request.size))))
}
