//! The best-fit cache of each GPU. A buffer is one allocation of the driver's, and is never split.

use crate::base::error::{Error, Kind, Result, ensure};
use crate::base::stats::Stats;
use crate::base::sync::Unpoisoned;
use crate::base::units::Bytes;
use crate::driver::{Context, Device};
use crate::fence::{ReclaimQueue, Uses};
use crate::pool::{self, Released};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;
use std::time::{Duration, Instant};

/// The driver's own unit.
const UNIT: usize = 512;

pub struct Allocation {
    pub len: usize,
    /// While a caller has it, what was asked for and its recorded uses.
    pub out: Option<(usize, Uses)>,
}

#[derive(Default)]
pub struct Cache {
    context: Option<Context>,
    pub allocations: BTreeMap<usize, Allocation>,
    /// Lengths and addresses.
    pub idle: BTreeSet<(usize, usize)>,
    pub pending: ReclaimQueue<(usize, usize)>,
    pub max_bytes: Option<usize>,
    pub keep_bytes: Option<usize>,
    /// Bytes that are being allocated, and being freed. Both count toward `max_bytes`.
    arriving: usize,
    leaving: usize,
    /// The fields that cannot be derived from the above.
    pub stats: Stats,
}

static CACHES: Mutex<BTreeMap<Device, Cache>> = Mutex::new(BTreeMap::new());

pub fn with_cache<R>(gpu: Device, work: impl FnOnce(&mut Cache) -> R) -> R {
    work(CACHES.lock().unpoisoned().entry(gpu).or_default())
}

/// The GPUs that have a cache.
pub fn gpus() -> Vec<Device> {
    CACHES.lock().unpoisoned().keys().copied().collect()
}

/// Runs `work` on the allocation around `address`, and its start.
pub fn with_allocation<R>(address: usize, work: impl FnOnce(Device, &mut Cache, usize) -> R) -> Option<R> {
    let mut caches = CACHES.lock().unpoisoned();
    let (gpu, start, cache) = caches.iter_mut().find_map(|(&gpu, cache)| {
        let (&start, _) = cache.allocations.range(..=address).next_back().filter(|(at, it)| address < *at + it.len)?;
        Some((gpu, start, cache))
    })?;
    Some(work(gpu, cache, start))
}

/// Forgets the buffers that a device reset has taken.
pub fn notice_resets() {
    let contexts: Vec<_> =
        CACHES.lock().unpoisoned().iter().filter_map(|(&gpu, it)| Some((gpu, it.context?))).collect();
    for (gpu, context) in contexts.into_iter().filter(|(_, context)| context.is_gone().unwrap_or(false)) {
        with_cache(gpu, |cache| {
            cache.context.is_some_and(|now| now.is_same(&context)).then(|| cache.start_afresh(None))
        });
    }
}

impl Cache {
    fn start_afresh(&mut self, context: Option<Context>) {
        (self.context, self.allocations, self.idle, self.pending) =
            (context, [].into(), [].into(), ReclaimQueue::default());
        let Stats { held_bytes, in_use_bytes, in_use_blocks, requested_bytes, .. } = &mut self.stats;
        (*held_bytes, *in_use_bytes, *in_use_blocks, *requested_bytes) = (0, 0, 0, 0);
    }

    /// The closest fit that wastes no more than it holds.
    fn reuse(&mut self, len: usize, size: usize) -> Option<usize> {
        let (len, start) = *self.idle.range((len, 0)..=(2 * len, usize::MAX)).next()?;
        self.idle.remove(&(len, start));
        self.stats.hits += 1;
        Some(self.hand_out(start, len, size))
    }

    fn hand_out(&mut self, start: usize, len: usize, size: usize) -> usize {
        self.allocations.insert(start, Allocation { len, out: Some((size, Uses::default())) });
        let stats = &mut self.stats;
        (stats.in_use_bytes, stats.in_use_blocks) = (stats.in_use_bytes + len, stats.in_use_blocks + 1);
        stats.peak_in_use_bytes = stats.peak_in_use_bytes.max(stats.in_use_bytes);
        stats.peak_held_bytes = stats.peak_held_bytes.max(stats.held_bytes);
        stats.count_served(size);
        start
    }

    pub fn idle_bytes(&self) -> usize {
        self.idle.iter().map(|(len, _)| len).sum()
    }

    /// Counts a new buffer toward `max_bytes`. Gives false if that has to wait for idle ones to go.
    fn claim(&mut self, len: usize) -> Result<bool> {
        let (limit, lacking) = (self.max_bytes.unwrap_or(usize::MAX), self.lacking(len));
        ensure!(len <= limit, TooLarge, "its limit is {}; raise it with pinned_device_set_limits", Bytes(limit));
        let (held, in_use) = (self.stats.held_bytes + self.arriving, self.stats.in_use_bytes + self.arriving);
        ensure!(
            lacking == 0 || lacking <= self.leaving + self.idle_bytes(),
            Exhausted,
            "{} is held, {} of it in use; free buffers, let their streams end, or raise the limit",
            Bytes(held),
            Bytes(in_use)
        );
        self.arriving += if lacking == 0 { len } else { 0 };
        Ok(lacking == 0)
    }

    /// How far `len` more bytes would pass `max_bytes`.
    fn lacking(&self, len: usize) -> usize {
        (self.stats.held_bytes + self.arriving + self.leaving + len)
            .saturating_sub(self.max_bytes.unwrap_or(usize::MAX))
    }
}

/// Brings back the buffers whose uses have ended.
pub fn collect(gpu: Device) {
    loop {
        with_cache(gpu, |cache| cache.pending.timelines()).iter().for_each(|timeline| _ = timeline.poll());
        if !with_cache(gpu, |Cache { pending, idle, .. }| pending.sweep(|buffer| _ = idle.insert(buffer))) {
            return;
        }
    }
}

/// Frees idle buffers, largest first, until no more is left than `keep` says. It waits for running kernels.
pub fn shrink(gpu: Device, keep: impl FnOnce(&Cache) -> usize) -> Released {
    let (context, leaving) = with_cache(gpu, |cache| {
        let (keep, mut left, mut leaving) = (keep(cache), cache.idle_bytes(), Vec::new());
        while let Some((len, start)) = (left > keep).then(|| cache.idle.pop_last()).flatten() {
            // The driver may hand the addresses to another thread at once, so they leave the list first.
            cache.allocations.remove(&start);
            left -= len;
            cache.stats.held_bytes -= len;
            cache.leaving += len;
            leaving.push((len, start));
        }
        (cache.context, leaving)
    });
    let mut released = Released::default();
    for ((len, start), context) in leaving.into_iter().filter_map(|buffer| Some((buffer, context?))) {
        // SAFETY: the buffer is idle, and is no longer listed.
        let error = timed(gpu, || unsafe { context.free_on_device(start) }).err();
        with_cache(gpu, |cache| {
            cache.leaving -= len;
            if error.is_some() {
                cache.allocations.insert(start, Allocation { len, out: None });
                cache.idle.insert((len, start));
                cache.stats.held_bytes += len;
            }
        });
        released.add(Released { bytes: if error.is_none() { len } else { 0 }, error, waited: true });
    }
    pool::give_back_surplus(released.waited);
    released
}

fn timed<R>(gpu: Device, work: impl FnOnce() -> R) -> R {
    let (start, result) = (Instant::now(), work());
    with_cache(gpu, |cache| cache.stats.driver_ns += start.elapsed().as_nanos() as u64);
    result
}

pub fn obtain(gpu: Device, context: Context, size: usize) -> Result<usize> {
    let len = size.next_multiple_of(UNIT);
    let reuse = |cache: &mut Cache| {
        if !cache.context.is_some_and(|known| known.is_same(&context)) {
            cache.start_afresh(Some(context));
        }
        cache.reuse(len, size)
    };
    // Where even all the idle buffers would not make room, they stay.
    let keep = |cache: &Cache| {
        let within_limit = cache.idle_bytes().checked_sub(cache.lacking(len).saturating_sub(cache.leaving));
        within_limit.into_iter().chain(cache.keep_bytes).min().unwrap_or(usize::MAX)
    };
    loop {
        if let Some(start) = with_cache(gpu, reuse).or_else(|| (collect(gpu), with_cache(gpu, reuse)).1) {
            return Ok(start);
        }
        let failure = shrink(gpu, keep).error;
        match (with_cache(gpu, |cache| cache.claim(len))?, failure) {
            (true, _) => break,
            (false, Some(error)) => return Err(error.during("idle buffers cannot be given back to make room")),
            (false, None) => std::thread::sleep(Duration::from_micros(100)),
        }
    }
    let ask = || timed(gpu, || context.allocate_on_device(len));
    let again = |error: Error| {
        if error.kind() == Kind::OutOfMemory && shrink(gpu, |_| 0).logged() > 0 { ask() } else { Err(error) }
    };
    let made = ask().or_else(again);
    with_cache(gpu, |cache| {
        cache.arriving -= len;
        let start = made?;
        cache.stats.held_bytes += len;
        cache.stats.misses += 1;
        Ok(cache.hand_out(start, len, size))
    })
}
