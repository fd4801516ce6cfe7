//! Releases any block by its address: `pinned_free`, `pinned_free_after` and `pinned_free_sync`.

use super::{dedicated, pressure};
use crate::base::error::{Error, Result};
use crate::block::{self, Block, Owner};
use crate::driver::Stream;
use crate::fence::{self, Fence, Uses};
use crate::pool::{self, Pool};

/// What a block's reuse waits for, besides its recorded uses.
#[derive(Clone, Copy)]
pub enum After {
    Nothing,
    /// What is queued on this stream. Without a GPU there is no stream, and nothing is queued.
    Stream(Option<Stream>),
    /// All the work of every GPU, for which the caller waits.
    Everything,
}

/// What is left of a release that this thread's cache could not complete.
#[must_use]
pub enum Unfinished {
    Untouched,
    Taken(Block),
}

/// The warm path of `release(address, pool, After::Nothing)`. It takes no lock, and cannot log.
#[inline(always)]
pub fn release_cached(address: usize, pool: Option<&Pool>) -> Result<(), Unfinished> {
    let block = block::take_back_unused(address, |owner| accepts(pool, owner)).ok_or(Unfinished::Untouched)?;
    // SAFETY: the pool is used only until its cache has the block.
    match unsafe { pool_of(&block) } {
        Some(pool) => pool.release_cached(block).map_err(Unfinished::Taken),
        None => Err(Unfinished::Taken(block)),
    }
}

impl Unfinished {
    /// Takes the arguments that [`release_cached`] had.
    pub fn finish(self, address: usize, pool: Option<&Pool>) -> Result<()> {
        match self {
            Self::Untouched => return release(address, pool, After::Nothing),
            Self::Taken(block) => return_to_owner(block, Uses::default(), true),
        }
        Ok(())
    }
}

/// Releases the block at `address`, which must be from `pool` if one is given. A valid block is always consumed: if
/// `after` fails, it goes into quarantine.
#[inline(always)]
pub fn release(address: usize, pool: Option<&Pool>, after: After) -> Result<()> {
    let Some((block, mut uses)) = block::take_back(address, |owner| accepts(pool, owner)) else {
        return if address == 0 { Ok(()) } else { Err(release_error(address, pool)) };
    };
    let (block, fence) = match after {
        After::Nothing | After::Stream(None) => (block, None),
        After::Stream(Some(stream)) => match record_and_cache(block, &uses, stream) {
            Ok(()) => return Ok(()),
            Err(uncached) => uncached,
        },
        After::Everything => match fence::drain() {
            Ok(()) => {
                uses.keep_graphs();
                (block, None)
            }
            Err(error) => (block, Some(Fence::lost(error))),
        },
    };
    let failure = fence.as_ref().and_then(Fence::record_error);
    if let Some(fence) = fence {
        uses.add(fence);
    }
    return_to_owner(block, uses, !matches!(after, After::Stream(_)));
    if let Some(error) = failure {
        return Err(error.during(format_args!("the block at {address:#x} is released, but quarantined")));
    }
    if matches!(after, After::Everything) {
        pressure::free_surplus(true);
    }
    Ok(())
}

/// Why no block could be released at `address`.
#[cold]
pub fn release_error(address: usize, pool: Option<&Pool>) -> Error {
    block::release_error(address, |owner| pool.filter(|pool| !pool.owns(owner)))
}

/// Records an event on `stream`. A block with no other uses waits for it in this thread's cache, if there is room.
/// Any other is returned with its fence.
#[inline(always)]
fn record_and_cache(block: Block, uses: &Uses, stream: Stream) -> Result<(), (Block, Option<Fence>)> {
    // SAFETY: the pool is used only until its cache has the block.
    let pool = unsafe { pool_of(&block) }.filter(|_| uses.is_empty());
    let mut uncached = Some(block);
    let fence = Fence::record_unless(
        stream,
        #[inline(always)]
        |timeline, event| {
            if let Some(pool) = pool
                && let Some(block) = uncached.take()
            {
                uncached = pool.release_cached_after(block, timeline, event).err();
            }
            uncached.is_none()
        },
    );
    uncached.map_or(Ok(()), |block| Err((block, fence)))
}

/// `may_wait` lets a dedicated region go back to the system at once.
#[inline(never)]
fn return_to_owner(mut block: Block, uses: Uses, may_wait: bool) {
    // SAFETY: the pool is used only until its cache has the block, or it is counted.
    let Some(pool) = (unsafe { pool_of(&block) }) else {
        if dedicated::release(block, uses, may_wait) {
            pressure::free_surplus(true);
        }
        return;
    };
    if uses.is_empty() {
        let cached = if block.is_cacheable() { pool.release_cached(block) } else { pool.release_cached_long(block) };
        let Err(uncached) = cached else { return };
        block = uncached;
    }
    pool::release(&pool.to_arc(), block, uses);
}

#[inline(always)]
fn accepts(pool: Option<&Pool>, owner: Owner) -> bool {
    pool.is_none_or(|pool| pool.owns(owner))
}

/// The block's pool, or `None` if it has a dedicated region.
///
/// # Safety
/// The result is used only while `block` is carved: while the caller holds it, or is still inside the thread cache that
/// took it. The list of pools keeps a pool alive for as long as it has a carved block.
#[inline(always)]
unsafe fn pool_of<'a>(block: &Block) -> Option<&'a Pool> {
    // SAFETY: an owner is null or the address of a pool, which is alive as the caller has promised.
    unsafe { block.owner().as_ptr::<Pool>().as_ref() }
}
