//! Keeps Python objects alive until the copies that use their memory have ended.
//!
//! The fence is a one-byte block with a recorded use. So the library follows the stream, its context and any graph
//! that captures it, as it does for its own memory.

use crate::driver::{self, Memory};
use crate::exit;
use crate::library::{self, Descriptor, ERR_TIMEOUT, Failure, OK, PAGEABLE_AT_LIMIT};
use pyo3::prelude::*;
use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};

pub struct Fence(usize);

impl Fence {
    pub fn new() -> Result<Self, Failure> {
        let mut block = 0;
        // SAFETY: the call only writes its output.
        library::check(unsafe { (library::get().pinned_alloc)(1, PAGEABLE_AT_LIMIT, &mut block) })?;
        Ok(Self(block))
    }

    /// If this fails, so does every later wait.
    pub fn record(&self, stream: usize) {
        // SAFETY: the block is live, and so is the caller's stream.
        unsafe { (library::get().pinned_record_use)(self.0, stream) };
    }

    fn poll(&self) -> i32 {
        // SAFETY: the block is live.
        unsafe { (library::get().pinned_wait)(self.0, 0) }
    }
}

impl Drop for Fence {
    fn drop(&mut self) {
        // SAFETY: the block is live, and only this refers to it.
        unsafe { (library::get().pinned_free)(self.0) };
    }
}

struct Kept {
    fence: Fence,
    owner: Py<PyAny>,
}

/// Includes the entries that a `Sweep` has.
static COUNT: AtomicUsize = AtomicUsize::new(0);

fn kept() -> MutexGuard<'static, VecDeque<Kept>> {
    static KEPT: Mutex<VecDeque<Kept>> = Mutex::new(VecDeque::new());
    KEPT.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn keep(_attached: Python<'_>, fence: Fence, owner: Py<PyAny>) {
    COUNT.fetch_add(1, Relaxed);
    kept().push_back(Kept { fence, owner });
}

/// Entries that are taken from the queue, so that they can be polled without the GIL.
pub struct Sweep {
    waiting: Vec<Kept>,
    finished: Vec<Py<PyAny>>,
}

impl Sweep {
    pub fn of_oldest(_attached: Python<'_>, most: usize) -> Self {
        let mut kept = kept();
        let count = most.min(kept.len());
        Self { waiting: kept.drain(..count).collect(), finished: Vec::new() }
    }

    pub fn poll(&mut self) {
        for entry in std::mem::take(&mut self.waiting) {
            match entry.fence.poll() {
                ERR_TIMEOUT => {
                    self.waiting.push(entry);
                    continue;
                }
                OK => self.finished.push(entry.owner),
                // Nobody knows when the copy ends, so its memory is never reused.
                _ => std::mem::forget(entry.owner),
            }
            COUNT.fetch_sub(1, Relaxed);
        }
    }

    /// The unfinished entries go to the back, so that those of a long copy or a graph hold up no others.
    pub fn finish(self, _attached: Python<'_>) {
        kept().extend(self.waiting);
        if !self.finished.is_empty() {
            // An owner may call cudaFree.
            driver::relaxed(|| exit::guarded(|| drop(self.finished)));
        }
    }
}

/// Drops the objects whose copies have ended, and returns how many they were.
#[pyfunction]
pub fn release_kept(py: Python<'_>) -> usize {
    let mut sweep = Sweep::of_oldest(py, usize::MAX);
    if sweep.waiting.is_empty() {
        return 0;
    }
    py.detach(|| sweep.poll());
    let released = sweep.finished.len();
    sweep.finish(py);
    released
}

#[pyfunction]
pub fn kept_count() -> usize {
    COUNT.load(Relaxed)
}

/// Returns the start of the library's block or registration at a host address, 0 if other code has pinned it, or None
/// if it is pageable.
#[pyfunction]
pub fn pinned_base(address: usize) -> Option<usize> {
    (driver::memory_at(address) != Memory::Pageable).then(|| {
        let mut found = Descriptor::default();
        // SAFETY: the library only looks the address up. If that fails, the output stays 0.
        unsafe { (library::get().pinned_describe)(address, &mut found) };
        found.address
    })
}

pub fn forget_parent() {
    std::mem::forget(std::mem::take(&mut *kept()));
    COUNT.store(0, Relaxed);
}
