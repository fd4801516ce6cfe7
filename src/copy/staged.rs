//! The copy of one segment through staging. The CPU fills or drains some pieces while the GPU copies others.

use super::counters::Counters;
use super::route::{PieceSizes, Route};
use super::source::CopySource;
use super::staging::{Staging, StagingBuffer};
use super::workers::{JobHandle, WorkerPool};
use crate::base::error::Result;
use crate::base::units::MIB;
use crate::driver::{EnteredStream, Transfer};
use crate::fence::{Deadline, Fence, State};
use crate::os::mapping::Mapping;
use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

/// A copy with no piece under way waits this long for staging that other calls hold, which is enough for the link to
/// drain it. Then it goes on without staging, so that a stuck stream blocks no other.
const STAGING_TIMEOUT: Duration = Duration::from_millis(5);
/// A copy of up to this size does not wait for staging at all.
const MAX_WITHOUT_WAITING: usize = MIB;
/// A wait spins this long before it sleeps.
const SPIN: Duration = Duration::from_millis(1);

pub struct StagedCopy<'a> {
    stream: &'a EnteredStream,
    staging: &'a Staging,
    workers: &'a WorkerPool,
    counters: &'a Counters,
    pageable_is_async: bool,
    sizes: PieceSizes,
    /// The offsets of the bytes that are in no piece yet.
    remaining: Range<usize>,
    /// Measures the time since the copy last made progress.
    stalled: Option<Deadline>,
    counted_wait: bool,
}

/// A staging buffer, and the offsets of the bytes that pass through it.
struct Piece<'a> {
    buffer: StagingBuffer<'a>,
    range: Range<usize>,
}

/// The pieces that the CPU is filling or draining, oldest first. In each pair the job is dropped first, so that the
/// workers have left a buffer before it is freed.
#[derive(Default)]
struct CpuQueue<'a>(VecDeque<(JobHandle, Piece<'a>)>);

impl<'a> StagedCopy<'a> {
    pub fn new(
        stream: &'a EnteredStream,
        staging: &'a Staging,
        workers: &'a WorkerPool,
        counters: &'a Counters,
        pageable_is_async: bool,
        sizes: PieceSizes,
    ) -> Self {
        let (remaining, stalled, counted_wait) = (0..0, None, false);
        Self { stream, staging, workers, counters, pageable_is_async, sizes, remaining, stalled, counted_wait }
    }

    /// Reads `skip + transfer.len` bytes from `source`, and uploads all but the first `skip`.
    ///
    /// # Safety
    /// The source is readable until this returns, and the GPU range belongs to the copy until the stream is past it.
    pub unsafe fn upload(mut self, transfer: Transfer, source: CopySource, skip: usize) -> Result<()> {
        self.remaining = 0..skip + transfer.len;
        // The upload of the bytes at offsets `range`, which are now at `base`.
        let upload_of = |base: usize, range: &Range<usize>| {
            let start = range.start.max(skip);
            Transfer { host: base + start - range.start, ..transfer.part(start - skip, range.end - start) }
        };
        let mut filling = CpuQueue::default();
        let mut on_gpu = VecDeque::<Fence>::new();
        while !self.remaining.is_empty() || !filling.is_empty() {
            while let Some(piece) = self.next_piece(filling.len() + on_gpu.len()) {
                // SAFETY: the queue keeps the buffer for the job, and the caller vouches for the source.
                let job =
                    unsafe { self.submit(source.advanced_by(piece.range.start), piece.buffer.base(), &piece.range) };
                filling.push(job, piece);
            }
            if let Some(Piece { mut buffer, range }) = filling.pop_finished()? {
                // SAFETY: the host range lies in the buffer, and the caller vouches for the GPU range.
                unsafe { self.queue_piece(upload_of(buffer.base(), &range), &mut buffer) }?;
                on_gpu.extend(buffer.fence().cloned());
            } else if !self.remaining.is_empty() && !on_gpu.is_empty() && has_passed(on_gpu.front())? {
                on_gpu.pop_front();
            } else if !filling.run_part() {
                let Some(range) = self.wait(filling.is_empty() && on_gpu.is_empty()) else { continue };
                // SAFETY: the caller vouches for the source.
                let (base, _mapping) = unsafe { self.load_unstaged(source.advanced_by(range.start), &range) }?;
                // SAFETY: the host range is the caller's or the mapping's, and both outlive the call.
                unsafe { self.copy_unstaged(upload_of(base, &range)) }?;
                continue;
            }
            self.stalled = None;
        }
        Ok(())
    }

    /// # Safety
    /// The host range is writable, and both ranges belong to the copy until this returns.
    pub unsafe fn download(mut self, transfer: Transfer, streaming: bool) -> Result<()> {
        self.remaining = 0..transfer.len;
        let mut on_gpu = VecDeque::<Piece>::new();
        let mut draining = CpuQueue::default();
        while !self.remaining.is_empty() || !on_gpu.is_empty() || !draining.is_empty() {
            while let Some(mut piece) = self.next_piece(on_gpu.len() + draining.len()) {
                let part = transfer.part(piece.range.start, piece.range.len());
                // SAFETY: the host range lies in the buffer, and the caller vouches for the GPU range.
                unsafe { self.queue_piece(Transfer { host: piece.buffer.base(), ..part }, &mut piece.buffer) }?;
                on_gpu.push_back(piece);
            }
            if let Some(oldest) = on_gpu.front()
                && has_passed(oldest.buffer.fence())?
                && let Some(mut piece) = on_gpu.pop_front()
            {
                piece.buffer.clear_fence();
                let source = CopySource::Memory { address: piece.buffer.base(), streaming };
                // SAFETY: the queue keeps the buffer for the job, and the caller vouches for the host range.
                let job = unsafe { self.submit(source, transfer.host + piece.range.start, &piece.range) };
                draining.push(job, piece);
            } else if draining.pop_finished()?.is_none() && !draining.run_part() {
                if let Some(range) = self.wait(draining.is_empty() && on_gpu.is_empty()) {
                    // SAFETY: the caller vouches for both ranges.
                    unsafe { self.copy_unstaged(transfer.part(range.start, range.len())) }?;
                }
                continue;
            }
            self.stalled = None;
        }
        Ok(())
    }

    /// Returns the next piece, if there is staging for it. `held` is the number of pieces that are under way: one copy
    /// takes half of the staging at most.
    fn next_piece(&mut self, held: usize) -> Option<Piece<'a>> {
        let PieceSizes { piece, alignment, .. } = self.sizes;
        if self.remaining.is_empty() || (held + 1) * piece > self.staging.len() / 2 {
            return None;
        }
        let buffer = self.staging.take(self.remaining.len().min(piece), alignment)?;
        self.stalled = None;
        Some(Piece { buffer, range: self.next_range() })
    }

    fn next_range(&mut self) -> Range<usize> {
        let start = self.remaining.start;
        self.remaining.start = self.remaining.end.min(start + self.sizes.piece);
        start..self.remaining.start
    }

    /// Yields or sleeps for a moment. A copy is `starved` if it has no piece under way and can get no staging. Once it
    /// has been for too long, this returns the next range instead, which is to be copied without staging.
    fn wait(&mut self, starved: bool) -> Option<Range<usize>> {
        let stalled = *self.stalled.get_or_insert_with(|| Deadline::after(Duration::MAX));
        if starved {
            if !self.counted_wait {
                self.counted_wait = true;
                self.counters.add_wait();
            }
            if stalled.waited() >= STAGING_TIMEOUT || self.remaining.end <= MAX_WITHOUT_WAITING {
                return Some(self.next_range());
            }
        }
        match stalled.next_sleep() {
            Some(interval) if stalled.waited() >= SPIN => std::thread::sleep(interval),
            _ => std::thread::yield_now(),
        }
        None
    }

    /// Starts the CPU's copy of the piece with offsets `range`.
    ///
    /// # Safety
    /// As for [`WorkerPool::submit`].
    unsafe fn submit(&self, source: CopySource, to: usize, range: &Range<usize>) -> JobHandle {
        // SAFETY: passed on to the caller.
        unsafe { self.workers.submit(source, to, range.len(), self.sizes.part, self.sizes.parallel) }
    }

    /// Queues the GPU's copy of a piece, and fences its buffer.
    ///
    /// # Safety
    /// The host range lies in `buffer`, and the GPU range belongs to the copy until the stream is past it.
    unsafe fn queue_piece(&self, transfer: Transfer, buffer: &mut StagingBuffer) -> Result<()> {
        // SAFETY: the fence keeps the buffer for the copy, and the caller vouches for the GPU range.
        unsafe { self.stream.stream.copy(transfer) }?;
        self.counters.add_bytes(Route::Staged, transfer.len);
        buffer.record_fence(self.stream.stream)
    }

    /// Returns the address of a piece in pageable memory. A file is read into a mapping, which is returned too.
    ///
    /// # Safety
    /// The source is readable.
    unsafe fn load_unstaged(&self, source: CopySource, range: &Range<usize>) -> Result<(usize, Option<Mapping>)> {
        if let CopySource::Memory { address, .. } = source {
            return Ok((address, None));
        }
        let mapping = Mapping::dense(self.sizes.piece, self.sizes.alignment)?;
        let base = mapping.range().start;
        // SAFETY: the mapping is new, has room for a whole aligned piece, and outlives the job.
        unsafe { self.submit(source, base, range) }.join()?;
        Ok((base, Some(mapping)))
    }

    /// Has the driver copy a piece of pageable memory.
    ///
    /// The piece may start in memory that the program has pinned and the plan has missed. The driver copies such a part
    /// only in a call of its own, and asynchronously.
    ///
    /// # Safety
    /// The host range belongs to the copy until this returns, and the GPU range until the stream is past it.
    unsafe fn copy_unstaged(&self, mut rest: Transfer) -> Result<()> {
        while rest.len > 0 {
            let pinned = self.stream.locate(rest.host)?;
            let len = match &pinned {
                Some(pinned) => rest.len.min(pinned.range.end - rest.host),
                None => rest.len,
            };
            // SAFETY: the caller vouches for both ranges, and an asynchronous copy is waited for below.
            unsafe { self.stream.stream.copy(rest.part(0, len)) }?;
            self.counters.add_bytes(Route::Pageable, len);
            if pinned.is_some() || self.pageable_is_async {
                self.stream.synchronize()?;
            }
            rest = rest.part(len, rest.len - len);
        }
        Ok(())
    }
}

impl<'a> CpuQueue<'a> {
    fn len(&self) -> usize {
        self.0.len()
    }

    fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn push(&mut self, job: JobHandle, piece: Piece<'a>) {
        self.0.push_back((job, piece));
    }

    /// Removes the oldest piece, if its job has finished.
    fn pop_finished(&mut self) -> Result<Option<Piece<'a>>> {
        match self.0.front() {
            Some((job, _)) if job.poll()? => Ok(self.0.pop_front().map(|(_, piece)| piece)),
            _ => Ok(None),
        }
    }

    /// Copies one part of the oldest job that has any left. Returns false if none has.
    fn run_part(&self) -> bool {
        self.0.iter().any(|(job, _)| job.run_part())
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
