//! The validator of copies. It checks all the copies of a call before any is queued, and splits them into segments.

use super::lookup::Lookup;
use super::segment::{HostEnd, Segment};
use super::span::{SpanKind, SpanOwner};
use crate::base::bookkeeping;
use crate::base::error::{Error, Result, ensure, error};
use crate::block;
use crate::device;
use crate::driver::{Direction, Stream, Transfer};
use crate::fence::Fence;
use crate::os::{file::File, inspect};
use crate::process::query;
use crate::process::streams::UseHolder;
use crate::region::address_map::{self, Occupant};
use smallvec::SmallVec;
use std::num::NonZeroUsize;
use std::ops::Range;

/// The memory that the lists of a batch take for each entry, at their peak.
const BYTES_PER_ENTRY: usize = 256;
/// The memory for the lists is first checked for this many entries, and then each time that their number doubles.
const FIRST_CHECKED_ENTRIES: usize = 2048;
const MAX_RESERVED_ENTRIES: usize = 1 << 16;
/// Lists with room for more entries than this are not kept for the next batch.
const MAX_SPARE_ENTRIES: usize = 1 << 13;
/// How many entries ahead a batch prefetches a block's record. Its slot in the page map is prefetched twice as far.
const PREFETCH_DISTANCE: usize = 8;

/// One entry of a batch: its destination, its source and its size.
pub type Entry = [usize; 3];

/// The first item is stored inline, so that a plan of one segment allocates nothing.
type List<T> = SmallVec<[T; 1]>;

/// The storage of an earlier batch's longest lists. Freeing that much makes `malloc` shrink its heap, and the next batch
/// would fault the pages in again.
#[derive(Default)]
pub struct SpareLists {
    pinned: List<Segment<'static>>,
    blocks: List<UseHolder>,
}

/// The segments of one call, and the memory of ours that they use. A plan that has refused a copy must not be run.
pub struct CopyPlan<'a, L> {
    lookup: L,
    capturing: bool,
    is_batch: bool,
    pinned: List<Segment<'a>>,
    unpinned: List<Segment<'a>>,
    blocks: List<UseHolder>,
    /// The range of the last of `blocks`, with its padding.
    last_block: Range<usize>,
    /// The span at the GPU end of the last copy. Most entries of a batch lie in it too, and so need no lookup.
    last_gpu_span: Option<(Range<usize>, GpuEnd)>,
    /// The allocations at the GPU end and at the host end of the last segment.
    last_allocations: (usize, usize),
}

/// The validated GPU end of a copy.
#[derive(Clone, Copy)]
struct GpuEnd {
    direction: Direction,
    allocation: usize,
    /// Whether a kernel can reach all of it, at the same addresses.
    kernel_reaches: bool,
}

impl<L: Lookup> CopyPlan<'static, L> {
    /// Starts an empty plan for a batch, in the storage of an earlier one.
    pub fn reusing(lookup: L, capturing: bool, SpareLists { pinned, blocks }: SpareLists) -> Self {
        Self { pinned, blocks, ..Self::new(lookup, capturing) }
    }

    pub fn into_spare_lists(mut self) -> SpareLists {
        if self.pinned.capacity().max(self.blocks.capacity()) > MAX_SPARE_ENTRIES {
            return SpareLists::default();
        }
        self.pinned.clear();
        self.blocks.clear();
        SpareLists { pinned: self.pinned, blocks: self.blocks }
    }
}

impl<'a, L: Lookup> CopyPlan<'a, L> {
    /// Starts an empty plan. `capturing` says whether its stream is being captured into a graph.
    #[inline]
    pub fn new(lookup: L, capturing: bool) -> Self {
        Self {
            lookup,
            capturing,
            is_batch: false,
            pinned: List::new(),
            unpinned: List::new(),
            blocks: List::new(),
            last_block: 0..0,
            last_gpu_span: None,
            last_allocations: (0, 0),
        }
    }

    /// Returns the segments of pinned and managed memory.
    pub fn pinned(&self) -> &[Segment<'a>] {
        &self.pinned
    }

    /// Returns the segments of pageable memory and of files.
    pub fn unpinned(&self) -> &[Segment<'a>] {
        &self.unpinned
    }

    /// Whether it was made from a batch of several entries.
    pub fn is_batch(&self) -> bool {
        self.is_batch
    }

    pub fn is_capturing(&self) -> bool {
        self.capturing
    }

    /// Adds a copy of at least one byte.
    #[inline]
    pub fn add(&mut self, transfer: Transfer) -> Result<()> {
        let (to, from) = transfer.ends();
        check_range(to, transfer.len)?;
        check_range(from, transfer.len)?;
        let gpu = self.check_gpu_end(transfer)?;
        self.add_segments(transfer, gpu)
    }

    /// Adds an upload of at least one byte from a file.
    pub fn add_file(&mut self, device: usize, file: &'a File, offset: u64, len: usize) -> Result<()> {
        check_range(device, len)?;
        ensure!(!self.capturing, Unsupported, "a graph cannot capture the reading of a file; load it beforehand");
        let transfer = Transfer { direction: Direction::Up, device, host: offset as usize, len };
        self.check_gpu_end(transfer)?;
        self.unpinned.push(Segment { transfer, host: HostEnd::File(file) });
        Ok(())
    }

    /// Adds `count` entries, each of which is an upload or a download. An error names the entry's index.
    pub fn add_batch(&mut self, count: usize, entry: impl Fn(usize) -> Entry) -> Result<()> {
        self.is_batch = count > 1;
        // Reserving only saves time, so a failure is left to the check below.
        let reserved = count.min(MAX_RESERVED_ENTRIES);
        let _ = self.blocks.try_reserve_exact(reserved);
        let _ = self.pinned.try_reserve_exact(reserved);
        let mut checked = 0;
        for index in 0..count {
            // The memory is checked in steps, since a bad entry may end the batch long before `count`.
            if index == checked {
                checked = count.min((2 * index).max(FIRST_CHECKED_ENTRIES));
                bookkeeping::check_list(checked, BYTES_PER_ENTRY)?;
            }
            // Finding a block takes two cache misses, which matter only if the entries keep changing blocks.
            if self.blocks.len() > 1
                && index + 2 * PREFETCH_DISTANCE < count
                && let Some(last) = self.pinned.last()
            {
                let host_end = |[to, from, len]: Entry| Transfer::new(to, from, len, last.transfer.direction).host;
                let (soon, later) = (entry(index + PREFETCH_DISTANCE), entry(index + 2 * PREFETCH_DISTANCE));
                block::prefetch(host_end(soon), host_end(later));
            }
            self.add_entry(entry(index)).map_err(|error| error.during(format_args!("copies[{index}]")))?;
        }
        Ok(())
    }

    #[inline(always)]
    fn add_entry(&mut self, [to, from, len]: Entry) -> Result<()> {
        if len == 0 {
            return Ok(());
        }
        check_range(to, len)?;
        check_range(from, len)?;
        let is_in_last_span = |range: &Range<usize>, gpu: &GpuEnd| {
            let start = Transfer::new(to, from, len, gpu.direction).device;
            range.start <= start && start + len <= range.end
        };
        let gpu = match &self.last_gpu_span {
            Some((range, gpu)) if is_in_last_span(range, gpu) => *gpu,
            _ => self.find_gpu_end(to, from, len)?,
        };
        self.add_segments(Transfer::new(to, from, len, gpu.direction), gpu)
    }

    /// Works out which end of an entry is on the GPU, and checks it.
    #[inline(never)]
    fn find_gpu_end(&mut self, to: usize, from: usize, len: usize) -> Result<GpuEnd> {
        let is_upload = match self.kind_at(to)? {
            Some(SpanKind::Gpu) => true,
            // Managed memory is the GPU end, unless the other end has to be.
            Some(SpanKind::Managed) => self.kind_at(from)? != Some(SpanKind::Gpu),
            Some(SpanKind::Pinned) | None => false,
        };
        let direction = if is_upload { Direction::Up } else { Direction::Down };
        self.check_gpu_end(Transfer::new(to, from, len, direction))
    }

    fn kind_at(&mut self, address: usize) -> Result<Option<SpanKind>> {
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

    /// Checks that the GPU end lies in one allocation of GPU memory, which may consist of several spans.
    #[inline]
    fn check_gpu_end(&mut self, Transfer { direction, device: start, len, .. }: Transfer) -> Result<GpuEnd> {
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

    /// Checks the host end, and splits the copy wherever that changes.
    #[inline(always)]
    fn add_segments(&mut self, transfer: Transfer, gpu: GpuEnd) -> Result<()> {
        let Transfer { host, len, .. } = transfer;
        let mut done = 0;
        loop {
            done += self.add_segment(transfer.part(done, len - done), gpu)?;
            if done == len {
                return Ok(());
            }
            // A copy may leave a block only for the next block of the same pool.
            ensure!(
                host + done != self.last_block.end || block::share_an_owner(self.last_block.start, host + done),
                InvalidArgument,
                "{len} bytes from {host:#x} run past the block, which ends after {done}"
            );
        }
    }

    /// Adds the first segment of `rest`, and returns its length.
    #[inline(always)]
    fn add_segment(&mut self, rest: Transfer, gpu: GpuEnd) -> Result<usize> {
        let start = rest.host;
        let Some(span) = self.lookup.span(start)? else {
            return self.add_pageable_segment(rest, gpu);
        };
        ensure!(
            span.kind != SpanKind::Gpu,
            InvalidArgument,
            "{start:#x} is GPU memory, and one end of a copy has to be host memory"
        );
        ensure!(
            !span.read_only || rest.direction == Direction::Up,
            InvalidArgument,
            "{start:#x} is registered as read-only, so the GPU cannot write to it"
        );
        let kernel_address = match span.kernel_address {
            Some(base) if gpu.kernel_reaches => NonZeroUsize::new(base + (start - span.range.start)),
            _ => None,
        };
        let (mut end, allocation) = (span.range.end, span.allocation);
        if span.owner == SpanOwner::Region {
            end = end.min(self.enter_block(start)?);
        }
        let transfer = rest.part(0, rest.len.min(end - start));
        self.push(Segment { transfer, host: HostEnd::Pinned { kernel_address } }, (gpu.allocation, allocation));
        Ok(transfer.len)
    }

    /// [`Self::add_segment`] for a host end that starts in pageable memory.
    #[inline(never)]
    fn add_pageable_segment(&mut self, rest: Transfer, gpu: GpuEnd) -> Result<usize> {
        let start = rest.host;
        let (occupant, occupant_end) = address_map::lookup(start);
        let mut end = occupant_end.min(start + rest.len);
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
        self.push(Segment { transfer: rest.part(0, end - start), host: HostEnd::Pageable }, (gpu.allocation, 0));
        Ok(end - start)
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

    /// Appends a segment, or merges it into the one before if it continues that within the same allocations.
    #[inline(always)]
    fn push(&mut self, segment: Segment<'a>, allocations: (usize, usize)) {
        let list = if matches!(segment.host, HostEnd::Pinned { .. }) { &mut self.pinned } else { &mut self.unpinned };
        match list.last_mut() {
            Some(last) if last.is_followed_by(&segment) && allocations == self.last_allocations => {
                last.transfer.len += segment.transfer.len;
            }
            _ => list.push(segment),
        }
        self.last_allocations = allocations;
    }

    /// Records the work queued on `stream` as a use of every block, registration and device buffer in the plan.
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
        for block in blocks {
            block.add_use(&fence);
        }
        for span in self.lookup.spans() {
            match span.owner {
                SpanOwner::Registration(start) => _ = UseHolder::Registration(start).add_use(&fence),
                SpanOwner::DeviceBuffer(start) => _ = device::add_use(start, &fence),
                SpanOwner::Region | SpanOwner::Foreign => {}
            }
        }
        match fence.record_error() {
            Some(error) => Err(error.during("its use cannot be recorded, so its blocks are marked for quarantine")),
            None => Ok(()),
        }
    }
}

#[inline(always)]
fn check_range(start: usize, len: usize) -> Result<()> {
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
        0 => error!(InvalidArgument, "{start:#x} is not GPU memory, and one end of a copy has to be"),
        left => error!(InvalidArgument, "{len} bytes from {start:#x} run past its GPU memory, which ends after {left}"),
    }
}

#[cfg(test)]
mod tests {
    use super::super::span::Span;
    use super::*;

    /// Made-up memory, at addresses too low to be real. What is in no span is pageable below 900, and else unmapped.
    struct Fake(Vec<Span>);

    impl Lookup for Fake {
        fn span(&mut self, address: usize) -> Result<Option<&Span>> {
            Ok(self.spans().find(|span| span.range.contains(&address)))
        }

        fn is_reserved(&self, _: usize) -> Result<bool> {
            Ok(false)
        }

        fn pageable_end(&self, range: Range<usize>) -> Result<usize> {
            Ok(self.spans().map(|span| span.range.start).find(|start| range.contains(start)).unwrap_or(range.end))
        }

        fn is_mapped(&self, range: Range<usize>) -> bool {
            range.end <= 900
        }

        fn spans(&self) -> impl Iterator<Item = &Span> {
            self.0.iter()
        }
    }

    fn plan(entries: &[Entry]) -> Result<CopyPlan<'static, Fake>> {
        let span = |range, kind| Span::new(range, kind, SpanOwner::Foreign);
        let memory = vec![
            span(100..200, SpanKind::Pinned),
            span(200..300, SpanKind::Pinned),
            Span { read_only: true, ..span(400..500, SpanKind::Pinned) },
            span(600..700, SpanKind::Managed),
            span(1000..1500, SpanKind::Gpu),
            Span { allocation: 1000, ..span(1500..2000, SpanKind::Gpu) },
            span(2000..3000, SpanKind::Gpu),
        ];
        let mut plan = CopyPlan::new(Fake(memory), false);
        plan.add_batch(entries.len(), |index| entries[index])?;
        Ok(plan)
    }

    fn entries(segments: &[Segment]) -> Vec<Entry> {
        let entry = |Segment { transfer, .. }: &Segment| [transfer.ends().0, transfer.ends().1, transfer.len];
        segments.iter().map(entry).collect()
    }

    #[test]
    fn a_copy_is_split_where_its_host_end_changes() {
        let plan = plan(&[[1400, 50, 300]]).unwrap();
        assert_eq!(entries(plan.pinned()), [[1450, 100, 100], [1550, 200, 100]]);
        assert_eq!(entries(plan.unpinned()), [[1400, 50, 50], [1650, 300, 50]]);
    }

    #[test]
    fn neighbours_merge_only_within_the_same_allocations() {
        let merged = |batch: &[Entry]| entries(plan(batch).unwrap().pinned());
        assert_eq!(merged(&[[1490, 100, 10], [0, 0, 0], [1500, 110, 10]]), [[1490, 100, 20]]);
        for apart in [[[1000, 190, 10], [1010, 200, 10]], [[1990, 100, 10], [2000, 110, 10]]] {
            assert_eq!(merged(&apart), apart);
        }
    }

    #[test]
    fn managed_memory_is_the_gpu_end_unless_the_other_end_has_to_be() {
        let plan = plan(&[[600, 100, 1], [610, 1000, 1], [100, 620, 1], [1010, 630, 1]]).unwrap();
        let gpu_ends: Vec<_> = plan.pinned().iter().map(|segment| segment.transfer.device).collect();
        assert_eq!(gpu_ends, [600, 1000, 620, 1010]);
    }

    #[test]
    fn a_bad_entry_is_refused_with_its_index_and_the_cause() {
        for (entry, cause) in [
            ([0, 100, 1], "NULL"),
            ([1000, 100, usize::MAX], "the end of memory"),
            ([200, 100, 1], "0x64 is not GPU memory"),
            ([1000, 2000, 1], "has to be host memory"),
            ([1990, 100, 11], "ends after 10"),
            ([400, 1000, 1], "read-only"),
            ([1000, 890, 11], "not mapped"),
        ] {
            let message = plan(&[[1000, 400, 1], entry]).err().expect(cause).to_string();
            assert!(message.starts_with("copies[1]: ") && message.contains(cause), "{message}");
        }
    }
}
