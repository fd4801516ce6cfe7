//! All the caches of one pool. It lives under the pool's lock, and is always given the same [`CacheTable`].

use super::biased_lock::BiasSet;
use super::bins::Bins;
use super::table::CacheTable;
use super::thread_cache::{MAX_PER_BIN, ThreadCache};
use super::thread_exit::{self, CacheOwner};
use crate::block::{ArenaId, Block};
use crate::os::barrier;
use std::sync::Weak;

/// A flush interrupts every core. So after [`CacheSet::pause`], this many calls take the lock and go without caches.
const PAUSE: u32 = 256;

pub struct CacheSet {
    /// The thread caches that are enabled. All others are empty.
    enabled: BiasSet<ThreadCache>,
    transfer: Bins,
    /// How many more calls of [`Self::enable_local`] do nothing.
    paused: u32,
    owner: Weak<dyn CacheOwner>,
}

impl CacheSet {
    /// Each cache holds up to `max_bytes`. With 0 there are none.
    pub fn new(max_bytes: usize, owner: Weak<dyn CacheOwner>) -> Self {
        barrier::prepare();
        Self { enabled: BiasSet::new(), transfer: Bins::new(max_bytes, 4 * MAX_PER_BIN), paused: 0, owner }
    }

    pub fn transfer_bytes(&self) -> usize {
        self.transfer.bytes()
    }

    pub fn pause(&mut self) {
        self.paused = PAUSE;
    }

    pub fn resume(&mut self) {
        self.paused = 0;
    }

    /// Lets this thread cache the blocks of `arena`, unless caches are paused.
    #[inline]
    pub fn enable_local(&mut self, table: &CacheTable, arena: ArenaId) {
        self.paused = self.paused.saturating_sub(1);
        let max_bytes = self.transfer.max_bytes();
        if self.paused > 0 || max_bytes == 0 {
            return;
        }
        let cache = match table.local() {
            Some(cache) => cache,
            None if thread_exit::subscribe(&self.owner) => table.join(|| ThreadCache::new(max_bytes)),
            None => return,
        };
        // SAFETY: a table's locks are passed to this one set.
        unsafe { self.enabled.grant(cache) };
        table.with_local(|cache| cache.set_arena(arena));
    }

    /// Takes a cached block that serves `len` bytes, and refills this thread's cache from the transfer cache. Blocks of
    /// the same class that are in the way are evicted.
    #[inline]
    pub fn take(&mut self, table: &CacheTable, len: usize, mut evict: impl FnMut(Block)) -> Option<Block> {
        self.transfer.evict_misfits(len, &mut evict);
        let local = table.with_local(|cache| {
            cache.bins().evict_misfits(len, &mut evict);
            cache.bins().refill_and_take(len, &mut self.transfer)
        });
        local.flatten().or_else(|| self.transfer.take(len))
    }

    /// Caches a released block in this thread's cache, or returns it. To make room, older blocks move to the transfer
    /// cache, and are evicted where that is full.
    #[inline]
    pub fn put(&mut self, table: &CacheTable, block: Block, mut evict: impl FnMut(Block)) -> Result<(), Block> {
        table.offer(block, |cache, block| {
            if cache.accepts(&block) && !cache.bins().reserve(block.len()) {
                cache.bins().evict_older_half(block.len(), |older| self.transfer.put(older).unwrap_or_else(&mut evict));
                cache.bins().reserve(block.len());
            }
            cache.release(block)
        })
    }

    /// Disables every thread's cache, and passes each to `empty`. A thread enables its cache again when it next takes
    /// the pool's lock.
    pub fn flush_threads(&mut self, table: &CacheTable, empty: impl FnMut(&mut ThreadCache)) {
        // SAFETY: the table returns this thread's lock.
        unsafe { self.enabled.revoke_all(table.local(), empty) };
    }

    pub fn flush_transfer_cache(&mut self, evict: impl FnMut(Block)) {
        self.transfer.evict_all(evict);
    }

    /// Takes this thread's cache out of the table, and passes it to `empty` if it was enabled.
    pub fn remove_local(&mut self, table: &CacheTable, empty: impl FnOnce(&mut ThreadCache)) {
        let Some(own) = table.local() else { return };
        let empty_and_shrink = |cache: &mut ThreadCache| {
            empty(cache);
            *cache = ThreadCache::new(self.transfer.max_bytes());
        };
        // SAFETY: the table returned this thread's lock.
        unsafe { self.enabled.revoke_own(own, empty_and_shrink) };
        table.leave();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::units::{KIB, MIB};
    use crate::block::testing::{ARENA, block};
    use std::sync::{Barrier, Mutex};

    struct Nobody;

    impl CacheOwner for Nobody {
        fn thread_is_ending(&self) {}
    }

    fn caches() -> (CacheSet, CacheTable) {
        (CacheSet::new(MIB, Weak::<Nobody>::new()), CacheTable::new())
    }

    fn flushed_blocks(set: &mut CacheSet, table: &CacheTable) -> usize {
        let mut count = 0;
        set.flush_threads(table, |cache| cache.evict_all(|_| count += 1));
        set.flush_transfer_cache(|_| count += 1);
        count
    }

    #[test]
    fn a_flush_reaches_the_caches_of_more_threads_than_the_table_has_buckets() {
        const THREADS: usize = 300;
        let ((set, table), step) = (caches(), Barrier::new(THREADS + 1));
        let set = Mutex::new(set);
        std::thread::scope(|scope| {
            for _ in 0..THREADS {
                scope.spawn(|| {
                    set.lock().unwrap().enable_local(&table, ARENA);
                    let cached = set.lock().unwrap().put(&table, block(KIB), drop).is_ok();
                    step.wait();
                    step.wait();
                    assert!(cached && table.with_local(|_| ()).is_none());
                });
            }
            step.wait();
            let count = flushed_blocks(&mut set.lock().unwrap(), &table);
            step.wait();
            assert_eq!(count, THREADS);
        });
    }

    #[test]
    fn what_a_thread_cannot_keep_goes_to_the_transfer_cache_and_then_back_to_the_heap() {
        let ((mut set, table), mut evicted) = (caches(), 0);
        set.enable_local(&table, ARENA);
        for _ in 0..1000 {
            assert!(set.put(&table, block(KIB), |_| evicted += 1).is_ok());
        }
        assert_eq!(set.transfer_bytes(), 4 * MAX_PER_BIN * KIB);
        assert_eq!(evicted + flushed_blocks(&mut set, &table), 1000);
    }

    #[test]
    fn a_paused_set_and_another_arena_cache_nothing() {
        let (mut set, table) = caches();
        set.pause();
        set.enable_local(&table, ARENA);
        assert!(set.put(&table, block(KIB), drop).is_err());
        set.resume();
        set.enable_local(&table, ARENA + 1);
        assert!(set.put(&table, block(KIB), drop).is_err());
    }
}
