//! Follows a charge's pages as they come in. It shrinks the claim, and stops the touch before memory runs out.
//!
//! Admission cannot see programs that publish no claims, so the headroom is measured again along the way.

use super::account;
use super::backoff::Backoff;
use super::charge::{Charge, SMALL};
use super::spare::{self, MARGIN};
use crate::base::error::Result;
use crate::base::sync::Unpoisoned;
use crate::base::units::MIB;
use crate::os::headroom;
use crate::os::touch::Observer;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// Less than the margin, which the request's own page tables may have used by now.
const RESERVE: usize = MARGIN / 2;
/// Between two measurements a touch takes this fraction of what is free, so that as many can run at once.
const SHARES: usize = 32;
const LARGEST_ALLOWANCE: usize = 128 * MIB;

pub struct Watch<'a> {
    charge: Mutex<&'a mut Charge>,
    checks: bool,
    touch_allocates: bool,
    untouched: AtomicUsize,
    /// The bytes of the steps that are under way.
    in_flight: AtomicUsize,
    /// The bytes that may be touched before the next measurement. An error stops every thread.
    allowance: Mutex<Result<usize>>,
}

impl<'a> Watch<'a> {
    /// For a touch of `len` bytes. Unless `touch_allocates`, the claim stays until [`Self::leave_at_most`].
    pub fn new(charge: &'a mut Charge, len: usize, touch_allocates: bool) -> Self {
        Self {
            checks: charge.takes_headroom(),
            charge: Mutex::new(charge),
            touch_allocates,
            untouched: AtomicUsize::new(len),
            in_flight: AtomicUsize::new(0),
            allowance: Mutex::new(Ok(SMALL)),
        }
    }

    /// Notes that no more than `bytes` have yet to arrive.
    pub fn leave_at_most(&self, bytes: usize) {
        let mut charge = self.charge.lock().unpoisoned();
        let arrived = charge.arriving().saturating_sub(bytes);
        charge.arrive(arrived);
    }

    /// Returns an allowance of at least `bytes`. Where several processes have run out together, the first to give up
    /// frees memory for the others.
    fn renew(&self, bytes: usize) -> Result<usize> {
        let mut backoff = Backoff::staggered();
        loop {
            let (in_flight, pinned) = (self.in_flight.load(Relaxed), account::counts().page_cache);
            let spare = |headroom: &_| spare::reclaimable(headroom, pinned).saturating_sub(RESERVE + in_flight);
            let tightest = headroom::measure().into_iter().min_by_key(spare).expect("the machine is always measured");
            let spare = spare(&tightest);
            if bytes <= spare {
                return Ok((spare / SHARES).min(LARGEST_ALLOWANCE).max(bytes));
            }
            if !backoff.pause() {
                let refusal = spare::refusal(self.untouched.load(Relaxed), &tightest.scope, spare);
                return Err(refusal.during("free memory ran out while pages were touched"));
            }
        }
    }
}

impl Observer for Watch<'_> {
    fn before(&self, bytes: usize) -> Result<()> {
        if !self.checks {
            return Ok(());
        }
        let mut allowance = self.allowance.lock().unpoisoned();
        if allowance.clone()? < bytes {
            *allowance = self.renew(bytes);
        }
        *allowance = Ok(allowance.clone()? - bytes);
        self.in_flight.fetch_add(bytes, Relaxed);
        Ok(())
    }

    fn after(&self, bytes: usize) {
        if !self.checks {
            return;
        }
        self.in_flight.fetch_sub(bytes, Relaxed);
        let untouched = self.untouched.fetch_sub(bytes, Relaxed) - bytes;
        if self.touch_allocates {
            self.leave_at_most(untouched);
        }
    }
}
