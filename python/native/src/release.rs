//! Releases a block after the streams that may still use it, for frameworks that do not announce their copies.

use crate::driver::{self, Entered, StreamState};
use crate::library;
use pyo3::prelude::*;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// A default stream's handle means nothing without its context. `owner` keeps the stream from being destroyed.
#[derive(FromPyObject)]
pub struct Stream {
    #[pyo3(item(0))]
    pub handle: usize,
    #[pyo3(item(1))]
    pub context: usize,
    #[pyo3(item(2))]
    pub owner: Py<PyAny>,
}

struct Released {
    block: usize,
    streams: Vec<Stream>,
    /// How many of `streams`, from the first, the block does not wait for yet.
    uncovered: usize,
}

/// The blocks that were released when a stream of theirs could take no event.
fn held() -> MutexGuard<'static, Vec<Released>> {
    static HELD: Mutex<Vec<Released>> = Mutex::new(Vec::new());
    HELD.lock().unwrap_or_else(PoisonError::into_inner)
}

/// It changes in a forked child and at exit. A block of an earlier generation is left alone.
static GENERATION: AtomicUsize = AtomicUsize::new(0);

pub fn generation() -> usize {
    GENERATION.load(Relaxed)
}

impl Released {
    /// Records what uses it can, and frees the block if that is all of them. If a recording fails, the library
    /// quarantines the block. In a capture, only the graph can be covered.
    fn try_to_free(&mut self, tie_to_graph: bool) {
        let library = library::get();
        if self.uncovered == 0 {
            // SAFETY: the block is live, and its owner has given it up.
            unsafe { (library.pinned_free)(self.block) };
        }
        for index in (0..self.uncovered).rev() {
            let Stream { handle, context, .. } = self.streams[index];
            let Ok(_entered) = Entered::context(context) else { continue };
            let (record, is_covered) = match driver::stream_state(handle) {
                StreamState::Running if self.uncovered == 1 => (library.pinned_free_after, true),
                StreamState::Running => (library.pinned_record_use, true),
                StreamState::Capturing if tie_to_graph => (library.pinned_record_use, false),
                StreamState::Capturing | StreamState::Unreachable => continue,
            };
            // SAFETY: the block is live until its last stream is covered, and the stream's owner is alive.
            unsafe { record(self.block, handle) };
            if is_covered {
                self.uncovered -= 1;
                self.streams.swap(index, self.uncovered);
            }
        }
    }
}

/// The block is reused after what is queued on `streams`.
#[pyfunction]
pub fn release_block(py: Python<'_>, block: usize, streams: Vec<Stream>) {
    let mut released = Released { block, uncovered: streams.len(), streams };
    py.detach(|| released.try_to_free(true));
    if released.uncovered > 0 {
        held().push(released);
    }
}

/// Tries again to release the blocks that are held.
#[pyfunction]
pub fn release_held(py: Python<'_>) {
    let blocks = std::mem::take(&mut *held());
    for mut released in blocks {
        py.detach(|| released.try_to_free(false));
        if released.uncovered > 0 {
            held().push(released);
        }
    }
}

/// Leaves the CuPy buffers that exist now to the end of the process, when CuPy's modules may be gone.
#[pyfunction]
pub fn stop_releasing() {
    GENERATION.fetch_add(1, Relaxed);
}

pub fn forget_parent() {
    stop_releasing();
    std::mem::forget(std::mem::take(&mut *held()));
}
