//! What a pool needs from the layer above it, which knows all the pools.

#![forbid(unsafe_code)]

use crate::base::error::Error;

/// Identifies a pool. A later pool has a higher one.
pub type PoolId = u64;

/// What a pool needs later calls to do for it. Pools report it, so that no call has to visit all of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Upkeep {
    None,
    /// It has a surplus, whose release waits for running kernels. That is left to the next call that waits anyway.
    Surplus,
    /// It has retired memory to collect and give back. A destroyed pool gets no call of its own that would do so.
    Retired,
    /// It is destroyed and holds nothing, so it can be dropped.
    Finished,
}

/// No lock is held during these calls, except where one says so.
pub trait ProcessHooks: Sync {
    /// Is called under the pool's lock, when its upkeep changes.
    fn set_upkeep(&self, pool: PoolId, upkeep: Upkeep);

    /// Gives back what pools are not meant to keep. Without `may_wait`, only what needs no wait for the GPU.
    fn give_back_surplus(&self, may_wait: bool);

    /// Gives back all idle memory that needs no wait, unless `needed` bytes would not fit even then.
    fn give_back_all_idle(&self, needed: usize);

    /// Gives back the idle regions whose release waits, if that could make room for `needed` bytes. Returns whether
    /// this thread or another gave any back.
    fn unpin_idle(&self, needed: usize) -> bool;

    /// Adds to an out-of-memory error what a trim would free.
    fn advise_trim(&self, error: Error) -> Error;
}
