//! Host memory that is pinned in a context: by registration, or by the driver's own allocator.

use super::context::Context;
use super::failure::{Failure, code};
use crate::base::error::Result;
use cudarc::driver::sys;
use std::ffi::c_void;
use std::ops::Range;

/// Every context may copy the memory, and every kernel may access it. `cuMemHostAlloc` has the same values for these.
const PORTABLE_AND_MAPPED: u32 = sys::CU_MEMHOSTREGISTER_PORTABLE | sys::CU_MEMHOSTREGISTER_DEVICEMAP;

/// Pinned host memory. Unpinning waits for every running kernel, so only [`Self::unpin`] does it, never a drop.
pub struct Pin {
    context: Context,
    base: usize,
    /// Whether the driver allocated the memory, so that unpinning frees it.
    allocated: bool,
    /// Set by [`Self::mark_stale`].
    stale: bool,
}

impl Pin {
    /// Pins existing memory with `cuMemHostRegister`.
    ///
    /// # Safety
    /// `range` stays mapped until it is unpinned.
    pub unsafe fn register(context: Context, range: &Range<usize>, read_only: bool) -> Result<Self> {
        let _entered = context.enter()?;
        let flags = PORTABLE_AND_MAPPED | if read_only { sys::CU_MEMHOSTREGISTER_READ_ONLY } else { 0 };
        // SAFETY: the driver checks the range, and the caller keeps it mapped.
        match unsafe { context.table().cuMemHostRegister_v2(range.start as *mut c_void, range.len(), flags) }.check() {
            Ok(()) => Ok(Self { context, base: range.start, allocated: false, stale: false }),
            Err(error) if read_only && Failure::NotSupported.caused(&error) => {
                Err(error.advise("this GPU cannot pin read-only memory; pin a writable copy"))
            }
            Err(error) => Err(error),
        }
    }

    /// Allocates pinned memory with `cuMemHostAlloc`.
    pub fn allocate(context: Context, len: usize, write_combined: bool) -> Result<Self> {
        let _entered = context.enter()?;
        let flags = PORTABLE_AND_MAPPED | if write_combined { sys::CU_MEMHOSTALLOC_WRITECOMBINED } else { 0 };
        let mut base = std::ptr::null_mut();
        // SAFETY: the pointer is to a live pointer.
        unsafe { context.table().cuMemHostAlloc(&mut base, len, flags) }.check()?;
        Ok(Self { context, base: base as usize, allocated: true, stale: false })
    }

    pub fn base(&self) -> usize {
        self.base
    }

    /// Records that a device reset has unpinned the memory. A driver without context ids cannot tell that once the next
    /// context has started.
    pub fn mark_stale(&mut self) {
        self.stale = true;
    }

    /// Unregisters or frees the memory, which waits for running kernels. Does nothing if the context is gone.
    ///
    /// # Safety
    /// It has not succeeded before, and memory that the driver allocated is not used again.
    pub unsafe fn unpin(&self) -> Result<()> {
        // After a reset, someone else may have pinned the same address.
        if self.stale || self.context.is_gone()? {
            return Ok(());
        }
        let (_entered, table, base) = (self.context.enter()?, self.context.table(), self.base as *mut c_void);
        // SAFETY: the pin is ours and alive, and the caller has finished with it.
        let status =
            unsafe { if self.allocated { table.cuMemFreeHost(base) } else { table.cuMemHostUnregister(base) } };
        if status.code == code::NOT_REGISTERED { Ok(()) } else { status.check() }
    }
}
