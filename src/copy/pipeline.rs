//! Runs copy plans. It owns what the routes need: the kernel, the staging and the workers.

use super::counters::Counters;
use super::kernel::{Gather, GatherKernel, TableMemory};
use super::lookup::{FullLookup, QuickLookup};
use super::plan::CopyPlan;
use super::route::{Conditions, PieceSizes, Route, Router};
use super::segment::{HostEnd, Segment};
use super::source::CopySource;
use super::staged::StagedCopy;
use super::staging::{Staging, Usage};
use super::stores::StorePolicy;
use super::workers::WorkerPool;
use crate::base::error::Result;
use crate::driver::{Device, Direction, EnteredStream, Stream, Transfer};

pub struct Pipeline {
    kernel: Option<GatherKernel>,
    workers: WorkerPool,
    staging: Staging,
    stores: StorePolicy,
    /// See [`Conditions::pageable_is_async`].
    pageable_is_async: bool,
    counters: Counters,
}

/// A snapshot of a copier. `pinned_copier_stats_t` documents the fields.
pub struct Report {
    pub gpu: Device,
    pub threads: usize,
    pub has_kernel: bool,
    pub staging_bytes: usize,
    pub staging: Usage,
    /// Indexed by [`Route`].
    pub bytes: [u64; Route::COUNT],
    pub file_bytes: u64,
    pub waits: u64,
}

impl Pipeline {
    pub fn new(
        kernel: Option<GatherKernel>,
        workers: WorkerPool,
        staging: Staging,
        stores: StorePolicy,
        pageable_is_async: bool,
    ) -> Self {
        Self { kernel, workers, staging, stores, pageable_is_async, counters: Counters::default() }
    }

    /// Runs a plan, and records its uses. Pinned segments go first, so that the GPU copies them while the CPU stages
    /// the others.
    ///
    /// # Safety
    /// The plan was made for `stream`. Its pageable ranges belong to the copy until this returns, and its other ranges
    /// until the stream is past it.
    pub unsafe fn run(&self, plan: &CopyPlan<FullLookup>, stream: &EnteredStream) -> Result<()> {
        // SAFETY: passed on to the caller.
        let copied = unsafe { self.copy_segments(plan, stream) };
        // Some segments may be queued even after a failure.
        let recorded = plan.validator().record_uses(stream.stream);
        copied.and(recorded)
    }

    /// Runs a plan from a quick lookup, if it takes a single driver call and the driver accepts that. Otherwise returns
    /// `None`, with nothing queued.
    ///
    /// # Safety
    /// As for [`Self::run`].
    #[inline]
    pub unsafe fn try_run_quick(&self, plan: &CopyPlan<QuickLookup>, stream: Stream) -> Option<Result<()>> {
        let (([segment], []) | ([], [segment])) = (plan.pinned(), plan.unpinned()) else { return None };
        let conditions = Conditions { pageable_is_async: self.pageable_is_async, ..Conditions::default() };
        let route = Router::new(conditions, plan.pinned()).route(segment);
        if route == Route::Staged {
            return None;
        }
        // SAFETY: the driver checks what the lookup has assumed, and the rest is passed on to the caller.
        unsafe { self.copy_by_driver(segment.transfer, route, stream) }.ok()?;
        Some(if route == Route::Pageable {
            plan.validator().record_gpu_uses(stream)
        } else {
            plan.validator().record_uses(stream)
        })
    }

    /// # Safety
    /// As for [`Self::run`].
    unsafe fn copy_segments(&self, plan: &CopyPlan<FullLookup>, stream: &EnteredStream) -> Result<()> {
        let conditions = Conditions {
            has_kernel: self.kernel.is_some_and(|kernel| kernel.runs_in(&stream.context)),
            // The segments of a single copy are few and long, and gain nothing from the batch call.
            has_batch_call: plan.is_batch() && !plan.is_capturing() && stream.can_copy_batch(),
            pageable_is_async: self.pageable_is_async,
        };
        let router = Router::new(conditions, plan.pinned());
        // SAFETY: the router gathers only if the kernel runs in this context. The rest is passed on to the caller.
        let left = unsafe { self.gather(plan, &router, stream) }?;
        // SAFETY: passed on to the caller.
        unsafe { self.copy_pinned(&left, router.driver_route(left.len()), stream) }?;
        for segment in plan.unpinned() {
            match router.route(segment) {
                // SAFETY: passed on to the caller.
                Route::Staged => unsafe { self.stage(segment, stream) }?,
                // SAFETY: passed on to the caller. On this route, the driver is done with the host range on return.
                route => unsafe { self.copy_by_driver(segment.transfer, route, stream.stream) }?,
            }
        }
        Ok(())
    }

    /// Queues the segments that are routed to the kernel. Returns the other pinned transfers.
    ///
    /// # Safety
    /// As for [`Self::run`]. If any segment is routed to the kernel, the kernel runs in the stream's context.
    unsafe fn gather(
        &self,
        plan: &CopyPlan<FullLookup>,
        router: &Router,
        stream: &EnteredStream,
    ) -> Result<Vec<Transfer>> {
        let is_gathered = |segment: &&Segment| router.route(segment) == Route::Gathered;
        let (segments, count) = (plan.pinned(), router.gathered_segments());
        let mut queued = 0;
        if let Some(kernel) = self.kernel.filter(|_| count > 0) {
            let table = if plan.is_capturing() { TableMemory::Graph } else { TableMemory::Staging(&self.staging) };
            let gather = Gather::new(kernel, stream, table, &self.counters);
            let transfers = segments.iter().filter_map(|segment| router.gathered(segment));
            // SAFETY: the plan has found that the kernel reaches these ranges. The rest is passed on to the caller.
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

    /// # Safety
    /// The host ranges are pinned, and all the ranges belong to the copy until the stream is past it.
    unsafe fn copy_pinned(&self, transfers: &[Transfer], route: Route, stream: &EnteredStream) -> Result<()> {
        // SAFETY: passed on to the caller.
        if route == Route::Batched && unsafe { stream.copy_batch(transfers) }? {
            self.counters.add_bytes(Route::Batched, transfers.iter().map(|transfer| transfer.len).sum());
            return Ok(());
        }
        for &transfer in transfers {
            // SAFETY: passed on to the caller.
            unsafe { self.copy_by_driver(transfer, Route::Direct, stream.stream) }?;
        }
        Ok(())
    }

    /// # Safety
    /// As for [`Stream::copy`].
    #[inline]
    unsafe fn copy_by_driver(&self, transfer: Transfer, route: Route, stream: Stream) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe { stream.copy(transfer) }?;
        self.counters.add_bytes(route, transfer.len);
        Ok(())
    }

    /// Copies a segment through staging.
    ///
    /// # Safety
    /// As for [`Self::run`].
    unsafe fn stage(&self, &Segment { transfer, host }: &Segment, stream: &EnteredStream) -> Result<()> {
        let Self { staging, workers, counters, .. } = self;
        let staged = |sizes| StagedCopy::new(stream, staging, workers, counters, self.pageable_is_async, sizes);
        if let HostEnd::File(&file) = host {
            // A direct read starts on a boundary, so it reads some bytes before the segment. They are not uploaded.
            let skip = transfer.host % file.alignment;
            let source = CopySource::File { file, offset: (transfer.host - skip) as u64 };
            let copy = staged(PieceSizes::for_file(transfer.len, staging.len(), file.alignment));
            // SAFETY: a file is always readable, and the caller vouches for the GPU range.
            unsafe { copy.upload(transfer, source, skip) }?;
            counters.add_file_bytes(transfer.len);
            return Ok(());
        }
        let copy = staged(PieceSizes::for_memory(transfer.len, staging.len()));
        self.stores.run(transfer.direction, transfer.len, |streaming| match transfer.direction {
            // SAFETY: passed on to the caller.
            Direction::Up => unsafe {
                copy.upload(transfer, CopySource::Memory { address: transfer.host, streaming }, 0)
            },
            // SAFETY: passed on to the caller.
            Direction::Down => unsafe { copy.download(transfer, streaming) },
        })
    }

    pub fn has_kernel(&self) -> bool {
        self.kernel.is_some()
    }

    pub fn staging(&self) -> &Staging {
        &self.staging
    }

    pub fn counters(&self) -> &Counters {
        &self.counters
    }

    pub fn report(&self, gpu: Device) -> Report {
        Report {
            gpu,
            threads: self.workers.threads(),
            has_kernel: self.kernel.is_some(),
            staging_bytes: self.staging.len(),
            staging: self.staging.usage(),
            bytes: self.counters.bytes(),
            file_bytes: self.counters.file_bytes(),
            waits: self.counters.waits(),
        }
    }

    /// Waits for all the work of every GPU, and frees the staging.
    pub fn close(self) -> Result<()> {
        self.staging.close()
    }
}
