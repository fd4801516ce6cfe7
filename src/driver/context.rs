//! CUDA contexts: telling them apart across resets, making one current, and the calls that need one.

use super::capabilities;
use super::capture::RelaxedMode;
use super::event::Event;
use super::failure::code;
use super::pointer::PointerAttributes;
use super::table::{Device, Table};
use crate::base::error::{Result, error};
use cudarc::driver::sys::{CUcontext, CUevent_flags, CUstream};
use std::ffi::c_void;
use std::ptr::null_mut;

/// A context, from its creation until it is destroyed or reset. After a device reset the primary context has the same
/// handle, but is another `Context`.
#[derive(Clone, Copy)]
pub struct Context {
    table: &'static Table,
    handle: usize,
    /// `None` before CUDA 12.0.
    id: Option<u64>,
    /// The GPU, if we retained this as its primary context.
    primary_of: Option<Device>,
    /// Whether it is known to be a green context, whose work is also its primary context's.
    green: bool,
}

impl Context {
    /// Returns the context that has `handle` now. Fails if there is none.
    pub(super) fn from_handle(table: &'static Table, handle: CUcontext) -> Result<Self> {
        Self::if_alive(table, handle)?.ok_or_else(|| error!(Cuda, "the context was destroyed or reset"))
    }

    /// Returns this thread's current context, unless it has none or that is gone.
    pub(super) fn current(table: &'static Table) -> Result<Option<Self>> {
        let mut handle = null_mut();
        // SAFETY: the pointer is to a live handle.
        unsafe { table.cuCtxGetCurrent(&mut handle) }.check()?;
        if handle.is_null() { Ok(None) } else { Self::if_alive(table, handle) }
    }

    /// Retains a GPU's primary context. It is never released: the last release would reset it under its other users.
    pub(super) fn retain_primary(table: &'static Table, device: Device) -> Result<Self> {
        let (_relaxed, mut handle) = (RelaxedMode::enter(table)?, null_mut());
        // SAFETY: the pointer is to a live handle.
        unsafe { table.cuDevicePrimaryCtxRetain(&mut handle, device) }.check()?;
        Ok(Self { primary_of: Some(device), ..Self::from_handle(table, handle)? })
    }

    /// CUDA leaves the use of a destroyed handle undefined. Driver 580 returns an error, which this relies on.
    fn if_alive(table: &'static Table, handle: CUcontext) -> Result<Option<Self>> {
        let (mut id, mut version) = (0, 0);
        // SAFETY: the handle came from the driver, and the pointer is to a live integer.
        let mut status = unsafe { table.cuCtxGetId(handle, &mut id) };
        let has_id = status.code != code::NOT_SUPPORTED;
        if !has_id {
            // SAFETY: as above.
            status = unsafe { table.cuCtxGetApiVersion(handle, &mut version) };
        }
        if matches!(status.code, code::CONTEXT_DESTROYED | code::INVALID_CONTEXT) {
            return Ok(None);
        }
        // If the driver has neither call, the context is assumed to be alive.
        status.check_supported()?;
        Ok(Some(Self { table, handle: handle as usize, id: has_id.then_some(id), primary_of: None, green: false }))
    }

    pub(super) fn marked_green(self) -> Self {
        Self { green: true, ..self }
    }

    #[inline]
    pub(super) fn table(&self) -> &'static Table {
        self.table
    }

    pub(super) fn unique_id(&self) -> Option<u64> {
        self.id
    }

    /// Returns whether it can be told from the context that takes over its handle after a reset.
    pub fn has_unique_id(&self) -> bool {
        self.id.is_some()
    }

    pub fn is_green(&self) -> bool {
        self.green
    }

    pub fn is_same(&self, other: &Self) -> bool {
        (self.handle, self.id) == (other.handle, other.id)
    }

    /// Returns whether it was destroyed or reset. Its work has then ended, and its memory is no longer pinned.
    pub fn is_gone(&self) -> Result<bool> {
        if let Some(device) = self.primary_of
            && !is_primary_active(self.table, device)?
        {
            return Ok(true);
        }
        Ok(match Self::if_alive(self.table, self.handle as CUcontext)? {
            Some(now) => now.has_unique_id() && self.has_unique_id() && now.id != self.id,
            None => true,
        })
    }

    /// Runs `work` with this context current, in relaxed capture mode.
    pub fn within<R>(&self, work: impl FnOnce() -> Result<R>) -> Result<R> {
        let _entered = self.enter()?;
        work()
    }

    pub(super) fn enter(&self) -> Result<ContextGuard> {
        let mut guard = ContextGuard::keep_current(self.table)?;
        // SAFETY: the handle came from the driver.
        unsafe { self.table.cuCtxPushCurrent_v2(self.handle as CUcontext) }.check()?;
        guard.pushed = true;
        Ok(guard)
    }

    /// Returns whether its GPU walks the host's page tables, as on Grace.
    pub fn walks_host_page_tables(&self) -> Result<bool> {
        let (_entered, mut device) = (self.enter()?, 0);
        // SAFETY: the pointer is to a live integer.
        unsafe { self.table.cuCtxGetDevice(&mut device) }.check()?;
        capabilities::walks_host_page_tables(self.table, device)
    }

    /// Returns what the driver knows about `address`, or `None` for pageable memory and unmapped addresses.
    pub fn locate(&self, address: usize) -> Result<Option<PointerAttributes>> {
        let _entered = self.enter()?;
        self.locate_while_current(address)
    }

    pub(super) fn locate_while_current(&self, address: usize) -> Result<Option<PointerAttributes>> {
        PointerAttributes::of(self.table, self.handle, address)
    }

    /// Returns the address at which kernels find the pinned `address`.
    pub fn device_address(&self, address: usize) -> Result<usize> {
        let (_entered, mut found) = (self.enter()?, 0);
        // SAFETY: the driver only looks the address up, and the other pointer is to a live integer.
        let status = unsafe { self.table.cuMemHostGetDevicePointer_v2(&mut found, address as *mut c_void, 0) };
        // With confidential computing, `cuMemHostAlloc` returns managed memory, which this call refuses.
        if status.code == code::INVALID_VALUE && self.locate_while_current(address)?.is_some_and(|it| it.managed) {
            return Ok(address);
        }
        status.check()?;
        Ok(found as usize)
    }

    pub fn allocate_on_device(&self, len: usize) -> Result<usize> {
        let (_entered, mut address) = (self.enter()?, 0);
        // SAFETY: the pointer is to a live integer.
        unsafe { self.table.cuMemAlloc_v2(&mut address, len) }.check()?;
        Ok(address as usize)
    }

    /// Frees GPU memory, which waits for running kernels. Does nothing if the context is gone.
    ///
    /// # Safety
    /// The memory is from [`Self::allocate_on_device`], and is not used again.
    pub unsafe fn free_on_device(&self, address: usize) -> Result<()> {
        if self.is_gone()? {
            return Ok(());
        }
        let _entered = self.enter()?;
        // SAFETY: the caller owns the memory, and has finished with it.
        unsafe { self.table.cuMemFree_v2(address as _) }.check()
    }

    pub fn new_event(&self) -> Result<Event> {
        let (_entered, mut event) = (self.enter()?, null_mut());
        // SAFETY: the pointer is to a live handle.
        unsafe { self.table.cuEventCreate(&mut event, CUevent_flags::CU_EVENT_DISABLE_TIMING as u32) }.check()?;
        // SAFETY: the library never destroys an event that it creates.
        Ok(unsafe { Event::new(event) })
    }

    /// Returns a function that tells whether an event has completed. The thread is in relaxed capture mode until the
    /// function is dropped.
    ///
    /// # Safety
    /// The function is called only with events of this context, which is not gone.
    pub unsafe fn event_reader(&self) -> Result<impl Fn(Event) -> Result<bool>> {
        let (relaxed, table) = (RelaxedMode::enter(self.table)?, self.table);
        Ok(move |event: Event| {
            let _captured = &relaxed;
            // SAFETY: the caller vouches that the event's context is alive.
            let status = unsafe { table.cuEventQuery(event.handle()) };
            if status.code == code::NOT_READY { Ok(false) } else { status.check().map(|()| true) }
        })
    }
}

/// Keeps a context current and the thread in relaxed capture mode, and restores both on drop.
pub struct ContextGuard {
    table: &'static Table,
    pushed: bool,
    _relaxed: RelaxedMode,
}

impl ContextGuard {
    /// Changes only the capture mode, for a caller whose context is current already.
    pub fn keep_current(table: &'static Table) -> Result<Self> {
        Ok(Self { table, pushed: false, _relaxed: RelaxedMode::enter(table)? })
    }

    /// Pushes the current context again. Whatever context is set meanwhile, this one is current after the drop.
    pub fn restoring_current(table: &'static Table) -> Result<Self> {
        let (mut guard, mut current) = (Self::keep_current(table)?, null_mut());
        // SAFETY: the pointer is to a live handle.
        unsafe { table.cuCtxGetCurrent(&mut current) }.check()?;
        // SAFETY: the context is current, so it is live.
        unsafe { table.cuCtxPushCurrent_v2(current) }.check()?;
        guard.pushed = true;
        Ok(guard)
    }
}

impl Drop for ContextGuard {
    fn drop(&mut self) {
        if self.pushed {
            let mut popped = null_mut();
            // SAFETY: this thread pushed the context, and the pointer is to a live handle.
            let _ = unsafe { self.table.cuCtxPopCurrent_v2(&mut popped) };
        }
    }
}

/// Returns whether anyone in the process has initialised a GPU's primary context.
pub fn is_primary_active(table: &Table, device: Device) -> Result<bool> {
    let (mut flags, mut active) = (0, 0);
    // SAFETY: both pointers are to live integers.
    unsafe { table.cuDevicePrimaryCtxGetState(device, &mut flags, &mut active) }.check()?;
    Ok(active != 0)
}

/// Returns the primary context behind a green context's stream, and `None` for any other stream. Drivers before CUDA
/// 12.5 cannot tell, and always return `None`.
///
/// # Safety
/// `stream` is a live stream, or a default stream's handle.
pub unsafe fn primary_if_green(table: &Table, stream: CUstream) -> Result<Option<CUcontext>> {
    let (mut primary, mut green) = (null_mut(), null_mut());
    // SAFETY: the stream is live, and the pointers are to live handles.
    let supported = unsafe { table.cuStreamGetCtx_v2(stream, &mut primary, &mut green) }.check_supported()?;
    Ok((supported && !green.is_null()).then_some(primary))
}
