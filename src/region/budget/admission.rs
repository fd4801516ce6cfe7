//! Decides from a measurement of the headroom whether a request fits.

use super::account::Counts;
use crate::base::error::{Error, error};
use crate::base::options;
use crate::base::units::{Bytes, MIB};
use crate::os::footprint::Footprint;
use crate::os::headroom::Headroom;
use std::fmt::Display;

/// Left free for page tables, the driver's own records and the rest of the program.
pub const MARGIN: usize = 16 * MIB;

pub enum Verdict {
    /// The request fits, and leaves this much in the tightest scope.
    Fits(usize),
    /// Only other requests' claims are in its way. They may be withdrawn or counted twice, so a retry may succeed.
    Contended(Error),
    Refused(Error),
}

/// Returns false if `PINNED_HEADROOM=0` is set.
pub fn checks_headroom() -> bool {
    !options::get().is_ok_and(|options| options.ignore_headroom)
}

/// Returns what the kernel could supply, given that it cannot reclaim `pinned_page_cache`.
pub fn reclaimable(headroom: &Headroom, pinned_page_cache: usize) -> usize {
    // A cgroup is not charged for page cache that another one brought in.
    headroom.free.saturating_sub(pinned_page_cache.min(headroom.page_cache))
}

/// Returns what would be spare if no request were under way.
fn before_claims(headroom: &Headroom, own: &Counts) -> usize {
    let mapped = if headroom.scope.misses_mapped() { own.mapped.saturating_add(headroom.others.mapped) } else { 0 };
    reclaimable(headroom, own.page_cache).saturating_sub(mapped).saturating_sub(MARGIN)
}

/// Returns what is spare once all requests that are under way have their pages.
pub fn after_claims(headroom: &Headroom, own: &Counts) -> usize {
    before_claims(headroom, own).saturating_sub(own.arriving).saturating_sub(headroom.others.arriving)
}

/// Checks `request` against every scope. `own` holds the process's counts without this request.
pub fn decide(measured: &[Headroom], own: &Counts, request: &Footprint) -> Verdict {
    let (mut left, mut contended) = (usize::MAX, None);
    for headroom in measured {
        // Pinning cached pages allocates nothing, but takes them out of what is reclaimable.
        let page_cache = reclaimable(headroom, own.page_cache) - reclaimable(headroom, own.page_cache + request.cached);
        let (needed, spare) = (request.new_bytes() + page_cache, after_claims(headroom, own));
        let unclaimed = before_claims(headroom, own);
        if needed > unclaimed {
            return Verdict::Refused(refusal(needed, &headroom.scope, spare));
        } else if needed > spare {
            let claimed = format!("other requests are pinning {}", Bytes(unclaimed - spare));
            contended = Some(refusal(needed, &headroom.scope, spare).during(claimed));
        } else {
            left = left.min(spare - needed);
        }
    }
    match contended {
        Some(error) => Verdict::Contended(error),
        None => Verdict::Fits(left),
    }
}

/// Returns the error for a request that `scope` cannot supply.
pub fn refusal(needed: usize, scope: impl Display, spare: usize) -> Error {
    let (needed, spare) = (Bytes(needed), Bytes(spare));
    error!(
        OutOfMemory,
        "{needed} is needed, and {scope} has only {spare} to spare (PINNED_HEADROOM=0 skips this check)"
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::os::claims::Claims;
    use crate::os::headroom::Scope;

    fn with_100_spare(scope: Scope) -> Headroom {
        Headroom { scope, free: MARGIN + 100, page_cache: 30, others: Claims::default() }
    }

    fn cgroup() -> Headroom {
        with_100_spare(Scope::Cgroup("/job".into()))
    }

    #[test]
    fn mapped_memory_counts_only_against_cgroups() {
        let (own, others) = (Counts { mapped: 10, ..Counts::default() }, Claims { arriving: 0, mapped: 5 });
        assert_eq!(after_claims(&Headroom { others, ..cgroup() }, &own), 85);
        assert_eq!(after_claims(&with_100_spare(Scope::Machine), &own), 100);
        assert_eq!(after_claims(&with_100_spare(Scope::Nodes(vec![1])), &own), 100);
    }

    #[test]
    fn pinned_page_cache_counts_up_to_what_the_scope_has() {
        let pinned = |page_cache| Counts { page_cache, ..Counts::default() };
        assert_eq!(after_claims(&cgroup(), &pinned(20)), 80);
        assert_eq!(after_claims(&cgroup(), &pinned(500)), 70);
        let request = Footprint { file: 500, cached: 500, ..Footprint::default() };
        assert!(matches!(decide(&[cgroup()], &pinned(20), &request), Verdict::Fits(70)));
    }

    #[test]
    fn a_request_is_contended_only_if_it_would_fit_without_the_claims() {
        let claimed = Headroom { others: Claims { arriving: 40, mapped: 0 }, ..cgroup() };
        let (measured, own) = ([with_100_spare(Scope::Machine), claimed], Counts { arriving: 10, ..Counts::default() });
        let verdict = |private| decide(&measured, &own, &Footprint { private, ..Footprint::default() });
        assert!(matches!(verdict(50), Verdict::Fits(0)));
        assert!(matches!((verdict(51), verdict(100)), (Verdict::Contended(_), Verdict::Contended(_))));
        assert!(matches!(verdict(101), Verdict::Refused(_)));
    }
}
