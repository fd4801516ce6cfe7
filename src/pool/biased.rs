//! A cell that one thread uses without any atomic read-modify-write, and that others can still take over.
//!
//! The [`Owner`] raises `busy` and then reads `frozen`; the [`Warden`] raises `frozen` and then reads `busy`. A barrier
//! between the two steps makes at least one of them see the other, and the warden pays for both halves of it.

use crate::base::sync::checked::{AtomicBool, UnsafeCell, yield_now};
use crate::os::barrier;
use std::sync::Arc;
use std::sync::atomic::Ordering::*;

/// Aligned to the pair of cache lines that a processor fetches together.
#[repr(align(128))]
pub struct Entrance<T> {
    busy: AtomicBool,
    frozen: AtomicBool,
    value: UnsafeCell<T>,
}

// SAFETY: the protocol above gives `value` to one thread at a time.
unsafe impl<T: Send> Sync for Entrance<T> {}

pub struct Owner<T>(Arc<Entrance<T>>);

pub struct Warden<T> {
    shared: Arc<Entrance<T>>,
    frozen: bool,
}

/// Makes a cell, frozen.
pub fn new<T>(value: T) -> (Owner<T>, Warden<T>) {
    let shared =
        Entrance { busy: AtomicBool::new(false), frozen: AtomicBool::new(true), value: UnsafeCell::new(value) };
    let shared = Arc::new(shared);
    (Owner(shared.clone()), Warden { shared, frozen: true })
}

impl<T> Entrance<T> {
    /// Runs `work`, which must be short, unless the cell is frozen.
    ///
    /// # Safety
    /// The caller stands in for the [`Owner`], which is not in use meanwhile.
    #[inline(always)]
    pub unsafe fn with<R>(&self, work: impl FnOnce(&mut T) -> R) -> Option<R> {
        struct Leave<'a>(&'a AtomicBool);
        impl Drop for Leave<'_> {
            #[inline(always)]
            fn drop(&mut self) {
                self.0.store(false, Release);
            }
        }
        self.busy.store(true, Release);
        let _leave = Leave(&self.busy);
        barrier::light();
        if self.frozen.load(Acquire) {
            return None;
        }
        // SAFETY: a warden that freezes the cell from here on sees `busy`, and waits.
        Some(self.value.with_mut(
            #[inline(always)]
            |value| work(unsafe { &mut *value }),
        ))
    }
}

impl<T> Owner<T> {
    /// Runs `work`, which must be short, unless the cell is frozen.
    #[inline(always)]
    pub fn with<R>(&mut self, work: impl FnOnce(&mut T) -> R) -> Option<R> {
        // SAFETY: the owner is borrowed.
        unsafe { self.0.with(work) }
    }

    pub fn entrance(&self) -> *const Entrance<T> {
        Arc::as_ptr(&self.0)
    }

    pub fn is_frozen(&self) -> bool {
        self.0.frozen.load(Relaxed)
    }
}

impl<T> Warden<T> {
    pub fn guards(&self, owner: &Owner<T>) -> bool {
        Arc::ptr_eq(&self.shared, &owner.0)
    }

    /// Freezes all the cells with one barrier. The cell of `mine` needs none, as its owner is borrowed.
    pub fn freeze_all(wardens: &mut [Self], mine: Option<&mut Owner<T>>) {
        let mut others = false;
        for warden in wardens.iter().filter(|warden| !warden.frozen) {
            warden.shared.frozen.store(true, Relaxed);
            others |= mine.as_ref().is_none_or(|mine| !warden.guards(mine));
        }
        if others {
            barrier::heavy();
        }
        for warden in wardens.iter_mut().filter(|warden| !warden.frozen) {
            while warden.shared.busy.load(Acquire) {
                yield_now();
            }
            warden.frozen = true;
        }
    }

    /// Runs `work`, if the cell is frozen.
    pub fn with<R>(&mut self, work: impl FnOnce(&mut T) -> R) -> Option<R> {
        // SAFETY: the owner has left the cell, and stays out until `thaw`, which needs this borrow to end.
        self.frozen.then(|| self.shared.value.with_mut(|value| work(unsafe { &mut *value })))
    }

    pub fn thaw(&mut self) {
        self.frozen = false;
        self.shared.frozen.store(false, Release);
    }
}
