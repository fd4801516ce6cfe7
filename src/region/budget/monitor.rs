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
/// Other programs may take the spare memory at any time, so it is measured at least this often.
const LARGEST_ALLOWANCE: usize = 512 * MIB;
/// The claim is republished after this many bytes, and before each measurement. Others count the lag twice.
const CLAIM_STEP: usize = 64 * MIB;

pub struct Monitor<'a> {
    charge: Mutex<&'a mut Charge>,
    len: usize,
    /// False if the charge was admitted without a look at the headroom. The monitor then does nothing.
    enabled: bool,
    prefault_allocates: bool,
    /// The bytes of the steps that have been allowed to start, and of those that have ended.
    started: AtomicUsize,
    finished: AtomicUsize,
    /// The bytes that may still start without a measurement.
    allowance: AtomicUsize,
    /// Half of what the last measurement allowed.
    renew_below: AtomicUsize,
    /// Held while the headroom is measured. It keeps the error that stops every thread.
    failure: Mutex<Option<Error>>,
}

impl<'a> Monitor<'a> {
    /// Monitors a prefault of `len` bytes. If the prefault itself allocates nothing, the claim shrinks only through
    /// [`Self::shrink_claim_to`].
    pub fn new(charge: &'a mut Charge, len: usize, prefault_allocates: bool) -> Self {
        let headroom_left = charge.headroom_left();
        let allowance = (headroom_left.unwrap_or(0) / SHARES).clamp(SMALL, LARGEST_ALLOWANCE);
        Self {
            charge: Mutex::new(charge),
            len,
            enabled: headroom_left.is_some(),
            prefault_allocates,
            started: AtomicUsize::new(0),
            finished: AtomicUsize::new(0),
            allowance: AtomicUsize::new(allowance),
            renew_below: AtomicUsize::new(allowance / 2),
            failure: Mutex::new(None),
        }
    }

    /// Records that at most `bytes` have yet to be allocated.
    pub fn shrink_claim_to(&self, bytes: usize) {
        self.charge.lock().unpoisoned().shrink_claim_to(bytes);
    }

    /// Renews the allowance if it is half spent. The calling thread does this between chunks.
    pub fn renew_early(&self) {
        let (allowance, unstarted) = (self.allowance.load(Relaxed), self.len - self.started.load(Relaxed));
        if !self.enabled || allowance >= self.renew_below.load(Relaxed) || allowance >= unstarted {
            return;
        }
        if let Ok(failure) = self.failure.try_lock()
            && failure.is_none()
        {
            // If memory is short, the thread that runs out of allowance waits for it.
            let _ = self.renew(0);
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

    /// Measures the headroom, and replaces the allowance by a share of what is left after a step of `bytes`. If that
    /// step does not fit, returns the tightest scope and what it can spare. The caller holds `self.failure`.
    fn renew(&self, bytes: usize) -> Result<(), (Scope, usize)> {
        self.update_claim();
        // Steps that finish during the measurement are counted twice, rather than not at all.
        let finished = self.finished.load(Relaxed);
        let needed = self.started.load(Relaxed).saturating_sub(finished) + bytes;
        let pinned_page_cache = account::counts().page_cache;
        let spare_in = |scope: &Headroom| admission::reclaimable(scope, pinned_page_cache).saturating_sub(RESERVE);
        let tightest = headroom::measure().into_iter().min_by_key(spare_in).expect("the machine is always measured");
        let spare = spare_in(&tightest);
        let allowance = (spare.saturating_sub(needed) / SHARES).min(LARGEST_ALLOWANCE);
        self.allowance.store(allowance, Relaxed);
        self.renew_below.store(allowance / 2, Relaxed);
        if needed > spare { Err((tightest.scope, spare)) } else { Ok(()) }
    }

    fn try_spend(&self, bytes: usize) -> bool {
        self.allowance.fetch_update(Relaxed, Relaxed, |allowance| allowance.checked_sub(bytes)).is_ok()
    }

    /// Returns once a step of `bytes` may start. If several processes run out of memory together, the first to give up
    /// frees its pages for the others.
    #[cold]
    fn wait_for_allowance(&self, bytes: usize) -> Result<()> {
        let mut failure = self.failure.lock().unpoisoned();
        let mut backoff = Backoff::staggered();
        while failure.is_none() && !self.try_spend(bytes) {
            let Err((scope, spare)) = self.renew(bytes) else { break };
            if !backoff.pause() {
                let refusal = admission::refusal(self.remaining(), scope, spare);
                *failure = Some(refusal.during("free memory ran out while pages were touched"));
            }
        }
        if let Some(error) = &*failure {
            return Err(error.clone());
        }
        // The step is counted under the lock, so that the next measurement sees it.
        self.started.fetch_add(bytes, Relaxed);
        Ok(())
    }
}

impl Observer for Monitor<'_> {
    fn before(&self, bytes: usize) -> Result<()> {
        if !self.enabled {
            return Ok(());
        }
        if !self.try_spend(bytes) {
            return self.wait_for_allowance(bytes);
        }
        self.started.fetch_add(bytes, Relaxed);
        Ok(())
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
