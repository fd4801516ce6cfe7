//! Collects small released blocks by stream, so that one event serves many. An event costs more than the rest of an
//! allocation and its release together.

use crate::driver::{self, StreamState};
use crate::release::{self, Stream};
use pyo3::prelude::*;
use std::sync::{Mutex, MutexGuard, PoisonError};

const MAX_BLOCK: usize = 256 << 10;
const FULL: usize = 16;
const MAX_STREAMS: usize = 8;
/// This handle names another stream on each thread.
const PER_THREAD: usize = 2;

struct Batch {
    stream: Stream,
    blocks: Vec<usize>,
}

fn batches() -> MutexGuard<'static, Vec<Batch>> {
    static BATCHES: Mutex<Vec<Batch>> = Mutex::new(Vec::new());
    BATCHES.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Releases a block after `stream`, now or with later ones. That stream is current, and its owner keeps it alive.
///
/// Only a release on the same stream ends a batch, so no event is recorded on a stream that the caller has not used.
pub fn release(py: Python<'_>, block: usize, size: usize, stream: Stream) {
    let may_wait =
        size <= MAX_BLOCK && stream.handle != PER_THREAD && driver::stream_state(stream.handle) == StreamState::Running;
    let mut batches = batches();
    match batches.iter().position(|batch| batch.stream == stream) {
        Some(index) if may_wait => {
            batches[index].blocks.push(block);
            let full = (batches[index].blocks.len() == FULL).then(|| batches.swap_remove(index));
            // Dropping `stream` may run Python code.
            drop(batches);
            if let Some(Batch { stream, blocks }) = full {
                release::release_batch(py, blocks, stream);
            }
        }
        None if may_wait && batches.len() < MAX_STREAMS => batches.push(Batch { stream, blocks: vec![block] }),
        _ => {
            drop(batches);
            release::release_block(py, block, vec![stream]);
        }
    }
}

/// Releases every block that waits for a batch to fill or for a capture to end, as far as that is possible now.
#[pyfunction]
pub fn release_held(py: Python<'_>) {
    let all = std::mem::take(&mut *batches());
    for Batch { stream, blocks } in all {
        release::release_batch(py, blocks, stream);
    }
    release::retry_held(py);
}

pub fn forget_parent() {
    std::mem::forget(std::mem::take(&mut *batches()));
}
