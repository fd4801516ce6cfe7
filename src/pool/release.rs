//! Taking a block back.

use super::Pool;
use super::block::{self, Idle};
use super::central::Locked;
use crate::error::Result;
use std::sync::Arc;

/// Releases the block at `address`, which must be from `pool` if one is given.
#[inline]
pub fn release(address: usize, pool: Option<&Pool>) -> Result<()> {
    let Some(idle) = block::take_back(address, pool) else {
        return if address == 0 { Ok(()) } else { Err(block::refusal(address, pool)) };
    };
    // SAFETY: a pool lives while it has a carved block, and this one is in our hands.
    let ticket = unsafe { (*idle.pool()).ticket };
    let mut kept = Some(idle);
    ticket.with_front(|front| kept = kept.take().and_then(|idle| front.release(idle).err()));
    if let Some(idle) = kept {
        release_centrally(idle);
    }
    Ok(())
}

/// The block's pool, held so that it outlasts the return of its last block.
fn pool_of(idle: &Idle) -> Arc<Pool> {
    // SAFETY: a pool lives while it has a carved block, and the caller has this one.
    unsafe { &*idle.pool() }.this.upgrade().expect("the list of pools holds it")
}

#[inline(never)]
fn release_centrally(idle: Idle) {
    let owner = pool_of(&idle);
    let mut pool = owner.lock();
    pool.open_front();
    pool.put(idle);
    pool.shrink();
    if owner.config.dedicated {
        pool.give_back(usize::MAX, true).logged();
    }
}

impl Locked<'_> {
    fn put(&mut self, idle: Idle) {
        let (pool, central) = (self.pool, &mut **self);
        let mut kept = Some(idle);
        pool.ticket.with_front(|front| {
            let Some(idle) = kept.take_if(|idle| front.admits(idle)) else { return };
            if !front.shelf.has_room(idle.len) {
                front.shelf.spill(idle.len, |spilled| central.shelve(spilled));
            }
            kept = front.release(idle).err();
        });
        if let Some(idle) = kept {
            pool.in_use.lower(idle.len);
            central.tally.retire(idle.requested());
            central.dissolve(idle);
        }
    }
}
