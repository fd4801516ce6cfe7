//! The growths and shrinks of one pool that are under way with its lock released.
//!
//! A resize may run a callback of the program's, which may call the library and wait for another resize. So the waits
//! of all pools are kept in one graph, and a wait that would close a cycle is refused.

#![forbid(unsafe_code)]

use crate::base::sync::Unpoisoned;
use crate::os::thread;
use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ResizeKind {
    /// A growth, or a shrink that does not wait for the GPU. An acquire may wait for it.
    Ordinary,
    /// A shrink that waits for running kernels. Only calls that may wait for the GPU wait for it.
    Unpin,
}

pub struct Resize {
    kind: ResizeKind,
    thread: usize,
    ended: AtomicBool,
}

#[derive(Default)]
pub struct Resizes {
    under_way: Vec<Arc<Resize>>,
    /// How many acquires have waited for a resize, and are not over yet.
    delayed_acquires: usize,
}

/// Why a thread must not wait.
#[derive(Debug, PartialEq, Eq)]
pub enum Deadlock {
    /// One of the resizes is its own.
    OwnResize,
    /// One of them waits, perhaps through others, for a resize of this thread.
    Cycle,
}

/// What each waiting thread waits for. It is a leaf lock.
static WAITS: Mutex<BTreeMap<usize, Vec<Arc<Resize>>>> = Mutex::new(BTreeMap::new());

thread_local! {
    /// How many resizes, of any pools, this thread is inside.
    static DEPTH: Cell<u32> = const { Cell::new(0) };
}

pub fn is_inside_resize() -> bool {
    DEPTH.get() > 0
}

/// Keeps this thread's wait in the graph.
#[must_use]
pub struct Waiting(());

impl Resizes {
    pub fn begin(&mut self, kind: ResizeKind) -> Arc<Resize> {
        let resize = Arc::new(Resize { kind, thread: thread::identity(), ended: AtomicBool::new(false) });
        DEPTH.set(DEPTH.get() + 1);
        self.under_way.push(resize.clone());
        resize
    }

    pub fn end(&mut self, resize: &Arc<Resize>) {
        DEPTH.set(DEPTH.get() - 1);
        resize.ended.store(true, SeqCst);
        self.under_way.retain(|other| !Arc::ptr_eq(other, resize));
    }

    pub fn any(&self, kind: ResizeKind) -> bool {
        self.under_way.iter().any(|resize| resize.kind == kind)
    }

    pub fn add_delayed_acquire(&mut self) {
        self.delayed_acquires += 1;
    }

    pub fn remove_delayed_acquire(&mut self) {
        self.delayed_acquires -= 1;
    }

    pub fn has_delayed_acquires(&self) -> bool {
        self.delayed_acquires > 0
    }

    /// Declares that this thread is about to wait for the resizes of `kind`, unless that would deadlock.
    pub fn start_waiting(&self, kind: ResizeKind) -> Result<Waiting, Deadlock> {
        let awaited: Vec<_> = self.under_way.iter().filter(|resize| resize.kind == kind).cloned().collect();
        let me = thread::identity();
        if awaited.iter().any(|resize| resize.thread == me) {
            return Err(Deadlock::OwnResize);
        }
        let mut waits = WAITS.lock().unpoisoned();
        // The graph has no cycle, so this search ends.
        let mut unvisited: Vec<_> = awaited.iter().collect();
        while let Some(resize) = unvisited.pop() {
            if resize.ended.load(SeqCst) {
                continue;
            }
            if resize.thread == me {
                return Err(Deadlock::Cycle);
            }
            unvisited.extend(waits.get(&resize.thread).into_iter().flatten());
        }
        waits.insert(me, awaited);
        Ok(Waiting(()))
    }
}

impl Drop for Waiting {
    fn drop(&mut self) {
        WAITS.lock().unpoisoned().remove(&thread::identity());
    }
}

#[cfg(test)]
mod tests {
    use super::ResizeKind::*;
    use super::*;
    use std::sync::Barrier;

    #[test]
    fn a_thread_does_not_wait_for_its_own_resize() {
        let mut pool = Resizes::default();
        let resize = pool.begin(Ordinary);
        assert!(pool.any(Ordinary) && !pool.any(Unpin));
        assert_eq!(pool.start_waiting(Ordinary).err(), Some(Deadlock::OwnResize));
        pool.end(&resize);
        assert!(!pool.any(Ordinary));
    }

    #[test]
    fn the_wait_that_closes_a_cycle_is_refused_until_a_resize_in_it_ends() {
        let (mine, theirs, step) = (Mutex::new(Resizes::default()), Mutex::new(Resizes::default()), Barrier::new(2));
        let resize = mine.lock().unwrap().begin(Ordinary);
        let outcomes = std::thread::scope(|scope| {
            scope.spawn(|| {
                theirs.lock().unwrap().begin(Ordinary);
                let _waiting = mine.lock().unwrap().start_waiting(Ordinary);
                step.wait();
                step.wait();
            });
            step.wait();
            let during = theirs.lock().unwrap().start_waiting(Ordinary).err();
            mine.lock().unwrap().end(&resize);
            let after = theirs.lock().unwrap().start_waiting(Ordinary).err();
            step.wait();
            (during, after)
        });
        assert_eq!(outcomes, (Some(Deadlock::Cycle), None));
    }
}
