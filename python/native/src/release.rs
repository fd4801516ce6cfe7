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

impl PartialEq for Stream {
    fn eq(&self, other: &Self) -> bool {
        (self.handle, self.context) == (other.handle, other.context)
    }
}

struct Released {
    blocks: Vec<usize>,
    streams: Vec<Stream>,
    /// How many of `streams`, from the first, the blocks do not wait for yet.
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
    /// Frees the blocks, or holds them if a stream cannot be covered now.
    fn free_or_hold(mut self, py: Python<'_>, tie_to_graph: bool) {
        py.detach(|| self.try_to_free(tie_to_graph));
        if self.uncovered > 0 {
            held().push(self);
        }
    }

    /// Records what uses it can, and frees the blocks if that is all of them. If a recording fails, the library
    /// quarantines the block. In a capture, only the graph can be covered.
    fn try_to_free(&mut self, tie_to_graph: bool) {
        for index in (0..self.uncovered).rev() {
            let Stream { handle, context, .. } = self.streams[index];
            let Ok(_entered) = Entered::context(context) else { continue };
            match driver::stream_state(handle) {
                StreamState::Running => {
                    if self.uncovered == 1 {
                        // SAFETY: the blocks are live until now, and so is the stream's owner.
                        unsafe {
                            (library::get().pinned_free_many_after)(self.blocks.as_ptr(), self.blocks.len(), handle)
                        };
                    } else {
                        self.record_uses(handle);
                    }
                    self.uncovered -= 1;
                    self.streams.swap(index, self.uncovered);
                }
                StreamState::Capturing if tie_to_graph => self.record_uses(handle),
                StreamState::Capturing | StreamState::Unreachable => {}
            }
        }
    }

    fn record_uses(&self, stream: usize) {
        for &block in &self.blocks {
            // SAFETY: the block is live until its last stream is covered, and the stream's owner is alive.
            unsafe { (library::get().pinned_record_use)(block, stream) };
        }
    }
}

/// The block is reused after what is queued on `streams`, and after any graph that one of them is capturing.
#[pyfunction]
pub fn release_block(py: Python<'_>, block: usize, streams: Vec<Stream>) {
    if streams.is_empty() {
        // SAFETY: the block is live, and its owner has given it up.
        py.detach(|| unsafe { (library::get().pinned_free)(block) });
    } else {
        Released { blocks: vec![block], uncovered: streams.len(), streams }.free_or_hold(py, true);
    }
}

/// Like `release_block`, for blocks that were given up before any capture that is open now.
pub fn release_batch(py: Python<'_>, blocks: Vec<usize>, stream: Stream) {
    Released { blocks, streams: vec![stream], uncovered: 1 }.free_or_hold(py, false);
}

pub fn retry_held(py: Python<'_>) {
    let all = std::mem::take(&mut *held());
    for released in all {
        released.free_or_hold(py, false);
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
