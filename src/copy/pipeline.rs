//! Runs copy plans. It owns what the routes need: the kernel, the staging and the workers.

use super::counters::Counters;
use super::files::{FileOptions, FilePacker, FilePlan};
use super::kernel::{GatherKernel, TableMemory};
use super::lookup::{FullLookup, QuickLookup};
use super::pinned::PinnedQueue;
use super::plan::CopyPlan;
use super::route::{PieceSizes, Route, WorkerLoad, pageable_route, workers_for};
use super::segment::PageableSegment;
use super::staged::{MemoryPacker, Resources, StagedCopy};
use super::staging::{Staging, Usage};
use super::stores::StorePolicy;
use super::workers::WorkerPool;
use crate::base::error::Result;
use crate::driver::{Device, Direction, EnteredStream, Stream};
use crate::os;
use crate::process::release::After;

pub struct Pipeline {
    kernel: Option<GatherKernel>,
    workers: WorkerPool,
    staging: Staging,
    stores: StorePolicy,
    /// See [`Resources::pageable_is_async`].
    pageable_is_async: bool,
    /// See [`Resources::max_spinning`].
    max_spinning: usize,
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
    /// The bytes that were read, and those that were written.
    pub file_bytes: [u64; 2],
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
        let max_spinning = os::parallel::cpus().div_ceil(2);
        Self { kernel, workers, staging, stores, pageable_is_async, max_spinning, counters: Counters::default() }
    }

    /// Runs a plan, and records its uses. Pinned segments go first, so that the GPU copies them while the CPU stages
    /// the others.
    ///
    /// # Safety
    /// The plan was made for `stream`. Its pageable ranges belong to the copy until this returns, and its other ranges
    /// until the stream is past it.
    pub unsafe fn run(&self, plan: &CopyPlan<FullLookup>, stream: &EnteredStream) -> Result<()> {
        // The segments of a single copy are few and long, and gain nothing from the batch call.
        let queue = self.queue(stream, plan.is_batch(), plan.is_capturing());
        // SAFETY: passed on to the caller.
        let copied = unsafe {
            queue
                .push(plan.pinned(), plan.pinned_strided())
                .and_then(|()| self.copy_pageable(plan.pageable(Direction::Up), queue))
                .and_then(|()| self.copy_pageable(plan.pageable(Direction::Down), queue))
        };
        // Some segments may be queued even after a failure.
        let recorded = plan.validator().record_uses(stream.stream);
        copied.and(recorded)
    }

    /// Runs a plan from a quick lookup, if it takes a single driver call and the driver accepts that. Otherwise returns
    /// `None`, with nothing queued.
    ///
    /// # Safety
    /// As for [`Self::run`]. The plan has one copy, in `direction`.
    #[inline]
    pub unsafe fn try_run_quick(
        &self,
        plan: &CopyPlan<QuickLookup>,
        direction: Direction,
        stream: Stream,
    ) -> Option<Result<()>> {
        let (transfer, route) = match (plan.pinned(), plan.pageable(direction)) {
            ([segment], []) => (segment.transfer, Route::Direct),
            ([], all @ [segment]) => (segment.transfer.row, pageable_route(all, self.pageable_is_async, true)),
            _ => return None,
        };
        if route == Route::Staged {
            return None;
        }
        // SAFETY: the driver checks what the lookup has assumed, and the rest is passed on to the caller.
        unsafe { stream.copy(transfer) }.ok()?;
        self.counters.add_bytes(route, transfer.len);
        let validator = plan.validator();
        Some(if route == Route::Pageable { validator.record_gpu_uses(stream) } else { validator.record_uses(stream) })
    }

    /// Reads or writes the files of a plan, and records its uses of GPU memory.
    ///
    /// # Safety
    /// As for [`Self::run`]. All its host ranges belong to the copy only until this returns.
    pub unsafe fn run_files(&self, plan: &FilePlan, options: FileOptions, stream: &EnteredStream) -> Result<()> {
        if plan.segments().is_empty() {
            return Ok(());
        }
        // The CPU uses host memory at once, so that has to wait for the stream's earlier work.
        if plan.has_host_memory() {
            stream.synchronize()?;
        }
        let resources = self.resources(self.queue(stream, plan.is_list(), false));
        let mut packer = FilePacker::begin(plan, options, resources)?;
        // SAFETY: passed on to the caller.
        let copied = unsafe { StagedCopy::new(resources, &mut packer).run() };
        self.counters.add_file_bytes(plan.access(), packer.bytes_done());
        let recorded = plan.validator().record_gpu_uses(stream.stream);
        packer.finish(copied.and(recorded))
    }

    /// Copies segments that have one direction.
    ///
    /// # Safety
    /// As for [`Self::run`].
    unsafe fn copy_pageable(&self, segments: &[PageableSegment], queue: PinnedQueue) -> Result<()> {
        if segments.is_empty() {
            return Ok(());
        }
        let bytes = segments.iter().map(|segment| segment.transfer.bytes()).sum();
        let workers = self.workers.enlist(workers_for(bytes, || self.worker_load()));
        // SAFETY: passed on to the caller.
        let outcome = unsafe {
            match pageable_route(segments, self.pageable_is_async, workers > 0) {
                Route::Pageable => self.copy_unstaged(segments, queue.stream),
                _ => self.stage(segments, bytes, workers, queue),
            }
        };
        self.workers.note_copy_ended();
        outcome
    }

    fn worker_load(&self) -> WorkerLoad {
        let is_crowded = self.staging.client_count() >= self.max_spinning.max(2);
        WorkerLoad {
            in_burst: self.workers.is_in_burst(),
            cpus_are_busy: is_crowded || self.workers.probe_for_busy_cpus(),
        }
    }

    /// # Safety
    /// As for [`Self::run`]. The driver is done with pageable memory when its call returns.
    unsafe fn copy_unstaged(&self, segments: &[PageableSegment], stream: &EnteredStream) -> Result<()> {
        for segment in segments {
            // SAFETY: passed on to the caller.
            unsafe { stream.copy_strided(segment.transfer) }?;
            self.counters.add_bytes(Route::Pageable, segment.transfer.bytes());
        }
        Ok(())
    }

    /// # Safety
    /// As for [`Self::run`].
    unsafe fn stage(
        &self,
        segments: &[PageableSegment],
        bytes: usize,
        workers: usize,
        queue: PinnedQueue,
    ) -> Result<()> {
        let sizes = PieceSizes::for_memory(bytes, self.staging.len(), workers);
        self.stores.run(segments[0].gpu.direction, bytes, workers > 0, |streaming| {
            let mut packer = MemoryPacker::new(segments, bytes, sizes, workers, streaming);
            // SAFETY: passed on to the caller.
            unsafe { StagedCopy::new(self.resources(queue), &mut packer).run() }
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

    fn queue<'a>(&'a self, stream: &'a EnteredStream, is_list: bool, capturing: bool) -> PinnedQueue<'a> {
        PinnedQueue {
            stream,
            kernel: self.kernel.filter(|kernel| kernel.runs_in(&stream.context)),
            table_memory: if capturing { TableMemory::Block } else { TableMemory::Staging(&self.staging) },
            has_batch_call: is_list && !capturing && stream.can_copy_batch(),
            counters: &self.counters,
        }
    }

    fn resources<'a>(&'a self, queue: PinnedQueue<'a>) -> Resources<'a> {
        let Self { ref staging, ref workers, pageable_is_async, max_spinning, .. } = *self;
        Resources { queue, staging, workers, pageable_is_async, max_spinning }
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

    /// See [`Staging::close`].
    pub fn close(self, after: After) -> Result<()> {
        self.staging.close(after)
    }
}
