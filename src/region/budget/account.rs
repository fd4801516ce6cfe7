//! The sum of all charges, and the claims that publish it to other processes.

use crate::base::sync::Unpoisoned;
use crate::os::claims::{Claims, Publisher};
use crate::os::headroom::{Headroom, Scope};
use std::sync::{Mutex, MutexGuard};

/// Bytes of one charge, or of all of them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    pub charged: usize,
    /// Of that, pageable memory that the limit does not count.
    pub unlimited: usize,
    /// Admitted but not yet faulted in, so the kernel's counters do not show it.
    pub arriving: usize,
    /// Mapped memory, for which the kernel charges no cgroup.
    pub mapped: usize,
    /// Page cache that is pinned, which the kernel still counts as reclaimable.
    pub page_cache: usize,
}

impl Counts {
    /// Returns the bytes that count against the limit.
    pub fn limited(&self) -> usize {
        self.charged - self.unlimited
    }
}

pub struct Account {
    counts: Counts,
    /// A publisher holds a descriptor, so a scope has one only while there is something to claim.
    scopes: Vec<(Scope, Option<Publisher>)>,
}

static ACCOUNT: Mutex<Account> = Mutex::new(Account {
    counts: Counts { charged: 0, unlimited: 0, arriving: 0, mapped: 0, page_cache: 0 },
    scopes: Vec::new(),
});

pub fn lock() -> MutexGuard<'static, Account> {
    ACCOUNT.lock().unpoisoned()
}

pub fn counts() -> Counts {
    lock().counts
}

impl Account {
    pub fn counts(&self) -> Counts {
        self.counts
    }

    /// Changes `part`, the counts of one charge, to `new`, and updates the sum and the claims.
    pub fn replace(&mut self, part: &mut Counts, new: Counts) {
        let (sum, old) = (self.counts, std::mem::replace(part, new));
        self.counts = Counts {
            charged: sum.charged - old.charged + new.charged,
            unlimited: sum.unlimited - old.unlimited + new.unlimited,
            arriving: sum.arriving - old.arriving + new.arriving,
            mapped: sum.mapped - old.mapped + new.mapped,
            page_cache: sum.page_cache - old.page_cache + new.page_cache,
        };
        self.update_claims(false);
    }

    /// Adds the scopes of `measured` to those in which claims are published.
    pub fn add_scopes(&mut self, measured: &[Headroom]) {
        for Headroom { scope, .. } in measured {
            if !self.scopes.iter().any(|(known, _)| known == scope) {
                self.scopes.push((scope.clone(), None));
            }
        }
    }

    /// Publishes the arriving bytes from now until none are left. Mapped memory is always published.
    pub fn publish_arriving(&mut self) {
        self.update_claims(true);
    }

    fn update_claims(&mut self, publish_arriving: bool) {
        let Counts { arriving, mapped, .. } = self.counts;
        for (scope, publisher) in &mut self.scopes {
            let claims = Claims { arriving, mapped: if scope.misses_mapped() { mapped } else { 0 } };
            if claims == Claims::default() {
                *publisher = None;
            } else if publisher.is_none() && (publish_arriving || claims.mapped > 0) {
                *publisher = Publisher::open(&scope.claims_file());
            }
            if let Some(publisher) = publisher {
                publisher.set(claims);
            }
        }
    }
}
