//! Back-pressure: waiting at a pool's limit.

use super::block::Idle;
use super::central::Locked;
use super::config::Fit;
use super::grow::Order;
use super::line::Place;
use crate::error::{Error, Kind, Result, error};
use crate::fence::Deadline;
use crate::units::Bytes;
use std::time::Duration;

/// Trading idle pieces for room takes milliseconds. A waiter first gives the GPU this long to hand blocks back.
const PATIENCE: Duration = Duration::from_millis(5);

impl Locked<'_> {
    pub fn obtain_in_turn(&mut self, fit: &Fit, timeout: Duration) -> Result<Idle> {
        // Without `max_bytes`, slots and oversize blocks take nothing from each other.
        let apart = fit.oversize && self.pool.config.max_bytes.is_none();
        if timeout.is_zero() {
            return self.attempt(fit, None, apart, false);
        }
        let first = self.attempt(fit, None, apart, true);
        if !first.as_ref().is_err_and(|error| self.may_pass(error, fit)) {
            return first;
        }
        let (place, deadline) = (self.line.join(apart), Deadline::after(timeout));
        let outcome = self.wait_in_line(fit, &place, apart, deadline);
        self.line.leave(&place);
        outcome
    }

    fn attempt(&mut self, fit: &Fit, place: Option<&Place>, apart: bool, patient: bool) -> Result<Idle> {
        self.check_open()?;
        match self.line.ahead_of(place, apart) {
            0 => self.obtain(fit, patient),
            _ if self.could_never_hold(fit) => Err(self.exhausted(fit)),
            ahead => {
                Err(error!(Exhausted, "it is at its limit, and {ahead} earlier requests are waiting; pass a timeout"))
            }
        }
    }

    fn wait_in_line(&mut self, fit: &Fit, place: &Place, apart: bool, deadline: Deadline) -> Result<Idle> {
        let mut counted = false;
        loop {
            let patient = deadline.waited() < PATIENCE.min(deadline.allowed);
            let error = match self.attempt(fit, Some(place), apart, patient) {
                Err(error) if self.may_pass(&error, fit) => error,
                outcome => return outcome,
            };
            let first = self.line.ahead_of(Some(place), apart) == 0;
            if first && !patient && self.is_hopeless(fit) {
                return Err(error.advise("no release could end a wait"));
            }
            let Some(left) = deadline.left() else {
                if patient {
                    continue;
                }
                return Err(error.with_kind(Kind::Timeout).during(format_args!("after {:?}", deadline.allowed)));
            };
            self.tally.waits += u64::from(!std::mem::replace(&mut counted, true));
            // Nothing rings when the GPU moves on, or when another pool leaves room in the budget.
            let unheralded = first && (patient || !self.pending.is_empty() || error.kind() == Kind::OutOfMemory);
            self.sleep(&place.bell, deadline.nap().filter(|_| unheralded).unwrap_or(left));
        }
    }

    /// Whether `error` is one that releases to this pool can end.
    fn may_pass(&self, error: &Error, fit: &Fit) -> bool {
        let over_budget = error.kind() == Kind::OutOfMemory && error.cuda_code() == 0;
        error.kind() == Kind::Exhausted || (over_budget && self.pool.held.level() >= fit.len)
    }

    /// Whether the request would fail even if every block that can come back did.
    fn is_hopeless(&self, fit: &Fit) -> bool {
        let quarantined = self.waiting().quarantined;
        let (mut returnable, mut fixed, mut largest_fixed) = (0, 0, 0);
        for region in self.stocks.iter().flat_map(|stock| stock.regions()) {
            let len = region.range().len();
            *(if region.release_waits() { &mut fixed } else { &mut returnable }) += len;
            largest_fixed = largest_fixed.max(if region.release_waits() { len } else { 0 });
        }
        let being_trimmed = returnable + fixed < self.pool.held.level();
        let could_grow = self.cost(Order::Block(*fit)) <= (self.room() + returnable).saturating_sub(quarantined);
        !being_trimmed && (self.carved.bytes == quarantined || !(could_grow || largest_fixed >= fit.len))
    }

    /// Why a request fails at the limit.
    pub fn exhausted(&self, fit: &Fit) -> Error {
        if self.could_never_hold(fit) {
            let granule = Bytes(self.source.granule);
            return error!(
                TooLarge,
                "mapped memory comes in units of {granule}, and max_bytes leaves too few; raise it"
            );
        }
        let (config, waiting) = (&self.pool.config, self.waiting());
        let part = |bytes, what| if bytes == 0 { String::new() } else { format!(", {} {what}", Bytes(bytes)) };
        let parts = part(waiting.pending, "waiting on the GPU") + &part(waiting.quarantined, "in quarantine");
        if let Some(slots) = config.slots.filter(|slots| !fit.oversize && self.carved.slots >= slots.max) {
            return error!(Exhausted, "all {} slots are taken{parts}; pass a timeout or raise max_blocks", slots.max);
        }
        let trim = match self.idle_region_bytes(true) {
            0 => String::new(),
            bytes => format!(", trim the pool to free {},", Bytes(bytes)),
        };
        error!(
            Exhausted,
            "{} of {} is held, {} of it in use{parts}, and the largest free block is {}; pass a timeout{trim} or raise \
             max_bytes",
            Bytes(self.pool.held.level()),
            Bytes(config.limit()),
            Bytes(self.carved.bytes - waiting.pending - waiting.quarantined),
            Bytes(self.main().heap().largest_free())
        )
    }
}
