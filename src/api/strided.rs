//! Copies of rows that lie a fixed distance apart.

use super::buffer::Buffer;
use super::copier::Copier;
use super::device::{DeviceSource, DeviceTarget};
use super::entry::{finish_or_abort, on_stream};
use super::span::{Runs, Span};
use super::storage::{Storage, Writable};
use crate::base::error::{Result, ensure, error};
use crate::copy::Copy2d;
use crate::driver::Direction::{self, Down, Up};
use bytemuck::Pod;
use cudarc::driver::{CudaStream, SyncOnDrop};

/// The shape of a 2D copy, counted in elements. The elements between its rows are not touched.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Rows {
    /// Where the first row starts in the source.
    pub from: usize,
    /// The distance between the starts of two rows in the source.
    pub from_pitch: usize,
    /// Where the first row starts in the destination.
    pub to: usize,
    /// The distance between the starts of two rows in the destination.
    pub to_pitch: usize,
    /// The length of a row.
    pub width: usize,
    /// The number of rows.
    pub height: usize,
}

impl Rows {
    /// Checks the rows against both ends, and converts them to addresses and bytes.
    fn between<T>(self, host: Span, device: Span, direction: Direction) -> Result<Copy2d> {
        let Self { width, height, .. } = self;
        if width == 0 || height == 0 {
            return Ok(Copy2d { to: 0, to_pitch: 0, from: 0, from_pitch: 0, width: 0, height: 0 });
        }
        let locate = |name, span: Span, start: usize, pitch: usize| {
            ensure!(
                pitch >= width || height == 1,
                InvalidArgument,
                "the {name}'s pitch is {pitch}, less than the width of {width}"
            );
            span.locate::<T>(Runs { start, stride: pitch, len: width, count: height }).map_err(|end| {
                error!(InvalidArgument, "the last row ends at element {end}, but the {name} has {}", span.len)
            })
        };
        let (source, destination) = if direction == Up { (host, device) } else { (device, host) };
        let (from, from_pitch) = locate("source", source, self.from, self.from_pitch)?;
        let (to, to_pitch) = locate("destination", destination, self.to, self.to_pitch)?;
        Ok(Copy2d { to, to_pitch, from, from_pitch, width: width * size_of::<T>(), height })
    }
}

impl Copier {
    /// Queues a copy of rows of a buffer, as `pinned_copy_2d` does. It never waits for the GPU, if the buffer is
    /// pinned. Across streams, it is ordered as a copy of [parts](Self::upload_parts) is.
    pub fn upload_2d<T: Pod>(
        &self,
        from: &Buffer<T, impl Storage>,
        to: &mut impl DeviceTarget<T>,
        rows: Rows,
        stream: &CudaStream,
    ) -> Result<()> {
        self.copy_buffer_rows(from, || to.write_on(stream), Up, rows, stream)
    }

    /// Like [`Self::upload_2d`], from the GPU to the host.
    pub fn download_2d<T: Pod>(
        &self,
        from: &impl DeviceSource<T>,
        to: &mut Buffer<T, impl Writable>,
        rows: Rows,
        stream: &CudaStream,
    ) -> Result<()> {
        to.tracker_mut().note_write();
        self.copy_buffer_rows(to, || from.read_on(stream), Down, rows, stream)
    }

    /// Copies rows of a slice. It waits, and is refused, as [`Self::upload_slice`] is.
    pub fn upload_slice_2d<T: Pod>(
        &self,
        from: &[T],
        to: &mut impl DeviceTarget<T>,
        rows: Rows,
        stream: &CudaStream,
    ) -> Result<()> {
        // SAFETY: the slice is borrowed for the call, and is only read.
        unsafe { self.copy_slice_rows::<T>(Span::of(from), || to.write_on(stream), Up, rows, stream) }
    }

    /// Fills rows of a slice, and so waits for the stream. It is refused on a stream that is being captured.
    pub fn download_slice_2d<T: Pod>(
        &self,
        from: &impl DeviceSource<T>,
        to: &mut [T],
        rows: Rows,
        stream: &CudaStream,
    ) -> Result<()> {
        // SAFETY: the slice is borrowed mutably for the call, and every bit pattern is a valid `Pod`.
        unsafe { self.copy_slice_rows::<T>(Span::of_mut(to), || from.read_on(stream), Down, rows, stream) }
    }

    fn copy_buffer_rows<'a, T: Pod>(
        &self,
        buffer: &Buffer<T, impl Storage>,
        device: impl FnOnce() -> (Span, SyncOnDrop<'a>),
        direction: Direction,
        rows: Rows,
        stream: &CudaStream,
    ) -> Result<()> {
        on_stream(stream, |context, ours| {
            let (device, _device_guard) = device();
            let bytes = rows.between::<T>(buffer.span(), device, direction)?;
            let _host_guard = buffer.tracker().before_copier_copy(stream, context, direction, false)?;
            // SAFETY: the rows are checked, and both owners record the use. The CPU's access waits for it.
            unsafe { self.0.copy_2d(bytes, ours) }
        })
    }

    /// # Safety
    /// The elements of `host` are borrowed for the call: mutably, for a download.
    unsafe fn copy_slice_rows<'a, T>(
        &self,
        host: Span,
        device: impl FnOnce() -> (Span, SyncOnDrop<'a>),
        direction: Direction,
        rows: Rows,
        stream: &CudaStream,
    ) -> Result<()> {
        on_stream(stream, |_, stream| {
            let (device, _device_guard) = device();
            let bytes = rows.between::<T>(host, device, direction)?;
            // SAFETY: passed on to the caller, and the owner of the GPU's range records the use.
            unsafe { self.0.copy_2d_now(bytes, stream, finish_or_abort) }
        })
    }
}
