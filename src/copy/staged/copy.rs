//! One call's pipeline. The CPU works on some pieces while the GPU copies others.

use super::pacer::{Awaited, Pacer};
use super::piece::{BufferNeed, GpuCopies, Packer, Piece};
use crate::base::error::{Result, ensure};
use crate::copy::counters::Counters;
use crate::copy::job::{Job, JobHandle, WorkerLimit};
use crate::copy::kernel::kernel_address;
use crate::copy::pinned::PinnedQueue;
use crate::copy::route::Route;
use crate::copy::staging::{Placement, Staging, StagingBuffer, StagingClient};
use crate::copy::task::TaskList;
use crate::copy::workers::WorkerPool;
use crate::driver::Direction;
use crate::fence::{Fence, State};
use crate::os::{self, mapping::Mapping};
use std::collections::VecDeque;
use std::time::Duration;

/// The caller takes a blocking task itself only after no worker has for this long.
const WORKER_TIMEOUT: Duration = Duration::from_micros(200);

/// What a staged copy borrows from its copier.
#[derive(Clone, Copy)]
pub struct Resources<'a> {
    pub queue: PinnedQueue<'a>,
    pub staging: &'a Staging,
    pub workers: &'a WorkerPool,
    /// Whether the driver may still be copying pageable memory after its call has returned.
    pub pageable_is_async: bool,
    /// The number of calls that may spin at once.
    pub max_spinning: usize,
}

pub struct StagedCopy<'a, P: Packer> {
    resources: Resources<'a>,
    packer: &'a mut P,
    /// The pieces that the CPU is working on, oldest first.
    on_cpu: VecDeque<OnCpu<'a, P::Receipt>>,
    /// The pieces that the GPU is copying, oldest first.
    on_gpu: VecDeque<OnGpu<'a, P::Receipt>>,
    /// The bytes of both kinds, which count against this call's limit.
    held: usize,
    client: StagingClient<'a>,
    /// Pageable memory that stands in for staging, once waiting for that has proved useless.
    substitute: Option<Mapping>,
    counted_wait: bool,
    pacer: Pacer,
}

/// A piece's buffer, and what has to be settled when it is done.
struct Slot<'a, R> {
    buffer: Option<StagingBuffer<'a>>,
    bytes: usize,
    receipt: R,
}

struct OnCpu<'a, R> {
    /// It is dropped first, so that the workers have left the buffer before that is freed.
    handle: JobHandle,
    slot: Slot<'a, R>,
    /// The copies that follow an upload's job.
    uploads: GpuCopies,
}

enum OnGpu<'a, R> {
    /// The staging frees its buffer after the fence.
    Upload {
        fence: Option<Fence>,
        bytes: usize,
    },
    Download {
        slot: Slot<'a, R>,
        tasks: TaskList,
        limit: WorkerLimit,
    },
}

impl<'a, P: Packer> StagedCopy<'a, P> {
    pub fn new(resources: Resources<'a>, packer: &'a mut P) -> Self {
        let (on_cpu, on_gpu, pacer) = Default::default();
        let placement = if packer.direction() == Direction::Up { Placement::ClosestFit } else { Placement::InRotation };
        let client = resources.staging.client(placement);
        Self { resources, packer, on_cpu, on_gpu, held: 0, client, substitute: None, counted_wait: false, pacer }
    }

    /// Returns once the CPU's work is done. Uploads may still be queued then.
    ///
    /// # Safety
    /// The packer's host ranges belong to the copy until this returns, and its GPU ranges until the stream is past it.
    pub unsafe fn run(mut self) -> Result<()> {
        let is_upload = self.packer.direction() == Direction::Up;
        loop {
            let need = self.packer.next_need(self.client.share().bytes());
            let needs_gpu = if is_upload { need.is_some() } else { !self.on_gpu.is_empty() };
            if need.is_none() && !needs_gpu && self.on_cpu.is_empty() {
                return Ok(());
            }
            // SAFETY: passed on to the caller.
            let progressed = unsafe {
                self.finish_on_cpu()? || self.start(need)? || (needs_gpu && self.finish_on_gpu()?) || self.help()
            };
            if progressed {
                self.pacer.note_progress();
            } else {
                self.pacer.pause(self.awaited());
            }
        }
    }

    /// Starts the next piece, if there is one and there is staging for it.
    ///
    /// # Safety
    /// As for [`Self::run`].
    unsafe fn start(&mut self, need: Option<BufferNeed>) -> Result<bool> {
        let Some(need) = need.filter(|need| self.held == 0 || self.held + need.bytes <= self.client.share().limit())
        else {
            self.client.stop_waiting();
            return Ok(false);
        };
        let buffer = if need.len > 0 { self.client.take(need.len, need.alignment) } else { None };
        if need.len > 0 && buffer.is_none() {
            // SAFETY: passed on to the caller.
            return if self.held == 0 { unsafe { self.go_without_staging(need) } } else { Ok(false) };
        }
        self.substitute = None;
        let (Piece { tasks, limit, gpu }, receipt) =
            self.packer.pack(buffer.as_ref().map_or(0..0, StagingBuffer::range), need);
        let mut slot = Slot { buffer, bytes: need.bytes, receipt };
        self.held += need.bytes;
        if self.packer.direction() == Direction::Up || gpu.is_empty() {
            // SAFETY: the slot keeps the buffer for the job, and the caller vouches for the other ranges.
            let handle = unsafe { self.resources.workers.submit(tasks, limit) };
            self.on_cpu.push_back(OnCpu { handle, slot, uploads: gpu });
        } else {
            // SAFETY: passed on to the caller.
            unsafe { self.queue(&gpu, &mut slot.buffer) }?;
            self.on_gpu.push_back(OnGpu::Download { slot, tasks, limit });
        }
        Ok(true)
    }

    /// Completes a piece whose job has finished, if there is one.
    ///
    /// # Safety
    /// As for [`Self::run`].
    unsafe fn finish_on_cpu(&mut self) -> Result<bool> {
        // A failure waits for the jobs before it, so that the first one is reported.
        let is_ready = |(index, job): (usize, &Job)| job.is_finished() && (index == 0 || !job.has_failed());
        let ready = self.jobs().enumerate().position(is_ready);
        let Some(OnCpu { handle, mut slot, uploads }) = ready.and_then(|index| self.on_cpu.remove(index)) else {
            return Ok(false);
        };
        handle.join().map_err(|failure| self.packer.explain(failure))?;
        if uploads.is_empty() {
            self.held -= slot.bytes;
        } else {
            // SAFETY: passed on to the caller.
            unsafe { self.queue(&uploads, &mut slot.buffer) }?;
            self.on_gpu.push_back(OnGpu::Upload { fence: slot.fence().cloned(), bytes: slot.bytes });
        }
        drop(slot.buffer);
        self.packer.complete(slot.receipt)?;
        Ok(true)
    }

    /// Moves the oldest piece on from the GPU, if that has copied it.
    ///
    /// # Safety
    /// As for [`Self::run`].
    unsafe fn finish_on_gpu(&mut self) -> Result<bool> {
        let fence = match self.on_gpu.front() {
            None => return Ok(false),
            Some(OnGpu::Upload { fence, .. }) => fence.as_ref(),
            Some(OnGpu::Download { slot, .. }) => slot.fence(),
        };
        if !has_passed(fence)? {
            return Ok(false);
        }
        match self.on_gpu.pop_front() {
            Some(OnGpu::Upload { bytes, .. }) => self.held -= bytes,
            Some(OnGpu::Download { mut slot, tasks, limit }) => {
                if let Some(buffer) = &mut slot.buffer {
                    buffer.clear_fence();
                }
                // SAFETY: the slot keeps the buffer for the job, and the caller vouches for the other ranges.
                let handle = unsafe { self.resources.workers.submit(tasks, limit) };
                self.on_cpu.push_back(OnCpu { handle, slot, uploads: GpuCopies::default() });
            }
            None => {}
        }
        Ok(true)
    }

    /// Runs one part of the oldest job that has any for the caller.
    fn help(&self) -> bool {
        self.jobs().any(|job| match &job.limit {
            WorkerLimit::Blocking(semaphore) if semaphore.admits_workers() => {
                let permit = if self.pacer.stalled_for() >= WORKER_TIMEOUT { semaphore.try_join_alone() } else { None };
                permit.is_some() && job.run_part()
            }
            _ => job.run_part(),
        })
    }

    fn jobs(&self) -> impl Iterator<Item = &Job> {
        self.on_cpu.iter().map(|piece| &**piece.handle.job())
    }

    fn awaited(&self) -> Awaited {
        if self.resources.staging.client_count() > self.resources.max_spinning
            || self.jobs().any(|job| job.limit.semaphore().is_some())
        {
            Awaited::Slow
        } else if self.on_cpu.is_empty() {
            Awaited::Gpu
        } else {
            Awaited::Workers
        }
    }

    /// Queues the GPU's copies of a piece, and fences its buffer.
    ///
    /// # Safety
    /// The host ranges lie in `buffer`, and the GPU ranges belong to the copy until the stream is past it.
    unsafe fn queue(&self, copies: &GpuCopies, buffer: &mut Option<StagingBuffer>) -> Result<()> {
        let Some(buffer) = buffer else { return Ok(()) };
        let PinnedQueue { stream, kernel, counters, .. } = self.resources.queue;
        let kernel_reaches = copies.segments.len() > 1 && kernel_address(stream, buffer.base())? == Some(buffer.base());
        // The bytes count as staged, whichever route they take from the buffer.
        let uncounted = Counters::default();
        let queue =
            PinnedQueue { kernel: kernel.filter(|_| kernel_reaches), counters: &uncounted, ..self.resources.queue };
        // SAFETY: the fence keeps the buffer for the copies, and the caller vouches for the GPU ranges.
        let queued = unsafe { queue.push(&copies.segments, &copies.strided) };
        // Some copies may be queued even after a failure.
        let fenced = buffer.record_fence(stream.stream);
        queued?;
        ensure!(
            !matches!(buffer.fence(), Some(Fence::Graph(_))),
            Unsupported,
            "a capture of the stream began during the call"
        );
        counters.add_bytes(Route::Staged, copies.bytes);
        fenced
    }

    /// For a call that has no piece under way and gets no staging. If more waiting is useless, this takes one piece
    /// through pageable memory and the driver's own staging.
    ///
    /// # Safety
    /// As for [`Self::run`].
    unsafe fn go_without_staging(&mut self, need: BufferNeed) -> Result<bool> {
        if !std::mem::replace(&mut self.counted_wait, true) {
            self.resources.queue.counters.add_wait();
        }
        if self.substitute.is_some() {
            self.client.stop_waiting();
        } else if !self.client.give_up() {
            return Ok(false);
        }
        let fits = |it: &Mapping| it.range().len() >= need.len && it.range().start.is_multiple_of(need.alignment);
        let mapping = match self.substitute.take().filter(fits) {
            Some(mapping) => mapping,
            None => Mapping::dense(need.len.next_multiple_of(os::page_size()), need.alignment)?,
        };
        let (Piece { tasks, limit, gpu }, receipt) = self.packer.pack(mapping.range(), need);
        let is_upload = self.packer.direction() == Direction::Up;
        // SAFETY: the mapping outlives each step, and the caller vouches for the other ranges.
        let mapping = unsafe {
            let mapping = if is_upload { mapping } else { self.copy_unstaged(&gpu, mapping)? };
            self.resources.workers.submit(tasks, limit).join().map_err(|failure| self.packer.explain(failure))?;
            if is_upload { self.copy_unstaged(&gpu, mapping)? } else { mapping }
        };
        self.substitute = Some(mapping);
        self.packer.complete(receipt)?;
        Ok(true)
    }

    /// Has the driver make copies of pageable memory, and returns that memory once the driver is done with it.
    ///
    /// # Safety
    /// The host ranges lie in `mapping`, and the GPU ranges belong to the copy until the stream is past it.
    unsafe fn copy_unstaged(&self, copies: &GpuCopies, mapping: Mapping) -> Result<Mapping> {
        let PinnedQueue { stream, counters, .. } = self.resources.queue;
        // SAFETY: the caller vouches for the ranges, and an asynchronous copy is waited for below.
        let copied = copies.transfers().try_for_each(|transfer| unsafe { stream.copy_strided(transfer) });
        if self.resources.pageable_is_async
            && let Err(error) = stream.synchronize()
        {
            mapping.leak();
            return Err(error);
        }
        copied?;
        counters.add_bytes(Route::Pageable, copies.bytes);
        Ok(mapping)
    }
}

impl<R> Slot<'_, R> {
    fn fence(&self) -> Option<&Fence> {
        self.buffer.as_ref()?.fence()
    }
}

/// Asks the driver whether the stream is past `fence`. With no fence, there is nothing to wait for.
fn has_passed(fence: Option<&Fence>) -> Result<bool> {
    let Some(fence) = fence else { return Ok(true) };
    fence.poll();
    match fence.failure() {
        Some(error) => Err(error),
        None => Ok(fence.state() == State::Done),
    }
}
