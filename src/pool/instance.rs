//! The pool itself, and the calls on it that never release its lock midway.

use super::config::Config;
use super::hooks::{PoolId, ProcessHooks, Upkeep};
use super::lock;
use super::shared::Shared;
use super::spare::{Activity, POLL_PERIOD};
use super::state::{PoolState, Status};
use crate::base::log;
use crate::base::stats::Stats;
use crate::base::units::Bytes;
use crate::block::{Block, Owner};
use crate::cache::{CacheOwner, LocalCache};
use crate::fence::Timeline;
use crate::region::{Progress, Region, Source};
use std::fmt;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, Weak};

pub(super) type Guard<'a> = lock::Guard<'a, PoolState>;

/// Its blocks point to it, so its maker keeps it alive until it reports [`Upkeep::Finished`].
pub struct Pool {
    pub(super) shared: Shared,
    state: Mutex<PoolState>,
    /// Notified when a resize ends.
    pub(super) resized: Condvar,
    /// Wakes the spare thread.
    pub(super) spare_has_work: Condvar,
    pub(super) process: &'static dyn ProcessHooks,
    /// With `PINNED_PAGEABLE_AT_LIMIT`, the pool of pageable memory that serves what a limit refuses.
    overflow: Option<Arc<Pool>>,
    id: PoolId,
    this: Weak<Pool>,
}

impl Pool {
    /// Makes an empty pool from a checked configuration.
    pub fn new(
        config: Config,
        source: Source,
        process: &'static dyn ProcessHooks,
        overflow: Option<Arc<Self>>,
    ) -> Arc<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Arc::new_cyclic(|this: &Weak<Self>| {
            let shared = Shared::new(config, this.as_ptr().addr());
            let state = Mutex::new(PoolState::new(&shared, source, Owner::new(this.as_ptr()), this.clone()));
            let id = NEXT_ID.fetch_add(1, Relaxed);
            let (resized, spare_has_work) = Default::default();
            Self { shared, state, resized, spare_has_work, process, overflow, id, this: this.clone() }
        })
    }

    #[inline]
    pub(super) fn lock(&self) -> Guard<'_> {
        Guard::lock(&self.state)
    }

    pub fn id(&self) -> PoolId {
        self.id
    }

    #[inline]
    pub fn config(&self) -> &Config {
        &self.shared.config
    }

    pub fn overflow(&self) -> Option<&Self> {
        self.overflow.as_deref()
    }

    /// A counted reference, which lets the pool outlast the return of its last block.
    pub fn to_arc(&self) -> Arc<Self> {
        self.this.upgrade().expect("the list of pools holds it")
    }

    /// Whether a block of `owner` came from this pool.
    #[inline(always)]
    pub fn owns(&self, owner: Owner) -> bool {
        owner == Owner::new(self) || self.overflow().is_some_and(|overflow| owner == Owner::new(overflow))
    }

    /// The warm path of an acquire: a block from this thread's cache. It takes no lock, and cannot fail or log.
    #[inline(always)]
    pub fn acquire_cached(&self, size: usize) -> Option<usize> {
        let needed = self.shared.config.cached_size(size)?;
        // SAFETY: what runs inside a thread cache sees only the parts of a pool, and so cannot call this.
        unsafe { self.shared.caches.acquire(size, needed, &self.shared.in_use) }
    }

    /// The warm path of a release. Returns the block if this thread's cache does not take it.
    #[inline(always)]
    pub fn release_cached(&self, block: Block) -> Result<(), Block> {
        match self.local_cache() {
            Some(cache) => cache.release(block),
            None => Err(block),
        }
    }

    /// This thread's cache, for a block of this pool.
    #[inline(always)]
    pub fn local_cache(&self) -> Option<LocalCache<'_>> {
        // SAFETY: as in `acquire_cached`.
        unsafe { self.shared.caches.for_release() }
    }

    /// [`Self::release_cached`] for a block that is reused once `timeline` has passed event number `event`.
    #[inline(always)]
    pub fn release_cached_after(&self, block: Block, timeline: &Arc<Timeline>, event: u64) -> Result<(), Block> {
        self.shared.caches.offer(
            block,
            #[inline(always)]
            |cache, block| cache.release_after(block, timeline, event),
        )
    }

    /// The same for a block that is too long for the bins.
    pub fn release_cached_long(&self, block: Block) -> Result<(), Block> {
        self.shared.caches.offer(block, |cache, block| cache.release_long(block, &self.shared.in_use))
    }

    pub fn close(&self) {
        let mut state = self.lock();
        if state.status == Status::Open {
            state.status = Status::Closed;
        }
        state.flush_caches(&self.shared);
        state.notify_waiters();
        self.spare_has_work.notify_one();
    }

    /// Wakes the spare thread, if it would otherwise be late for what the pool needs now.
    #[inline]
    pub(super) fn wake_spare_thread(&self, state: &mut PoolState) {
        if let Activity::Asleep(timeout) = state.spare.activity()
            && timeout > POLL_PERIOD
            && timeout > state.longest_spare_sleep(&self.shared)
        {
            state.spare.set_activity(Activity::Awake);
            self.spare_has_work.notify_one();
        }
    }

    /// Sets the flag of a waiting [`acquire_cancellable`](super::acquire_cancellable). The wait ends once it is first
    /// in its queue.
    pub fn cancel(&self, cancelled: &AtomicBool) {
        let mut state = self.lock();
        cancelled.store(true, Relaxed);
        state.notify_waiters();
    }

    /// Sets how later growths are carried out and reported.
    pub fn set_progress(&self, progress: Progress) {
        self.lock().source.set_progress(progress);
    }

    /// Its regions, by address.
    pub fn regions(&self) -> Vec<Range<usize>> {
        let state = self.lock();
        let mut all: Vec<_> = state.arenas.iter().flat_map(|(_, arena)| arena.regions()).map(Region::range).collect();
        all.sort_by_key(|range| range.start);
        all
    }

    pub fn idle_bytes(&self) -> usize {
        let mut state = self.lock();
        state.flush_caches(&self.shared);
        state.arenas.sum(|arena| arena.heap().free_bytes())
    }

    /// The bytes in regions that have no block, which a trim would free.
    pub fn idle_region_bytes(&self) -> usize {
        let mut state = self.lock();
        state.flush_caches(&self.shared);
        state.arenas.sum(|arena| arena.idle_region_bytes(false) + arena.idle_region_bytes(true))
    }

    /// How many blocks and free ranges it has.
    pub fn extent_count(&self) -> usize {
        let state = self.lock();
        state.arenas.carved().blocks + state.arenas.sum(|arena| arena.heap().free_extent_count())
    }

    /// The counts of requests of a pool that is finished.
    pub fn final_counts(&self) -> Stats {
        self.lock().counts
    }

    pub fn reset_peaks(&self) {
        let mut state = self.lock();
        state.flush_caches(&self.shared);
        self.shared.held.reset_peak();
        self.shared.in_use.reset_peak();
    }

    /// Reports leaks, and writes to the blocks that the checking mode still holds back. It makes no CUDA call.
    pub fn check_at_exit(&self) {
        let mut state = self.lock();
        state.held_back.check_at_exit(self);
        let leaked = state.arenas.carved().blocks - state.held_back.blocks().len() - state.pending.totals().count;
        // Such a pool is a copier's staging, which may be left to end with its context.
        if !self.config().spec.current_context {
            report_leaks(self, leaked, state.counts.requested_bytes);
        }
    }

    /// Tells the process of the pool's upkeep, if that has become more pressing. A need that passes by itself stays
    /// listed until the next visit, so that pending blocks which come and go take no lock of the process.
    #[inline]
    pub(super) fn raise_upkeep(&self, state: &mut PoolState) {
        self.report_upkeep(state, state.upkeep(&self.shared).max(state.reported_upkeep));
    }

    #[inline]
    pub(super) fn report_upkeep(&self, state: &mut PoolState, upkeep: Upkeep) {
        if upkeep != state.reported_upkeep {
            state.reported_upkeep = upkeep;
            self.process.set_upkeep(self.id, upkeep);
        }
    }
}

/// Reports the blocks that `owner` has not got back when the process ends, if there are any.
pub fn report_leaks(owner: &dyn fmt::Display, blocks: usize, bytes: usize) {
    if blocks > 0 {
        let bytes = Bytes(bytes);
        log::report(format_args!("leak at exit: {blocks} blocks of {owner}, {bytes} in all, were never released"));
    }
}

impl CacheOwner for Pool {
    fn thread_is_ending(&self) {
        let mut state = self.lock();
        state.remove_cache(&self.shared);
        self.wake_spare_thread(&mut state);
    }
}

impl fmt::Display for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.shared.fmt(f)
    }
}
