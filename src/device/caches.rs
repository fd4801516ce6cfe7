//! The caches of all GPUs, and the driver calls that fill and shrink them. The lock is never held across such a call.

use super::cache::DeviceCache;
use crate::base::error::{Kind, Result};
use crate::base::sync::Unpoisoned;
use crate::driver::{Context, Device};
use crate::fence::{self, Reclaimable};
use crate::pool::Released;
use crate::process::pressure;
use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

/// The driver rounds allocations up to a multiple of this.
const GRANULARITY: usize = 512;
/// How many timelines a miss queries first.
const FIRST_POLL: usize = 4;
/// How long to sleep while another thread frees the memory that a request needs.
const RETRY_INTERVAL: Duration = Duration::from_micros(100);

static CACHES: Mutex<BTreeMap<Device, DeviceCache>> = Mutex::new(BTreeMap::new());

/// Runs `work` under the lock. The cache is created at first use.
pub fn with_cache<R>(gpu: Device, work: impl FnOnce(&mut DeviceCache) -> R) -> R {
    work(CACHES.lock().unpoisoned().entry(gpu).or_default())
}

/// Runs `work` under the lock, with the GPU, the cache and the start of the allocation that contains `address`.
pub fn with_allocation<R>(address: usize, work: impl FnOnce(Device, &mut DeviceCache, usize) -> R) -> Option<R> {
    for (&gpu, cache) in CACHES.lock().unpoisoned().iter_mut() {
        if let Some(start) = cache.find(address) {
            return Some(work(gpu, cache, start));
        }
    }
    None
}

/// Returns the GPUs that have a cache.
pub fn gpus() -> Vec<Device> {
    CACHES.lock().unpoisoned().keys().copied().collect()
}

/// Forgets the buffers that a device reset has freed.
pub fn notice_resets() {
    for gpu in gpus() {
        let Some(context) = with_cache(gpu, |cache| cache.context()) else { continue };
        if context.is_gone().unwrap_or(false) {
            with_cache(gpu, |cache| {
                if cache.belongs_to(&context) {
                    cache.reset(None);
                }
            });
        }
    }
}

/// Polls up to `limit` timelines, and makes the buffers that are done idle.
pub fn reclaim(gpu: Device, limit: usize) {
    drop(fence::poll_locked(
        &CACHES,
        |caches| caches.entry(gpu).or_default().start_poll(limit),
        |caches, poll| caches.entry(gpu).or_default().finish_poll(poll),
    ));
}

/// Frees idle buffers until no more bytes are idle than `keep` returns. Freeing waits for running kernels.
pub fn shrink(gpu: Device, keep: impl FnOnce(&DeviceCache) -> usize) -> Released {
    let mut released = Released::default();
    let freeing = with_cache(gpu, |cache| Some((cache.context()?, cache.start_freeing(keep(cache)))));
    let Some((context, allocations)) = freeing else { return released };
    for allocation in allocations {
        // SAFETY: the allocation was idle, and the cache no longer lists it.
        let error = timed(gpu, || unsafe { context.free_on_device(allocation.start()) }).err();
        with_cache(gpu, |cache| cache.finish_free(allocation, error.is_some() && cache.belongs_to(&context)));
        let bytes = if error.is_none() { allocation.bytes() } else { 0 };
        released.add(Released { bytes, error, waited: true });
    }
    if released.waited {
        // Unpinning waits for the GPU too, so pools put it off until a call that waits anyway.
        pressure::give_back_surplus(true);
    }
    released
}

/// Returns the address of a buffer of `size` bytes in `context`, the primary context of `gpu`.
pub fn acquire(gpu: Device, context: Context, size: usize) -> Result<usize> {
    let len = size.next_multiple_of(GRANULARITY);
    loop {
        let reused = with_cache(gpu, |cache| {
            if !cache.belongs_to(&context) {
                cache.reset(Some(context));
            }
            cache.reuse(len, size)
        });
        if let Some(address) = reused {
            return Ok(address);
        }
        if let Some(address) = reuse_pending(gpu, len, size) {
            return Ok(address);
        }
        let free_error = shrink(gpu, |cache| cache.idle_allowance(len)).error;
        match (with_cache(gpu, |cache| cache.start_allocation(len)), free_error) {
            (Ok(true), _) => break,
            (Err(error), _) => return Err(error),
            (Ok(false), Some(error)) => return Err(error.during("idle buffers cannot be freed to make room")),
            (Ok(false), None) => std::thread::sleep(RETRY_INTERVAL),
        }
    }
    let answer = allocate_from_driver(gpu, context, len);
    with_cache(gpu, |cache| cache.finish_allocation(answer, len, size))
}

/// Polls a few timelines, then more, and at last all, until a buffer is found. So the cache does not grow while it has
/// one.
fn reuse_pending(gpu: Device, len: usize, size: usize) -> Option<usize> {
    let mut limit = FIRST_POLL;
    loop {
        let is_last = limit >= with_cache(gpu, |cache| cache.timeline_count());
        reclaim(gpu, if is_last { usize::MAX } else { limit });
        match with_cache(gpu, |cache| cache.reuse(len, size)) {
            None if !is_last => limit *= 4,
            reused => return reused,
        }
    }
}

/// If the GPU is full, it frees all idle buffers and tries once more.
fn allocate_from_driver(gpu: Device, context: Context, len: usize) -> Result<usize> {
    let answer = timed(gpu, || context.allocate_on_device(len));
    if answer.as_ref().is_err_and(|error| error.kind() == Kind::OutOfMemory) {
        reclaim(gpu, usize::MAX);
        if shrink(gpu, |_| 0).logged() > 0 {
            return timed(gpu, || context.allocate_on_device(len));
        }
    }
    answer
}

/// Makes a driver call, and adds its duration to the statistics.
fn timed<R>(gpu: Device, call: impl FnOnce() -> R) -> R {
    let start = Instant::now();
    let result = call();
    with_cache(gpu, |cache| cache.count_driver_time(start.elapsed()));
    result
}
