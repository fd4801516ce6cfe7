//! Epochs, which put an end to uses that no event tracks.
//!
//! An invalidation ends the current epoch and then drains the GPUs. If that succeeds, all work that was queued in the
//! epoch has finished, whether it was tracked or not.

use crate::base::error::Result;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Epoch(u64);

static CURRENT: AtomicU64 = AtomicU64::new(0);
/// Every epoch below this one has been drained.
static DRAINED_BELOW: AtomicU64 = AtomicU64::new(0);
/// Every lost use is from an epoch below this one.
static LOST_BELOW: AtomicU64 = AtomicU64::new(0);
static RUNNING_DRAINS: AtomicU64 = AtomicU64::new(0);

impl Epoch {
    pub fn current() -> Self {
        Self(CURRENT.load(SeqCst))
    }

    /// Notes that a use was lost, and returns the current epoch.
    pub fn note_lost_use() -> Self {
        let current = Self::current();
        LOST_BELOW.fetch_max(current.0 + 1, SeqCst);
        current
    }

    /// Returns whether all work that was queued in this epoch has finished.
    pub fn is_drained(self) -> bool {
        self.0 < DRAINED_BELOW.load(SeqCst)
    }

    pub fn number(self) -> u64 {
        self.0
    }
}

/// Returns whether a use was lost in an epoch that has not been drained.
pub fn has_lost_uses() -> bool {
    LOST_BELOW.load(SeqCst) > DRAINED_BELOW.load(SeqCst)
}

pub fn is_draining() -> bool {
    RUNNING_DRAINS.load(SeqCst) > 0
}

/// Starts a new epoch and calls `drain`. If that succeeds, all earlier epochs count as drained.
pub fn advance(drain: impl FnOnce() -> Result<()>) -> Result<()> {
    RUNNING_DRAINS.fetch_add(1, SeqCst);
    let new = CURRENT.fetch_add(1, SeqCst) + 1;
    let result = drain();
    if result.is_ok() {
        DRAINED_BELOW.fetch_max(new, SeqCst);
    }
    RUNNING_DRAINS.fetch_sub(1, SeqCst);
    result
}
