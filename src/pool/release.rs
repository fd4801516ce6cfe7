//! Taking a block back.

use super::block::{self, Idle};
use super::central::Locked;
use super::front::Front;
use super::{Pool, give_back_surplus};
use crate::base::error::Result;
use crate::driver::stream::Stream;
use crate::fence::{self, Fence, Uses};
use std::sync::Arc;

/// What is left of a release that this thread's cache could not complete.
#[must_use]
pub enum Unfinished {
    Untouched,
    Taken(Idle),
}

/// What a block's reuse waits for, besides its recorded uses.
#[derive(Clone, Copy)]
pub enum After {
    Nothing,
    /// What is queued on this stream. Without a GPU there is no stream, and nothing is queued.
    Stream(Option<Stream>),
    /// All the work of every GPU, for which the caller waits.
    Everything,
}

/// Releases the block at `address`, which must be from `pool` if one is given, as far as the warm path goes. That takes
/// no lock, and cannot log.
#[inline(always)]
pub fn release_cached(address: usize, pool: Option<&Pool>) -> Result<(), Unfinished> {
    let idle = block::take_back_unused(address, pool).ok_or(Unfinished::Untouched)?;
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
            Self::Untouched => return release(address, pool, After::Nothing),
            Self::Taken(idle) => dispose(idle, Uses::default(), true),
        }
        Ok(())
    }
}

/// Releases the block at `address`. A valid block is always consumed: if `after` fails, it goes into quarantine.
#[inline(always)]
pub fn release(address: usize, pool: Option<&Pool>, after: After) -> Result<()> {
    let Some((idle, mut uses)) = block::take_back(address, pool) else {
        return if address == 0 { Ok(()) } else { Err(block::refusal(address, pool)) };
    };
    // SAFETY: a pool lives while it has a carved block, and this one is in our hands.
    let (ticket, mut kept) = (unsafe { (*idle.pool()).ticket }, Some(idle));
    let fence = match after {
        After::Nothing | After::Stream(None) => None,
        After::Stream(Some(stream)) => Fence::record_unless(
            stream,
            #[inline(always)]
            |timeline, count| {
                uses.is_empty()
                    && ticket.with_front(
                        #[inline(always)]
                        |front| front.park(&mut kept, timeline, count),
                    ) == Some(true)
            },
        ),
        After::Everything => fence::drain().map(|()| uses.keep_graphs()).err().map(Fence::lost),
    };
    let Some(idle) = kept else { return Ok(()) };
    let failure = fence.as_ref().and_then(Fence::refusal);
    fence.into_iter().for_each(|fence| uses.add(fence));
    dispose(idle, uses, !matches!(after, After::Stream(_)));
    if matches!(after, After::Everything) && failure.is_none() {
        give_back_surplus(true);
    }
    failure.map_or(Ok(()), |error| {
        Err(error.during(format_args!("the block at {address:#x} is released, but quarantined")))
    })
}

/// `may_wait` lets a dedicated region go back to the system.
#[inline(never)]
fn dispose(idle: Idle, uses: Uses, may_wait: bool) {
    // SAFETY: a pool lives while it has a carved block, and this one is in our hands.
    let (ticket, mut kept) = (unsafe { (*idle.pool()).ticket }, Some(idle));
    if uses.is_empty() {
        let cache = |front: &mut Front, idle| {
            front.release(idle).or_else(|idle| {
                // SAFETY: as above. No other thread gets the block before this one has left its cache.
                let in_use = unsafe { &(*idle.pool()).in_use };
                front.release_long(idle, in_use)
            })
        };
        ticket.with_front(|front| kept = kept.take().and_then(|idle| cache(front, idle).err()));
    }
    let Some(idle) = kept else { return };
    let owner = pool_of(&idle);
    let mut pool = owner.lock();
    pool.open_front();
    pool.put(idle, uses);
    let give_back_now = may_wait && owner.config.dedicated;
    if give_back_now || pool.is_time_to_collect() {
        pool.collect();
    }
    pool.serve_sleepers();
    pool.shrink();
    if give_back_now {
        let released = pool.give_back(usize::MAX, true);
        drop(pool);
        give_back_surplus(released.waited);
        released.logged();
    }
}

/// The block's pool, held so that it outlasts the return of its last block.
fn pool_of(idle: &Idle) -> Arc<Pool> {
    // SAFETY: a pool lives while it has a carved block, and the caller has this one.
    unsafe { &*idle.pool() }.this.upgrade().expect("the list of pools holds it")
}

impl Locked<'_> {
    fn put(&mut self, idle: Idle, uses: Uses) {
        let (pool, done) = (self.pool, uses.state() == fence::State::Done);
        let mut kept = Some(idle);
        pool.ticket.with_front(|front| {
            let Some(idle) = kept.take_if(|idle| done && front.admits(idle)) else { return };
            if !front.shelf.make_room(idle.len) {
                front.shelf.spill(idle.len, |spilled| self.shelve(spilled));
                front.shelf.make_room(idle.len);
            }
            kept = front.release(idle).err();
        });
        if let Some(idle) = kept {
            pool.in_use.lower(idle.len);
            self.tally.count_released(idle.requested());
            if done { self.reclaim(idle) } else { self.park(idle, uses) }
        }
    }
}
