//! Typed copies between the host and a GPU.

use super::block::{Block, request};
use super::buffer::Buffer;
use super::device::{DeviceSource, DeviceTarget};
use super::elements::bytes_of;
use super::entry::{call, finish_or_abort, give_back, on_stream, refuse_capture};
use super::memory::{Source, to_ordinal};
use super::span::Span;
use super::storage::{Storage, Writable};
use crate::base::error::{Result, ensure, error};
use crate::copy::{self, Config};
use crate::driver::Direction::{self, Down, Up};
use crate::driver::Transfer;
use bytemuck::Pod;
use cudarc::driver::{CudaStream, SyncOnDrop};
use std::fmt;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;

/// Copies between the host and a GPU, in the order of a stream. Any number of threads may share one.
///
/// A [`Buffer`] is copied asynchronously, and the use is recorded. The copy is ordered after any conflicting copy of
/// the whole buffer, on any stream, unless a graph captures it. The copy of a slice, of any memory, has finished with
/// the slice when the call returns. Both ends must have the same length. Streams must be of a primary context, as from
/// `CudaContext::new`, or of a green context.
///
/// Creating a copier waits for running kernels, and dropping one waits for all the work of every GPU.
///
/// ```no_run
#[doc = include_str!("../../examples/rust/copies.rs")]
/// ```
pub struct Copier(pub(super) ManuallyDrop<Arc<copy::Copier>>);

/// Builds a [`Copier`]. The names are those of [`pinned_copier_config_t`](crate::ffi::pinned_copier_config_t).
#[derive(Clone, Debug)]
#[must_use]
pub struct CopierBuilder(pub(super) Config);

/// One copy of a batch, counted in elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Part {
    /// Where it starts in the source.
    pub from: usize,
    /// Where it starts in the destination.
    pub to: usize,
    /// Its length.
    pub len: usize,
}

impl Copier {
    /// Creates a copier near the thread's current GPU, with 64 MiB of staging and up to 16 threads.
    pub fn new() -> Result<Self> {
        Self::builder().build()
    }

    /// Returns a builder with the settings of [`Self::new`].
    pub fn builder() -> CopierBuilder {
        CopierBuilder(Config {
            gpu: None,
            current_context: false,
            threads: None,
            staging_bytes: None,
            kernel: true,
            streaming: None,
        })
    }

    /// Queues a copy of a buffer. It never waits for the GPU, if the buffer is pinned.
    pub fn upload<T: Pod>(
        &self,
        from: &Buffer<T, impl Storage>,
        to: &mut impl DeviceTarget<T>,
        stream: &CudaStream,
    ) -> Result<()> {
        self.copy_buffer(from, || to.write_on(stream), Up, None, stream)
    }

    /// Like [`Self::upload`], from the GPU to the host.
    pub fn download<T: Pod>(
        &self,
        from: &impl DeviceSource<T>,
        to: &mut Buffer<T, impl Writable>,
        stream: &CudaStream,
    ) -> Result<()> {
        to.tracker_mut().note_write();
        self.copy_buffer(to, || from.read_on(stream), Down, None, stream)
    }

    /// Queues copies of many parts of a buffer, as `pinned_copy_batch` does: in no order among themselves, so their
    /// destinations should not overlap. If one is out of bounds, none is queued.
    pub fn upload_parts<T: Pod>(
        &self,
        from: &Buffer<T, impl Storage>,
        to: &mut impl DeviceTarget<T>,
        parts: &[Part],
        stream: &CudaStream,
    ) -> Result<()> {
        self.copy_buffer(from, || to.write_on(stream), Up, Some(parts), stream)
    }

    /// Like [`Self::upload_parts`], from the GPU to the host.
    pub fn download_parts<T: Pod>(
        &self,
        from: &impl DeviceSource<T>,
        to: &mut Buffer<T, impl Writable>,
        parts: &[Part],
        stream: &CudaStream,
    ) -> Result<()> {
        to.tracker_mut().note_write();
        self.copy_buffer(to, || from.read_on(stream), Down, Some(parts), stream)
    }

    /// Like [`Self::download`], into a new buffer from a pool or a kind of memory, which is not zeroed first. It is
    /// refused on a stream that is being captured, since nothing might ever fill the buffer. Capturing an upload of the
    /// new buffer waits for this download.
    pub fn download_new<T: Pod>(
        &self,
        from: &impl DeviceSource<T>,
        source: &impl Source,
        stream: &CudaStream,
    ) -> Result<Buffer<T>> {
        let ensure_not_captured =
            || on_stream(stream, |_, stream| refuse_capture(stream, "download into a zeroed one"));
        ensure_not_captured()?;
        let block = Block::allocate(source, request(bytes_of::<T>(from.count())?, align_of::<T>()))?;
        // SAFETY: the block was allocated for these elements, and is returned only if a copy of all of them is queued
        // and recorded.
        let mut buffer = unsafe { Buffer::from_block(block, from.count()) };
        self.download(from, &mut buffer, stream)?;
        buffer.tracker_mut().note_unfilled();
        // Waiting for the source's last writer may have drawn the stream into a capture.
        ensure_not_captured()?;
        Ok(buffer)
    }

    /// Copies a slice, which is consumed before this returns. It waits for the stream if the slice is pinned, or else
    /// when it can get no more staging. It is refused on a stream that is being captured.
    pub fn upload_slice<T: Pod>(&self, from: &[T], to: &mut impl DeviceTarget<T>, stream: &CudaStream) -> Result<()> {
        // SAFETY: the slice is borrowed for the call, and is only read.
        unsafe { self.copy_slice(from.as_ptr(), from.len(), || to.write_on(stream), Up, stream) }
    }

    /// Fills a slice, and so waits for the stream. It is refused on a stream that is being captured.
    pub fn download_slice<T: Pod>(&self, from: &impl DeviceSource<T>, to: &mut [T], stream: &CudaStream) -> Result<()> {
        // SAFETY: the slice is borrowed mutably for the call, and every bit pattern is a valid `Pod`.
        unsafe { self.copy_slice(to.as_mut_ptr(), to.len(), || from.read_on(stream), Down, stream) }
    }

    /// Like [`Self::download_slice`], into uninitialised memory. Returns the initialised elements.
    pub fn download_uninit<'a, T: Pod>(
        &self,
        from: &impl DeviceSource<T>,
        to: &'a mut [MaybeUninit<T>],
        stream: &CudaStream,
    ) -> Result<&'a mut [T]> {
        let (start, len) = (to.as_mut_ptr().cast::<T>(), to.len());
        // SAFETY: the slice is borrowed mutably, and a copy that succeeds has written all of it.
        unsafe {
            self.copy_slice(start, len, || from.read_on(stream), Down, stream)?;
            Ok(std::slice::from_raw_parts_mut(start, len))
        }
    }

    /// Like [`Self::download_slice`], into a new `Vec`, which is not zeroed first.
    pub fn download_vec<T: Pod>(&self, from: &impl DeviceSource<T>, stream: &CudaStream) -> Result<Vec<T>> {
        let (len, mut vec) = (from.count(), Vec::new());
        vec.try_reserve_exact(len).map_err(|cause| error!(OutOfMemory, "cannot make a Vec of {len}: {cause}"))?;
        self.download_uninit(from, &mut vec.spare_capacity_mut()[..len], stream)?;
        // SAFETY: they have just been written.
        unsafe { vec.set_len(len) };
        Ok(vec)
    }

    /// Fills `to` from `offset` of a file, as `pinned_upload_file` does. The reads have ended when this returns.
    pub fn upload_file<T: Pod>(
        &self,
        file: impl AsFd,
        offset: u64,
        to: &mut impl DeviceTarget<T>,
        stream: &CudaStream,
    ) -> Result<()> {
        let file = file.as_fd();
        on_stream(stream, |_, ours| {
            let (Span { address, len }, _device_guard) = to.write_on(stream);
            // SAFETY: the GPU's range is borrowed mutably, and its owner records the use.
            unsafe { self.0.upload_file(address, file.as_raw_fd(), offset, len * size_of::<T>(), ours) }
        })
    }

    /// Copies `parts` of the buffer, or all of it if that is `None`.
    fn copy_buffer<'a, T: Pod>(
        &self,
        buffer: &Buffer<T, impl Storage>,
        device: impl FnOnce() -> (Span, SyncOnDrop<'a>),
        direction: Direction,
        parts: Option<&[Part]>,
        stream: &CudaStream,
    ) -> Result<()> {
        on_stream(stream, |context, ours| {
            let host = buffer.span();
            let (device, _device_guard) = device();
            let (from, to) = if direction == Up { (host, device) } else { (device, host) };
            match parts {
                None => check_lengths(from.len, to.len)?,
                Some(parts) => check_parts(parts, from.len, to.len)?,
            }
            let _host_guard = buffer.tracker().before_copier_copy(stream, context, direction, parts.is_none())?;
            let size = size_of::<T>();
            let bytes = |part: Part| [to.address + part.to * size, from.address + part.from * size, part.len * size];
            // SAFETY: the ranges are checked, and both owners record the use. The CPU's access waits for it.
            unsafe {
                match parts {
                    None => self.0.copy(to.address, from.address, from.len * size, direction, ours),
                    Some(parts) => self.0.copy_batch(parts.len(), |index| bytes(parts[index]), ours),
                }
            }
        })
    }

    /// # Safety
    /// The elements at `host` are borrowed for the call: mutably, for a download.
    unsafe fn copy_slice<'a, T>(
        &self,
        host: *const T,
        len: usize,
        device: impl FnOnce() -> (Span, SyncOnDrop<'a>),
        direction: Direction,
        stream: &CudaStream,
    ) -> Result<()> {
        on_stream(stream, |_, stream| {
            let (device, _device_guard) = device();
            match direction {
                Up => check_lengths(len, device.len)?,
                Down => check_lengths(device.len, len)?,
            }
            let copy = Transfer { direction, device: device.address, host: host as usize, len: len * size_of::<T>() };
            // SAFETY: passed on to the caller, and the owner of the GPU's range records the use.
            unsafe { self.0.copy_now(copy, stream, finish_or_abort) }
        })
    }
}

fn check_lengths(from: usize, to: usize) -> Result<()> {
    ensure!(from == to, InvalidArgument, "the source has {from} elements and the destination {to}; copy a view");
    Ok(())
}

fn check_parts(parts: &[Part], sources: usize, targets: usize) -> Result<()> {
    let fits = |start: usize, len, all| start.checked_add(len).is_some_and(|end| end <= all);
    for (index, part) in parts.iter().enumerate() {
        ensure!(
            fits(part.from, part.len, sources) && fits(part.to, part.len, targets),
            InvalidArgument,
            "parts[{index}] is {part:?}, but the source has {sources} elements and the destination {targets}"
        );
    }
    Ok(())
}

impl fmt::Debug for Copier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Copier").finish_non_exhaustive()
    }
}

impl Drop for Copier {
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        give_back(|| unsafe { ManuallyDrop::take(&mut self.0) }.destroy());
    }
}

impl CopierBuilder {
    /// Sets the GPU that the staging is near, and that has the kernel.
    pub fn gpu(self, ordinal: usize) -> Self {
        Self(Config { gpu: Some(to_ordinal(ordinal)), ..self.0 })
    }

    /// Sets the number of threads that work on one copy, including the caller's.
    pub fn threads(self, count: usize) -> Self {
        Self(Config { threads: Some(count), ..self.0 })
    }

    /// Sets the size of the pinned memory that pageable memory and files pass through, at least 1 MiB.
    pub fn staging_bytes(self, bytes: usize) -> Self {
        Self(Config { staging_bytes: Some(bytes), ..self.0 })
    }

    /// Never launches a kernel, so that copies take no multiprocessor from other work.
    pub fn no_kernel(self) -> Self {
        Self(Config { kernel: false, ..self.0 })
    }

    /// Has the CPU always copy with `memcpy`. By default a copier times both kinds of stores, and uses the faster.
    pub fn cached_stores(self) -> Self {
        Self(Config { streaming: Some(false), ..self.0 })
    }

    /// Has the CPU's stores always bypass its caches, if it has AVX. It replaces [`Self::cached_stores`].
    pub fn streaming_stores(self) -> Self {
        Self(Config { streaming: Some(true), ..self.0 })
    }

    /// Creates the copier. It needs a GPU, and waits for running kernels.
    pub fn build(self) -> Result<Copier> {
        ensure!(self.0.threads != Some(0), InvalidArgument, "threads is 0; 1 copies on the caller's thread alone");
        call(|| copy::Copier::new(self.0).map(|copier| Copier(ManuallyDrop::new(Arc::new(copier)))))
    }
}
