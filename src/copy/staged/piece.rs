//! The work on one staging buffer, and the interface of what lays it out.

use crate::base::error::{Error, Result};
use crate::copy::job::WorkerLimit;
use crate::copy::segment::Segment;
use crate::copy::task::TaskList;
use crate::copy::validator::GpuEnd;
use crate::driver::{Direction, StridedTransfer, Transfer};
use crate::os::file::FileError;
use std::num::NonZeroUsize;
use std::ops::Range;

/// Fewer rows than this are copied as separate ranges, which can share a launch or a batch call with others.
const MIN_STRIDED_ROWS: usize = 8;

/// Divides a call's bytes into pieces.
///
/// # Safety
/// The pieces touch only their own buffers and ranges that have been validated, and no two parts write the same byte
/// of a buffer.
pub unsafe trait Packer {
    /// What the packer wants to be told when a piece is done.
    type Receipt;

    /// `Up` if the CPU works on a piece before the GPU does, and `Down` if after.
    fn direction(&self) -> Direction;

    /// Describes the next piece, or returns `None` after the last. The call may hold `share` bytes of staging.
    fn next_need(&self, share: usize) -> Option<BufferNeed>;

    /// Lays the next piece out in `buffer`, which meets `need`. It takes at least one byte.
    fn pack(&mut self, buffer: Range<usize>, need: BufferNeed) -> (Piece, Self::Receipt);

    /// Called once the CPU has done its work on a piece, and the GPU's is done or queued. An error ends the call.
    fn complete(&mut self, receipt: Self::Receipt) -> Result<()>;

    fn explain(&self, failure: FileError) -> Error {
        failure.error
    }
}

#[derive(Clone, Copy)]
pub struct BufferNeed {
    /// It is 0 if the piece passes through no buffer.
    pub len: usize,
    pub alignment: usize,
    /// The bytes that the piece may move. They count against the call's share, with or without a buffer.
    pub bytes: usize,
}

pub struct Piece {
    pub tasks: TaskList,
    pub limit: WorkerLimit,
    pub gpu: GpuCopies,
}

/// The copies between a buffer and the GPU.
#[derive(Default)]
pub struct GpuCopies {
    pub segments: Vec<Segment>,
    pub strided: Vec<StridedTransfer>,
    pub bytes: usize,
    /// The allocation at the GPU end of the last of `segments`.
    last_allocation: usize,
}

impl GpuCopies {
    /// The gather kernel is fastest if both ends of a copy are equally far from a multiple of this.
    pub const ALIGNMENT: usize = 16;

    pub fn is_empty(&self) -> bool {
        self.bytes == 0
    }

    /// Returns the first address from `free` on that is a good place for a copy whose GPU end is at `device`.
    pub fn place(&self, free: usize, device: usize) -> usize {
        let continues = |last: &Segment| last.transfer.device + last.transfer.len == device;
        if self.is_empty() || self.segments.last().is_some_and(continues) {
            return free;
        }
        free + device.wrapping_sub(free) % Self::ALIGNMENT
    }

    /// Adds rows whose host end is in the buffer.
    pub fn push(&mut self, transfer: StridedTransfer, gpu: GpuEnd) {
        self.bytes += transfer.bytes();
        if let Some(whole) = transfer.contiguous() {
            self.push_range(whole, gpu);
        } else if transfer.rows >= MIN_STRIDED_ROWS {
            self.strided.push(transfer);
        } else {
            for index in 0..transfer.rows {
                self.push_range(transfer.row(index), gpu);
            }
        }
    }

    fn push_range(&mut self, transfer: Transfer, gpu: GpuEnd) {
        let segment =
            Segment { transfer, kernel_address: NonZeroUsize::new(transfer.host).filter(|_| gpu.kernel_reaches) };
        let same_allocation = std::mem::replace(&mut self.last_allocation, gpu.allocation) == gpu.allocation;
        if !(same_allocation && self.segments.last_mut().is_some_and(|last| last.try_append(&segment))) {
            self.segments.push(segment);
        }
    }

    pub fn transfers(&self) -> impl Iterator<Item = StridedTransfer> {
        self.segments.iter().map(|segment| segment.transfer.into()).chain(self.strided.iter().copied())
    }
}
