//! A mutex whose holder can release it for a while.

#![forbid(unsafe_code)]

use crate::base::sync::Unpoisoned;
use std::ops::{Deref, DerefMut};
use std::sync::{Condvar, Mutex, MutexGuard};
use std::time::Duration;

const SPIN_ROUNDS: u32 = 8;

pub struct Guard<'a, T> {
    mutex: &'a Mutex<T>,
    /// It is `None` only inside [`Self::unlocked`] and [`Self::wait`].
    held: Option<MutexGuard<'a, T>>,
}

impl<'a, T> Guard<'a, T> {
    #[inline]
    pub fn lock(mutex: &'a Mutex<T>) -> Self {
        Self { mutex, held: Some(spin_then_block(mutex)) }
    }

    /// Releases the lock while `work` runs. The state may then be any other.
    pub fn unlocked<R>(&mut self, work: impl FnOnce() -> R) -> R {
        self.held = None;
        let result = work();
        self.held = Some(spin_then_block(self.mutex));
        result
    }

    /// Releases the lock, and sleeps until `condvar` is notified or `timeout` has passed.
    pub fn wait(&mut self, condvar: &Condvar, timeout: Duration) {
        self.held = self.held.take().map(|held| condvar.wait_timeout(held, timeout).unpoisoned().0);
    }
}

/// The lock is held far more briefly than a sleep and a wake-up take, so a few tries with growing pauses come first.
fn spin_then_block<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    for round in 1..=SPIN_ROUNDS {
        if let Ok(held) = mutex.try_lock() {
            return held;
        }
        for _ in 0..1 << round {
            std::hint::spin_loop();
        }
    }
    mutex.lock().unpoisoned()
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        self.held.as_ref().expect("the lock is held")
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        self.held.as_mut().expect("the lock is held")
    }
}
