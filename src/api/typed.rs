//! Typed buffers of pinned memory.

use super::block::{bytes_of, elements, request, start_of};
use super::entry::call;
use super::tracker::Tracker;
use super::{Block, Memory, Refused, Source};
use crate::base::error::Result;
use crate::pool::Request;
use crate::process::query;
use crate::region::Backing;
use bytemuck::Pod;
use bytes::Bytes;
use cudarc::driver::{CudaStream, HostSlice, SyncOnDrop};
use std::fmt;
use std::marker::PhantomData;
use std::time::Duration;

/// What keeps a [`Buffer`]'s memory: a [`Block`], or a registration.
#[expect(private_bounds, reason = "it seals the trait")]
pub trait Storage: Keeps {}

/// A [`Storage`] whose memory may be written.
pub trait Writable: Storage {}

pub(super) trait Keeps {
    const WRITABLE: bool = true;
    /// Whether the memory can stay for as long as a graph needs it.
    const OUTLIVES_GRAPHS: bool = true;
}

impl Storage for Block {}
impl Writable for Block {}
impl Keeps for Block {}

/// Pinned, initialised elements, which know what the GPU is doing with them.
///
/// Copies of a whole buffer, by a [`Copier`](crate::Copier) or by cudarc, are asynchronous and recorded. The CPU's
/// access waits for them, which is why it is a call and not a `Deref`. A drop does not wait for them: the block returns
/// to its pool, and is reused when they have ended. But where a drop unpins memory, it waits for running kernels. That is
/// for a [`Registrar`](crate::Registrar)'s buffer, and for a dedicated region, which [`Self::release_after`] keeps.
///
/// **A bare slice escapes this.** Given `buffer.as_slice()?`, cudarc takes it for pageable memory and starts a copy
/// that nothing records. Give it `&buffer`. A [`Copier`](crate::Copier) is safe with either.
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
    pub(super) tracker: Tracker,
    pub(super) storage: S,
    len: usize,
    element: PhantomData<T>,
}

impl<T: Pod> Buffer<T> {
    /// `len` zeroed elements of the default [`Memory`].
    pub fn zeroed(len: usize) -> Result<Self> {
        Self::zeroed_in(len, &Memory::new())
    }

    /// `len` zeroed elements from a pool, or of a kind of memory.
    pub fn zeroed_in(len: usize, source: &impl Source) -> Result<Self> {
        let block = Block::serve(source, Request { zero: true, ..request(bytes_of::<T>(len)?, align_of::<T>()) })?;
        // SAFETY: it was made for these elements, and zeros make a `Pod`.
        Ok(unsafe { block.into_buffer(len) })
    }

    /// A copy of `elements` in the default [`Memory`].
    pub fn from_slice(elements: &[T]) -> Result<Self> {
        Self::from_slice_in(elements, &Memory::new())
    }

    /// A copy of `elements` in a pool, or in a kind of memory.
    pub fn from_slice_in(elements: &[T], source: &impl Source) -> Result<Self> {
        let block = Block::serve(source, request(size_of_val(elements), align_of::<T>()))?;
        // SAFETY: it was made for these elements, and all are written.
        unsafe {
            start_of::<T>(block.address()).copy_from_nonoverlapping(elements.as_ptr(), elements.len());
            Ok(block.into_buffer(elements.len()))
        }
    }

    /// The same as a drop, but the memory is reused only after what is queued on `stream` too, and this never waits
    /// for the GPU, even for a dedicated region. If that cannot be recorded, the block is quarantined.
    pub fn release_after(self, stream: &CudaStream) -> Result<()> {
        drop(self.tracker);
        self.storage.release_after(stream)
    }
}

impl<T: Pod, S: Storage> Buffer<T, S> {
    /// # Safety
    /// `storage` keeps `len` aligned elements at `address`, which is 0 if they have no bytes. They are a block or a
    /// registration, are initialised, and are this buffer's as a slice's are: alone, or to read.
    pub(super) unsafe fn over(address: usize, len: usize, storage: S) -> Self {
        Self { tracker: Tracker::new(address, S::OUTLIVES_GRAPHS), storage, len, element: PhantomData }
    }

    /// Its elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The elements. If the GPU was given them to write since the last wait, it waits as [`Self::as_mut_slice`] does.
    pub fn as_slice(&self) -> Result<&[T]> {
        self.tracker.await_writes()?;
        // SAFETY: the GPU has finished writing, and a new write needs `&mut self`.
        Ok(unsafe { std::slice::from_raw_parts(self.as_ptr(), self.len) })
    }

    /// Waits, asleep, until all the recorded uses have ended, or fails at the timeout. Zero only polls.
    pub fn wait(&self, timeout: Duration) -> Result<()> {
        self.tracker.wait(timeout)
    }

    /// Its address, with no wait. It is dangling if there are no bytes.
    pub fn as_ptr(&self) -> *const T {
        start_of(self.tracker.address())
    }

    /// Notes that the work queued on `stream` so far reads it, such as a kernel that was given [`Self::device_ptr`].
    #[doc(alias = "record_use")]
    pub fn record_read(&self, stream: &CudaStream) -> Result<()> {
        self.tracker.record(stream)
    }

    /// Its address for kernels, if CUDA has pinned it.
    pub fn device_ptr(&self) -> Result<Option<u64>> {
        let found = self.query()?.map_or(Ok(None), |info| info.device_address())?;
        Ok(found.map(|address| address as u64))
    }

    /// How it is pinned now, if it has any bytes.
    pub fn backing(&self) -> Result<Option<Backing>> {
        Ok(self.query()?.map(|info| info.region.backing))
    }

    fn query(&self) -> Result<Option<query::Info>> {
        let address = self.tracker.address();
        (address != 0).then(|| call(|| query::query(address))).transpose()
    }

    /// The same bytes as elements of another type. That is refused unless they are aligned for it, and are whole ones.
    pub fn cast<U: Pod>(self) -> Result<Buffer<U, S>, Refused<Self>> {
        let fit = elements::<U>(self.tracker.address(), self.len * size_of::<T>());
        let (len, Self { tracker, storage, .. }) = Refused::unless(fit, self)?;
        Ok(Buffer { tracker, storage, len, element: PhantomData })
    }

    /// Its bytes, with no copy. The drop of the last clone is the buffer's. It waits as [`Self::as_slice`] does.
    pub fn into_bytes(self) -> Result<Bytes, Refused<Self>>
    where
        Self: Send + 'static,
    {
        Refused::unless(self.tracker.await_writes(), self).map(|((), buffer)| Bytes::from_owner(Frozen(buffer)))
    }
}

impl<T: Pod, S: Writable> Buffer<T, S> {
    /// The elements, to write. It waits, asleep, for every recorded use. It fails while a graph that uses the buffer
    /// lives, or if a use cannot be followed.
    pub fn as_mut_slice(&mut self) -> Result<&mut [T]> {
        self.tracker.await_all()?;
        // SAFETY: the GPU has finished with them, and a new use needs a borrow of `self`.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.as_mut_ptr(), self.len) })
    }

    /// Its address, with no wait. This is the way to write between the replays of a graph.
    pub fn as_mut_ptr(&mut self) -> *mut T {
        start_of(self.tracker.address())
    }

    /// Notes that the work queued on `stream` so far writes it.
    #[doc(alias = "record_use")]
    pub fn record_write(&mut self, stream: &CudaStream) -> Result<()> {
        self.tracker.note_write();
        self.tracker.record(stream)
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

/// cudarc's copies take a whole buffer, and the use is recorded. Each comes after any whole copy of the buffer, on
/// any stream, that it could clash with, unless a graph captures it. In a context that is not primary, the call waits for the copy.
///
/// # Panics
/// cudarc lets no error out of here. So a download into read-only memory panics, and so does capturing a copy of
/// [`Borrowed`](crate::Borrowed) memory, before anything is queued.
impl<T: Pod, S: Storage> HostSlice<T> for Buffer<T, S> {
    fn len(&self) -> usize {
        self.len
    }

    unsafe fn stream_synced_slice<'a>(&'a self, stream: &'a CudaStream) -> (&'a [T], SyncOnDrop<'a>) {
        let guard = self.tracker.lend(stream, false);
        // SAFETY: the caller gives the slice to the stream and to nothing else.
        (unsafe { std::slice::from_raw_parts(self.as_ptr(), self.len) }, guard)
    }

    unsafe fn stream_synced_mut_slice<'a>(&'a mut self, stream: &'a CudaStream) -> (&'a mut [T], SyncOnDrop<'a>) {
        assert!(S::WRITABLE, "the buffer is registered as read-only, so the GPU cannot write to it");
        self.tracker.note_write();
        let guard = self.tracker.lend(stream, true);
        // SAFETY: as above, and the memory is writable.
        (unsafe { std::slice::from_raw_parts_mut(self.as_ptr().cast_mut(), self.len) }, guard)
    }
}

impl<T, S: Storage> fmt::Debug for Buffer<T, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer<{}> of {} at {:#x}", std::any::type_name::<T>(), self.len, self.tracker.address())
    }
}
