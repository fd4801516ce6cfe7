//! Host-alloc memory, which `cuMemHostAlloc` allocates.

use super::allocation::{Allocation, BackingMemory};
use super::request::{Request, resulting_node};
use crate::base::backing::Backing;
use crate::base::error::{Result, ensure};
use crate::base::units::Bytes;
use crate::driver::{self, Context, Pin};
use crate::heap::class::IO_UNIT;
use crate::os::HUGE_PAGE;
use crate::region::info::RegionInfo;

/// Allocates `len` bytes, aligned to [`IO_UNIT`].
pub fn allocate(request: &Request, context: Context, len: usize) -> Result<Allocation> {
    // The driver takes the pages from the node of the calling thread.
    let first_touch = match request.node_policy()? {
        Some(policy) => policy.first_touch()?,
        None => None,
    };
    let _on_node = first_touch.map(|first_touch| first_touch.run_on_node());

    // The driver packs small allocations together, and starts large ones on a page.
    let padding = if len >= HUGE_PAGE { 0 } else { IO_UNIT };
    let mut allocation = match allocate_aligned(request, context, len, padding)? {
        Some(allocation) => allocation,
        None => allocate_aligned(request, context, len, IO_UNIT)?.expect("this padding covers any misalignment"),
    };
    allocation.info_mut().numa_node = resulting_node(first_touch, &allocation.info().range)?;
    Ok(allocation)
}

/// Returns `None` if the driver's address cannot be aligned within `padding` bytes.
fn allocate_aligned(request: &Request, context: Context, len: usize, padding: usize) -> Result<Option<Allocation>> {
    let limit = driver::largest_host_alloc();
    ensure!(
        len + padding <= limit.bytes,
        Unsupported,
        "{} would be one allocation, and {} cannot pin more than {} at once; use registered memory with a block_size \
         below that, or the mapped backing",
        Bytes(len + padding),
        limit.imposed_by,
        Bytes(limit.bytes)
    );
    let write_combined = request.spec.write_combined;
    let pin = Pin::allocate(context, len + padding, write_combined)?;
    let start = pin.base().next_multiple_of(IO_UNIT);
    let fits = start - pin.base() <= padding;
    let info = RegionInfo::new(start..start + len, Backing::HostAlloc);
    // It is wrapped even if it does not fit, since dropping an `Allocation` is what frees it.
    let allocation = Allocation::new(RegionInfo { context: Some(context), write_combined, ..info }, pin);
    Ok(fits.then_some(allocation))
}

impl BackingMemory for Pin {
    unsafe fn unpin(&mut self) -> Result<()> {
        // SAFETY: the caller's guarantees are those that `Pin::unpin` needs.
        unsafe { Pin::unpin(self) }
    }

    fn mark_unpinned(&mut self) {
        self.mark_stale();
    }
}
