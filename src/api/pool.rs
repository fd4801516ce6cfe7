//! A pool's handle, and its builder.

#![forbid(unsafe_code)]

use super::acquire::Acquire;
use super::block::Block;
use super::entry::call;
use super::memory::{Allocate, Memory, Source};
use super::raw::pinned_pool;
use super::shared_pool::SharedPool;
use crate::base::error::Result;
use crate::base::stats::Stats;
use crate::pool::{self, Config, Keep, Request, SlotOptions};
use crate::process::pools;
use crate::region::Progress;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

/// A pool of pinned blocks. Clones are handles to the same pool.
///
/// If other code will see its blocks, build it with [`Memory::device_map`]. It may otherwise use mapped memory, for
/// which `cudaHostGetDevicePointer` returns a wrong address, and which memsets and some graph updates refuse.
///
/// Dropping the last handle waits as [`Pool::trim`] does. Blocks and buffers that are still in use stay valid.
///
/// ```
/// use pinned::{Buffer, ErrorKind, Pool};
///
/// let pool = Pool::builder().name("tokens").block_size(4096).max_blocks(1).build()?;
/// let first = Buffer::<u32>::zeroed_in(1024, &pool)?;
/// assert_eq!(pool.acquire(4096).unwrap_err().kind(), ErrorKind::Exhausted);
/// drop(first);
/// assert_eq!(pool.acquire(4096)?.len(), 4096);
/// # Ok::<(), pinned::Error>(())
/// ```
#[derive(Clone)]
pub struct Pool(Arc<SharedPool>);

/// Builds a [`Pool`]. The names are those of [`pinned_pool_config_t`](crate::ffi::pinned_pool_config_t).
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct PoolBuilder {
    config: Config,
    slots: SlotOptions,
}

impl Pool {
    /// Creates a pool of mixed sizes with no limit, which keeps all its idle memory.
    pub fn new() -> Result<Self> {
        Self::builder().build()
    }

    /// Returns a builder with the settings of [`Self::new`].
    pub fn builder() -> PoolBuilder {
        PoolBuilder::default()
    }

    /// Acquires a block of `size` bytes. Blocks while the pool grows, and fails with `Exhausted` at the limit.
    #[inline]
    pub fn acquire(&self, size: usize) -> Result<Block> {
        Block::allocate(self, Request { size, ..Request::default() })
    }

    /// Like [`Self::acquire`], but sleeps at the limit, in order of arrival. Fails at once if no release could end the
    /// wait. The timeout also ends a wait for another thread's growth of the pool.
    pub fn acquire_timeout(&self, size: usize, timeout: Duration) -> Result<Block> {
        Block::allocate(self, Request { size, timeout, ..Request::default() })
    }

    /// Like [`Self::acquire_timeout`], without a deadline and without blocking the thread. See [`Acquire`].
    pub fn acquire_async(&self, size: usize) -> Acquire {
        Acquire::new(self.0.clone(), size)
    }

    /// Grows the pool until it holds `bytes`, counting what is in use. Other threads can acquire from the first part
    /// while the rest is pinned.
    pub fn reserve(&self, bytes: usize) -> Result<()> {
        call(|| pool::reserve(self.core(), bytes))
    }

    /// Frees idle memory beyond `keep_bytes`, and returns the number of bytes freed. Waits for running kernels if it
    /// frees registered or host-alloc memory.
    pub fn trim(&self, keep_bytes: usize) -> Result<usize> {
        call(|| pools::trim_one(self.core(), keep_bytes).into_result())
    }

    /// Like [`invalidate`](crate::invalidate), for this pool alone. Blocks that are still in use are not pooled again.
    pub fn invalidate(&self) -> Result<()> {
        call(|| {
            pools::invalidate(Some(self.core()));
            Ok(())
        })
    }

    /// Makes every waiting and later acquire fail with `Cancelled`.
    pub fn close(&self) -> Result<()> {
        call(|| {
            self.core().close();
            Ok(())
        })
    }

    /// Returns an exact snapshot, including the caches of all threads.
    pub fn stats(&self) -> Result<Stats> {
        call(|| Ok(pool::stats(self.core())))
    }

    /// Sets the two peaks to their current values.
    pub fn reset_peaks(&self) -> Result<()> {
        call(|| {
            self.core().reset_peaks();
            Ok(())
        })
    }

    /// Returns the pool's `pinned_pool_t *` for the C functions. It is valid while this pool or a clone exists, and
    /// must not be passed to `pinned_pool_destroy`.
    pub fn as_raw(&self) -> *mut pinned_pool {
        Arc::as_ptr(self.0.core()).cast_mut().cast()
    }

    #[inline]
    fn core(&self) -> &pool::Pool {
        self.0.core()
    }
}

impl Source for Pool {}

impl Allocate for Pool {
    #[inline]
    fn allocate(&self, request: Request) -> Result<usize> {
        if request.alignment == 0
            && !request.zero
            && let Some(address) = self.core().acquire_cached(request.size)
        {
            return Ok(address);
        }
        pool::acquire(self.core(), request)
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.0, f)
    }
}

impl PoolBuilder {
    /// Sets the pool's name in messages and in the dump.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { config: Config { name: Some(name.into()), ..self.config }, ..self }
    }

    /// Sets the kind of memory that the pool holds.
    pub fn memory(self, memory: Memory) -> Self {
        Self { config: Config { spec: memory.spec(), ..self.config }, ..self }
    }

    /// Pins this much at creation.
    pub fn initial_bytes(self, initial_bytes: usize) -> Self {
        Self { config: Config { initial_bytes, ..self.config }, ..self }
    }

    /// Limits the bytes that the pool holds.
    pub fn max_bytes(self, bytes: usize) -> Self {
        Self { config: Config { max_bytes: Some(bytes), ..self.config }, ..self }
    }

    /// Frees idle memory beyond this: mapped memory at a release, and other memory in the next call that waits for
    /// running kernels anyway. 0 keeps nothing.
    pub fn keep_bytes(self, bytes: usize) -> Self {
        Self { config: Config { keep: Keep::Bytes(bytes), ..self.config }, ..self }
    }

    /// Starts a thread that keeps this much idle, and collects what the GPU has finished with, so that acquires do not
    /// call the driver.
    pub fn spare_bytes(self, spare_bytes: usize) -> Self {
        Self { config: Config { spare_bytes, ..self.config }, ..self }
    }

    /// Makes a fixed-slot pool, in which any request up to this many bytes takes one slot.
    pub fn block_size(self, bytes: usize) -> Self {
        Self { slots: SlotOptions { block_size: Some(bytes), ..self.slots }, ..self }
    }

    /// Pins this many slots at creation, as one region.
    pub fn initial_blocks(self, count: usize) -> Self {
        Self { slots: SlotOptions { initial_blocks: Some(count), ..self.slots }, ..self }
    }

    /// Limits the number of slots in use at once.
    pub fn max_blocks(self, count: usize) -> Self {
        Self { slots: SlotOptions { max_blocks: Some(count), ..self.slots }, ..self }
    }

    /// Refuses a request that is larger than a slot, instead of serving it outside the slots.
    pub fn no_oversize(self) -> Self {
        Self { slots: SlotOptions { no_oversize: true, ..self.slots }, ..self }
    }

    /// Creates the pool. Blocks while the initial memory is pinned.
    pub fn build(self) -> Result<Pool> {
        let config = Config { slots: self.slots.slots()?, ..self.config };
        let core = call(|| pools::create(config, Progress::default(), None))?;
        Ok(Pool(Arc::new(SharedPool::new(core))))
    }
}
