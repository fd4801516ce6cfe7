//! Tells each pool in which a thread has a cache when that thread ends.

#![forbid(unsafe_code)]

use crate::os::{fork, thread::ExitHook};
use std::cell::RefCell;
use std::mem::ManuallyDrop;
use std::sync::Weak;

pub trait CacheOwner: Send + Sync {
    /// Is called on a thread that is ending, with no lock held.
    fn thread_is_ending(&self);
}

static HOOK: ExitHook = ExitHook::new(tell_owners);

thread_local! {
    // It has no destructor, so it still works in the other destructors of an ending thread.
    static OWNERS: ManuallyDrop<RefCell<Vec<Weak<dyn CacheOwner>>>> =
        const { ManuallyDrop::new(RefCell::new(Vec::new())) };
}

/// Asks that `owner` be told when this thread ends. Returns false if that is not possible.
pub fn subscribe(owner: &Weak<dyn CacheOwner>) -> bool {
    if !HOOK.arm() {
        return false;
    }
    OWNERS.with(|owners| {
        let mut owners = owners.borrow_mut();
        // Pruning only when the list is full, and leaving it half empty, keeps the cost of each call constant.
        if owners.len() == owners.capacity() {
            owners.retain(|owner| owner.strong_count() > 0);
            let len = owners.len();
            owners.reserve(len);
        }
        owners.push(owner.clone());
    });
    true
}

extern "C" fn tell_owners(_: *mut std::ffi::c_void) {
    let owners = OWNERS.with(|owners| owners.take());
    // In a forked child, any lock may be held for good.
    if fork::is_child() {
        return std::mem::forget(owners);
    }
    for owner in owners.iter().filter_map(Weak::upgrade) {
        owner.thread_is_ending();
    }
}
