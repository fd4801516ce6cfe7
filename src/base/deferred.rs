//! Deferred clean-up: calls that free memory, and that the driver refused. They are counted and retried, so that a
//! temporary failure leaks nothing.

#![forbid(unsafe_code)]

use crate::base::error::Result;
use crate::base::log;
use crate::base::sync::Unpoisoned;
use std::sync::Mutex;

struct CleanUp {
    bytes: usize,
    waits_for_gpu: bool,
    run: Box<dyn FnMut() -> Result<()> + Send>,
}

static DEFERRED: Mutex<Vec<CleanUp>> = Mutex::new(Vec::new());

/// Calls `run`, which frees `bytes`. If it fails, it is kept for [`retry`], and so is everything that it owns.
pub fn run_or_defer(bytes: usize, waits_for_gpu: bool, mut run: impl FnMut() -> Result<()> + Send + 'static) {
    if let Err(error) = run() {
        log::warn(format_args!("a clean-up failed, and the next pinned_trim tries again: {error}"));
        DEFERRED.lock().unpoisoned().push(CleanUp { bytes, waits_for_gpu, run: Box::new(run) });
    }
}

/// Retries the deferred clean-ups, and returns the bytes that were freed. Those that wait for the GPU are skipped
/// unless `may_wait`. No lock is held while they run.
pub fn retry(may_wait: bool) -> usize {
    let due: Vec<_> = DEFERRED.lock().unpoisoned().extract_if(.., |it| may_wait || !it.waits_for_gpu).collect();
    let mut freed = 0;
    for mut clean_up in due {
        match (clean_up.run)() {
            Ok(()) => freed += clean_up.bytes,
            Err(_) => DEFERRED.lock().unpoisoned().push(clean_up),
        }
    }
    freed
}

/// Returns the bytes that deferred clean-ups have yet to free.
pub fn bytes() -> usize {
    DEFERRED.lock().unpoisoned().iter().map(|clean_up| clean_up.bytes).sum()
}
