//! Maps a thread to its cache for one pool, without a lock.
//!
//! It hashes the thread pointer. In a shared library that is twice as fast as a thread-local variable.

use super::biased_lock::BiasedLock;
use super::thread_cache::ThreadCache;
use crate::base::stats::Gauge;
use crate::block::Block;
use crate::os::thread;
use std::marker::PhantomData;
use std::sync::atomic::{AtomicPtr, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

const BUCKETS: usize = 128;
const VACANT: usize = 0;

pub(super) type LockedCache = Arc<BiasedLock<ThreadCache>>;

/// Entries last as long as the table. When a thread ends, a later one reuses its entry and its cache.
#[derive(Default)]
#[repr(align(64))]
struct Entry {
    /// The identity of the thread that owns `cache`, or [`VACANT`].
    thread: AtomicUsize,
    /// It points into `cache` from before `thread` is first set. The warm path reads it, which needs no check.
    pointer: AtomicPtr<BiasedLock<ThreadCache>>,
    cache: OnceLock<LockedCache>,
    next: OnceLock<Box<Entry>>,
}

pub struct CacheTable([Entry; BUCKETS]);

/// The calling thread's cache, which may be disabled.
pub struct LocalCache<'a> {
    lock: &'a BiasedLock<ThreadCache>,
    on_this_thread: PhantomData<*const ()>,
}

impl LocalCache<'_> {
    /// [`ThreadCache::release`].
    #[inline(always)]
    pub fn release(self, block: Block) -> Result<(), Block> {
        // SAFETY: the lock is this thread's, which has not entered it, as `CacheTable::for_release` requires.
        unsafe {
            self.lock.with(
                block,
                #[inline(always)]
                |cache, block| cache.release(block),
            )
        }?
    }
}

impl CacheTable {
    pub fn new() -> Self {
        Self(std::array::from_fn(|_| Entry::default()))
    }

    /// [`ThreadCache::acquire`] on this thread's cache.
    ///
    /// # Safety
    /// This thread is not inside [`Self::with_local`] or [`Self::offer`]. The warm path saves the check for that.
    #[inline(always)]
    pub unsafe fn acquire(&self, size: usize, needed: usize, in_use: &Gauge) -> Option<usize> {
        // SAFETY: the lock is this thread's, and the caller has not entered it.
        let served = unsafe {
            self.local_lock()?.with(
                (),
                #[inline(always)]
                |cache, ()| cache.acquire(size, needed, in_use),
            )
        };
        served.ok()?
    }

    /// Finds this thread's cache for a release.
    ///
    /// # Safety
    /// As for [`Self::acquire`], when the result is used.
    #[inline(always)]
    pub unsafe fn for_release(&self) -> Option<LocalCache<'_>> {
        Some(LocalCache { lock: self.local_lock()?, on_this_thread: PhantomData })
    }

    /// Runs `work`, which must be short, on this thread's cache. Returns `None` if it has none that is enabled.
    #[inline(always)]
    pub fn with_local<R>(&self, work: impl FnOnce(&mut ThreadCache) -> R) -> Option<R> {
        self.enter(
            (),
            #[inline(always)]
            |cache, ()| work(cache),
        )
        .ok()
    }

    /// Offers `block` to this thread's cache through `put`. Returns it if there is no cache, or `put` returns it.
    #[inline(always)]
    pub fn offer(
        &self,
        block: Block,
        put: impl FnOnce(&mut ThreadCache, Block) -> Result<(), Block>,
    ) -> Result<(), Block> {
        self.enter(block, put)?
    }

    #[inline(always)]
    fn enter<A, R>(&self, argument: A, work: impl FnOnce(&mut ThreadCache, A) -> R) -> Result<R, A> {
        match self.local_lock() {
            // SAFETY: the lock is this thread's, which has not entered it.
            Some(lock) if !lock.is_entered() => unsafe { lock.with(argument, work) },
            _ => Err(argument),
        }
    }

    #[inline(always)]
    fn local_lock(&self) -> Option<&BiasedLock<ThreadCache>> {
        let pointer = self.local_entry()?.pointer.load(Relaxed);
        // SAFETY: this thread set the pointer when it joined, and the entry keeps the cache as long as the table lives.
        Some(unsafe { pointer.as_ref().unwrap_unchecked() })
    }

    pub(super) fn local(&self) -> Option<&LockedCache> {
        self.local_entry()?.cache.get()
    }

    /// Gives this thread, which has no entry, a vacant or a new one. Calls to this and [`Self::leave`] do not overlap.
    pub(super) fn join(&self, new_cache: impl FnOnce() -> ThreadCache) -> &LockedCache {
        let mut entry = self.bucket(thread::identity());
        while entry.thread.load(Relaxed) != VACANT {
            entry = entry.next.get_or_init(Box::default);
        }
        let cache = entry.cache.get_or_init(|| Arc::new(BiasedLock::new(new_cache())));
        entry.pointer.store(Arc::as_ptr(cache).cast_mut(), Relaxed);
        entry.thread.store(thread::identity(), Relaxed);
        cache
    }

    pub(super) fn leave(&self) {
        if let Some(entry) = self.local_entry() {
            entry.thread.store(VACANT, Relaxed);
        }
    }

    #[inline(always)]
    fn local_entry(&self) -> Option<&Entry> {
        let me = thread::identity();
        let mut entry = self.bucket(me);
        while entry.thread.load(Relaxed) != me {
            entry = entry.next.get()?;
        }
        Some(entry)
    }

    #[inline(always)]
    fn bucket(&self, thread: usize) -> &Entry {
        const FIBONACCI: usize = 0x9E37_79B9_7F4A_7C15;
        &self.0[thread.wrapping_mul(FIBONACCI) >> (usize::BITS - BUCKETS.ilog2())]
    }
}
