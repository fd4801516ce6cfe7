//! The rules for each end of a copy. Plans and layouts check every range here.

use super::lookup::Lookup;
use super::span::{SpanKind, SpanOwner};
use crate::base::error::{Error, Result, ensure, error};
use crate::block;
use crate::device;
use crate::driver::{Direction, Stream, StridedTransfer, Transfer};
use crate::fence::Fence;
use crate::os::inspect;
use crate::process::query;
use crate::process::streams::UseHolder;
use crate::region::address_map::{self, Occupant};
use smallvec::SmallVec;
use std::num::NonZeroUsize;
use std::ops::Range;

/// While rows are looked up one by one, the stream is polled after every so many.
const ROWS_PER_POLL: usize = 16;

/// The first item is stored inline, so that a copy of one range allocates nothing.
pub type List<T> = SmallVec<[T; 1]>;

/// Checks ranges, and remembers the blocks, registrations and device buffers that they lie in.
pub struct Validator<L> {
    lookup: L,
    capturing: bool,
    blocks: List<UseHolder>,
    /// The range of the last of `blocks`, with its padding.
    last_block: Range<usize>,
    /// The span at the GPU end of the last copy. Most entries of a batch lie in it too, and so need no lookup.
    last_gpu_span: Option<(Range<usize>, GpuEnd)>,
}

/// The validated GPU end of a copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GpuEnd {
    pub direction: Direction,
    /// The start of the driver's allocation. One driver call cannot copy across two.
    pub allocation: usize,
    /// Whether a kernel can reach all of it, at the same addresses.
    pub kernel_reaches: bool,
}

/// The leading bytes of a host range that are all of one kind, and in one block if they are ours.
#[derive(Clone, Copy)]
pub struct HostPart {
    pub len: usize,
    pub kind: HostKind,
}

#[derive(Clone, Copy)]
pub enum HostKind {
    /// One allocation of pinned or managed memory.
    Pinned {
        allocation: usize,
        /// The address of the part in a kernel, if a kernel can reach it.
        kernel_address: Option<NonZeroUsize>,
    },
    Pageable,
}

impl<L: Lookup> Validator<L> {
    /// `capturing` says whether the copies are being captured into a graph. `blocks` is an empty list to reuse.
    #[inline]
    pub fn new(lookup: L, capturing: bool, blocks: List<UseHolder>) -> Self {
        Self { lookup, capturing, blocks, last_block: 0..0, last_gpu_span: None }
    }

    pub fn is_capturing(&self) -> bool {
        self.capturing
    }

    /// Returns the number of times that a host range has entered another block.
    pub fn block_count(&self) -> usize {
        self.blocks.len()
    }

    pub fn into_blocks(self) -> List<UseHolder> {
        self.blocks
    }

    /// Works out which of two ranges of `len` bytes is on the GPU, and checks that one.
    #[inline(always)]
    pub fn find_gpu_end(&mut self, to: usize, from: usize, len: usize) -> Result<GpuEnd> {
        if let Some((range, gpu)) = &self.last_gpu_span {
            let start = if gpu.direction == Direction::Up { to } else { from };
            if range.start <= start && start + len <= range.end {
                return Ok(*gpu);
            }
        }
        self.look_for_gpu_end(to, from, len)
    }

    #[inline(never)]
    fn look_for_gpu_end(&mut self, to: usize, from: usize, len: usize) -> Result<GpuEnd> {
        let is_upload = match self.kind_at(to)? {
            Some(SpanKind::Gpu) => true,
            // Managed memory is the GPU end, unless the other end has to be.
            Some(SpanKind::Managed) => self.kind_at(from)? != Some(SpanKind::Gpu),
            Some(SpanKind::Pinned) | None => false,
        };
        if is_upload {
            self.check_gpu_end(to, len, Direction::Up)
        } else {
            self.check_gpu_end(from, len, Direction::Down)
        }
    }

    /// Returns the kind of memory at `address`, or `None` for pageable memory and for no memory at all.
    pub fn kind_at(&mut self, address: usize) -> Result<Option<SpanKind>> {
        if let Some(span) = self.lookup.span(address)? {
            return Ok(Some(span.kind));
        }
        Ok(self.may_be_graph_memory(address).then_some(SpanKind::Gpu))
    }

    /// Whether `address`, which is in no span, may be GPU memory that the graph being captured allocates. The driver
    /// does not know such memory until the graph runs.
    fn may_be_graph_memory(&self, address: usize) -> bool {
        self.capturing && !inspect::is_readable(&(address..address + 1))
    }

    /// Whether `address` is taken to be GPU memory that the graph being captured allocates.
    pub fn is_graph_memory(&mut self, address: usize) -> Result<bool> {
        Ok(self.lookup.span(address)?.is_none() && self.may_be_graph_memory(address))
    }

    /// Checks that a range lies in one allocation of GPU memory, which may consist of several spans.
    #[inline]
    pub fn check_gpu_end(&mut self, start: usize, len: usize, direction: Direction) -> Result<GpuEnd> {
        let mut gpu = GpuEnd { direction, allocation: start, kernel_reaches: true };
        let mut address = start;
        while address < start + len {
            let Some(span) = self.lookup.gpu_span(address)? else {
                if address == start && self.may_be_graph_memory(start) {
                    return Ok(GpuEnd { kernel_reaches: false, ..gpu });
                }
                return Err(not_gpu_memory(start, len, address));
            };
            if span.kind == SpanKind::Pinned || (address != start && span.allocation != gpu.allocation) {
                return Err(not_gpu_memory(start, len, address));
            }
            ensure!(!span.read_only || direction == Direction::Down, InvalidArgument, "{address:#x} is read-only");
            let kernel_reaches = span.kernel_address == Some(span.range.start);
            gpu.allocation = span.allocation;
            gpu.kernel_reaches &= kernel_reaches;
            address = span.range.end;
            // Another entry with an end in this span has the same direction, with two exceptions. Managed memory may be
            // its host end, and in a capture its other end may be GPU memory that does not exist yet.
            let fixes_direction = span.kind == SpanKind::Gpu && !self.capturing;
            self.last_gpu_span = fixes_direction.then(|| (span.range.clone(), GpuEnd { kernel_reaches, ..gpu }));
        }
        Ok(gpu)
    }

    /// Checks the part of the `len` bytes at `start` that begins `done` bytes in, where the part before it has ended.
    #[inline(always)]
    pub fn check_host_part(&mut self, start: usize, len: usize, done: usize, direction: Direction) -> Result<HostPart> {
        let address = start + done;
        // A copy may leave a block only for the next block of the same pool.
        ensure!(
            done == 0 || address != self.last_block.end || block::share_an_owner(self.last_block.start, address),
            InvalidArgument,
            "{len} bytes from {start:#x} run past the block, which ends after {done}"
        );
        let Some(span) = self.lookup.span(address)? else {
            return self.check_pageable_part(address..start + len);
        };
        ensure!(
            span.kind != SpanKind::Gpu,
            InvalidArgument,
            "{address:#x} is GPU memory, and one end of a copy has to be host memory"
        );
        ensure!(
            !span.read_only || direction == Direction::Up,
            InvalidArgument,
            "{address:#x} is registered as read-only, so it cannot be the destination"
        );
        let kernel_address =
            span.kernel_address.and_then(|base| NonZeroUsize::new(base + (address - span.range.start)));
        let kind = HostKind::Pinned { allocation: span.allocation, kernel_address };
        let mut end = span.range.end.min(start + len);
        if span.owner == SpanOwner::Region {
            end = end.min(self.enter_block(address)?);
        }
        Ok(HostPart { len: end - address, kind })
    }

    /// [`Self::check_host_part`] for a range that starts in pageable memory.
    #[inline(never)]
    fn check_pageable_part(&mut self, Range { start, end }: Range<usize>) -> Result<HostPart> {
        let (occupant, occupant_end) = address_map::lookup(start);
        let mut end = occupant_end.min(end);
        if matches!(occupant, Occupant::Region) {
            end = end.min(self.enter_block(start)?);
        } else if self.lookup.is_reserved(start)? {
            return Err(query::unknown(start));
        }
        end = self.lookup.pageable_end(start..end)?;
        ensure!(
            self.lookup.is_mapped(start..end),
            InvalidArgument,
            "part of the host range from {start:#x} is not mapped; check the pointer and the size"
        );
        ensure!(
            !self.capturing,
            Unsupported,
            "{start:#x} is pageable, and a graph can capture only copies of pinned memory; \
             use pinned_alloc or pinned_register"
        );
        Ok(HostPart { len: end - start, kind: HostKind::Pageable })
    }

    /// Returns how many leading rows have a host end of the same kind as the first row's, which has been checked, with
    /// nothing else in the gaps between them. Returns `None` if a gap is not valid memory.
    pub fn rows_like_the_first(&mut self, rows: StridedTransfer) -> Option<usize> {
        let part = self.check_host_part(rows.row.host, rows.host_extent(), 0, rows.row.direction).ok()?;
        let alike = part.len.saturating_sub(rows.row.len) / rows.host_pitch + 1;
        match (part.kind, rows.row.direction) {
            (HostKind::Pageable, Direction::Up) => self.rows_readable_now(rows.part(0, alike)).ok(),
            _ => Some(alike),
        }
    }

    /// Returns how many leading rows, of a range that seems to be pageable, the CPU may read at once.
    ///
    /// The program may have pinned a row that the probes have missed, and queued a download into it. So both ends of
    /// each row are looked up, which takes as long as copying 16 KiB, until the stream is seen to have nothing queued.
    fn rows_readable_now(&mut self, rows: StridedTransfer) -> Result<usize> {
        for index in 1..rows.rows {
            if index.is_multiple_of(ROWS_PER_POLL) && self.lookup.is_stream_idle() {
                break;
            }
            let Transfer { host, len, .. } = rows.row(index);
            if self.lookup.span(host)?.is_some() || self.lookup.span(host + len - 1)?.is_some() {
                return Ok(index);
            }
        }
        Ok(rows.rows)
    }

    /// Checks that the CPU can read `address`, which is in no span. A GPU address that is freed or out of range looks
    /// like pageable memory otherwise. It is for arguments that may be either, and costs a system call.
    pub fn check_readable(&self, address: usize) -> Result<()> {
        ensure!(
            !inspect::would_fault(address),
            InvalidArgument,
            "{address:#x} is neither GPU memory nor readable host memory; it may have been freed"
        );
        Ok(())
    }

    /// Checks an array that the CPU reads during the call, and that does not start in GPU memory.
    pub fn check_host_array(&mut self, range: Range<usize>) -> Result<()> {
        let (start, len) = (range.start, range.len());
        let span_end = self.lookup.span(start)?.map(|span| span.range.end);
        ensure!(
            span_end.is_some_and(|end| end >= range.end) || self.lookup.is_mapped(range),
            InvalidArgument,
            "{len} bytes from {start:#x} are not all mapped; check the pointer and the count"
        );
        if span_end.is_some() {
            return Ok(());
        }
        if self.lookup.is_reserved(start)? {
            return Err(query::unknown(start));
        }
        self.check_readable(start)
    }

    /// Returns the end of the span at the GPU end of the last copy, if every copy in that span has the same direction.
    pub fn gpu_span_end(&self) -> Option<usize> {
        self.last_gpu_span.as_ref().map(|(range, _)| range.end)
    }

    /// Checks that `address` lies in a block that is in use, notes that block, and returns its end.
    #[inline(always)]
    fn enter_block(&mut self, address: usize) -> Result<usize> {
        if !self.last_block.contains(&address) {
            let block = block::containing(address).ok_or_else(|| query::unknown(address))?;
            self.last_block = block.with_padding();
            self.blocks.push(UseHolder::Block(block));
        }
        Ok(self.last_block.end)
    }

    /// Records the work queued on `stream` as a use of every block, registration and device buffer that was checked.
    #[inline]
    pub fn record_uses(&self, stream: Stream) -> Result<()> {
        self.record_uses_with(&self.blocks, stream)
    }

    /// As [`Self::record_uses`], but leaves out the blocks. It is for pageable memory whose copy is known to be over.
    #[inline]
    pub fn record_gpu_uses(&self, stream: Stream) -> Result<()> {
        self.record_uses_with(&[], stream)
    }

    fn record_uses_with(&self, blocks: &[UseHolder], stream: Stream) -> Result<()> {
        let has_uses = |owner| matches!(owner, SpanOwner::Registration(_) | SpanOwner::DeviceBuffer(_));
        if blocks.is_empty() && !self.lookup.spans().any(|span| has_uses(span.owner)) {
            return Ok(());
        }
        let Some(fence) = Fence::record(stream) else { return Ok(()) };
        self.add_use_with(blocks, &fence);
        match fence.record_error() {
            Some(error) => Err(error.during("its use cannot be recorded, so its blocks are marked for quarantine")),
            None => Ok(()),
        }
    }

    /// Adds a use to every block, registration and device buffer that was checked.
    pub fn add_use(&self, fence: &Fence) {
        self.add_use_with(&self.blocks, fence);
    }

    /// Adds a use to the device buffers alone.
    pub fn add_gpu_use(&self, fence: &Fence) {
        for span in self.lookup.spans() {
            if let SpanOwner::DeviceBuffer(start) = span.owner {
                device::add_use(start, fence);
            }
        }
    }

    fn add_use_with(&self, blocks: &[UseHolder], fence: &Fence) {
        for block in blocks {
            block.add_use(fence);
        }
        for span in self.lookup.spans() {
            match span.owner {
                SpanOwner::Registration(start) => _ = UseHolder::Registration(start).add_use(fence),
                SpanOwner::DeviceBuffer(start) => _ = device::add_use(start, fence),
                SpanOwner::Region | SpanOwner::Foreign => {}
            }
        }
    }
}

/// Checks that rows which begin in a block at `first` have not left its pool by the one at `address`.
pub fn check_same_pool(first: usize, address: usize) -> Result<()> {
    let Some(block) = block::containing(first) else { return Ok(()) };
    ensure!(
        block.with_padding().contains(&address) || block::share_an_owner(first, address),
        InvalidArgument,
        "the rows from {first:#x} run past the block, which ends after {} bytes",
        block.with_padding().end - first
    );
    Ok(())
}

/// Checks what can be said of a range without looking it up.
#[inline(always)]
pub fn check_range(start: usize, len: usize) -> Result<()> {
    ensure!(start != 0, InvalidArgument, "a pointer is NULL");
    ensure!(
        start.checked_add(len).is_some_and(|end| end < isize::MAX as usize),
        InvalidArgument,
        "{len} bytes from {start:#x} run past the end of memory"
    );
    Ok(())
}

/// The error for a GPU end whose memory stops at `end`.
#[cold]
fn not_gpu_memory(start: usize, len: usize, end: usize) -> Error {
    match end - start {
        0 => error!(InvalidArgument, "{start:#x} is not GPU memory, but one end of a copy must be on the GPU"),
        left => error!(InvalidArgument, "{len} bytes from {start:#x} run past its GPU memory, which ends after {left}"),
    }
}
