//! A call's copies, checked before any is queued, and split into segments.

use super::lookup::Lookup;
use super::segment::{HostEnd, Segment};
use super::validator::{GpuEnd, HostKind, List, Validator, check_range};
use crate::base::bookkeeping;
use crate::base::error::{Result, ensure};
use crate::block;
use crate::driver::{Direction, Transfer};
use crate::os::file::File;
use crate::process::streams::UseHolder;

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

/// The storage of an earlier batch's longest lists. Freeing that much makes `malloc` shrink its heap, and the next batch
/// would fault the pages in again.
#[derive(Default)]
pub struct SpareLists {
    pinned: List<Segment<'static>>,
    blocks: List<UseHolder>,
}

/// The segments of one call, and the memory of ours that they use. A plan that has refused a copy must not be run.
pub struct CopyPlan<'a, L> {
    validator: Validator<L>,
    is_batch: bool,
    pinned: List<Segment<'a>>,
    unpinned: List<Segment<'a>>,
    /// The allocations at the GPU end and at the host end of the last segment.
    last_allocations: (usize, usize),
}

impl<L: Lookup> CopyPlan<'static, L> {
    /// Starts an empty plan for a batch of `count` entries, in the storage of an earlier one.
    pub fn for_batch(lookup: L, capturing: bool, count: usize, lists: SpareLists) -> Self {
        let SpareLists { mut pinned, mut blocks } = lists;
        // Reserving only saves time, so a failure is left to the check in `add_batch`.
        let _ = blocks.try_reserve_exact(count.min(MAX_RESERVED_ENTRIES));
        let _ = pinned.try_reserve_exact(count.min(MAX_RESERVED_ENTRIES));
        Self { pinned, is_batch: count > 1, ..Self::with(Validator::new(lookup, capturing, blocks)) }
    }

    pub fn into_spare_lists(self) -> SpareLists {
        let (mut pinned, mut blocks) = (self.pinned, self.validator.into_blocks());
        if pinned.capacity().max(blocks.capacity()) > MAX_SPARE_ENTRIES {
            return SpareLists::default();
        }
        pinned.clear();
        blocks.clear();
        SpareLists { pinned, blocks }
    }
}

impl<'a, L: Lookup> CopyPlan<'a, L> {
    /// Starts an empty plan. `capturing` says whether its stream is being captured into a graph.
    #[inline]
    pub fn new(lookup: L, capturing: bool) -> Self {
        Self::with(Validator::new(lookup, capturing, List::new()))
    }

    #[inline]
    fn with(validator: Validator<L>) -> Self {
        Self { validator, is_batch: false, pinned: List::new(), unpinned: List::new(), last_allocations: (0, 0) }
    }

    pub fn validator(&self) -> &Validator<L> {
        &self.validator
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
        self.validator.is_capturing()
    }

    /// Adds a copy of at least one byte.
    #[inline]
    pub fn add(&mut self, transfer: Transfer) -> Result<()> {
        let (to, from) = transfer.ends();
        check_range(to, transfer.len)?;
        check_range(from, transfer.len)?;
        let gpu = self.validator.check_gpu_end(transfer.device, transfer.len, transfer.direction)?;
        self.add_segments(transfer, gpu)
    }

    /// Adds an upload of at least one byte from a file.
    pub fn add_file(&mut self, device: usize, file: &'a File, offset: u64, len: usize) -> Result<()> {
        check_range(device, len)?;
        ensure!(!self.is_capturing(), Unsupported, "a graph cannot capture the reading of a file; load it beforehand");
        let transfer = Transfer { direction: Direction::Up, device, host: offset as usize, len };
        self.validator.check_gpu_end(device, len, Direction::Up)?;
        self.unpinned.push(Segment { transfer, host: HostEnd::File(file) });
        Ok(())
    }

    /// Adds `count` entries, each of which is an upload or a download. An error names the entry's index.
    pub fn add_batch(&mut self, count: usize, entry: impl Fn(usize) -> Entry) -> Result<()> {
        let mut checked = 0;
        for index in 0..count {
            // The memory is checked in steps, since a bad entry may end the batch long before `count`.
            if index == checked {
                checked = count.min((2 * index).max(FIRST_CHECKED_ENTRIES));
                bookkeeping::check_list(checked, BYTES_PER_ENTRY)?;
            }
            // Finding a block takes two cache misses, which matter only if the entries keep changing blocks.
            if self.validator.block_count() > 1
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
        let gpu = self.validator.find_gpu_end(to, from, len)?;
        self.add_segments(Transfer::new(to, from, len, gpu.direction), gpu)
    }

    /// Checks the host end, and splits the copy wherever that changes.
    #[inline(always)]
    fn add_segments(&mut self, transfer: Transfer, gpu: GpuEnd) -> Result<()> {
        let mut done = 0;
        while done < transfer.len {
            let part = self.validator.check_host_part(transfer.host, transfer.len, done, transfer.direction)?;
            let (host, allocation) = match part.kind {
                HostKind::Pinned { allocation, kernel_address } => {
                    (HostEnd::Pinned { kernel_address: kernel_address.filter(|_| gpu.kernel_reaches) }, allocation)
                }
                HostKind::Pageable => (HostEnd::Pageable, 0),
            };
            self.push(Segment { transfer: transfer.part(done, part.len), host }, (gpu.allocation, allocation));
            done += part.len;
        }
        Ok(())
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
}

#[cfg(test)]
mod tests {
    use super::super::span::{Span, SpanKind, SpanOwner};
    use super::*;
    use std::ops::Range;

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
