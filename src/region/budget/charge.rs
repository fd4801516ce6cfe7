//! Admits a request, and counts its bytes for as long as they are held.

use super::account::{self, Counts};
use super::admission::{self, MARGIN, Verdict};
use super::backoff::Backoff;
use super::limit::{self, Limit};
use crate::base::error::Result;
use crate::os::footprint::Footprint;
use crate::os::headroom;

/// A request of up to this size is measured once and publishes no claim, provided that it leaves [`PLENTY`].
pub const SMALL: usize = MARGIN / 4;
const PLENTY: usize = 64 * SMALL;

/// Bytes that count against the budget until this is dropped. The default is empty.
#[derive(Default)]
pub struct Charge {
    counts: Counts,
    /// The headroom that its admission left, or `None` if the headroom was not checked.
    headroom_left: Option<usize>,
}

impl Charge {
    /// Charges `bytes`, of which `new` are not in memory yet.
    pub fn new(bytes: usize, new: usize) -> Result<Self> {
        Self::with_footprint(bytes, Footprint { private: new, ..Footprint::default() })
    }

    /// Charges new memory that needs headroom, but does not count against the limit.
    pub fn unlimited(bytes: usize) -> Result<Self> {
        let counts = Counts { charged: bytes, unlimited: bytes, ..Counts::default() };
        Self::of(counts, None, Footprint { private: bytes, ..Footprint::default() })
    }

    /// Charges `bytes` against the limit, and `footprint` against the headroom.
    pub fn with_footprint(bytes: usize, footprint: Footprint) -> Result<Self> {
        Self::of(Counts { charged: bytes, ..Counts::default() }, limit::get()?, footprint)
    }

    fn of(counts: Counts, limit: Option<Limit>, footprint: Footprint) -> Result<Self> {
        let mut charge = Self::default();
        {
            let mut account = account::lock();
            if let Some(limit) = limit {
                limit.check(account.counts().limited(), counts.charged)?;
            }
            account.replace(&mut charge.counts, counts);
        }
        if !footprint.is_empty() && admission::checks_headroom() {
            charge.headroom_left = Some(charge.admit(&footprint)?);
        }
        Ok(charge)
    }

    /// Claims `footprint`, and retries while only other claims are in its way. Returns the headroom that is left.
    fn admit(&mut self, footprint: &Footprint) -> Result<usize> {
        let mut backoff = Backoff::new();
        loop {
            match self.try_to_claim(footprint) {
                Verdict::Fits(left) => return Ok(left),
                Verdict::Contended(_) if backoff.pause() => {}
                Verdict::Contended(error) | Verdict::Refused(error) => return Err(error),
            }
        }
    }

    /// Measures, publishes the claim, and measures again. Of two requests that race, at least one sees the other.
    ///
    /// Shared pages are not claimed, since ranks that register the same file would count it once each.
    fn try_to_claim(&mut self, footprint: &Footprint) -> Verdict {
        let own = account::counts();
        let measured = headroom::measure();
        let verdict = admission::decide(&measured, &own, footprint);
        let Verdict::Fits(left) = verdict else { return verdict };

        let unclaimed = self.counts;
        let mut account = account::lock();
        let own = account.counts();
        account.add_scopes(&measured);
        let claimed = Counts { arriving: footprint.private, page_cache: footprint.file, ..unclaimed };
        account.replace(&mut self.counts, claimed);
        if footprint.new_bytes() + footprint.cached <= SMALL && left >= PLENTY {
            return verdict;
        }
        account.publish_arriving();
        drop(account);

        let verdict = admission::decide(&headroom::measure(), &own, footprint);
        if !matches!(verdict, Verdict::Fits(_)) {
            self.set(unclaimed);
        }
        verdict
    }

    pub(super) fn headroom_left(&self) -> Option<usize> {
        self.headroom_left
    }

    /// Records that at most `bytes` have yet to be faulted in.
    pub(super) fn shrink_claim_to(&mut self, bytes: usize) {
        self.set(Counts { arriving: self.counts.arriving.min(bytes), ..self.counts });
    }

    /// Splits off a charge for `bytes` that have been faulted in.
    pub fn split_resident(&mut self, bytes: usize) -> Self {
        if bytes == self.counts.charged {
            self.shrink_claim_to(0);
            return std::mem::take(self);
        }
        self.shrink_claim_to(self.counts.arriving.saturating_sub(bytes));
        self.split(bytes)
    }

    /// Splits off a charge for `bytes` that have become mapped memory.
    pub fn split_mapped(&mut self, bytes: usize) -> Self {
        let Counts { arriving, mapped, .. } = self.counts;
        self.set(Counts { arriving: arriving.saturating_sub(bytes), mapped: mapped + bytes, ..self.counts });
        self.split(bytes)
    }

    /// Stops counting its page cache, for a range that the driver did not pin after all.
    pub fn forget_page_cache(&mut self) {
        self.set(Counts { page_cache: 0, ..self.counts });
    }

    fn split(&mut self, bytes: usize) -> Self {
        let (mapped, unlimited) = (self.counts.mapped.min(bytes), self.counts.unlimited.min(bytes));
        self.counts.unlimited -= unlimited;
        self.counts.charged -= bytes;
        self.counts.mapped -= mapped;
        Self { counts: Counts { charged: bytes, unlimited, mapped, ..Counts::default() }, headroom_left: None }
    }

    fn set(&mut self, counts: Counts) {
        if counts != self.counts {
            account::lock().replace(&mut self.counts, counts);
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.set(Counts::default());
    }
}
