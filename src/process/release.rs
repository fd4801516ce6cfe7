//! Releases any block by its address: `pinned_free`, `pinned_free_after`, `pinned_free_many_after` and `pinned_free_sync`.

use super::{dedicated, default_pools, pressure};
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
    // Loads wait for the compare-and-swap that takes the block back, so the likely cache is looked up before it.
    let likely = pool.or(default_pools::shared_plain_pool());
    let cache = likely.and_then(|pool| Some((Owner::new(pool), pool.local_cache()?)));
    let block = block::take_back_unused(address, |owner| accepts(pool, owner)).ok_or(Unfinished::Untouched)?;
    if let Some((owner, cache)) = cache
        && block.owner() == owner
    {
        return cache.release(block).map_err(Unfinished::Taken);
    }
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
    if let After::Stream(Some(stream)) = after
        && let Some(block) = block::take_back_unused(address, |owner| accepts(pool, owner))
    {
        return release_on_stream(block, stream);
    }
    release_with_uses(address, pool, after)
}

/// Releases a block that has no recorded uses. It waits in this thread's cache, if there is room.
#[inline(always)]
fn release_on_stream(block: Block, stream: Stream) -> Result<()> {
    // SAFETY: the pool is used only until its cache has the block.
    let pool = unsafe { pool_of(&block) };
    if let Some(pool) = pool {
        pool::collect_before_release(pool, block.len(), false);
    }
    let mut uncached = Some(block);
    let fence = Fence::record_and_offer(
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
    match uncached {
        None => Ok(()),
        Some(block) => return_behind_fence(block, Uses::default(), fence, false),
    }
}

/// Releases each block as [`After::Stream`] does, with one event for all. Returns the first failure.
pub fn release_many(addresses: impl IntoIterator<Item = usize>, stream: Option<Stream>) -> Result<()> {
    let (mut batch, mut outcome) = (Batch { stream, fence: None, owner: Owner::DEDICATED }, Ok(()));
    for (index, address) in addresses.into_iter().enumerate().filter(|&(_, address)| address != 0) {
        if let Err(error) = batch.release(address)
            && outcome.is_ok()
        {
            outcome = Err(error.during(format_args!("ptrs[{index}]")));
        }
    }
    outcome
}

/// Blocks that are released behind one fence.
struct Batch {
    /// It is taken when the first valid block needs the fence.
    stream: Option<Stream>,
    fence: Option<Fence>,
    /// The pool that was last asked to collect.
    owner: Owner,
}

impl Batch {
    #[inline(always)]
    fn release(&mut self, address: usize) -> Result<()> {
        let (mut block, uses) = block::take_back(address, |_| true).ok_or_else(|| release_error(address, None))?;
        // SAFETY: the pool is used only until its cache has the block.
        let pool = unsafe { pool_of(&block) };
        if let Some(pool) = pool
            && block.owner() != self.owner
        {
            self.owner = block.owner();
            pool::collect_before_release(pool, block.len(), true);
        }
        if let Some(stream) = self.stream.take() {
            self.fence = Fence::record(stream);
        }
        if uses.is_empty()
            && let (Some(pool), Some(Fence::Stream(timeline, event))) = (pool, &self.fence)
        {
            let Err(uncached) = pool.release_cached_after(block, timeline, *event) else { return Ok(()) };
            block = uncached;
        }
        return_behind_fence(block, uses, self.fence.clone(), false)
    }
}

fn release_with_uses(address: usize, pool: Option<&Pool>, after: After) -> Result<()> {
    let Some((block, mut uses)) = block::take_back(address, |owner| accepts(pool, owner)) else {
        return if address == 0 { Ok(()) } else { Err(release_error(address, pool)) };
    };
    match after {
        After::Nothing => return_behind_fence(block, uses, None, true),
        After::Stream(stream) => return_behind_fence(block, uses, stream.and_then(Fence::record), false),
        After::Everything => {
            let drained = fence::drain().map(|()| uses.keep_graphs());
            return_behind_fence(block, uses, drained.err().map(Fence::lost), true)?;
            pressure::give_back_surplus(true);
            Ok(())
        }
    }
}

/// Why no block could be released at `address`.
#[cold]
pub fn release_error(address: usize, pool: Option<&Pool>) -> Error {
    block::release_error(address, |owner| pool.filter(|pool| !pool.owns(owner)))
}

/// Returns a block to its owner with one more use. Fails if that use could not be recorded.
#[inline(never)]
fn return_behind_fence(block: Block, mut uses: Uses, fence: Option<Fence>, may_wait: bool) -> Result<()> {
    let (address, failure) = (block.base(), fence.as_ref().and_then(Fence::record_error));
    if let Some(fence) = fence {
        uses.add(fence);
    }
    return_to_owner(block, uses, may_wait);
    match failure {
        Some(error) => Err(error.during(format_args!("the block at {address:#x} is released, but quarantined"))),
        None => Ok(()),
    }
}

/// `may_wait` lets a dedicated region go back to the system at once.
#[inline(never)]
fn return_to_owner(mut block: Block, uses: Uses, may_wait: bool) {
    // SAFETY: the pool is used only until its cache has the block, or `to_arc` has taken a reference.
    let Some(pool) = (unsafe { pool_of(&block) }) else {
        if dedicated::release(block, uses, may_wait) {
            pressure::give_back_surplus(true);
        }
        return;
    };
    if uses.is_empty() {
        let cached = if block.class().is_some() { pool.release_cached(block) } else { pool.release_cached_long(block) };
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
