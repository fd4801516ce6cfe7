//! Host memory that is pinned in a context: by registration, or by the driver's own allocator.

use super::{Context, code};
use crate::base::error::{Error, Result};
use cudarc::driver::sys;
use std::ffi::c_void;
use std::ops::Range;

/// Portable and mapped: every context may copy it, and every kernel may read it.
const EVERYWHERE: u32 = sys::CU_MEMHOSTREGISTER_PORTABLE | sys::CU_MEMHOSTREGISTER_DEVICEMAP;

/// Pinned host memory. Unpinning waits for every running kernel, so only [`Self::unpin`] does it, never a drop.
pub struct Pin {
    context: Context,
    pub base: usize,
    /// Whether the driver made the memory too, so that it goes with the pin.
    allocated: bool,
    /// Whether its context is known to be gone, which an old driver forgets when the next one starts.
    pub stale: bool,
}

impl Pin {
    /// # Safety
    /// `range` stays mapped until it is unpinned.
    pub unsafe fn register(context: Context, range: &Range<usize>, read_only: bool) -> Result<Self> {
        let _entered = context.enter()?;
        let flags = EVERYWHERE | if read_only { sys::CU_MEMHOSTREGISTER_READ_ONLY } else { 0 };
        let explain = |error: Error| match error.cuda_code() {
            code::NOT_SUPPORTED if read_only => {
                error.advise("this GPU cannot pin read-only memory; pin a writable copy")
            }
            _ => error,
        };
        // SAFETY: the driver checks the range, and the caller keeps it mapped.
        unsafe { context.driver.table.cuMemHostRegister_v2(range.start as *mut c_void, range.len(), flags) }
            .check()
            .map_err(explain)?;
        Ok(Self { context, base: range.start, allocated: false, stale: false })
    }

    pub fn allocate(context: Context, len: usize, write_combined: bool) -> Result<Self> {
        let _entered = context.enter()?;
        let flags = EVERYWHERE | if write_combined { sys::CU_MEMHOSTALLOC_WRITECOMBINED } else { 0 };
        let mut base = std::ptr::null_mut();
        // SAFETY: the pointer is to a live pointer.
        unsafe { context.driver.table.cuMemHostAlloc(&mut base, len, flags) }.check()?;
        Ok(Self { context, base: base as usize, allocated: true, stale: false })
    }

    pub fn context(&self) -> Context {
        self.context
    }

    /// # Safety
    /// It has not succeeded before, and memory that the driver allocated is not used again.
    pub unsafe fn unpin(&self) -> Result<()> {
        // After a reset the address may be pinned again by someone else.
        if self.stale || self.context.is_gone()? {
            return Ok(());
        }
        let (_entered, table) = (self.context.enter()?, &self.context.driver.table);
        // SAFETY: the pin is ours and alive, and the caller has finished with it.
        let answer = unsafe {
            if self.allocated { table.cuMemFreeHost(self.pointer()) } else { table.cuMemHostUnregister(self.pointer()) }
        };
        if answer.code == code::NOT_REGISTERED { Ok(()) } else { answer.check() }
    }

    fn pointer(&self) -> *mut c_void {
        self.base as *mut c_void
    }
}

impl Context {
    pub fn walks_host_page_tables(&self) -> Result<bool> {
        let (_entered, mut device) = (self.enter()?, 0);
        // SAFETY: the pointer is to a live integer.
        unsafe { self.driver.table.cuCtxGetDevice(&mut device) }.check()?;
        self.driver.reads_pageable_memory(device)
    }

    /// Where kernels find a pinned address.
    pub fn device_address(&self, address: usize) -> Result<usize> {
        let (_entered, mut found) = (self.enter()?, 0);
        // SAFETY: the driver only looks the address up, and the other pointer is to a live integer.
        let answer = unsafe { self.driver.table.cuMemHostGetDevicePointer_v2(&mut found, address as *mut c_void, 0) };
        // With confidential computing, `cuMemHostAlloc` gives managed memory, which this call refuses.
        if answer.code == code::INVALID_VALUE && self.locate_entered(address)?.is_some_and(|known| known.managed) {
            return Ok(address);
        }
        answer.check().map(|()| found as usize)
    }
}
