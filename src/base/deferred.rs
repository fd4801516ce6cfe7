//! Clean-up that the driver refused. It is counted and tried again, so that a second failure leaks nothing for good.

#![forbid(unsafe_code)]

use crate::base::error::Result;
use crate::base::log;
use crate::base::sync::Unpoisoned;
use std::sync::Mutex;

struct Leftover {
    bytes: usize,
    waits: bool,
    undo: Box<dyn FnMut() -> Result<()> + Send>,
}

static LEFTOVERS: Mutex<Vec<Leftover>> = Mutex::new(Vec::new());

/// Runs `undo`, which frees `bytes` and perhaps `waits` for the GPU. If it fails, it is kept, with all that it owns.
pub fn undo(bytes: usize, waits: bool, mut undo: impl FnMut() -> Result<()> + Send + 'static) {
    if let Err(error) = undo() {
        log::warn(format_args!("a clean-up failed, and the next pinned_trim tries again: {error}"));
        LEFTOVERS.lock().unpoisoned().push(Leftover { bytes, waits, undo: Box::new(undo) });
    }
}

/// Tries again, and gives the bytes that were freed.
pub fn retry(may_wait: bool) -> usize {
    let mut due: Vec<_> = LEFTOVERS.lock().unpoisoned().extract_if(.., |it| may_wait || !it.waits).collect();
    let freed = due.extract_if(.., |it| (it.undo)().is_ok()).map(|it| it.bytes).sum();
    LEFTOVERS.lock().unpoisoned().append(&mut due);
    freed
}

pub fn bytes() -> usize {
    LEFTOVERS.lock().unpoisoned().iter().map(|leftover| leftover.bytes).sum()
}
