//! Host memory made with the driver's virtual memory calls. It needs no context, and stalls no other thread.

use super::table::{Access, AllocationProperties, Location};
use super::{Driver, HOST_NUMA_ID, code};
use crate::base::deferred;
use crate::base::error::{Kind, Result, ensure};
use std::ops::Range;
use std::sync::Arc;

// cudarc has these only when it is built for CUDA 12.2 or later.
const VIRTUAL_MEMORY_SUPPORTED: i32 = 102;
const HOST_NUMA_VIRTUAL_MEMORY_SUPPORTED: i32 = 141;
const ON_DEVICE: i32 = 1;
const ON_HOST_NODE: i32 = 3;
const PINNED: i32 = 1;
const READ_WRITE: i32 = 3;

/// Reserved addresses, freed on drop.
pub struct Reservation {
    driver: &'static Driver,
    range: Range<usize>,
}

fn properties(node: i32) -> AllocationProperties {
    let location = Location { kind: ON_HOST_NODE, id: node };
    AllocationProperties { kind: PINNED, handle_types: 0, location, unused: [0; 2] }
}

impl Driver {
    /// The unit in which memory is mapped. The error is `Unsupported` unless every GPU could use such memory.
    pub fn map_granule(&self) -> Result<usize> {
        let probe = || {
            for device in self.devices() {
                let supported = self.attribute(device, VIRTUAL_MEMORY_SUPPORTED)? != 0;
                ensure!(supported, Unsupported, "GPU {device} has no virtual memory management");
                // Earlier drivers that can map host memory do not know this attribute.
                let for_host = match self.attribute(device, HOST_NUMA_VIRTUAL_MEMORY_SUPPORTED) {
                    Err(error) if error.cuda_code() == code::INVALID_VALUE => 1,
                    known => known?,
                };
                ensure!(for_host != 0, Unsupported, "GPU {device} cannot use it");
            }
            // Drivers before 12.2, which cannot map host memory, do not know this attribute.
            let (node, mut granule) = (self.attribute(0, HOST_NUMA_ID)?.max(0), 0);
            // SAFETY: both pointers are to live values.
            unsafe { self.table.cuMemGetAllocationGranularity(&mut granule, &properties(node), 0) }.check()?;
            ensure!(granule.is_power_of_two(), Unsupported, "its granule is {granule} bytes");
            Ok(granule)
        };
        probe().map_err(|error: crate::base::error::Error| match error.cuda_code() {
            code::NOT_PERMITTED => error,
            _ => error.with_kind(Kind::Unsupported).during("this driver cannot map host memory"),
        })
    }
}

impl Reservation {
    pub fn new(driver: &'static Driver, len: usize, alignment: usize) -> Result<Self> {
        let mut base = 0;
        // SAFETY: the pointer is to a live integer.
        unsafe { driver.table.cuMemAddressReserve(&mut base, len, alignment, 0, 0) }.check()?;
        Ok(Self { driver, range: base as usize..base as usize + len })
    }

    pub fn range(&self) -> Range<usize> {
        self.range.clone()
    }

    /// Puts memory of a NUMA node behind `piece`, for the host and every GPU. The driver refuses a piece in use.
    pub fn map(self: &Arc<Self>, piece: &Range<usize>, node: i32) -> Result<()> {
        assert!(self.range.start <= piece.start && piece.end <= self.range.end);
        let (table, base, len) = (&self.driver.table, piece.start as _, piece.len());
        let properties = properties(node);
        let users = self.driver.devices().map(|id| Location { kind: ON_DEVICE, id }).chain([properties.location]);
        let access: Vec<_> = users.map(|location| Access { location, flags: READ_WRITE }).collect();
        let mut handle = 0;
        // SAFETY: both pointers are to live values.
        unsafe { table.cuMemCreate(&mut handle, len, &properties, 0) }.check()?;
        // SAFETY: the piece is in our reservation.
        let mapped = unsafe { table.cuMemMap(base, len, 0, handle, 0) }.check();
        // SAFETY: the handle is ours, and is released once.
        let release = move || unsafe { table.cuMemRelease(handle) }.check();
        // From here the mapping alone keeps the memory alive.
        deferred::undo(if mapped.is_ok() { 0 } else { len }, false, release);
        mapped?;
        // SAFETY: the piece is mapped, and the pointer is to `access.len()` entries.
        unsafe { table.cuMemSetAccess(base, len, access.as_ptr(), access.len()) }.check().inspect_err(|_| {
            let (this, piece) = (self.clone(), piece.clone());
            // SAFETY: nobody has seen the piece.
            deferred::undo(len, false, move || unsafe { this.unmap(&piece) });
        })
    }

    /// # Safety
    /// `piece` is one that was mapped, and neither the CPU nor a GPU uses it: the driver does not wait for copies.
    pub unsafe fn unmap(&self, piece: &Range<usize>) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe { self.driver.table.cuMemUnmap(piece.start as _, piece.len()) }.check()
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let (table, base, len) = (&self.driver.table, self.range.start, self.range.len());
        // SAFETY: the addresses are ours, and every piece in them holds the reservation alive.
        deferred::undo(0, false, move || unsafe { table.cuMemAddressFree(base as _, len) }.check());
    }
}
