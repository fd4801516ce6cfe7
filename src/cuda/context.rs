//! Choosing a GPU, and borrowing its primary context.

use super::{Device, Driver, code};
use crate::error::Result;
use crate::sync::Unpoisoned;
use cudarc::driver::sys::{CUcontext, CUstreamCaptureMode};
use std::marker::PhantomData;
use std::ptr::null_mut;

/// One life of a GPU's primary context. A device reset ends it, and the next one has the same handle.
#[derive(Clone, Copy)]
pub struct Primary {
    pub(super) driver: &'static Driver,
    device: Device,
    handle: usize,
    /// Zero on drivers before 12.0, which cannot tell lives apart.
    id: u64,
}

/// Lets this thread make calls that would otherwise ruin another thread's graph capture.
pub(super) struct Relaxed {
    driver: &'static Driver,
    previous: Option<i32>,
    _this_thread: PhantomData<*const ()>,
}

/// Keeps a context current, in relaxed capture mode.
pub(super) struct Entered(Relaxed);

impl Driver {
    /// The GPU of this thread's current context.
    pub fn current_device(&self) -> Option<Device> {
        let (mut context, mut device) = (null_mut(), 0);
        // SAFETY: both pointers are to live values.
        let found = unsafe {
            self.table.cuCtxGetCurrent(&mut context).ok()
                && !context.is_null()
                && self.table.cuCtxGetDevice(&mut device).ok()
        };
        found.then_some(device)
    }

    /// The current GPU, else one that the process already uses, else the first.
    pub fn default_device(&self) -> Device {
        let active = || self.devices().find(|&device| self.is_active(device).unwrap_or(false));
        self.current_device().or_else(active).unwrap_or(0)
    }

    /// Retains the primary context for good: its last release would reset it under its other users.
    pub fn primary(&'static self, device: Device) -> Result<Primary> {
        let slot = &self.primaries[device as usize];
        let known = *slot.lock().unpoisoned();
        if let Some(primary) = known
            && !primary.is_gone()?
        {
            return Ok(primary);
        }
        let _relaxed = self.relax()?;
        let mut handle = null_mut();
        // SAFETY: the pointer is to a live handle.
        unsafe { self.table.cuDevicePrimaryCtxRetain(&mut handle, device) }.check()?;
        let primary = Primary { driver: self, device, handle: handle as usize, id: self.context_id(handle)? };
        *slot.lock().unpoisoned() = Some(primary);
        Ok(primary)
    }

    fn is_active(&self, device: Device) -> Result<bool> {
        let (mut flags, mut active) = (0, 0);
        // SAFETY: both pointers are to live integers.
        unsafe { self.table.cuDevicePrimaryCtxGetState(device, &mut flags, &mut active) }.check()?;
        Ok(active != 0)
    }

    fn context_id(&self, context: CUcontext) -> Result<u64> {
        let mut id = 0;
        // SAFETY: the handle came from the driver, and the pointer is to a live integer.
        let answer = unsafe { self.table.cuCtxGetId(context, &mut id) };
        if answer.code == code::NOT_SUPPORTED { Ok(0) } else { answer.check().map(|()| id) }
    }

    pub(super) fn relax(&'static self) -> Result<Relaxed> {
        let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED as i32;
        // SAFETY: the pointer is to a live integer.
        let answer = unsafe { self.table.cuThreadExchangeStreamCaptureMode(&mut mode) };
        let previous = if answer.code == code::NOT_SUPPORTED { None } else { Some(answer.check().map(|()| mode)?) };
        Ok(Relaxed { driver: self, previous, _this_thread: PhantomData })
    }

    fn enter(&'static self, context: usize) -> Result<Entered> {
        let relaxed = self.relax()?;
        // SAFETY: the handle came from the driver.
        unsafe { self.table.cuCtxPushCurrent_v2(context as CUcontext) }.check()?;
        Ok(Entered(relaxed))
    }
}

impl Primary {
    /// Whether the device was reset since. What was pinned in this context is then pinned no more.
    pub fn is_gone(&self) -> Result<bool> {
        Ok(!self.driver.is_active(self.device)? || self.driver.context_id(self.handle as CUcontext)? != self.id)
    }

    pub(super) fn enter(&self) -> Result<Entered> {
        self.driver.enter(self.handle)
    }
}

impl Drop for Relaxed {
    fn drop(&mut self) {
        if let Some(mode) = &mut self.previous {
            // SAFETY: the pointer is to a live integer.
            let _ = unsafe { self.driver.table.cuThreadExchangeStreamCaptureMode(mode) };
        }
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        let mut popped = null_mut();
        // SAFETY: this thread pushed the context, and the pointer is to a live handle.
        let _ = unsafe { self.0.driver.table.cuCtxPopCurrent_v2(&mut popped) };
    }
}
