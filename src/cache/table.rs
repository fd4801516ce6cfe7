//! Maps a thread to its cache for one pool, without a lock.
//!
//! It hashes the thread pointer. In a shared library that is twice as fast as a thread-local variable.

use super::biased_lock::BiasedLock;
use super::thread_cache::ThreadCache;
use crate::os::thread;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

const BUCKETS: usize = 128;
const VACANT: usize = 0;

pub(super) type LockedCache = Arc<BiasedLock<ThreadCache>>;

/// Entries last as long as the table. When a thread ends, a later one reuses its entry and its cache.
#[derive(Default)]
struct Entry {
    /// The identity of the thread that owns `cache`, or [`VACANT`].
    thread: AtomicUsize,
    cache: OnceLock<LockedCache>,
    next: OnceLock<Box<Entry>>,
}

pub struct CacheTable([Entry; BUCKETS]);

impl CacheTable {
    pub fn new() -> Self {
        Self(std::array::from_fn(|_| Entry::default()))
    }

    /// Runs `work`, which must be short, on this thread's cache. Returns `None` if it has none that is enabled.
    #[inline(always)]
    pub fn with_local<R>(&self, work: impl FnOnce(&mut ThreadCache) -> R) -> Option<R> {
        // SAFETY: an entry that has this thread's identity belongs to this thread.
        unsafe { self.local()?.with(work) }
    }

    /// Offers `item` to this thread's cache through `put`. Returns it if there is no cache, or the cache returns it.
    #[inline(always)]
    pub fn offer<T>(&self, item: T, put: impl FnOnce(&mut ThreadCache, T) -> Result<(), T>) -> Result<(), T> {
        let mut kept = Some(item);
        self.with_local(
            #[inline(always)]
            |cache| {
                if let Some(item) = kept.take() {
                    kept = put(cache, item).err();
                }
            },
        );
        kept.map_or(Ok(()), Err)
    }

    #[inline(always)]
    pub(super) fn local(&self) -> Option<&LockedCache> {
        self.local_entry()?.cache.get()
    }

    /// Gives this thread, which has no entry, a vacant or a new one. Calls to this and [`Self::leave`] do not overlap.
    pub(super) fn join(&self, new_cache: impl FnOnce() -> ThreadCache) -> &LockedCache {
        let mut entry = self.bucket();
        while entry.thread.load(Relaxed) != VACANT {
            entry = entry.next.get_or_init(Box::default);
        }
        entry.thread.store(thread::identity(), Relaxed);
        entry.cache.get_or_init(|| Arc::new(BiasedLock::new(new_cache())))
    }

    pub(super) fn leave(&self) {
        if let Some(entry) = self.local_entry() {
            entry.thread.store(VACANT, Relaxed);
        }
    }

    #[inline(always)]
    fn local_entry(&self) -> Option<&Entry> {
        let mut entry = self.bucket();
        while entry.thread.load(Relaxed) != thread::identity() {
            entry = entry.next.get()?;
        }
        Some(entry)
    }

    #[inline(always)]
    fn bucket(&self) -> &Entry {
        const FIBONACCI: usize = 0x9E37_79B9_7F4A_7C15;
        &self.0[thread::identity().wrapping_mul(FIBONACCI) >> (usize::BITS - BUCKETS.ilog2())]
    }
}
