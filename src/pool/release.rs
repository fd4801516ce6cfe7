//! Taking a block back.

use super::Pool;
use super::block::{self, Idle};
use super::central::Locked;
use crate::error::Result;
use std::sync::Arc;

/// What is left of a release that this thread's cache could not complete.
#[must_use]
pub enum Unfinished {
    Refused,
    Taken(Idle),
}

/// Releases the block at `address`, which must be from `pool` if one is given, as far as the warm path goes. That takes
/// no lock, and cannot log.
#[inline(always)]
pub fn release_cached(address: usize, pool: Option<&Pool>) -> Result<(), Unfinished> {
    let idle = block::take_back(address, pool).ok_or(Unfinished::Refused)?;
    // SAFETY: a pool lives while it has a carved block, and this one is in our hands.
    let entrance = unsafe { (*idle.pool()).shortcuts.get() };
    let mut kept = Some(idle);
    if let Some(entrance) = entrance {
        // SAFETY: the entrance is this thread's, which is not in its cache now. Its seat keeps it alive.
        unsafe {
            (*entrance).with(
                #[inline(always)]
                |front| kept = kept.take().and_then(|idle| front.release(idle).err()),
            )
        };
    }
    kept.map_or(Ok(()), |idle| Err(Unfinished::Taken(idle)))
}

impl Unfinished {
    /// Takes the arguments that [`release_cached`] had.
    pub fn finish(self, address: usize, pool: Option<&Pool>) -> Result<()> {
        match self {
            Self::Taken(idle) => release_centrally(idle),
            Self::Refused if address == 0 => {}
            Self::Refused => return Err(block::refusal(address, pool)),
        }
        Ok(())
    }
}

/// The block's pool, held so that it outlasts the return of its last block.
fn pool_of(idle: &Idle) -> Arc<Pool> {
    // SAFETY: a pool lives while it has a carved block, and the caller has this one.
    unsafe { &*idle.pool() }.this.upgrade().expect("the list of pools holds it")
}

fn release_centrally(idle: Idle) {
    // SAFETY: a pool lives while it has a carved block, and this one is in our hands.
    let (ticket, mut kept) = (unsafe { (*idle.pool()).ticket }, Some(idle));
    ticket.with_front(|front| kept = kept.take().and_then(|idle| front.release(idle).err()));
    let Some(idle) = kept else { return };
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
            if !front.shelf.make_room(idle.len) {
                front.shelf.spill(idle.len, |spilled| central.shelve(spilled));
                front.shelf.make_room(idle.len);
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
