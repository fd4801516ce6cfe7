//! Host-alloc memory: what `cuMemHostAlloc` gives.

use super::chunks::largest_host_alloc;
use super::{Backing, Memory, Pinned, RegionInfo};
use crate::base::error::{Result, ensure};
use crate::base::units::Bytes;
use crate::driver::Context;
use crate::driver::host::Pin;
use crate::heap::class::IO_UNIT;
use crate::os::HUGE_PAGE;

/// The region is aligned to [`IO_UNIT`].
pub(super) fn pin(context: Context, len: usize, write_combined: bool) -> Result<Pinned> {
    let allocate = |padding| -> Result<_> {
        let (largest, who) = largest_host_alloc();
        ensure!(
            len + padding <= largest,
            Unsupported,
            "{} would be one allocation, and {who} cannot pin more than {} at once; use registered memory with a \
             block_size below that, or the mapped backing",
            Bytes(len + padding),
            Bytes(largest)
        );
        let pin = Pin::allocate(context, len + padding, write_combined)?;
        let start = pin.base.next_multiple_of(IO_UNIT);
        let (fits, info) =
            (start - pin.base <= padding, RegionInfo::of_pin(&pin, start..start + len, Backing::HostAlloc));
        Ok((fits, Pinned::new(RegionInfo { write_combined, ..info }, pin)))
    };
    // The driver packs small allocations together, and starts large ones on a page.
    match allocate(if len >= HUGE_PAGE { 0 } else { IO_UNIT })? {
        (true, pinned) => Ok(pinned),
        (false, _) => Ok(allocate(IO_UNIT)?.1),
    }
}

impl Memory for Pin {
    unsafe fn unpin(&mut self) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe { Pin::unpin(self) }
    }

    fn mark_unpinned(&mut self) {
        self.stale = true;
    }
}
