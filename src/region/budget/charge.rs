//! Admits a request, and counts its bytes for as long as they are held.

use super::account::{self, Counts};
use super::backoff::Backoff;
use super::limit::{self, Limit};
use super::spare::{self, MARGIN, Verdict};
use crate::base::error::Result;
use crate::os::footprint::Footprint;
use crate::os::headroom;

/// A request of up to this size is measured only once, unless little is left after it.
pub const SMALL: usize = MARGIN / 4;
const PLENTY: usize = 64 * SMALL;

/// Bytes counted against the budget until drop.
pub struct Charge {
    counts: Counts,
    /// Whether it was admitted into the headroom.
    takes_headroom: bool,
}

impl Charge {
    /// Counts `bytes`, of which `new` are not in memory yet.
    pub fn new(bytes: usize, new: usize) -> Result<Self> {
        Self::with_footprint(bytes, Footprint { private: new, ..Footprint::default() })
    }

    /// Counts new memory that needs only headroom, and that the limit does not count.
    pub fn unlimited(bytes: usize) -> Result<Self> {
        let counts = Counts { charged: bytes, unlimited: bytes, ..Counts::default() };
        Self::of(counts, None, Footprint { private: bytes, ..Footprint::default() })
    }

    pub fn with_footprint(bytes: usize, footprint: Footprint) -> Result<Self> {
        Self::of(Counts { charged: bytes, ..Counts::default() }, limit::get()?, footprint)
    }

    fn of(counts: Counts, limit: Option<Limit>, footprint: Footprint) -> Result<Self> {
        let takes_headroom = !footprint.is_empty() && spare::checks_headroom();
        let mut charge = Self { counts: Counts::default(), takes_headroom };
        {
            let mut account = account::lock();
            if let Some(limit) = limit {
                limit.check(account.counts().limited(), counts.charged)?;
            }
            account.replace(&mut charge.counts, counts);
        }
        if takes_headroom {
            charge.admit(&footprint)?;
        }
        Ok(charge)
    }

    fn admit(&mut self, footprint: &Footprint) -> Result<()> {
        let mut backoff = Backoff::new();
        loop {
            match self.try_to_claim(footprint) {
                Verdict::Fits(_) => return Ok(()),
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
        let verdict = spare::judge(&measured, &own, footprint);
        let Verdict::Fits(left) = verdict else { return verdict };

        let unclaimed = self.counts;
        let mut account = account::lock();
        let own = account.counts();
        account.join(&measured);
        account
            .replace(&mut self.counts, Counts { arriving: footprint.private, page_cache: footprint.file, ..unclaimed });
        if footprint.new_bytes() + footprint.cached <= SMALL && left >= PLENTY {
            return verdict;
        }
        account.publish_arriving();
        drop(account);

        let verdict = spare::judge(&headroom::measure(), &own, footprint);
        if !matches!(verdict, Verdict::Fits(_)) {
            self.set(unclaimed);
        }
        verdict
    }

    pub(super) fn takes_headroom(&self) -> bool {
        self.takes_headroom
    }

    pub(super) fn arriving(&self) -> usize {
        self.counts.arriving
    }

    /// Notes that `bytes` are now in memory.
    pub fn arrive(&mut self, bytes: usize) {
        self.set(Counts { arriving: self.counts.arriving.saturating_sub(bytes), ..self.counts });
    }

    /// Splits off `bytes` that are now in memory.
    pub fn settle(&mut self, bytes: usize) -> Self {
        if bytes == self.counts.charged {
            self.arrive(usize::MAX);
            return Self { counts: std::mem::take(&mut self.counts), takes_headroom: false };
        }
        self.arrive(bytes);
        self.split(bytes)
    }

    /// Splits off `bytes` that are now mapped memory.
    pub fn settle_mapped(&mut self, bytes: usize) -> Self {
        let Counts { arriving, mapped, .. } = self.counts;
        self.set(Counts { arriving: arriving.saturating_sub(bytes), mapped: mapped + bytes, ..self.counts });
        self.split(bytes)
    }

    /// Notes that its page cache is not pinned by the driver after all.
    pub fn forget_page_cache(&mut self) {
        self.set(Counts { page_cache: 0, ..self.counts });
    }

    fn split(&mut self, bytes: usize) -> Self {
        let (mapped, unlimited) = (self.counts.mapped.min(bytes), self.counts.unlimited.min(bytes));
        self.counts.unlimited -= unlimited;
        self.counts.charged -= bytes;
        self.counts.mapped -= mapped;
        Self { counts: Counts { charged: bytes, unlimited, mapped, ..Counts::default() }, takes_headroom: false }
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
