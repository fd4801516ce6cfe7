//! A block of uninitialised bytes. `buffer.rs` converts it to a typed buffer.

use super::elements::start_of;
use super::entry::{call, give_back, record_or_lose};
use super::memory::{Memory, Source};
use crate::base::error::Result;
use crate::block;
use crate::fence::Fence;
use crate::heap::class;
use crate::os::fork;
use crate::pool::Request;
use crate::process::release::{self, After};
use crate::process::streams::UseHolder;
use cudarc::driver::CudaStream;
use smallvec::SmallVec;
use std::alloc::Layout;
use std::mem::{ManuallyDrop, MaybeUninit};

/// Pinned bytes that are not initialised. It returns to its pool on drop.
///
/// The drop never waits for the GPU, except for a dedicated region: see [`Memory`], and [`Self::release_after`].
///
/// ```
/// let block = pinned::Block::new(10)?;
/// let refused = block.into_zeroed::<u32>().unwrap_err(); // 10 bytes are not a whole number of u32
/// let buffer = refused.value.into_filled(7u16)?;
/// assert_eq!(buffer.as_slice()?, [7; 5]);
/// # Ok::<(), pinned::Error>(())
/// ```
#[derive(Debug)]
pub struct Block {
    /// 0 if it is empty.
    address: usize,
    len: usize,
}

impl Block {
    /// Allocates `size` bytes of the default [`Memory`], aligned to 256 bytes, and from 4 KiB up to 4096.
    pub fn new(size: usize) -> Result<Self> {
        Self::allocate(&Memory::new(), Request { size, ..Request::default() })
    }

    /// Allocates a block from a pool or a kind of memory, with at least the layout's alignment.
    pub fn new_in(layout: Layout, source: &impl Source) -> Result<Self> {
        Self::allocate(source, request(layout.size(), layout.align()))
    }

    #[inline]
    pub(super) fn allocate(source: &impl Source, request: Request) -> Result<Self> {
        // The `Block` is constructed inside the call, so that a log callback that panics does not leak it.
        call(|| source.allocate(request).map(|address| Self { address, len: request.size }))
    }

    /// # Safety
    /// The block at `address` has just been allocated with `len` bytes, and has no other owner.
    pub(super) unsafe fn adopt(address: usize, len: usize) -> Self {
        Self { address, len }
    }

    /// Takes ownership of a block from the C functions or from [`Self::into_raw`]. NULL is an empty block.
    ///
    /// # Safety
    /// If `ptr` is a block, the caller owns it, and nothing else uses it from now on: no GPU, and no other process.
    pub unsafe fn from_raw(ptr: *mut u8) -> Result<Self> {
        let address = ptr as usize;
        if address == 0 {
            return Ok(Self { address, len: 0 });
        }
        let len = call(|| match block::containing(address) {
            Some(found) if found.range.start == address => Ok(found.range.len()),
            _ => Err(release::release_error(address, None)),
        })?;
        Ok(Self { address, len })
    }

    /// Returns its address, for a `pinned_free*` or [`Self::from_raw`], without releasing it. An empty block returns
    /// NULL.
    #[must_use]
    pub fn into_raw(self) -> *mut u8 {
        ManuallyDrop::new(self).address as *mut u8
    }

    /// Returns its size in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Returns whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Returns the bytes, to be written before [`Self::assume_init`].
    pub fn as_uninit_mut(&mut self) -> &mut [MaybeUninit<u8>] {
        // SAFETY: the block owns these bytes, and the GPU only uses typed buffers.
        unsafe { std::slice::from_raw_parts_mut(start_of(self.address), self.len) }
    }

    /// Like a drop, but the block is reused only after what is queued on `stream`, and this never waits for the GPU. If
    /// that cannot be recorded, the block is quarantined.
    pub fn release_after(self, stream: &CudaStream) -> Result<()> {
        release_on(&[self.into_raw() as usize], stream)
    }

    /// Like [`Self::release_after`] for each block, with one event for all.
    pub fn release_many_after(blocks: impl IntoIterator<Item = Self>, stream: &CudaStream) -> Result<()> {
        // The iterator is the caller's code, so it runs before any block is given up.
        let blocks: SmallVec<[Self; 32]> = blocks.into_iter().collect();
        let addresses: SmallVec<[usize; 32]> = blocks.into_iter().map(|block| block.into_raw() as usize).collect();
        release_on(&addresses, stream)
    }

    pub(super) fn address(&self) -> usize {
        self.address
    }
}

impl Drop for Block {
    #[inline]
    fn drop(&mut self) {
        let address = self.address;
        if address != 0
            && !fork::is_child()
            && let Err(rest) = release::release_cached(address, None)
        {
            give_back(|| rest.finish(address, None));
        }
    }
}

fn release_on(addresses: &[usize], stream: &CudaStream) -> Result<()> {
    if addresses.iter().all(|&address| address == 0) {
        return Ok(());
    }
    let release = |stream| match *addresses {
        [address] => release::release(address, None, After::Stream(stream)),
        _ => release::release_many(addresses.iter().copied(), stream),
    };
    let quarantine = |lost: &Fence| {
        for found in addresses.iter().copied().filter_map(block::containing) {
            UseHolder::Block(found).add_use(lost);
        }
        give_back(|| release(None));
    };
    record_or_lose(stream, |stream| release(Some(stream)), quarantine)
}

/// Builds a request. It omits an alignment that every block has, so that the warm path can serve it.
pub(super) fn request(size: usize, alignment: usize) -> Request {
    Request { size, alignment: if alignment <= class::UNIT { 0 } else { alignment }, ..Request::default() }
}
