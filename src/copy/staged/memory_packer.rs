//! Packs rows and ranges of pageable memory into staging buffers, without the gaps between them.

use super::piece::{BufferNeed, GpuCopies, Packer, Piece};
use crate::base::error::Result;
use crate::copy::job::WorkerLimit;
use crate::copy::route::PieceSizes;
use crate::copy::segment::PageableSegment;
use crate::copy::task::{Task, TaskList};
use crate::driver::{Direction, StridedTransfer, Transfer};
use crate::os::copy::Rows;
use std::ops::Range;

pub struct MemoryPacker<'a> {
    /// The segments that have bytes left. They all have one direction.
    segments: &'a [PageableSegment],
    direction: Direction,
    /// The first byte of the first segment that is in no piece yet.
    row: usize,
    column: usize,
    bytes_left: usize,
    sizes: PieceSizes,
    limit: WorkerLimit,
    streaming: bool,
}

impl<'a> MemoryPacker<'a> {
    /// `segments` is not empty, and has `bytes` in all.
    pub fn new(
        segments: &'a [PageableSegment],
        bytes: usize,
        sizes: PieceSizes,
        workers: usize,
        streaming: bool,
    ) -> Self {
        let (direction, limit) = (segments[0].gpu.direction, WorkerLimit::PerJob(workers));
        Self { segments, direction, row: 0, column: 0, bytes_left: bytes, sizes, limit, streaming }
    }

    /// Takes up to `room` bytes of the first segment: whole rows if one fits, or else part of one.
    fn take(&mut self, room: usize) -> StridedTransfer {
        let all = self.segments[0].transfer;
        let width = all.row.len;
        let taken = if self.column == 0 && width <= room {
            all.part(self.row, (room / width).min(all.rows - self.row))
        } else {
            all.row(self.row).part(self.column, room.min(width - self.column)).into()
        };
        self.column += taken.row.len;
        if self.column == width {
            (self.row, self.column) = (self.row + taken.rows, 0);
        }
        if self.row == all.rows {
            (self.segments, self.row) = (&self.segments[1..], 0);
        }
        self.bytes_left -= taken.bytes();
        taken
    }

    /// Adds the tasks that copy the host end of `rows` to or from `buffer`.
    fn push_tasks(&self, tasks: &mut TaskList, rows: StridedTransfer, buffer: usize) {
        let (width, part) = (rows.row.len, self.sizes.part);
        let rows_per_task = (part / width).max(1);
        for row in (0..rows.rows).step_by(rows_per_task) {
            for column in (0..width).step_by(part) {
                let ends = [(buffer + row * width + column, width), (rows.row(row).host + column, rows.host_pitch)];
                let [(to, to_pitch), (from, from_pitch)] =
                    if self.direction == Direction::Up { ends } else { [ends[1], ends[0]] };
                let (width, height) = (part.min(width - column), rows_per_task.min(rows.rows - row));
                let rows = Rows { to, to_pitch, from, from_pitch, width, height };
                tasks.push([Task::Copy { rows, streaming: self.streaming }], width * height, part);
            }
        }
    }
}

// SAFETY: each byte of a segment is given one byte of a buffer, which no other gets.
unsafe impl Packer for MemoryPacker<'_> {
    type Receipt = ();

    fn direction(&self) -> Direction {
        self.direction
    }

    fn next_need(&self, share: usize) -> Option<BufferNeed> {
        let padding = self.segments.len().checked_sub(1)? * (GpuCopies::ALIGNMENT - 1);
        let len = (self.bytes_left + padding).min(self.sizes.piece_within(share));
        Some(BufferNeed { len, alignment: 1, bytes: len })
    }

    fn pack(&mut self, buffer: Range<usize>, _: BufferNeed) -> (Piece, ()) {
        let (mut tasks, mut copies, mut free) = (TaskList::default(), GpuCopies::default(), buffer.start);
        while let Some(&PageableSegment { transfer, gpu }) = self.segments.first() {
            let host = copies.place(free, transfer.row(self.row).device + self.column);
            // The split of a short row would cost two more copies on the GPU.
            let least = if transfer.rows > 1 && transfer.row.len <= buffer.len() / 8 {
                transfer.row.len - self.column
            } else {
                1
            };
            if host + least > buffer.end {
                break;
            }
            let rows = self.take(buffer.end - host);
            self.push_tasks(&mut tasks, rows, host);
            copies.push(StridedTransfer { row: Transfer { host, ..rows.row }, host_pitch: rows.row.len, ..rows }, gpu);
            free = host + rows.bytes();
        }
        (Piece { tasks, limit: self.limit.clone(), gpu: copies }, ())
    }

    fn complete(&mut self, (): ()) -> Result<()> {
        Ok(())
    }
}
