//! Packs ranges of files into staging buffers. Neighbours in a file share one system call.

use super::lanes::{Lane, Lanes, extent_of};
use super::ledger::{FileProgress, Ledger};
use super::plan::{FilePlan, FileSegment};
use crate::base::error::{Error, Result};
use crate::base::units::{KIB, round_down};
use crate::copy::route::PieceSizes;
use crate::copy::staged::{BufferNeed, GpuCopies, Packer, Piece, Resources};
use crate::copy::task::{Task, TaskList};
use crate::driver::{Direction, Transfer};
use crate::os::copy::Rows;
use crate::os::file::{FileAccess, FileError};
use crate::os::file_window::FileWindow;
use std::collections::VecDeque;
use std::ops::Range;

/// Reading a gap of up to this size is cheaper than another system call.
const MAX_GAP: usize = 4 * KIB;

#[derive(Default)]
pub struct FileOptions<'a> {
    pub progress: Option<FileProgress<'a>>,
    /// Whether to leave none of the ranges in the page cache.
    pub drop_cache: bool,
}

pub struct FilePacker<'a, 'p> {
    plan: &'a FilePlan<'a>,
    /// The lanes that have segments left. The first supplies the next piece.
    lanes: VecDeque<Lane>,
    windows: Vec<Option<FileWindow>>,
    sizes: PieceSizes,
    drop_cache: bool,
    ledger: Ledger<'a, 'p>,
}

/// A piece that is being laid out.
struct PieceBuilder<'a> {
    plan: &'a FilePlan<'a>,
    windows: &'a [Option<FileWindow>],
    drop_cache: bool,
    lane: &'a mut Lane,
    /// What is left of the buffer.
    free: Range<usize>,
    /// How many more bytes of files the piece may take.
    budget: usize,
    tasks: TaskList,
    gpu: GpuCopies,
    /// The index of each entry in the piece, with its bytes there.
    entries: Vec<(usize, usize)>,
}

impl<'a, 'p> FilePacker<'a, 'p> {
    /// Reports that the work begins, and prepares the files. The plan has at least one segment.
    pub fn begin(plan: &'a FilePlan<'a>, options: FileOptions<'p>, resources: Resources<'a>) -> Result<Self> {
        let mut ledger = Ledger::new(plan.segments(), options.progress, resources.queue.stream);
        ledger.report().map_err(|error| ledger.annotate(error, plan.is_list()))?;
        let Lanes { lanes, windows } = Lanes::new(plan, resources.workers.threads() - 1);
        let sizes =
            PieceSizes::for_files(plan.segments().iter().map(|segment| segment.len).sum(), resources.staging.len());
        Ok(Self { plan, lanes, windows, sizes, drop_cache: options.drop_cache, ledger })
    }

    pub fn bytes_done(&self) -> usize {
        self.ledger.done()
    }

    /// Ends the call, whose pieces have had `outcome`. An error then says what was done.
    pub fn finish(mut self, mut outcome: Result<()>) -> Result<()> {
        // Pages that are mapped cannot be dropped.
        self.windows.clear();
        if self.drop_cache {
            for (file, segments) in self.plan.by_file() {
                outcome = outcome.and(file.finish_dropping(extent_of(segments)));
            }
        }
        outcome.and_then(|()| self.ledger.report()).map_err(|error| self.ledger.annotate(error, self.plan.is_list()))
    }
}

// SAFETY: each system call gets its own range of a buffer, as far as a direct read reaches. Only its own part and the
// GPU's copies of validated segments touch that range. The windows outlive the pieces.
unsafe impl Packer for FilePacker<'_, '_> {
    type Receipt = Vec<(usize, usize)>;

    fn direction(&self) -> Direction {
        self.plan.direction()
    }

    fn next_need(&self, share: usize) -> Option<BufferNeed> {
        let lane = self.lanes.front()?;
        let piece = self.sizes.piece_within(share / self.lanes.len());
        let (mut len, mut bytes, mut alignment, mut previous_end) = (0, 0, 1, 0);
        for segment in &lane.segments {
            let file = self.plan.file(segment.file);
            if !segment.in_place {
                let gap = segment.offset.saturating_sub(previous_end).min(MAX_GAP);
                len += if len > 0 { gap + GpuCopies::ALIGNMENT } else { 0 };
                len += segment.end().next_multiple_of(file.alignment) - round_down(segment.offset, file.alignment);
                alignment = file.alignment.max(alignment);
            }
            (bytes, previous_end) = (bytes + segment.len, segment.end());
            if len.max(bytes) >= piece {
                break;
            }
        }
        let len = len.min(piece).next_multiple_of(alignment);
        Some(BufferNeed { len, alignment, bytes: bytes.min(piece).max(len) })
    }

    fn pack(&mut self, buffer: Range<usize>, need: BufferNeed) -> (Piece, Self::Receipt) {
        let (tasks, gpu, entries) = Default::default();
        let (plan, windows, drop_cache, lane) = (self.plan, &self.windows, self.drop_cache, &mut self.lanes[0]);
        let mut builder =
            PieceBuilder { plan, windows, drop_cache, lane, free: buffer, budget: need.bytes, tasks, gpu, entries };
        while builder.add_call() {}
        let PieceBuilder { lane, tasks, gpu, entries, .. } = builder;
        let piece = Piece { tasks, limit: lane.limit.clone(), gpu };
        if lane.segments.is_empty() {
            self.lanes.pop_front();
        } else {
            self.lanes.rotate_left(1);
        }
        (piece, entries)
    }

    fn complete(&mut self, entries: Self::Receipt) -> Result<()> {
        self.ledger.add(&entries)
    }

    fn explain(&self, failure: FileError) -> Error {
        match self.plan.entry_at(&failure) {
            Some(entry) if self.plan.is_list() => failure.error.during(format_args!("copies[{entry}]")),
            _ => failure.error,
        }
    }
}

impl PieceBuilder<'_> {
    /// Adds one read or write. Returns false if the piece is full, or the lane is empty.
    fn add_call(&mut self) -> bool {
        let Some(&first) = self.lane.segments.front() else { return false };
        let file = self.plan.file(first.file);
        let start = round_down(first.offset, file.alignment);
        let (address, room) = if first.in_place {
            (first.memory, self.budget)
        } else {
            let address = match first.gpu {
                Some(_) if !file.is_direct() => self.gpu.place(self.free.start, first.memory),
                _ => self.free.start.next_multiple_of(file.alignment),
            };
            (address, round_down(self.free.end.saturating_sub(address).min(self.budget), file.alignment))
        };
        let part = self.lane.part.max(file.alignment);
        let is_write = self.plan.access() == FileAccess::Write;
        // A write ends on a multiple of `part` if it can, so that the next one starts with a whole folio.
        let part_end = if is_write { round_down(start, part) + part } else { start + part };
        let is_cut = start + room < part_end.min(first.end());
        if room == 0 || (is_write && is_cut && !self.entries.is_empty()) {
            return false;
        }

        let limit = part_end.min(start + room);
        let (end, copies) = if first.in_place {
            (self.take_front(limit).end(), Vec::new())
        } else {
            let (end, copies) = self.take_neighbours(start..limit, address);
            self.free.start = address + (end - start).next_multiple_of(file.alignment);
            (end, copies)
        };
        let (file, offsets) = (*file, if is_write { first.offset..end } else { start..end });
        let drop_cache = self.drop_cache.then(|| Task::DropCache { file, offsets: offsets.clone() });
        if is_write {
            let window = self.windows[first.file].as_ref().and_then(|window| window.address_of(offsets.clone()));
            let write = Task::Write { file, from: address + (offsets.start - start), offsets, window };
            self.tasks.push(copies.into_iter().chain([write]).chain(drop_cache), end - start, part);
        } else {
            let read = Task::Read { file, offsets, to: address };
            self.tasks.push([read].into_iter().chain(copies).chain(drop_cache), end - start, part);
        }
        self.budget -= end - start;
        true
    }

    /// Takes the leading segments that one call can cover within `offsets`, which go to `address` in the buffer.
    /// Returns the offset at which they end, and the tasks that copy those of host memory.
    fn take_neighbours(&mut self, offsets: Range<usize>, address: usize) -> (usize, Vec<Task>) {
        let first = self.lane.segments[0];
        let direction = self.plan.direction();
        let max_gap = if direction == Direction::Up { MAX_GAP } else { 0 };
        let (mut end, mut copies) = (first.offset, Vec::new());
        while let Some(next) = self.lane.segments.front()
            && next.file == first.file
            && !next.in_place
            && offsets.contains(&next.offset)
            && (next.offset == end || (max_gap > 0 && next.offset <= end + max_gap))
        {
            let segment @ FileSegment { memory, len, gpu, .. } = self.take_front(offsets.end);
            let staged = Transfer { direction, device: memory, host: address + (segment.offset - offsets.start), len };
            match gpu {
                Some(gpu) => self.gpu.push(staged.into(), gpu),
                None => {
                    let (to, from) = staged.ends();
                    copies.push(Task::Copy { rows: Rows::single(to, from, len), streaming: false });
                }
            }
            end = end.max(segment.end());
        }
        (end, copies)
    }

    /// Takes the part of the lane's first segment that lies below the offset `limit`.
    fn take_front(&mut self, limit: usize) -> FileSegment {
        let first = &mut self.lane.segments[0];
        let taken = first.split_off_front(first.len.min(limit - first.offset));
        if first.len == 0 {
            self.lane.segments.pop_front();
        }
        self.entries.push((taken.entry, taken.len));
        taken
    }
}
