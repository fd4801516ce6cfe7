//! What a pool's lock guards, and the moves of blocks between its parts.

#![forbid(unsafe_code)]

use super::arenas::Arenas;
use super::config::Keep;
use super::held_back::HeldBack;
use super::hooks::Upkeep;
use super::policy::shrink::Usage;
use super::policy::{Demand, Memory, Snapshot, growth};
use super::request::Fit;
use super::resizes::Resizes;
use super::shared::Shared;
use super::spare::{POLL_PERIOD, SLOW_POLL_PERIOD, Spare};
use super::wait_queue::WaitQueue;
use crate::base::error::{Result, ensure};
use crate::base::options;
use crate::base::stats::Stats;
use crate::base::units::{MIB, round_down};
use crate::block::checks::Accessible;
use crate::block::{Block, Owner};
use crate::cache::{CacheOwner, CacheSet, ThreadCache};
use crate::driver;
use crate::fence::{self, Poll, ReclaimQueue, Uses};
use crate::region::{Backing, Source};
use std::sync::Weak;
use std::time::Duration;

/// Pending blocks are polled at every so many locked calls, so that they come back even if the pool never runs short.
const CALLS_PER_POLL: u32 = 32;
/// The credit that a thread's cache keeps in a pool with `spare_bytes`. Its next small acquires then leave the shared
/// gauges alone, which are likely to be in another core's cache.
const CREDIT_WITH_A_SPARE: usize = 2 * MIB;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    Open,
    /// Only releases work.
    Closed,
    /// It is closed, and ends once it holds nothing.
    Destroyed,
}

/// What the policies remember.
pub struct History {
    /// What was reserved.
    pub floor: usize,
    /// How many reserves are under way. Meanwhile the pool keeps everything.
    pub reserves: usize,
    /// The length of the block that the pool last added a region for.
    pub previous_block: usize,
    /// How often a flush has stood in for a growth since the last trim.
    pub flushes_for_growth: u32,
    /// The least that was carved since the pool came to hold more than it keeps.
    pub least_carved: usize,
}

pub struct PoolState {
    pub arenas: Arenas,
    pub caches: CacheSet,
    /// Released blocks that the GPU may still use, apart from those in thread caches.
    pub pending: ReclaimQueue<Block>,
    pub held_back: HeldBack,
    /// [`Config::wait_queue`](super::config::Config::wait_queue) chooses between them.
    pub waiters: [WaitQueue<Fit, Block>; 2],
    pub resizes: Resizes,
    pub spare: Spare,
    pub source: Source,
    pub history: History,
    /// The counts of requests. The other fields are filled in for a report.
    pub counts: Stats,
    pub status: Status,
    /// What the process was last told.
    pub reported_upkeep: Upkeep,
    calls: u32,
}

impl PoolState {
    pub fn new(shared: &Shared, source: Source, owner: Owner, cache_owner: Weak<dyn CacheOwner>) -> Self {
        Self {
            arenas: Arenas::new(&shared.config, source.page(), owner),
            caches: CacheSet::new(shared.config.thread_cache_bytes(), cache_owner),
            pending: ReclaimQueue::default(),
            held_back: HeldBack::default(),
            waiters: [WaitQueue::new(), WaitQueue::new()],
            resizes: Resizes::default(),
            spare: Spare::default(),
            source,
            history: History {
                floor: 0,
                reserves: 0,
                previous_block: 0,
                flushes_for_growth: 0,
                least_carved: usize::MAX,
            },
            counts: Stats::default(),
            status: Status::Open,
            reported_upkeep: Upkeep::None,
            calls: 0,
        }
    }

    #[inline]
    pub fn check_open(&self) -> Result<()> {
        ensure!(self.status == Status::Open, Cancelled, "it is closed; only releases work after pinned_pool_close");
        Ok(())
    }

    #[inline]
    pub fn has_waiters(&self) -> bool {
        !self.waiters.iter().all(WaitQueue::is_empty)
    }

    #[inline]
    pub fn notify_waiters(&mut self) {
        self.waiters.iter_mut().for_each(WaitQueue::notify_first);
    }

    /// Gives free memory to the sleeping waiters, in order, for as long as it lasts.
    #[inline]
    pub fn serve_waiters(&mut self, shared: &Shared) {
        if !self.has_waiters() || self.status != Status::Open {
            return;
        }
        for queue in 0..self.waiters.len() {
            while let Some(fit) = self.waiters[queue].first_request()
                && let Some(block) = self.take(shared, &fit)
            {
                self.counts.hits += 1;
                self.waiters[queue].grant_first(block);
            }
        }
    }

    /// Takes a block from the caches or the heap.
    pub fn take(&mut self, shared: &Shared, fit: &Fit) -> Option<Block> {
        let carved = self.arenas.carved().blocks;
        let mut block = None;
        if fit.cacheable {
            block = self.caches.take(&shared.caches, fit.len, |misfit| self.arenas.coalesce(misfit));
        }
        // The heap then places the block as if no long one had been cached.
        if block.is_none()
            && let Some(Some(long)) = shared.caches.with_local(ThreadCache::take_long)
        {
            self.arenas.coalesce(long);
        }
        if self.arenas.carved().blocks < carved {
            self.notify_waiters();
        }
        if block.is_none() {
            block = self.arenas.carve(fit, &shared.caches);
            if block.is_some() && shared.config.is_long(fit) {
                shared.caches.with_local(|cache| cache.note_long(fit.len));
            }
        }
        block
    }

    /// Makes a block live for a caller that asked for `size` bytes, and returns its address.
    #[inline]
    pub fn hand_out(&mut self, shared: &Shared, mut block: Block, size: usize) -> usize {
        if shared.config.check
            && let Some(mut memory) = Accessible::new(&mut block)
        {
            memory.set_guard(size);
        }
        shared.in_use.raise(block.len());
        self.counts.count_served(size);
        if self.spare.is_running() {
            self.spare.note_acquire();
            // Ranges that are too short for the pool's blocks must not pass for a spare.
            if shared.config.slots.is_none() && block.len() <= shared.config.spare_bytes {
                self.arenas.serving_mut(false).count_blocks_of(block.len());
            }
        }
        block.hand_out(size)
    }

    /// Takes a released block: into this thread's cache, the heap, or the pending ones if the GPU may still use it.
    #[inline]
    pub fn put(&mut self, shared: &Shared, mut block: Block, uses: Uses) {
        let is_idle = uses.state() == fence::State::Done;
        self.notify_waiters();
        if is_idle {
            match self.caches.put(&shared.caches, block, |evicted| self.arenas.coalesce(evicted)) {
                Ok(()) => return,
                Err(uncached) => block = uncached,
            }
        }
        shared.in_use.lower(block.len());
        self.counts.count_released(block.requested());
        if is_idle {
            reclaim(shared, &mut self.arenas, &mut self.held_back, block);
        } else {
            self.pending.push_all(block, uses);
        }
    }

    /// Whether this locked call should poll the pending blocks. The spare thread does that, if there is one.
    #[inline]
    pub fn is_poll_due(&mut self) -> bool {
        self.calls = self.calls.wrapping_add(1);
        self.calls.is_multiple_of(CALLS_PER_POLL) && !self.pending.is_empty() && !self.spare.is_running()
    }

    /// Reclaims the blocks that the GPU has finished with. Returns the poll that has to follow, if any.
    pub fn finish_poll(&mut self, shared: &Shared, poll: Poll) -> Option<Poll> {
        let mut reclaimed = false;
        let next = self.pending.finish_poll(poll, |block| {
            reclaim(shared, &mut self.arenas, &mut self.held_back, block);
            reclaimed = true;
        });
        if reclaimed {
            self.notify_waiters();
        }
        next
    }

    /// Coalesces what the checking mode holds back. Returns whether there was any.
    pub fn free_held_back(&mut self, shared: &Shared) -> bool {
        let had_any = self.held_back.bytes() > 0;
        while let Some(block) = self.held_back.pop(shared) {
            self.arenas.coalesce(block);
            self.notify_waiters();
        }
        had_any
    }

    /// Enables this thread's cache, and moves its counts into the pool's. While threads wait, nothing is cached.
    #[inline]
    pub fn enable_cache(&mut self, shared: &Shared) {
        if self.status == Status::Open && !self.has_waiters() {
            self.caches.enable_local(&shared.caches, self.arenas.main().id());
            let credit = if self.spare.is_running() { CREDIT_WITH_A_SPARE } else { 0 };
            shared.caches.with_local(|cache| cache.move_counts(&shared.in_use, &mut self.counts, credit));
        }
    }

    /// Coalesces every cached block, of any thread, and takes over the pending ones. Returns whether there were any.
    pub fn flush_caches(&mut self, shared: &Shared) -> bool {
        let Self { arenas, caches, pending, counts, .. } = self;
        let (carved, mut had_pending) = (arenas.carved().blocks, false);
        caches.flush_threads(&shared.caches, |cache| had_pending |= empty(cache, shared, arenas, pending, counts));
        caches.flush_transfer_cache(|block| arenas.coalesce(block));
        let flushed = had_pending || arenas.carved().blocks < carved;
        if flushed {
            self.notify_waiters();
        }
        flushed
    }

    /// Flushes and removes the cache of this thread, which is ending.
    pub fn remove_cache(&mut self, shared: &Shared) {
        let Self { arenas, caches, pending, counts, .. } = self;
        caches.remove_local(&shared.caches, |cache| _ = empty(cache, shared, arenas, pending, counts));
        self.notify_waiters();
    }

    /// The input of the growth policy.
    pub fn snapshot<'a>(&'a self, shared: &'a Shared, demand: Demand) -> Snapshot<'a> {
        let (source, main) = (&self.source, self.arenas.main());
        let memory = Memory {
            backing: source.backing(),
            grows_in_place: source.grows_in_place(),
            granule: source.granule(),
            page: source.page(),
            free_to_choose: source.is_free_to_choose(),
            mapped_by_variable: options::names_backing(Backing::Mapped),
            largest_registration: driver::largest_registration().bytes,
            first_step: source.step(0),
            least_step: source.step(main.held()),
        };
        Snapshot {
            config: &shared.config,
            memory,
            demand,
            heap: self.arenas.serving(demand.is_oversize()).heap(),
            room: shared.room(),
            held: main.held(),
            held_for_demand: main.held_for(demand.len()),
            slots_carved: self.arenas.carved().slots,
            previous_block: self.history.previous_block,
        }
    }

    /// The input of the shrink policy.
    #[inline]
    pub fn usage(&self, shared: &Shared) -> Usage {
        let (config, main) = (&shared.config, self.arenas.main());
        let keep = if self.history.reserves > 0 { Keep::Everything } else { config.keep };
        let idle = main.heap().free_bytes() + self.caches.transfer_bytes();
        let usage =
            Usage { keep, held: main.attached(), idle, floor: self.history.floor, spare: 0, spare_overshoot: 0 };
        if !self.spare.is_running() {
            return usage;
        }
        // A step is rounded up to blocks and to granules, and may complete a block at each of its ends.
        let spare_overshoot = config.least_spare_step() + 3 * main.heap().slot_len() + self.source.granule();
        Usage { idle: self.spare_in_whole_blocks(shared), spare: config.spare_bytes, spare_overshoot, ..usage }
    }

    /// The idle bytes that could be served as slots, or as blocks of the longest size that the spare provides for.
    #[inline]
    fn spare_in_whole_blocks(&self, shared: &Shared) -> usize {
        let heap = self.arenas.main().heap();
        match (shared.config.slots, heap.slot_len()) {
            (Some(_), len) => heap.free_slots() * len + self.caches.transfer_bytes(),
            (None, 0) => heap.free_bytes(),
            (None, len) => heap.free_slots() * len,
        }
    }

    /// The idle bytes that the spare thread has to add, as far as the pool's limits allow.
    #[inline]
    pub fn missing_spare(&self, shared: &Shared) -> usize {
        let (config, main) = (&shared.config, self.arenas.main());
        let (wanted, whole) = (config.spare_bytes, self.spare_in_whole_blocks(shared));
        let missing = match config.slots {
            Some(_) => wanted.saturating_sub(whole),
            None => {
                let wanted_whole = round_down(wanted, main.heap().slot_len().max(1));
                wanted_whole.saturating_sub(whole).max(wanted.saturating_sub(main.heap().free_bytes()))
            }
        };
        if missing == 0 || self.spare.is_suspended() {
            return 0;
        }
        missing.min(growth::spare_room(config, main.held(), shared.room(), self.source.page()))
    }

    /// How long the spare thread may leave the pool alone.
    #[inline]
    pub fn longest_spare_sleep(&self, shared: &Shared) -> Duration {
        if self.missing_spare(shared) > 0 {
            POLL_PERIOD
        } else if !self.pending.is_empty() {
            SLOW_POLL_PERIOD
        } else {
            Duration::MAX
        }
    }

    /// What later calls have to do for the pool. Pending blocks count as if they were about to be idle.
    pub fn upkeep(&self, shared: &Shared) -> Upkeep {
        let (config, has_pending) = (&shared.config, !self.pending.is_empty());
        if self.status == Status::Destroyed && shared.held.level() == 0 {
            return Upkeep::Finished;
        }
        // Only a trim takes a region away from a transport.
        if config.spec.transport {
            return Upkeep::None;
        }
        let retired = self.arenas.retired();
        if retired.iter().any(|arena| (has_pending && arena.held() > 0) || arena.may_have_idle_regions(false)) {
            return Upkeep::Retired;
        }
        let may_unpin = self.may_be_unpinned(shared);
        let in_main = config.keep != Keep::Everything
            && config.unpins_without_trim()
            && self.arenas.main().has_regions(true)
            && (has_pending || self.usage(shared).excess(true).wanted > 0);
        let mut others = self.arenas.secondary().iter();
        let in_others =
            others.any(|arena| (has_pending && arena.held() > 0) || (may_unpin && arena.may_have_idle_regions(true)));
        if in_main || in_others { Upkeep::Surplus } else { Upkeep::None }
    }

    /// Whether a call other than its own trim may wait to give back its idle regions.
    pub fn may_be_unpinned(&self, shared: &Shared) -> bool {
        self.status != Status::Open || shared.config.unpins_without_trim()
    }
}

/// Takes back a block that neither the caller nor the GPU uses any more.
#[inline]
fn reclaim(shared: &Shared, arenas: &mut Arenas, held_back: &mut HeldBack, mut block: Block) {
    let is_current = block.arena() == arenas.main().id();
    if shared.config.check
        && let Some(mut memory) = Accessible::new(&mut block)
    {
        memory.check_guard(shared);
        if is_current {
            memory.poison();
            while held_back.is_full()
                && let Some(oldest) = held_back.pop(shared)
            {
                arenas.coalesce(oldest);
            }
            return held_back.push(block);
        }
    }
    arenas.coalesce(block);
}

/// Moves all that a thread's cache has to the pool. Returns whether any of its blocks was pending.
fn empty(
    cache: &mut ThreadCache,
    shared: &Shared,
    arenas: &mut Arenas,
    pending: &mut ReclaimQueue<Block>,
    counts: &mut Stats,
) -> bool {
    cache.move_counts(&shared.in_use, counts, 0);
    cache.evict_all(|block| arenas.coalesce(block));
    arenas.take_records(cache.records());
    cache.move_pending(pending)
}
