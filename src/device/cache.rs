//! The bookkeeping of one GPU's buffers. Nothing here takes a lock or calls the driver.
//!
//! An allocation is *in use* while a caller has it, then *pending* until the GPU has finished with it, and then *idle*.

use super::allocation::Allocation;
use crate::base::error::{Result, ensure, error};
use crate::base::stats::Stats;
use crate::base::units::Bytes;
use crate::driver::Context;
use crate::fence::{Poll, ReclaimQueue, Reclaimable, State, Uses};
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

#[derive(Default)]
pub struct DeviceCache {
    /// The context that all the allocations belong to.
    context: Option<Context>,
    /// How many times the allocations have been forgotten.
    generation: u64,
    /// Every allocation, by its start.
    records: BTreeMap<usize, Record>,
    pending: ReclaimQueue<Allocation>,
    idle: IdleSet,
    max_bytes: Option<usize>,
    keep_bytes: Option<usize>,
    /// The bytes that threads are getting from the driver, and returning to it. Both count toward `max_bytes`.
    allocating_bytes: usize,
    freeing_bytes: usize,
    /// The statistics that cannot be derived from the other fields.
    counters: Stats,
}

struct Record {
    allocation: Allocation,
    in_use: Option<InUse>,
}

struct InUse {
    requested: usize,
    uses: Uses,
}

/// A buffer that a caller has freed, between [`DeviceCache::start_release`] and [`DeviceCache::finish_release`].
pub struct Release {
    allocation: Allocation,
    requested: usize,
    generation: u64,
    pub uses: Uses,
}

#[derive(Default)]
struct IdleSet {
    allocations: BTreeSet<Allocation>,
    bytes: usize,
}

impl IdleSet {
    fn insert(&mut self, allocation: Allocation) {
        self.bytes += allocation.bytes();
        self.allocations.insert(allocation);
    }

    /// Removes the shortest allocation of at least `len` bytes, unless more than half of it would be wasted.
    fn take_best_fit(&mut self, len: usize) -> Option<Allocation> {
        let best = *self.allocations.range(Allocation::new(0, len)..=Allocation::new(usize::MAX, 2 * len)).next()?;
        self.allocations.remove(&best);
        self.bytes -= best.bytes();
        Some(best)
    }

    fn take_longest(&mut self) -> Option<Allocation> {
        let longest = self.allocations.pop_last()?;
        self.bytes -= longest.bytes();
        Some(longest)
    }
}

impl DeviceCache {
    pub fn context(&self) -> Option<Context> {
        self.context
    }

    pub fn belongs_to(&self, context: &Context) -> bool {
        self.context.is_some_and(|own| own.is_same(context))
    }

    /// Forgets all allocations, which a device reset has freed. Later ones will belong to `context`.
    pub fn reset(&mut self, context: Option<Context>) {
        self.context = context;
        self.generation += 1;
        self.records.clear();
        self.pending = ReclaimQueue::default();
        self.idle = IdleSet::default();
        self.counters = Stats { held_bytes: 0, in_use_bytes: 0, in_use_blocks: 0, requested_bytes: 0, ..self.counters };
    }

    pub fn set_limits(&mut self, max_bytes: Option<usize>, keep_bytes: Option<usize>) {
        self.max_bytes = max_bytes;
        self.keep_bytes = keep_bytes;
    }

    /// Returns the start of the allocation that contains `address`, whether it is in use or not.
    pub fn find(&self, address: usize) -> Option<usize> {
        let (&start, record) = self.records.range(..=address).next_back()?;
        (address < start + record.allocation.bytes()).then_some(start)
    }

    /// Returns the range that was requested of the allocation at `start`, if it is in use.
    pub fn requested_range(&self, start: usize) -> Option<Range<usize>> {
        let in_use = self.records.get(&start)?.in_use.as_ref()?;
        Some(start..start + in_use.requested)
    }

    /// Returns the uses of the allocation at `start`, if it is in use.
    pub fn uses_mut(&mut self, start: usize) -> Option<&mut Uses> {
        Some(&mut self.records.get_mut(&start)?.in_use.as_mut()?.uses)
    }

    /// Serves a request for `requested` bytes, rounded up to `len`, with an idle allocation. Returns its address.
    pub fn reuse(&mut self, len: usize, requested: usize) -> Option<usize> {
        let allocation = self.idle.take_best_fit(len)?;
        self.counters.hits += 1;
        Some(self.hand_out(allocation, requested))
    }

    fn hand_out(&mut self, allocation: Allocation, requested: usize) -> usize {
        let in_use = Some(InUse { requested, uses: Uses::default() });
        self.records.insert(allocation.start(), Record { allocation, in_use });
        let counters = &mut self.counters;
        counters.in_use_bytes += allocation.bytes();
        counters.in_use_blocks += 1;
        counters.peak_in_use_bytes = counters.peak_in_use_bytes.max(counters.in_use_bytes);
        counters.peak_held_bytes = counters.peak_held_bytes.max(counters.held_bytes);
        counters.count_served(requested);
        allocation.start()
    }

    /// Returns by how much `len` more bytes would exceed `max_bytes`.
    pub fn excess_with(&self, len: usize) -> usize {
        let total = self.counters.held_bytes + self.allocating_bytes + self.freeing_bytes + len;
        total.saturating_sub(self.max_bytes.unwrap_or(usize::MAX))
    }

    /// Returns how many idle bytes may stay when `len` more are allocated.
    pub fn idle_allowance(&self, len: usize) -> usize {
        let keep = self.keep_bytes.unwrap_or(usize::MAX);
        let to_free = self.excess_with(len).saturating_sub(self.freeing_bytes);
        match self.idle.bytes.checked_sub(to_free) {
            Some(left) => left.min(keep),
            // Freeing all of them would not make room, so `max_bytes` is no reason to free any.
            None => keep,
        }
    }

    /// Counts `len` bytes toward `max_bytes`, until [`Self::finish_allocation`]. Returns false, and counts nothing, if
    /// there will be room only once idle allocations have been freed.
    pub fn start_allocation(&mut self, len: usize) -> Result<bool> {
        let limit = self.max_bytes.unwrap_or(usize::MAX);
        ensure!(len <= limit, TooLarge, "its limit is {}; raise it with pinned_device_set_limits", Bytes(limit));
        let excess = self.excess_with(len);
        if excess == 0 {
            self.allocating_bytes += len;
            return Ok(true);
        }
        ensure!(
            excess <= self.freeing_bytes + self.idle.bytes,
            Exhausted,
            "{} is held, {} of it in use; free buffers, let their streams finish, or raise the limit",
            Bytes(self.counters.held_bytes + self.allocating_bytes),
            Bytes(self.counters.in_use_bytes + self.allocating_bytes)
        );
        Ok(false)
    }

    /// Takes the driver's answer to an allocation of `len` bytes. If that is an address, it serves the request.
    pub fn finish_allocation(&mut self, answer: Result<usize>, len: usize, requested: usize) -> Result<usize> {
        self.allocating_bytes -= len;
        let allocation = Allocation::new(answer?, len);
        self.counters.held_bytes += len;
        self.counters.misses += 1;
        Ok(self.hand_out(allocation, requested))
    }

    /// Takes back the allocation at `start` from a caller who passed `address`. Of several threads, only one succeeds.
    pub fn start_release(&mut self, start: usize, address: usize) -> Result<Release> {
        let Some(record) = self.records.get_mut(&start).filter(|record| record.in_use.is_some()) else {
            return Err(error!(DoubleFree, "the device buffer at {start:#x} was already freed; free each buffer once"));
        };
        let Some(InUse { requested, uses }) = record.in_use.take_if(|_| address == start) else {
            return Err(error!(
                InnerPointer,
                "{address:#x} is inside the device buffer at {start:#x}; free it by its start"
            ));
        };
        Ok(Release { allocation: record.allocation, requested, generation: self.generation, uses })
    }

    /// Makes the allocation pending, or idle if its uses have ended.
    pub fn finish_release(&mut self, release: Release) {
        if release.generation != self.generation {
            return;
        }
        self.counters.in_use_bytes -= release.allocation.bytes();
        self.counters.in_use_blocks -= 1;
        self.counters.count_released(release.requested);
        if release.uses.state() == State::Done {
            self.idle.insert(release.allocation);
        } else {
            self.pending.push_all(release.allocation, release.uses);
        }
    }

    pub fn timeline_count(&self) -> usize {
        self.pending.timeline_count()
    }

    pub fn start_poll(&mut self, limit: usize) -> Poll {
        self.pending.start_poll(limit)
    }

    /// Makes the pending allocations idle whose uses have ended.
    pub fn finish_poll(&mut self, poll: Poll) -> Option<Poll> {
        self.pending.finish_poll(poll, |allocation| self.idle.insert(allocation))
    }

    /// Removes idle allocations, longest first, until at most `keep` bytes are idle. The caller frees each one, and
    /// calls [`Self::finish_free`].
    ///
    /// They are removed before they are freed, because the driver may give the addresses to another thread at once.
    pub fn start_freeing(&mut self, keep: usize) -> Vec<Allocation> {
        let mut removed = Vec::new();
        while self.idle.bytes > keep
            && let Some(allocation) = self.idle.take_longest()
        {
            self.records.remove(&allocation.start());
            self.counters.held_bytes -= allocation.bytes();
            self.freeing_bytes += allocation.bytes();
            removed.push(allocation);
        }
        removed
    }

    /// With `keep`, the allocation becomes idle again. That is for one which the driver failed to free.
    pub fn finish_free(&mut self, allocation: Allocation, keep: bool) {
        self.freeing_bytes -= allocation.bytes();
        if keep {
            self.records.insert(allocation.start(), Record { allocation, in_use: None });
            self.counters.held_bytes += allocation.bytes();
            self.idle.insert(allocation);
        }
    }

    pub fn count_failure(&mut self) {
        self.counters.failures += 1;
    }

    pub fn count_driver_time(&mut self, time: Duration) {
        self.counters.driver_ns += time.as_nanos() as u64;
    }

    pub fn stats(&self) -> Stats {
        let pending = self.pending.totals();
        Stats {
            cached_bytes: self.idle.bytes,
            pending_bytes: pending.pending_bytes,
            quarantined_bytes: pending.quarantined_bytes,
            graph_bytes: pending.graph_bytes,
            limit_bytes: self.max_bytes.unwrap_or(0),
            largest_free_bytes: self.idle.allocations.last().map_or(0, Allocation::bytes),
            free_blocks: self.idle.allocations.len(),
            ..self.counters
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::allocation::LENGTH_READS;
    use super::*;
    use crate::base::error::Kind;
    use crate::fence::{Fence, Timeline};

    /// Takes the steps of a miss, as if the driver returned `start`.
    fn allocate(cache: &mut DeviceCache, start: usize, len: usize) {
        assert_eq!(cache.reuse(len, len), None);
        assert!(cache.start_freeing(cache.idle_allowance(len)).is_empty());
        assert!(cache.start_allocation(len).unwrap());
        cache.finish_allocation(Ok(start), len, len).unwrap();
    }

    fn release(cache: &mut DeviceCache, start: usize, uses: Uses) {
        let release = cache.start_release(start, start).unwrap();
        cache.finish_release(Release { uses, ..release });
    }

    #[test]
    fn ten_times_the_buffers_take_about_ten_times_the_work() {
        let work = |count: usize| {
            let (mut cache, timeline) = (DeviceCache::default(), Timeline::manual(1));
            LENGTH_READS.set(0);
            // Each size misses beside the idle and pending buffers of the size before.
            for len in [512, 2048] {
                let starts = (0..count).map(|index| (len << 32) + index * len);
                starts.clone().for_each(|start| allocate(&mut cache, start, len));
                for (index, start) in starts.enumerate() {
                    let busy = Fence::Stream(timeline.clone(), 1).into();
                    release(&mut cache, start, if index % 2 == 0 { busy } else { Uses::default() });
                    cache.stats();
                }
            }
            LENGTH_READS.get()
        };
        let (few, many) = (work(1000), work(10_000));
        assert!(few >= 1000 && many <= 15 * few, "{few} and {many} reads");
    }

    #[test]
    fn bytes_that_are_being_allocated_or_freed_count_toward_the_limit() {
        let mut cache = DeviceCache::default();
        cache.set_limits(Some(1024), None);
        assert!(cache.start_allocation(1024).unwrap());
        assert_eq!(cache.start_allocation(512).unwrap_err().kind(), Kind::Exhausted);
        cache.finish_allocation(Ok(4096), 1024, 1024).unwrap();
        release(&mut cache, 4096, Uses::default());

        let freeing = cache.start_freeing(cache.idle_allowance(256));
        assert_eq!(freeing, [Allocation::new(4096, 1024)]);
        assert!(!cache.start_allocation(256).unwrap());
        cache.finish_free(freeing[0], false);
        assert!(cache.start_allocation(256).unwrap());
    }

    #[test]
    fn an_allocation_that_the_driver_failed_to_free_is_reused() {
        let mut cache = DeviceCache::default();
        allocate(&mut cache, 4096, 512);
        release(&mut cache, 4096, Uses::default());
        let freeing = cache.start_freeing(0);
        assert_eq!(cache.find(4096), None);
        cache.finish_free(freeing[0], true);
        assert_eq!((cache.stats().held_bytes, cache.reuse(512, 1)), (512, Some(4096)));
    }

    #[test]
    fn a_release_that_a_reset_overtakes_caches_nothing() {
        let mut cache = DeviceCache::default();
        allocate(&mut cache, 4096, 512);
        let release = cache.start_release(4096, 4096).unwrap();
        cache.reset(None);
        cache.finish_release(release);
        assert_eq!((cache.stats().in_use_bytes, cache.reuse(512, 512)), (0, None));
    }
}
