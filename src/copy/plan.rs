//! A call's copies, checked before any is queued, and split into segments.

use super::lookup::Lookup;
use super::segment::{PageableSegment, Segment};
use super::validator::{GpuEnd, HostKind, List, Validator, check_range, check_same_pool};
use crate::base::bookkeeping;
use crate::base::error::{Result, ensure};
use crate::base::units::MIB;
use crate::block;
use crate::driver::{Direction, StridedTransfer, Transfer};
use crate::os::copy::Rows;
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
/// Pageable rows that are further apart than this are checked one by one, which is cheaper than checking their gaps.
const MAX_PAGEABLE_PITCH: usize = MIB;
/// From this many on, evenly spaced pageable entries of a batch are checked and copied as the rows of one segment.
const MIN_RUN: usize = 4;

/// One entry of a batch: its destination, its source and its size.
pub type Entry = [usize; 3];

/// The arguments of `pinned_copy_2d`.
pub type Copy2d = Rows;

/// The storage of an earlier batch's longest lists. Freeing that much makes `malloc` shrink its heap, and the next batch
/// would fault the pages in again.
#[derive(Default)]
pub struct SpareLists {
    pinned: List<Segment>,
    blocks: List<UseHolder>,
}

/// The segments of one call, and the memory of ours that they use. A plan that has refused a copy must not be run.
pub struct CopyPlan<L> {
    validator: Validator<L>,
    is_batch: bool,
    pinned: List<Segment>,
    pinned_strided: Vec<StridedTransfer>,
    /// Indexed by [`Direction`].
    pageable: [List<PageableSegment>; 2],
    /// The allocations at the GPU end and at the host end of the last of `pinned`.
    last_allocations: (usize, usize),
}

impl<L: Lookup> CopyPlan<L> {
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

    /// Starts an empty plan. `capturing` says whether its stream is being captured into a graph.
    #[inline]
    pub fn new(lookup: L, capturing: bool) -> Self {
        Self::with(Validator::new(lookup, capturing, List::new()))
    }

    #[inline]
    fn with(validator: Validator<L>) -> Self {
        let (pinned, pinned_strided, pageable) = Default::default();
        Self { validator, is_batch: false, pinned, pinned_strided, pageable, last_allocations: (0, 0) }
    }

    pub fn validator(&self) -> &Validator<L> {
        &self.validator
    }

    /// Returns the segments of pinned and managed memory.
    pub fn pinned(&self) -> &[Segment] {
        &self.pinned
    }

    /// Returns the strided copies of pinned and managed memory, each within one allocation.
    pub fn pinned_strided(&self) -> &[StridedTransfer] {
        &self.pinned_strided
    }

    pub fn pageable(&self, direction: Direction) -> &[PageableSegment] {
        &self.pageable[direction as usize]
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

    /// Adds a 2D copy of at least one byte, in the direction that its pointers show.
    pub fn add_2d(&mut self, Copy2d { to, to_pitch, from, from_pitch, width, height }: Copy2d) -> Result<()> {
        for (start, pitch, name) in [(to, to_pitch, "dst"), (from, from_pitch, "src")] {
            ensure!(
                height == 1 || pitch >= width,
                InvalidArgument,
                "{name}_pitch is {pitch}, which is less than the width"
            );
            let extent = pitch.saturating_mul(height - 1).saturating_add(width);
            check_range(start, extent)
                .map_err(|error| error.during(format_args!("{name}, with a {name}_pitch of {pitch}")))?;
        }
        let direction = self.validator.find_gpu_end(to, from, width)?.direction;
        let (device_pitch, host_pitch) =
            if direction == Direction::Up { (to_pitch, from_pitch) } else { (from_pitch, to_pitch) };
        self.add_strided(StridedTransfer {
            row: Transfer::new(to, from, width, direction),
            rows: height,
            device_pitch,
            host_pitch,
        })
    }

    /// Adds rows of at least one byte, whose extents do not overflow. Their GPU end has to lie in one allocation. If
    /// they begin in a block, they have to stay within its pool.
    pub fn add_strided(&mut self, all: StridedTransfer) -> Result<()> {
        if let Some(whole) = all.contiguous() {
            return self.add(whole);
        }
        let direction = all.row.direction;
        let gpu = self.validator.check_gpu_end(all.row.device, all.device_extent(), direction)?;
        let (mut done, mut checks_gaps) = (0, all.host_pitch <= MAX_PAGEABLE_PITCH);
        while done < all.rows {
            let rest = all.part(done, all.rows - done);
            if self.segment_count().is_power_of_two() {
                bookkeeping::check_list(2 * self.segment_count(), BYTES_PER_ENTRY)?;
            }
            check_same_pool(all.row.host, rest.row.host)?;
            let first = self.validator.check_host_part(rest.row.host, rest.row.len, 0, direction)?;
            let is_pinned = matches!(first.kind, HostKind::Pinned { .. });
            let mut rows = 1;
            if first.len == rest.row.len && (is_pinned || checks_gaps) {
                match self.validator.rows_like_the_first(rest) {
                    Some(alike) => rows = alike,
                    None => checks_gaps = false,
                }
            }
            match rows {
                1 => self.add_segments(rest.row, gpu)?,
                _ if is_pinned => self.pinned_strided.push(rest.part(0, rows)),
                _ => self.push_pageable(PageableSegment::new(rest.part(0, rows), gpu)),
            }
            done += rows;
        }
        Ok(())
    }

    /// Adds `count` entries, each of which is an upload or a download. An error names the entry's index.
    pub fn add_batch(&mut self, count: usize, entry: impl Fn(usize) -> Entry) -> Result<()> {
        // The entries below `checked` have memory for their lists, and those below `scanned` start no further run.
        let (mut index, mut checked, mut scanned) = (0, 0, 0);
        while index < count {
            // The memory is checked in steps, since a bad entry may end the batch long before `count`.
            if index >= checked {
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
            let added = self.add_entry(entry(index)).map_err(|error| error.during(format_args!("copies[{index}]")))?;
            index += 1;
            if let Some(first) = added.filter(|first| !self.pageable(first.direction).is_empty() && index > scanned) {
                let (found, taken) = self.extend_run(first, (index..count).map(&entry));
                scanned = index + found;
                index += taken;
            }
        }
        Ok(())
    }

    /// Returns the entry as a transfer, unless it is empty.
    #[inline(always)]
    fn add_entry(&mut self, [to, from, len]: Entry) -> Result<Option<Transfer>> {
        if len == 0 {
            return Ok(None);
        }
        check_range(to, len)?;
        check_range(from, len)?;
        let gpu = self.validator.find_gpu_end(to, from, len)?;
        let transfer = Transfer::new(to, from, len, gpu.direction);
        self.add_segments(transfer, gpu)?;
        Ok(Some(transfer))
    }

    /// If `first` has become a pageable segment of its own, makes the evenly spaced entries that follow it further rows
    /// of that segment. Returns how many such entries there are, and how many it has taken.
    #[inline(never)]
    fn extend_run(&mut self, first: Transfer, following: impl Iterator<Item = Entry>) -> (usize, usize) {
        let last = self.pageable[first.direction as usize].last_mut().filter(|last| last.transfer == first.into());
        let (Some(last), Some(gpu_end)) = (last, self.validator.gpu_span_end()) else { return (0, 0) };
        let following = following.map(|[to, from, len]| Transfer::new(to, from, len, first.direction));
        let Some(run) = find_run(first, following, gpu_end) else { return (0, 0) };
        let rows = self.validator.rows_like_the_first(run).unwrap_or(1);
        *last = PageableSegment::new(run.part(0, rows), last.gpu);
        (run.rows - 1, rows - 1)
    }

    /// Checks the host end, and splits the copy wherever that changes.
    #[inline(always)]
    fn add_segments(&mut self, whole: Transfer, gpu: GpuEnd) -> Result<()> {
        let mut done = 0;
        while done < whole.len {
            let part = self.validator.check_host_part(whole.host, whole.len, done, whole.direction)?;
            let transfer = whole.part(done, part.len);
            match part.kind {
                HostKind::Pinned { allocation, kernel_address } => {
                    let kernel_address = kernel_address.filter(|_| gpu.kernel_reaches);
                    self.push_pinned(Segment { transfer, kernel_address }, (gpu.allocation, allocation));
                }
                HostKind::Pageable => self.push_pageable(PageableSegment::new(transfer.into(), gpu)),
            }
            done += part.len;
        }
        Ok(())
    }

    /// Appends a segment, or merges it into the one before if it continues that within the same allocations.
    #[inline(always)]
    fn push_pinned(&mut self, segment: Segment, allocations: (usize, usize)) {
        if !(allocations == self.last_allocations
            && self.pinned.last_mut().is_some_and(|last| last.try_append(&segment)))
        {
            self.pinned.push(segment);
        }
        self.last_allocations = allocations;
    }

    fn push_pageable(&mut self, segment: PageableSegment) {
        let list = &mut self.pageable[segment.gpu.direction as usize];
        if !list.last_mut().is_some_and(|last| last.try_append(&segment)) {
            list.push(segment);
        }
    }

    fn segment_count(&self) -> usize {
        self.pinned.len() + self.pinned_strided.len() + self.pageable.iter().map(List::len).sum::<usize>()
    }
}

/// Returns `first` and the transfers that follow it at even distances, if they are enough for a run. Their GPU ends lie
/// below `gpu_end`.
fn find_run(first: Transfer, following: impl Iterator<Item = Transfer>, gpu_end: usize) -> Option<StridedTransfer> {
    let mut following = following.peekable();
    let second = following.peek()?;
    let device_pitch =
        second.device.checked_sub(first.device).filter(|&pitch| first.len <= pitch && pitch < gpu_end)?;
    let host_pitch =
        second.host.checked_sub(first.host).filter(|pitch| (first.len..=MAX_PAGEABLE_PITCH).contains(pitch))?;
    let mut run = StridedTransfer { row: first, rows: 1, device_pitch, host_pitch };
    for next in following {
        if next != run.row(run.rows) || next.device + next.len > gpu_end {
            break;
        }
        run.rows += 1;
    }
    (run.rows >= MIN_RUN).then_some(run)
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

    fn plan(entries: &[Entry]) -> Result<CopyPlan<Fake>> {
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
        assert_eq!(pageable_uploads(&plan), [(50, 50, 1), (300, 50, 1)]);
    }

    /// Returns the host address, the width and the rows of each.
    fn pageable_uploads(plan: &CopyPlan<Fake>) -> Vec<(usize, usize, usize)> {
        let shape = |&PageableSegment { transfer, .. }: &_| (transfer.row.host, transfer.row.len, transfer.rows);
        plan.pageable(Direction::Up).iter().map(shape).collect()
    }

    #[test]
    fn evenly_spaced_pageable_entries_become_rows_as_far_as_both_ends_stay_alike() {
        let rows =
            |device: usize, host: usize| (0..10).map(|row| [device + 7 * row, host + 10 * row, 5]).collect::<Vec<_>>();
        assert_eq!(pageable_uploads(&plan(&rows(1000, 700)).unwrap()), [(700, 5, 10)]);
        assert_eq!(pageable_uploads(&plan(&rows(1965, 700)).unwrap()), [(700, 5, 5), (750, 5, 5)]);
        let partly_pinned = plan(&rows(1000, 30)).unwrap();
        assert_eq!((pageable_uploads(&partly_pinned), partly_pinned.pinned().len()), (vec![(30, 5, 7)], 3));
        assert!(plan(&rows(1000, 850)).err().unwrap().to_string().starts_with("copies[5]: "));
    }

    #[test]
    fn rows_are_split_where_their_host_end_changes() {
        let mut plan = plan(&[]).unwrap();
        plan.add_2d(Copy2d { to: 1000, to_pitch: 20, from: 36, from_pitch: 30, width: 10, height: 9 }).unwrap();
        assert_eq!(pageable_uploads(&plan), [(36, 10, 2), (96, 4, 1)]);
        assert_eq!(entries(plan.pinned()), [[1044, 100, 6]]);
        let strided: Vec<_> = plan.pinned_strided().iter().map(|rows| (rows.row.host, rows.rows)).collect();
        assert_eq!(strided, [(126, 3), (216, 3)]);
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
