//! Choosing a GPU, and borrowing a context.

use super::{Device, Driver, code};
use crate::base::error::{Result, error};
use crate::base::sync::Unpoisoned;
use cudarc::driver::sys::{CUcontext, CUstreamCaptureMode};
use std::marker::PhantomData;
use std::ptr::null_mut;

/// One life of a context. A device reset ends a primary context's, and the next one has the same handle.
#[derive(Clone, Copy)]
pub struct Context {
    pub(super) driver: &'static Driver,
    pub(super) handle: usize,
    /// Drivers before 12.0 cannot tell lives apart.
    id: Option<u64>,
    /// The GPU, if we retained this as its primary context.
    primary_of: Option<Device>,
    /// Whether it is known to be a green context, whose work is also its primary context's.
    pub(super) green: bool,
}

/// Lets this thread make calls that would otherwise ruin another thread's graph capture.
pub(super) struct Relaxed {
    driver: &'static Driver,
    previous: Option<i32>,
    _this_thread: PhantomData<*const ()>,
}

/// Keeps a context current, in relaxed capture mode.
pub(super) struct Entered {
    relaxed: Relaxed,
    pushed: bool,
}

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

    /// The handle of this thread's current context, or 0. It is far cheaper than asking for its GPU.
    #[inline]
    pub fn current_handle(&self) -> usize {
        let mut context = null_mut();
        // SAFETY: the pointer is to a live handle, which a failure leaves NULL.
        let _ = unsafe { self.table.cuCtxGetCurrent(&mut context) };
        context as usize
    }

    /// The current GPU, else one that the process already uses, else the first.
    pub fn default_device(&self) -> Device {
        let active = || self.devices().find(|&device| self.is_active(device).unwrap_or(false));
        self.current_device().or_else(active).unwrap_or(0)
    }

    /// Retains the primary context for good: its last release would reset it under its other users.
    pub fn primary(&'static self, device: Device) -> Result<Context> {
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
        let primary = self.context(handle, Some(device))?;
        *slot.lock().unpoisoned() = Some(primary);
        Ok(primary)
    }

    /// The primary context of every GPU that has one.
    pub fn active_primaries(&'static self) -> Result<Vec<Context>> {
        let primary = |device| self.is_active(device)?.then(|| self.primary(device)).transpose();
        self.devices().filter_map(|device| primary(device).transpose()).collect()
    }

    pub(super) fn current_context(&'static self) -> Result<Option<Context>> {
        let mut handle = null_mut();
        // SAFETY: the pointer is to a live handle.
        unsafe { self.table.cuCtxGetCurrent(&mut handle) }.check()?;
        let life = if handle.is_null() { None } else { self.life_of(handle)? };
        Ok(life.map(|id| Context { driver: self, handle: handle as usize, id, primary_of: None, green: false }))
    }

    /// Whether we have retained `context` as a primary one.
    pub(super) fn has_retained(&self, context: &Context) -> bool {
        self.primaries.iter().any(|slot| slot.lock().unpoisoned().is_some_and(|primary| primary.is_same(context)))
    }

    /// Whether it can tell a context from the one that had its handle before a reset.
    pub fn dates_contexts(&self) -> bool {
        self.table.has_context_ids()
    }

    pub(super) fn context(&'static self, handle: CUcontext, primary_of: Option<Device>) -> Result<Context> {
        let id = self.life_of(handle)?.ok_or_else(|| error!(Cuda, "the context was destroyed or reset"))?;
        Ok(Context { driver: self, handle: handle as usize, id, primary_of, green: false })
    }

    fn is_active(&self, device: Device) -> Result<bool> {
        let (mut flags, mut active) = (0, 0);
        // SAFETY: both pointers are to live integers.
        unsafe { self.table.cuDevicePrimaryCtxGetState(device, &mut flags, &mut active) }.check()?;
        Ok(active != 0)
    }

    /// The context's id, where the driver has ids, or `None` if it is not alive.
    ///
    /// The driver's documentation leaves a destroyed handle undefined. Version 580 answers with an error.
    fn life_of(&self, context: CUcontext) -> Result<Option<Option<u64>>> {
        let (mut id, mut version) = (0, 0);
        // SAFETY: the handle came from the driver, and the pointer is to a live integer.
        let mut answer = unsafe { self.table.cuCtxGetId(context, &mut id) };
        let id = (answer.code != code::NOT_SUPPORTED).then_some(id);
        if id.is_none() {
            // SAFETY: as above.
            answer = unsafe { self.table.cuCtxGetApiVersion(context, &mut version) };
        }
        match answer.code {
            code::CONTEXT_DESTROYED | code::INVALID_CONTEXT => Ok(None),
            code::NOT_SUPPORTED => Ok(Some(None)),
            _ => answer.check().map(|()| Some(id)),
        }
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
        Ok(Entered { relaxed, pushed: true })
    }

    /// Enters the context that is current.
    pub(super) fn stay(&'static self) -> Result<Entered> {
        Ok(Entered { relaxed: self.relax()?, pushed: false })
    }
}

impl Context {
    pub fn id(&self) -> Option<u64> {
        self.id
    }

    pub fn is_green(&self) -> bool {
        self.green
    }

    pub fn is_same(&self, other: &Self) -> bool {
        (self.handle, self.id) == (other.handle, other.id)
    }

    /// Whether it was destroyed or reset. Its work has then ended, and what was pinned in it is pinned no more.
    pub fn is_gone(&self) -> Result<bool> {
        let inactive =
            self.primary_of.map_or(Ok(false), |device| self.driver.is_active(device).map(|active| !active))?;
        Ok(inactive
            || self
                .driver
                .life_of(self.handle as CUcontext)?
                .is_none_or(|id| id.zip(self.id).is_some_and(|(now, then)| now != then)))
    }

    /// Runs `work` with this context current, in relaxed capture mode.
    pub fn within<R>(&self, work: impl FnOnce() -> Result<R>) -> Result<R> {
        let _entered = self.enter()?;
        work()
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
        if self.pushed {
            let mut popped = null_mut();
            // SAFETY: this thread pushed the context, and the pointer is to a live handle.
            let _ = unsafe { self.relaxed.driver.table.cuCtxPopCurrent_v2(&mut popped) };
        }
    }
}
