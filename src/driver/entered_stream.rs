//! Queuing several operations on a stream, with its context made current once.

use super::capture;
use super::context::{Context, ContextGuard};
use super::instance::Driver;
use super::kernel::Kernel;
use super::pointer::PointerAttributes;
use super::stream::Stream;
use super::table::{Copy2d, Copy2dEnd, CopyAttributes, Location};
use super::transfer::{Direction, StridedTransfer, Transfer};
use crate::base::error::Result;
use std::ffi::c_void;
use std::ptr::null_mut;

/// `CU_DEVICE_ATTRIBUTE_MAX_PITCH`, which is the same on every GPU.
const MAX_PITCH: usize = i32::MAX as usize;

/// A stream whose context is current, with the thread in relaxed capture mode, until drop.
pub struct EnteredStream {
    pub stream: Stream,
    /// The result of [`Stream::context`].
    pub context: Context,
    _guard: ContextGuard,
}

impl EnteredStream {
    pub fn new(stream: Stream) -> Result<Self> {
        let context = stream.context()?;
        // A default stream's context is current already. If that is a green context, pushing the primary one would make
        // the handle name another stream.
        let guard = if stream.is_default() { ContextGuard::keep_current(context.table()) } else { context.enter() }?;
        Ok(Self { stream, context, _guard: guard })
    }

    /// Enters `context`, for its legacy default stream. It asks nothing of that stream, so no capture is disturbed.
    pub fn legacy_default(driver: &'static Driver, context: Context) -> Result<Self> {
        // SAFETY: NULL is a default stream's handle.
        Ok(Self { stream: unsafe { Stream::new(driver, null_mut()) }, context, _guard: context.enter()? })
    }

    /// Runs code of the program's. That may set another context, under which a default stream's handle would name another
    /// stream.
    pub fn call_back<R>(&self, callback: impl FnOnce() -> R) -> Result<R> {
        let _guard = ContextGuard::restoring_current(self.context.table())?;
        Ok(callback())
    }

    /// Like [`Context::locate`], without making the context current again.
    pub fn locate(&self, address: usize) -> Result<Option<PointerAttributes>> {
        self.context.locate_while_current(address)
    }

    /// Returns whether [`Self::copy_batch`] is safe on this stream, provided that the stream is not being captured.
    ///
    /// `cuMemcpyBatchAsync` refuses the legacy default stream, and has two bugs:
    /// - It sometimes fails another thread's launch, on the same stream, of a graph that holds a user object.
    /// - Where registered memory has a device address of its own, the host address faults the context. No pointer
    ///   attribute tells registered memory from other pinned memory, so the call is never used on such a system.
    pub fn can_copy_batch(&self) -> bool {
        let capabilities = self.stream.driver().capabilities();
        capabilities.has_batch_copies()
            && !self.stream.is_legacy_default()
            && !capture::has_user_objects()
            && capabilities.registered_memory_keeps_its_address().unwrap_or(false)
    }

    /// Queues all the transfers in one driver call. Returns false, with nothing queued, if that is not supported.
    ///
    /// # Safety
    /// The host ranges are pinned, and nothing else uses them until the copies have run.
    pub unsafe fn copy_batch(&self, transfers: &[Transfer]) -> Result<bool> {
        const IN_STREAM_ORDER: i32 = 1;
        let (mut to, mut from): (Vec<_>, Vec<_>) = transfers.iter().map(Transfer::ends).unzip();
        let mut sizes: Vec<_> = transfers.iter().map(|transfer| transfer.len).collect();
        let mut attributes = CopyAttributes { order: IN_STREAM_ORDER, hints: [Location::UNSPECIFIED; 2], flags: 0 };
        let (mut first, mut failed) = (0, 0);
        let (table, stream) = (self.context.table(), self.stream.handle());
        let (to, from, sizes, count) = (to.as_mut_ptr(), from.as_mut_ptr(), sizes.as_mut_ptr(), transfers.len());
        // SAFETY: the arrays have `count` entries, the other pointers are to live values, and the caller vouches for
        // the ranges.
        unsafe { table.cuMemcpyBatchAsync(to, from, sizes, count, &mut attributes, &mut first, 1, &mut failed, stream) }
            .check_supported()
    }

    /// Queues a 2D copy, or a copy for each row if the rows are too far apart for one.
    ///
    /// # Safety
    /// As for [`Stream::copy`], for each row. Each end lies in one allocation, or is pageable.
    pub unsafe fn copy_strided(&self, transfer: StridedTransfer) -> Result<()> {
        let StridedTransfer { row, rows, device_pitch, host_pitch } = transfer;
        if rows == 1 || device_pitch.max(host_pitch) > MAX_PITCH {
            // SAFETY: passed on to the caller.
            return (0..rows).try_for_each(|index| unsafe { self.stream.copy(transfer.row(index)) });
        }
        let (host, device) = (Copy2dEnd::on_host(row.host, host_pitch), Copy2dEnd::on_device(row.device, device_pitch));
        let (from, to) = if row.direction == Direction::Up { (host, device) } else { (device, host) };
        let copy = Copy2d { from, to, width: row.len, height: rows };
        // SAFETY: the stream is live, the driver copies the struct, and the caller vouches for the rows.
        unsafe { self.context.table().cuMemcpy2DAsync_v2(&copy, self.stream.handle()) }.check()
    }

    /// Queues a kernel on a one-dimensional grid.
    ///
    /// # Safety
    /// The kernel belongs to this context. `arguments` points to a value for each of its parameters, and the kernel is
    /// safe to run with those.
    pub unsafe fn launch(
        &self,
        kernel: Kernel,
        blocks: u32,
        threads: u32,
        arguments: &mut [*mut c_void],
    ) -> Result<()> {
        let (table, stream, arguments) = (self.context.table(), self.stream.handle(), arguments.as_mut_ptr());
        // SAFETY: the stream is live, the driver copies the arguments, and the caller vouches for the kernel.
        unsafe {
            table.cuLaunchKernel(kernel.function(), blocks, 1, 1, threads, 1, 1, 0, stream, arguments, null_mut())
        }
        .check()
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is live.
        unsafe { self.context.table().cuStreamSynchronize(self.stream.handle()) }.check()
    }
}
