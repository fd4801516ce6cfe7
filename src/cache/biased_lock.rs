//! A lock that one thread takes without an atomic read-modify-write, and whose bias other threads can revoke.
//!
//! The owner sets `busy` and then reads `biased`. A revoker clears `biased` and then reads `busy`. A barrier between
//! the two steps makes at least one of them see the other, and the revoker pays for both halves of that barrier.

use crate::base::sync::checked::{AtomicBool, UnsafeCell, yield_now};
use crate::os::barrier;
use std::sync::Arc;
use std::sync::atomic::Ordering::*;

/// It is aligned to the pair of cache lines that a processor fetches together.
#[repr(align(128))]
pub struct BiasedLock<T> {
    busy: AtomicBool,
    biased: AtomicBool,
    value: UnsafeCell<T>,
}

// SAFETY: the protocol above gives `value` to one thread at a time.
unsafe impl<T: Send> Sync for BiasedLock<T> {}

struct ClearOnDrop<'a>(&'a AtomicBool);

impl Drop for ClearOnDrop<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.store(false, Release);
    }
}

impl<T> BiasedLock<T> {
    /// Makes a lock that is not biased yet.
    pub fn new(value: T) -> Self {
        Self { busy: AtomicBool::new(false), biased: AtomicBool::new(false), value: UnsafeCell::new(value) }
    }

    /// Whether the owner is inside [`Self::with`]. Only the owner can rely on the answer.
    #[inline(always)]
    pub fn is_entered(&self) -> bool {
        self.busy.load(Relaxed)
    }

    /// Runs `work`, which must be short, with `argument`. Returns the argument instead if the lock is not biased.
    ///
    /// # Safety
    /// The calling thread is the lock's one owner, and is not inside this call already.
    #[inline(always)]
    pub unsafe fn with<A, R>(&self, argument: A, work: impl FnOnce(&mut T, A) -> R) -> Result<R, A> {
        debug_assert!(!self.is_entered());
        self.busy.store(true, Release);
        barrier::light();
        if !self.biased.load(Acquire) {
            self.busy.store(false, Release);
            return Err(argument);
        }
        let _busy = ClearOnDrop(&self.busy);
        Ok(self.value.with_mut(
            #[inline(always)]
            // SAFETY: a thread that revokes the bias from here on sees `busy`, and waits.
            |value| work(unsafe { &mut *value }, argument),
        ))
    }
}

/// The locks that are biased now. Only it grants and revokes their bias.
pub struct BiasSet<T>(Vec<Arc<BiasedLock<T>>>);

impl<T> BiasSet<T> {
    pub fn new() -> Self {
        Self(Vec::new())
    }

    /// Biases `lock` toward its owner, unless it is biased already.
    ///
    /// # Safety
    /// The lock is never passed to another set.
    pub unsafe fn grant(&mut self, lock: &Arc<BiasedLock<T>>) {
        if !lock.biased.load(Relaxed) {
            self.0.push(lock.clone());
            lock.biased.store(true, Release);
        }
    }

    /// Revokes every bias with one barrier, and runs `work` on each value. If `own` is the only lock, it needs no
    /// barrier.
    ///
    /// # Safety
    /// The calling thread owns `own`.
    pub unsafe fn revoke_all(&mut self, own: Option<&Arc<BiasedLock<T>>>, mut work: impl FnMut(&mut T)) {
        for lock in &self.0 {
            lock.biased.store(false, Relaxed);
        }
        if self.0.iter().any(|lock| own.is_none_or(|own| !Arc::ptr_eq(lock, own))) {
            barrier::heavy();
        }
        for lock in self.0.drain(..) {
            // SAFETY: the bias is revoked, and its owner is this thread or has passed the barrier.
            unsafe { with_revoked(&lock, &mut work) };
        }
    }

    /// Revokes the bias of `own`, if it has one, and runs `work` on its value.
    ///
    /// # Safety
    /// The calling thread owns `own`.
    pub unsafe fn revoke_own(&mut self, own: &Arc<BiasedLock<T>>, work: impl FnOnce(&mut T)) {
        if let Some(index) = self.0.iter().position(|lock| Arc::ptr_eq(lock, own)) {
            self.0.swap_remove(index).biased.store(false, Relaxed);
            // SAFETY: the bias is revoked, and this thread is its owner.
            unsafe { with_revoked(own, work) };
        }
    }
}

/// # Safety
/// The owner can see that the bias is revoked, and nobody grants it again during this call.
unsafe fn with_revoked<T>(lock: &BiasedLock<T>, work: impl FnOnce(&mut T)) {
    while lock.busy.load(Acquire) {
        yield_now();
    }
    // SAFETY: the owner has left, and cannot enter again.
    lock.value.with_mut(|value| work(unsafe { &mut *value }));
}
