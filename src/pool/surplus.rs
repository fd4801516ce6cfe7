//! The pools that hold memory which they are not meant to keep, and could not give back when it was released.
//!
//! Unpinning registered memory waits for running kernels, so a release leaves that to the next call that waits anyway.
//! And a destroyed pool has no later call that would collect its pending blocks. Such pools list themselves here, so
//! that no call has to visit all the others.

#![forbid(unsafe_code)]

use super::Pool;
use crate::base::sync::Unpoisoned;
use std::collections::BTreeMap;
use std::sync::{Mutex, Weak};

/// By address. It is a leaf lock.
static LISTED: Mutex<BTreeMap<usize, Weak<Pool>>> = Mutex::new(BTreeMap::new());

pub(super) fn list(pool: &Pool) {
    LISTED.lock().unpoisoned().insert(pool.this.as_ptr().addr(), pool.this.clone());
}

pub(super) fn unlist(pool: &Pool) {
    LISTED.lock().unpoisoned().remove(&pool.this.as_ptr().addr());
}

/// Gives back every pool's surplus. Without `may_wait`, only what needs no wait for the GPU. No lock is held.
pub fn give_back_surplus(may_wait: bool) {
    let listed: Vec<_> = LISTED.lock().unpoisoned().values().cloned().collect();
    for pool in listed.iter().filter_map(Weak::upgrade) {
        pool.lock().give_back_surplus(may_wait).logged();
    }
}
