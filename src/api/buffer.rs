//! Typed buffers of pinned memory.

use super::block::{Block, request};
use super::elements::{bytes_of, element_count, start_of};
use super::entry::call;
use super::memory::{Memory, Source};
use super::refused::Refused;
use super::span::Span;
use super::storage::{Owned, ReadOnly, Storage, Writable};
use super::tracker::Tracker;
use crate::base::error::Result;
use crate::os::parallel;
use crate::pool::Request;
use crate::process::query;
use crate::region::Backing;
use bytemuck::Pod;
use bytes::Bytes;
use cudarc::driver::{CudaStream, HostSlice, SyncOnDrop};
use std::fmt;
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::time::Duration;

/// Pinned, initialised elements. The buffer tracks the GPU's uses of them.
///
/// Copies of a whole buffer, by a [`Copier`](crate::Copier) or by cudarc, are asynchronous and recorded. The CPU's
/// access waits for them, which is why it is a call and not a `Deref`. A drop does not wait for them: the block returns
/// to its pool, and is reused when they have ended. But where a drop unpins memory, it waits for running kernels. That
/// applies to a [`Registrar`](crate::Registrar)'s buffer, and to a dedicated region unless [`Self::release_after`]
/// releases it.
///
/// **A bare slice is not tracked.** cudarc treats `buffer.as_slice()?` as pageable memory, and starts a copy that
/// nothing records. Pass `&buffer` instead. A [`Copier`](crate::Copier) is safe with either.
///
/// ```
/// let mut buffer = pinned::Buffer::from_slice(&[1u32, 2, 3])?;
/// buffer.as_mut_slice()?[0] = 9;
/// let address = buffer.as_ptr().cast();
/// let bytes: bytes::Bytes = buffer.into_bytes()?;
/// assert_eq!((bytes.as_ptr(), &bytes[..4]), (address, &9u32.to_ne_bytes()[..]));
/// # Ok::<(), pinned::Error>(())
/// ```
pub struct Buffer<T, S: Storage = Block> {
    /// It is dropped first, so that the storage finds every use recorded.
    tracker: Tracker,
    storage: S,
    len: usize,
    element: PhantomData<T>,
}

impl<T: Pod> Buffer<T> {
    /// Allocates `len` zeroed elements of the default [`Memory`].
    pub fn zeroed(len: usize) -> Result<Self> {
        Self::zeroed_in(len, &Memory::new())
    }

    /// Allocates `len` zeroed elements from a pool, or of a kind of memory.
    pub fn zeroed_in(len: usize, source: &impl Source) -> Result<Self> {
        let block = Block::allocate(source, Request { zero: true, ..request(bytes_of::<T>(len)?, align_of::<T>()) })?;
        // SAFETY: the block was allocated for these elements, and zeros are a valid `Pod`.
        Ok(unsafe { Self::from_block(block, len) })
    }

    /// Copies `elements` into the default [`Memory`].
    pub fn from_slice(elements: &[T]) -> Result<Self> {
        Self::from_slice_in(elements, &Memory::new())
    }

    /// Copies `elements` into a pool or a kind of memory.
    pub fn from_slice_in(elements: &[T], source: &impl Source) -> Result<Self> {
        let block = Block::allocate(source, request(size_of_val(elements), align_of::<T>()))?;
        // SAFETY: the block was allocated for these elements, and all are written.
        unsafe {
            start_of::<T>(block.address()).copy_from_nonoverlapping(elements.as_ptr(), elements.len());
            Ok(Self::from_block(block, elements.len()))
        }
    }

    /// # Safety
    /// The block holds `len` aligned elements. They are initialised, or will be once its recorded uses have ended.
    pub(super) unsafe fn from_block(block: Block, len: usize) -> Self {
        // SAFETY: passed on to the caller, and the block owns the memory.
        unsafe { Self::from_parts(block.address(), len, block) }
    }

    /// Like a drop, but the memory is also not reused before the work queued on `stream` ends, and this never waits for
    /// the GPU, even for a dedicated region. If that cannot be recorded, the block is quarantined.
    pub fn release_after(self, stream: &CudaStream) -> Result<()> {
        drop(self.tracker);
        self.storage.release_after(stream)
    }

    /// Like [`Self::release_after`] for each buffer, with one event for all.
    pub fn release_many_after(buffers: impl IntoIterator<Item = Self>, stream: &CudaStream) -> Result<()> {
        let blocks = buffers.into_iter().map(|buffer| {
            drop(buffer.tracker);
            buffer.storage
        });
        Block::release_many_after(blocks, stream)
    }
}

impl<T: Pod, S: Storage> Buffer<T, S> {
    /// # Safety
    /// `storage` keeps `len` aligned, initialised elements alive at `address`, which is the start of a block or a
    /// registration, or 0 if they have no bytes. Nothing else writes them, and nothing else reads them if this buffer
    /// may write.
    pub(super) unsafe fn from_parts(address: usize, len: usize, storage: S) -> Self {
        Self { tracker: Tracker::new(address, S::OUTLIVES_GRAPHS), storage, len, element: PhantomData }
    }

    fn map_storage<N: Storage>(self, map: impl FnOnce(S) -> N) -> Buffer<T, N> {
        Buffer { tracker: self.tracker, storage: map(self.storage), len: self.len, element: PhantomData }
    }

    pub(super) fn span(&self) -> Span {
        Span { address: self.tracker.address(), len: self.len }
    }

    pub(super) fn tracker(&self) -> &Tracker {
        &self.tracker
    }

    pub(super) fn tracker_mut(&mut self) -> &mut Tracker {
        &mut self.tracker
    }

    /// Returns the number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Returns whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Returns the elements. If the GPU may have written them since the last wait, waits as [`Self::as_mut_slice`]
    /// does.
    pub fn as_slice(&self) -> Result<&[T]> {
        self.tracker.await_writes()?;
        // SAFETY: the GPU has finished writing, and a new write needs `&mut self`.
        Ok(unsafe { std::slice::from_raw_parts(self.as_ptr(), self.len) })
    }

    /// Waits, asleep, until all the recorded uses have ended, or fails at the timeout. Zero only polls.
    pub fn wait(&self, timeout: Duration) -> Result<()> {
        self.tracker.wait(timeout)
    }

    /// Returns its address without waiting. It is dangling if there are no bytes.
    pub fn as_ptr(&self) -> *const T {
        start_of(self.tracker.address())
    }

    /// Records that the work queued on `stream` so far reads it, such as a kernel that was given [`Self::device_ptr`].
    #[doc(alias = "record_use")]
    pub fn record_read(&self, stream: &CudaStream) -> Result<()> {
        self.tracker.record(stream)
    }

    /// Returns its address for kernels, if CUDA has pinned it.
    pub fn device_ptr(&self) -> Result<Option<u64>> {
        let Some(info) = self.query()? else { return Ok(None) };
        Ok(info.device_address()?.map(|address| address as u64))
    }

    /// Returns its current backing, or `None` if it is empty.
    pub fn backing(&self) -> Result<Option<Backing>> {
        Ok(self.query()?.map(|info| info.region.backing))
    }

    fn query(&self) -> Result<Option<query::Info>> {
        match self.tracker.address() {
            0 => Ok(None),
            address => call(|| query::query(address)).map(Some),
        }
    }

    /// Reinterprets the bytes as elements of `U`. Fails unless they are aligned for `U`, and are a whole number of
    /// elements.
    pub fn cast<U: Pod>(self) -> Result<Buffer<U, S>, Refused<Self>> {
        match element_count::<U>(self.tracker.address(), self.len * size_of::<T>()) {
            Ok(len) => Ok(Buffer { tracker: self.tracker, storage: self.storage, len, element: PhantomData }),
            Err(error) => Err(Refused { error, value: self }),
        }
    }

    /// Converts it to `Bytes` without copying. The buffer is dropped with the last clone. Waits as [`Self::as_slice`]
    /// does.
    pub fn into_bytes(self) -> Result<Bytes, Refused<Self>>
    where
        Self: Send + 'static,
    {
        match self.tracker.await_writes() {
            Ok(()) => Ok(Bytes::from_owner(Frozen(self))),
            Err(error) => Err(Refused { error, value: self }),
        }
    }
}

impl<T: Pod, S: Writable> Buffer<T, S> {
    /// Returns the elements for writing, after sleeping until every recorded use has ended. Fails while a graph that
    /// uses the buffer exists, or if a use cannot be tracked.
    pub fn as_mut_slice(&mut self) -> Result<&mut [T]> {
        self.tracker.await_all()?;
        // SAFETY: the GPU has finished with them, and a new use needs a borrow of `self`.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.as_mut_ptr(), self.len) })
    }

    /// Returns its address without waiting. This is the way to write between the replays of a graph.
    pub fn as_mut_ptr(&mut self) -> *mut T {
        start_of(self.tracker.address())
    }

    /// Records that the work queued on `stream` so far writes it.
    #[doc(alias = "record_use")]
    pub fn record_write(&mut self, stream: &CudaStream) -> Result<()> {
        self.tracker.note_write();
        self.tracker.record(stream)
    }
}

impl<T: Pod, O> Buffer<T, Owned<O>> {
    /// Unpins the memory, and returns its owner. Waits for the recorded uses and for running kernels, and fails while a
    /// graph that uses the buffer exists.
    pub fn into_inner(mut self) -> Result<O, Refused<Self>> {
        if let Err(error) = self.tracker.await_all().and_then(|()| self.storage.unpin()) {
            return Err(Refused { error, value: self });
        }
        // SAFETY: the memory is unpinned, and the buffer is consumed.
        Ok(unsafe { self.storage.into_owner() })
    }
}

impl<T: Pod, O> Buffer<T, ReadOnly<O>> {
    /// Unpins the memory, and returns its owner. Waits and fails as it does for writable memory.
    pub fn into_inner(self) -> Result<O, Refused<Self>> {
        match self.map_storage(|ReadOnly(owned)| owned).into_inner() {
            Ok(owner) => Ok(owner),
            Err(Refused { error, value }) => Err(Refused { error, value: value.map_storage(ReadOnly) }),
        }
    }
}

// These construct a `Buffer`. They are in this file because a buffer depends on its block, and not the reverse.
impl Block {
    /// Zeroes the block, and converts it to a buffer of `T`. Fails unless the block is aligned for `T` and holds a
    /// whole number of elements.
    pub fn into_zeroed<T: Pod>(self) -> Result<Buffer<T>, Refused<Self>> {
        let (block, len) = check_fit::<T>(self)?;
        // SAFETY: the block owns these bytes.
        unsafe { parallel::fill(block.address()..block.address() + block.len(), 0) };
        // SAFETY: it holds `len` aligned elements, and zeros are a valid `Pod`.
        Ok(unsafe { Buffer::from_block(block, len) })
    }

    /// Like [`Self::into_zeroed`], but sets every element to `value`.
    pub fn into_filled<T: Pod>(self, value: T) -> Result<Buffer<T>, Refused<Self>> {
        let (block, len) = check_fit::<T>(self)?;
        // SAFETY: the block owns `len` aligned elements.
        unsafe { std::slice::from_raw_parts_mut(start_of(block.address()), len) }.fill(MaybeUninit::new(value));
        // SAFETY: all of them are now initialised.
        Ok(unsafe { Buffer::from_block(block, len) })
    }

    /// Like [`Self::into_zeroed`], but leaves the bytes unchanged.
    ///
    /// # Safety
    /// All the bytes have been written.
    pub unsafe fn assume_init<T: Pod>(self) -> Result<Buffer<T>, Refused<Self>> {
        let (block, len) = check_fit::<T>(self)?;
        // SAFETY: it holds `len` aligned elements, which the caller has initialised.
        Ok(unsafe { Buffer::from_block(block, len) })
    }
}

/// Returns the block, and the number of `T` that it holds.
fn check_fit<T>(block: Block) -> Result<(Block, usize), Refused<Block>> {
    match element_count::<T>(block.address(), block.len()) {
        Ok(len) => Ok((block, len)),
        Err(error) => Err(Refused { error, value: block }),
    }
}

/// A buffer that the GPU has finished writing, and that nothing can write again.
struct Frozen<T, S: Storage>(Buffer<T, S>);

impl<T: Pod, S: Storage> AsRef<[u8]> for Frozen<T, S> {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: a `Pod` has no padding, and nothing writes the bytes.
        unsafe { std::slice::from_raw_parts(self.0.as_ptr().cast(), self.0.len * size_of::<T>()) }
    }
}

/// cudarc's copies take a whole buffer, and the use is recorded. Each is ordered after any conflicting copy of the
/// whole buffer, on any stream, unless a graph captures it. In a context that is not primary, the call waits for the
/// copy.
///
/// # Panics
/// The trait cannot return an error. So a download into read-only memory panics, and so does capturing a copy of
/// [`Borrowed`](crate::Borrowed) memory, before anything is queued.
impl<T: Pod, S: Storage> HostSlice<T> for Buffer<T, S> {
    fn len(&self) -> usize {
        self.len
    }

    unsafe fn stream_synced_slice<'a>(&'a self, stream: &'a CudaStream) -> (&'a [T], SyncOnDrop<'a>) {
        let guard = self.tracker.before_cudarc_copy(stream, false);
        // SAFETY: the caller passes the slice to the stream and to nothing else.
        (unsafe { std::slice::from_raw_parts(self.as_ptr(), self.len) }, guard)
    }

    unsafe fn stream_synced_mut_slice<'a>(&'a mut self, stream: &'a CudaStream) -> (&'a mut [T], SyncOnDrop<'a>) {
        assert!(S::WRITABLE, "the buffer is registered as read-only, so the GPU cannot write to it");
        self.tracker.note_write();
        let guard = self.tracker.before_cudarc_copy(stream, true);
        // SAFETY: as above, and the memory is writable.
        (unsafe { std::slice::from_raw_parts_mut(self.as_ptr().cast_mut(), self.len) }, guard)
    }
}

impl<T, S: Storage> fmt::Debug for Buffer<T, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer<{}> of {} at {:#x}", std::any::type_name::<T>(), self.len, self.tracker.address())
    }
}
