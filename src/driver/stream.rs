//! The caller's streams.

use super::capture::{Capture, GraphCapture};
use super::context::{self, Context};
use super::event::Event;
use super::instance::Driver;
use super::table::Table;
use super::transfer::{Direction, Transfer};
use crate::base::error::Result;
use cudarc::driver::sys::{CUcontext, CUstream};
use std::ffi::c_void;
use std::ptr::null_mut;

/// `CU_STREAM_LEGACY`. With NULL, it names the current context's legacy default stream.
const LEGACY_HANDLE: usize = 1;
/// `CU_STREAM_PER_THREAD`, the highest of the handles that name a default stream.
const PER_THREAD_HANDLE: usize = 2;

/// A stream of the caller's, valid for the length of one call.
#[derive(Clone, Copy)]
pub struct Stream {
    driver: &'static Driver,
    handle: CUstream,
}

impl Stream {
    /// # Safety
    /// `handle` is a live stream or a default stream's handle, and stays so while the result is used.
    pub unsafe fn new(driver: &'static Driver, handle: *mut c_void) -> Self {
        Self { driver, handle: handle.cast() }
    }

    #[inline]
    pub(super) fn driver(self) -> &'static Driver {
        self.driver
    }

    #[inline]
    pub(super) fn handle(self) -> CUstream {
        self.handle
    }

    #[inline]
    fn table(self) -> &'static Table {
        self.driver.table()
    }

    /// Returns whether the handle names a default stream of whichever context is current.
    #[inline]
    pub(super) fn is_default(self) -> bool {
        self.handle as usize <= PER_THREAD_HANDLE
    }

    pub(super) fn is_legacy_default(self) -> bool {
        self.handle as usize <= LEGACY_HANDLE
    }

    /// Returns the capture status. Call it before [`Self::identity`], which would invalidate a capture.
    #[inline(always)]
    pub fn capture(self) -> Result<Capture> {
        // SAFETY: the stream is live.
        unsafe { Capture::of(self.table(), self.handle) }
    }

    /// Returns the capture that is in progress, or `None` unless the status is [`Capture::Active`].
    pub fn active_capture(self) -> Result<Option<GraphCapture>> {
        // SAFETY: the stream is live, and CUDA forbids ending a capture while another call uses one of its streams.
        unsafe { GraphCapture::of(self.table(), self.handle) }
    }

    /// Returns an identity that no other stream ever has, whereas handles are reused: the stream's id and, for a
    /// default stream, its context's. Returns `None` before CUDA 12.0.
    #[inline(always)]
    pub fn identity(self) -> Result<Option<(u64, u64)>> {
        let mut id = 0;
        // SAFETY: the stream is live, and the pointer is to a live integer.
        if !unsafe { self.table().cuStreamGetId(self.handle, &mut id) }.check_supported()? {
            return Ok(None);
        }
        Ok(Some((id, if self.is_default() { self.own_context_id()? } else { 0 })))
    }

    #[inline(never)]
    fn own_context_id(self) -> Result<u64> {
        Ok(self.own_context()?.unique_id().unwrap_or(0))
    }

    /// Returns the context whose events, kernels and memory the stream accepts. For a green context's stream, that is
    /// the primary context.
    pub fn context(self) -> Result<Context> {
        match self.primary_if_green()? {
            Some(primary) => Context::from_handle(self.table(), primary),
            None => self.own_context(),
        }
    }

    /// Returns the stream's context if that is a green one.
    ///
    /// # Safety
    /// `handle` is the stream's context, and is live.
    pub unsafe fn green_context(self, handle: CUcontext) -> Result<Option<Context>> {
        let context = Context::from_handle(self.table(), handle)?;
        let is_green = context.within(|| self.primary_if_green())?.is_some();
        Ok(is_green.then(|| context.marked_green()))
    }

    fn primary_if_green(self) -> Result<Option<CUcontext>> {
        // SAFETY: the stream is live.
        unsafe { context::primary_if_green(self.table(), self.handle) }
    }

    fn own_context(self) -> Result<Context> {
        let mut handle = null_mut();
        // SAFETY: the stream is live, and the pointer is to a live handle.
        unsafe { self.table().cuStreamGetCtx(self.handle, &mut handle) }.check()?;
        Context::from_handle(self.table(), handle)
    }

    /// # Safety
    /// The event belongs to [`Self::context`].
    #[inline(always)]
    pub unsafe fn record(self, event: Event) -> Result<()> {
        // SAFETY: the stream is live, and therefore so is the event's context.
        unsafe { self.table().cuEventRecord(event.handle(), self.handle) }.check()
    }

    /// Queues a copy. It needs a current context.
    ///
    /// # Safety
    /// Nothing else uses the host range: until the copy has run if the range is pinned, or else until this returns.
    #[inline]
    pub unsafe fn copy(self, Transfer { direction, device, host, len }: Transfer) -> Result<()> {
        let (table, stream) = (self.table(), self.handle);
        // SAFETY: the stream is live, the driver checks the device range, and the caller vouches for the host range.
        unsafe {
            match direction {
                Direction::Up => table.cuMemcpyHtoDAsync_v2(device as _, host as *const c_void, len, stream),
                Direction::Down => table.cuMemcpyDtoHAsync_v2(host as *mut c_void, device as _, len, stream),
            }
        }
        .check()
    }

    /// Queues the zeroing of GPU memory. It needs a current context.
    ///
    /// # Safety
    /// Nothing else uses the range until that has run.
    pub unsafe fn zero(self, device: usize, len: usize) -> Result<()> {
        // SAFETY: the stream is live, and the caller vouches for the range.
        unsafe { self.table().cuMemsetD8Async(device as _, 0, len, self.handle) }.check()
    }
}
