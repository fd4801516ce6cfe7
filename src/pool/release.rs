//! Takes back a block that this thread's cache did not take.

#![forbid(unsafe_code)]

use super::collect::collect_if_due;
use super::instance::Pool;
use super::shrink::shrink;
use crate::block::Block;
use crate::fence::Uses;

/// Returns `block` to `pool`, which it came from. It is reused once `uses` have ended.
pub fn release(pool: &Pool, block: Block, uses: Uses) {
    let mut state = pool.lock();
    state.enable_cache(&pool.shared);
    state.put(&pool.shared, block, uses);
    collect_if_due(pool, &mut state);
    state.serve_waiters(&pool.shared);
    shrink(pool, &mut state);
    pool.wake_spare_thread(&mut state);
}
