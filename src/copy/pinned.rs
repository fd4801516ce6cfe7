//! Queues copies of pinned memory, each by its route: the gather kernel, the driver's batch call, or a call of its own.

use super::counters::Counters;
use super::kernel::{Gather, GatherKernel, TableMemory};
use super::route::{Conditions, Route, Router};
use super::segment::Segment;
use crate::base::error::Result;
use crate::driver::{EnteredStream, StridedTransfer, Transfer};

#[derive(Clone, Copy)]
pub struct PinnedQueue<'a> {
    pub stream: &'a EnteredStream,
    /// The kernel, if it runs in the stream's context.
    pub kernel: Option<GatherKernel>,
    pub table_memory: TableMemory<'a>,
    pub has_batch_call: bool,
    pub counters: &'a Counters,
}

impl PinnedQueue<'_> {
    /// Some copies may be queued even if it fails.
    ///
    /// # Safety
    /// The segments were validated for the stream, and their ranges belong to the copy until the stream is past it.
    pub unsafe fn push(&self, segments: &[Segment], strided: &[StridedTransfer]) -> Result<()> {
        for &transfer in strided {
            // SAFETY: passed on to the caller.
            unsafe { self.stream.copy_strided(transfer) }?;
            self.counters.add_bytes(Route::Direct, transfer.bytes());
        }
        let conditions = Conditions { has_kernel: self.kernel.is_some(), has_batch_call: self.has_batch_call };
        let router = Router::new(conditions, segments);
        // SAFETY: passed on to the caller.
        let left = unsafe { self.gather(segments, &router) }?;
        // SAFETY: passed on to the caller.
        unsafe { copy_by_driver(self.stream, &left, router.driver_route(left.len()), self.counters) }
    }

    /// Queues the segments that are routed to the kernel. Returns the other transfers.
    ///
    /// # Safety
    /// As for [`Self::push`].
    unsafe fn gather(&self, segments: &[Segment], router: &Router) -> Result<Vec<Transfer>> {
        let is_gathered = |segment: &&Segment| router.route(segment) == Route::Gathered;
        let count = router.gathered_segments();
        let mut queued = 0;
        if let Some(kernel) = self.kernel.filter(|_| count > 0) {
            let gather = Gather::new(kernel, self.stream, self.table_memory, self.counters);
            let transfers = segments.iter().filter_map(|segment| router.gathered(segment));
            // SAFETY: the kernel runs in this context and reaches these ranges. The rest is passed on to the caller.
            queued = unsafe { gather.run(transfers, count, router.gathered_bytes()) }?;
        }
        let mut left = Vec::with_capacity(segments.len() - queued);
        if count < segments.len() {
            left.extend(segments.iter().filter(|segment| !is_gathered(segment)).map(|segment| segment.transfer));
        }
        if queued < count {
            // The memory for tables has run out, so the driver takes the rest.
            left.extend(segments.iter().filter(is_gathered).skip(queued).map(|segment| segment.transfer));
        }
        Ok(left)
    }
}

/// Queues transfers in one batch call if that is their route and the driver has it, or else one by one.
///
/// # Safety
/// The host ranges are pinned, and all the ranges belong to the copy until the stream is past it.
pub unsafe fn copy_by_driver(
    stream: &EnteredStream,
    transfers: &[Transfer],
    route: Route,
    counters: &Counters,
) -> Result<()> {
    // SAFETY: passed on to the caller.
    if route == Route::Batched && unsafe { stream.copy_batch(transfers) }? {
        counters.add_bytes(Route::Batched, transfers.iter().map(|transfer| transfer.len).sum());
        return Ok(());
    }
    for &transfer in transfers {
        // SAFETY: passed on to the caller.
        unsafe { stream.stream.copy(transfer) }?;
        counters.add_bytes(Route::Direct, transfer.len);
    }
    Ok(())
}
