//! Host memory made with the driver's virtual memory management calls. They need no context, and stall no other thread.

use super::instance::Driver;
use super::table::{Access, AllocationProperties, Location};
use crate::base::deferred;
use crate::base::error::Result;
use std::ops::Range;
use std::sync::Arc;

/// A range of reserved addresses, freed on drop.
pub struct Reservation {
    driver: &'static Driver,
    range: Range<usize>,
}

impl Reservation {
    pub fn new(driver: &'static Driver, len: usize, alignment: usize) -> Result<Self> {
        let mut base = 0;
        // SAFETY: the pointer is to a live integer.
        unsafe { driver.table().cuMemAddressReserve(&mut base, len, alignment, 0, 0) }.check()?;
        Ok(Self { driver, range: base as usize..base as usize + len })
    }

    pub fn range(&self) -> Range<usize> {
        self.range.clone()
    }

    /// Maps new memory of a NUMA node at `piece`, accessible to the host and every GPU. Fails if it is mapped already.
    pub fn map(self: &Arc<Self>, piece: &Range<usize>, node: i32) -> Result<()> {
        const READ_WRITE: i32 = 3;
        assert!(self.range.start <= piece.start && piece.end <= self.range.end);
        let (table, base, len) = (self.driver.table(), piece.start as _, piece.len());
        let users = self.driver.devices().map(Location::device).chain([Location::host_node(node)]);
        let access: Vec<_> = users.map(|location| Access { location, flags: READ_WRITE }).collect();

        let mut handle = 0;
        // SAFETY: both pointers are to live values.
        unsafe { table.cuMemCreate(&mut handle, len, &AllocationProperties::pinned_on_node(node), 0) }.check()?;
        // SAFETY: the piece is in our reservation.
        let mapped = unsafe { table.cuMemMap(base, len, 0, handle, 0) }.check();
        // The mapping keeps the memory alive, so releasing the handle frees it only if there is no mapping.
        let freed_by_release = if mapped.is_ok() { 0 } else { len };
        // SAFETY: the handle is ours, and is released once.
        deferred::run_or_defer(freed_by_release, false, move || unsafe { table.cuMemRelease(handle) }.check());
        mapped?;

        // SAFETY: the piece is mapped, and the pointer is to `access.len()` entries.
        let granted = unsafe { table.cuMemSetAccess(base, len, access.as_ptr(), access.len()) }.check();
        if granted.is_err() {
            let (this, piece) = (self.clone(), piece.clone());
            // SAFETY: nobody has seen the piece.
            deferred::run_or_defer(len, false, move || unsafe { this.unmap(&piece) });
        }
        granted
    }

    /// # Safety
    /// `piece` was passed to [`Self::map`], and neither the CPU nor a GPU uses it: the driver does not wait for copies.
    pub unsafe fn unmap(&self, piece: &Range<usize>) -> Result<()> {
        // SAFETY: the caller vouches that the piece is mapped and unused.
        unsafe { self.driver.table().cuMemUnmap(piece.start as _, piece.len()) }.check()
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let (table, base, len) = (self.driver.table(), self.range.start, self.range.len());
        // SAFETY: the addresses are ours, and nothing is mapped there: every piece keeps the reservation alive.
        deferred::run_or_defer(0, false, move || unsafe { table.cuMemAddressFree(base as _, len) }.check());
    }
}
