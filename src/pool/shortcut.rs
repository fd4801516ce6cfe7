//! Finds a thread's cache from the thread's identity, in half the time that its seat takes.

use super::biased::{Entrance, Owner};
use super::front::Front;
use crate::os::thread;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicPtr, AtomicUsize, Ordering::Relaxed};

const PLACES: usize = 256;

struct Place {
    /// The only thread that reads `entrance`, or 0.
    thread: AtomicUsize,
    entrance: AtomicPtr<Entrance<Front>>,
}

/// It is changed only under the pool's lock. A thread whose place is taken goes by its seat.
pub struct Shortcuts([Place; PLACES]);

impl Shortcuts {
    pub fn new() -> Self {
        Self([const { Place { thread: AtomicUsize::new(0), entrance: AtomicPtr::new(null_mut()) } }; PLACES])
    }

    #[inline(always)]
    fn place(&self, thread: usize) -> &Place {
        &self.0[thread.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> (usize::BITS - PLACES.ilog2())]
    }

    /// # Safety
    /// `owner` stays with this thread, and its cell lives until this thread calls [`Self::remove`] or the pool is gone.
    pub unsafe fn add(&self, owner: &Owner<Front>) {
        let (me, place) = (thread::identity(), self.place(thread::identity()));
        if [0, me].contains(&place.thread.load(Relaxed)) {
            place.entrance.store(owner.entrance().cast_mut(), Relaxed);
            place.thread.store(me, Relaxed);
        }
    }

    pub fn remove(&self) {
        let _ = self.place(thread::identity()).thread.compare_exchange(thread::identity(), 0, Relaxed, Relaxed);
    }

    /// The way into this thread's cache, if it has a shortcut. It lasts until this thread ends.
    #[inline(always)]
    pub fn get(&self) -> Option<*const Entrance<Front>> {
        let place = self.place(thread::identity());
        (place.thread.load(Relaxed) == thread::identity()).then(|| place.entrance.load(Relaxed).cast_const())
    }
}
