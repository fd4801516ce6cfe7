//! Follows a charge while its pages are faulted in: shrinks its claim, and stops the prefault before memory runs out.
//!
//! Admission cannot see programs that publish no claims, so the headroom is measured again along the way. Each
//! measurement grants an *allowance*, a share of what is spare, which the prefault threads spend without a lock. The
//! calling thread renews it ahead of them, so they measure and wait only when memory is short.

use super::account;
use super::admission::{self, MARGIN};
use super::backoff::Backoff;
use super::charge::{Charge, SMALL};
use crate::base::error::{Error, Result};
use crate::base::sync::Unpoisoned;
use crate::base::units::MIB;
use crate::os::headroom::{self, Headroom, Scope};
use crate::os::prefault::Observer;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// A prefault stops when only this much is free. It is below the margin, part of which its page tables have used.
const RESERVE: usize = MARGIN / 2;
/// An allowance is one such share of what is spare, so this many processes can prefault at once.
const SHARES: usize = 32;
/// The claim is republished after this many bytes, and before each measurement. Others count the lag twice.
const CLAIM_STEP: usize = 64 * MIB;

/// All the atomic counters are in bytes since the start of the prefault, and only grow.
pub struct Monitor<'a> {
    charge: Mutex<&'a mut Charge>,
    len: usize,
    /// False if the charge was admitted without a look at the headroom. The monitor then does nothing.
    enabled: bool,
    prefault_allocates: bool,
    /// The steps that have asked to start.
    started: AtomicUsize,
    finished: AtomicUsize,
    /// Steps may start without a measurement until `started` reaches this.
    allowed: AtomicUsize,
    /// The middle of the last allowance.
    renew_at: AtomicUsize,
    /// Held while the headroom is measured. It keeps the error that stops every thread.
    failure: Mutex<Option<Error>>,
}

impl<'a> Monitor<'a> {
    /// Monitors a prefault of `len` bytes. If the prefault itself allocates nothing, the claim shrinks only through
    /// [`Self::shrink_claim_to`].
    pub fn new(charge: &'a mut Charge, len: usize, prefault_allocates: bool) -> Self {
        let headroom_left = charge.headroom_left();
        let allowance = (headroom_left.unwrap_or(0) / SHARES).max(SMALL);
        Self {
            charge: Mutex::new(charge),
            len,
            enabled: headroom_left.is_some(),
            prefault_allocates,
            started: AtomicUsize::new(0),
            finished: AtomicUsize::new(0),
            allowed: AtomicUsize::new(allowance),
            renew_at: AtomicUsize::new(allowance / 2),
            failure: Mutex::new(None),
        }
    }

    /// Records that at most `bytes` have yet to be allocated.
    pub fn shrink_claim_to(&self, bytes: usize) {
        self.charge.lock().unpoisoned().shrink_claim_to(bytes);
    }

    /// Renews the allowance if it is half spent. The calling thread does this between chunks.
    pub fn renew_early(&self) {
        let started = self.started.load(Relaxed);
        if !self.enabled || started < self.renew_at.load(Relaxed) || self.allowed.load(Relaxed) >= self.len {
            return;
        }
        if let Ok(failure) = self.failure.try_lock()
            && failure.is_none()
        {
            // If memory is short, the thread that runs out of allowance waits for it.
            let _ = self.renew(started);
        }
    }

    fn remaining(&self) -> usize {
        self.len - self.finished.load(Relaxed)
    }

    fn update_claim(&self) {
        if self.prefault_allocates {
            self.shrink_claim_to(self.remaining());
        }
    }

    /// Measures the headroom, and extends the allowance to at least `end`. If that does not fit, returns the tightest
    /// scope and what it can spare. The caller holds `self.failure`.
    fn renew(&self, end: usize) -> Result<(), (Scope, usize)> {
        self.update_claim();
        // Steps that finish during the measurement are counted twice, rather than not at all.
        let needed = end.saturating_sub(self.finished.load(Relaxed));
        let pinned_page_cache = account::counts().page_cache;
        let spare_in = |scope: &Headroom| admission::reclaimable(scope, pinned_page_cache).saturating_sub(RESERVE);
        let tightest = headroom::measure().into_iter().min_by_key(spare_in).expect("the machine is always measured");
        let spare = spare_in(&tightest);
        if needed > spare {
            return Err((tightest.scope, spare));
        }
        let allowance = (spare - needed) / SHARES;
        self.allowed.fetch_max(end + allowance, Relaxed);
        self.renew_at.store(end + allowance / 2, Relaxed);
        Ok(())
    }

    /// Returns once the allowance reaches `end`. If several processes run out of memory together, the first to give up
    /// frees its pages for the others.
    #[cold]
    fn wait_for_allowance(&self, end: usize) -> Result<()> {
        let mut failure = self.failure.lock().unpoisoned();
        let mut backoff = Backoff::staggered();
        while failure.is_none() && end > self.allowed.load(Relaxed) {
            if let Err((scope, spare)) = self.renew(end)
                && !backoff.pause()
            {
                let refusal = admission::refusal(self.remaining(), scope, spare);
                *failure = Some(refusal.during("free memory ran out while pages were touched"));
            }
        }
        match &*failure {
            Some(error) => Err(error.clone()),
            None => Ok(()),
        }
    }
}

impl Observer for Monitor<'_> {
    fn before(&self, bytes: usize) -> Result<()> {
        if !self.enabled {
            return Ok(());
        }
        let end = self.started.fetch_add(bytes, Relaxed) + bytes;
        if end <= self.allowed.load(Relaxed) { Ok(()) } else { self.wait_for_allowance(end) }
    }

    fn after(&self, bytes: usize) {
        if !self.enabled {
            return;
        }
        let finished = self.finished.fetch_add(bytes, Relaxed) + bytes;
        if finished == self.len || finished / CLAIM_STEP != (finished - bytes) / CLAIM_STEP {
            self.update_claim();
        }
    }
}
