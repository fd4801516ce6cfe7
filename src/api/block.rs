//! A block of raw bytes, and giving it a type.

use super::entry::{call, follow, give_back};
use super::{Buffer, Memory, Refused, Source};
use crate::base::error::{Result, ensure, error};
use crate::fence::Fence;
use crate::heap::class;
use crate::os::{fork, parallel};
use crate::pool::{self, After, Request};
use crate::process::streams::Owner;
use bytemuck::Pod;
use cudarc::driver::CudaStream;
use std::alloc::Layout;
use std::any::type_name;
use std::mem::{ManuallyDrop, MaybeUninit};

/// Pinned bytes that are not initialised. It returns to its pool on drop.
///
/// That never waits for the GPU, except for a dedicated region: see [`Memory`], and [`Buffer::release_after`].
///
/// ```
/// let block = pinned::Block::new(10)?;
/// let refused = block.into_zeroed::<u32>().unwrap_err(); // 10 bytes are no whole number of u32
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
    /// `size` bytes of the default [`Memory`], aligned to 256 bytes, and from 4 KiB up to 4096.
    pub fn new(size: usize) -> Result<Self> {
        Self::serve(&Memory::new(), Request { size, ..Request::default() })
    }

    /// A block from a pool, or of a kind of memory, that has at least the layout's alignment.
    pub fn new_in(layout: Layout, source: &impl Source) -> Result<Self> {
        Self::serve(source, request(layout.size(), layout.align()))
    }

    #[inline]
    pub(super) fn serve(source: &impl Source, request: Request) -> Result<Self> {
        // The block is made within the call, so that a log callback that panics does not leak it.
        call(|| source.serve(request).map(|address| Self { address, len: request.size }))
    }

    /// # Safety
    /// The block at `address` was just served for `len` bytes.
    pub(super) unsafe fn adopt(address: usize, len: usize) -> Self {
        Self { address, len }
    }

    /// Takes over a block of the C functions, or of [`Self::into_raw`]. NULL is an empty block.
    ///
    /// # Safety
    /// If it is a block, the caller owns it, and nothing else uses it from now on: no GPU, and no other process.
    pub unsafe fn from_raw(ptr: *mut u8) -> Result<Self> {
        let address = ptr as usize;
        let found = || pool::block::around(address).filter(|found| found.range.start == address);
        let len = || found().map(|found| found.range.len()).ok_or_else(|| pool::block::refusal(address, None));
        Ok(Self { address, len: if address == 0 { 0 } else { call(len)? } })
    }

    /// Gives it up, for a `pinned_free*` or [`Self::from_raw`]. An empty block gives NULL.
    #[must_use]
    pub fn into_raw(self) -> *mut u8 {
        ManuallyDrop::new(self).address as *mut u8
    }

    /// Its bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The bytes, to be written before [`Self::assume_init`].
    pub fn as_uninit_mut(&mut self) -> &mut [MaybeUninit<u8>] {
        // SAFETY: they are this block's alone, and no GPU uses a block that has no type.
        unsafe { std::slice::from_raw_parts_mut(start_of(self.address), self.len) }
    }

    /// Zeroes it, and makes it a buffer of `T`. That is refused unless it is aligned for `T` and holds whole ones.
    pub fn into_zeroed<T: Pod>(self) -> Result<Buffer<T>, Refused<Self>> {
        let (len, block) = self.fit::<T>()?;
        // SAFETY: the bytes are this block's alone, and zeros make a `Pod`.
        unsafe {
            parallel::fill(block.address..block.address + block.len, 0);
            Ok(block.into_buffer(len))
        }
    }

    /// The same, with every element set to `value`.
    pub fn into_filled<T: Pod>(self, value: T) -> Result<Buffer<T>, Refused<Self>> {
        let (len, block) = self.fit::<T>()?;
        // SAFETY: it holds `len` aligned elements, and all are written.
        unsafe {
            std::slice::from_raw_parts_mut(start_of(block.address), len).fill(MaybeUninit::new(value));
            Ok(block.into_buffer(len))
        }
    }

    /// The same, with the bytes as they are.
    ///
    /// # Safety
    /// All of them have been written.
    pub unsafe fn assume_init<T: Pod>(self) -> Result<Buffer<T>, Refused<Self>> {
        // SAFETY: passed on to the caller.
        self.fit::<T>().map(|(len, block)| unsafe { block.into_buffer(len) })
    }

    /// The same as a drop, but it is reused only after what is queued on `stream`, and this never waits for the GPU.
    /// If that cannot be recorded, the block is quarantined.
    pub fn release_after(self, stream: &CudaStream) -> Result<()> {
        let address = self.into_raw() as usize;
        if address == 0 {
            return Ok(());
        }
        let release = |stream| pool::release(address, None, After::Stream(stream));
        let quarantine = |lost: &Fence| {
            pool::block::around(address).map(|found| Owner::Block(found).add_use(lost));
            give_back(|| release(None));
        };
        follow(stream, |stream| release(Some(stream)), quarantine)
    }

    pub(super) fn fit<T>(self) -> Result<(usize, Self), Refused<Self>> {
        Refused::unless(elements::<T>(self.address, self.len), self)
    }

    /// # Safety
    /// It is `len` aligned elements, which are initialised, or will be once its recorded uses have ended.
    pub(super) unsafe fn into_buffer<T: Pod>(self, len: usize) -> Buffer<T> {
        // SAFETY: passed on to the caller, and the block keeps the memory.
        unsafe { Buffer::over(self.address, len, self) }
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
            && let Err(rest) = pool::release_cached(address, None)
        {
            give_back(|| rest.finish(address, None));
        }
    }
}

/// An alignment that every block has is left out, so that the warm path takes the request.
pub(super) fn request(size: usize, alignment: usize) -> Request {
    Request { size, alignment: if alignment <= class::UNIT { 0 } else { alignment }, ..Request::default() }
}

/// The pointer for a slice at `address`, where 0 stands for no bytes.
pub(super) fn start_of<T>(address: usize) -> *mut T {
    if address == 0 { std::ptr::dangling_mut() } else { address as *mut T }
}

pub(super) fn bytes_of<T>(len: usize) -> Result<usize> {
    let overflow = || error!(TooLarge, "{len} of {} are more than any machine has", type_name::<T>());
    len.checked_mul(size_of::<T>()).ok_or_else(overflow)
}

/// How many `T` the bytes at `address` are.
pub(super) fn elements<T>(address: usize, bytes: usize) -> Result<usize> {
    let (name, size, alignment) = (type_name::<T>(), size_of::<T>(), align_of::<T>());
    if bytes == 0 {
        return Ok(0);
    }
    ensure!(
        bytes.is_multiple_of(size),
        InvalidArgument,
        "{bytes} bytes are no whole number of {name}, which has {size}"
    );
    ensure!(
        address.is_multiple_of(alignment),
        InvalidArgument,
        "{address:#x} is not aligned to the {alignment} bytes that {name} needs"
    );
    Ok(bytes / size)
}
