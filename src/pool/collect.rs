//! Brings back the blocks that the GPU has finished with.

#![forbid(unsafe_code)]

use super::instance::{Guard, Pool};

/// For [`collect`]: every stream, graph and quarantined block.
pub const ALL: usize = usize::MAX;
/// How many streams a call polls when it has no need of memory itself. It goes on only while that finds finished
/// blocks. Together they keep up with a new stream at every call.
const ROUTINE_POLLS: [usize; 3] = [2, 8, 32];
/// A thread polls the blocks in its own cache once this many are pending, so that one query answers for all of them.
const BATCH: usize = 64;
/// The same before the release of a single block. No miss prompts that poll, so it has to come before the bins run dry.
const EARLY_BATCH: usize = 16;

/// Polls up to `streams` streams with the lock released, and reclaims the blocks whose uses have ended.
pub fn collect(pool: &Pool, state: &mut Guard, streams: usize) {
    let mut next = Some(state.pending.start_poll(streams));
    // A block that was used on several streams moves on from each to the next.
    while let Some(poll) = next {
        if !poll.is_empty() {
            state.unlocked(|| poll.run());
        }
        next = state.finish_poll(&pool.shared, poll);
    }
}

/// Polls a few streams now and then.
#[inline]
pub fn collect_if_due(pool: &Pool, state: &mut Guard) {
    if state.is_poll_due() {
        for streams in ROUTINE_POLLS {
            let carved = state.arenas.carved().blocks;
            collect(pool, state, streams);
            if state.arenas.carved().blocks >= carved || state.pending.is_empty() {
                break;
            }
        }
    }
}

/// After a miss for `len` bytes, polls the blocks that are pending in this thread's cache if that is due. No lock is
/// held. Returns whether it polled.
#[inline]
pub fn collect_local(pool: &Pool, len: usize) -> bool {
    poll_local(pool, len, BATCH)
}

/// Before a release of `len` bytes on a stream, does the same in a pool with `spare_bytes`. A release has to call the
/// driver anyway, and the pool's acquires then need not.
#[inline(always)]
pub fn collect_before_release(pool: &Pool, len: usize, is_one_of_many: bool) {
    if pool.config().spare_bytes > 0 {
        poll_local(pool, len, if is_one_of_many { BATCH } else { EARLY_BATCH });
    }
}

fn poll_local(pool: &Pool, len: usize, batch: usize) -> bool {
    let caches = &pool.shared.caches;
    let Some(Some(poll)) = caches.with_local(|cache| cache.start_poll(len, batch)) else { return false };
    poll.run();
    if caches.with_local(|cache| cache.finish_poll(poll)) == Some(true) {
        let mut state = pool.lock();
        caches.with_local(|cache| cache.evict_unbinned(|block| state.arenas.coalesce(block)));
        state.notify_waiters();
    }
    true
}
