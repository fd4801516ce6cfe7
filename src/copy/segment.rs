//! The units of a copy plan: validated parts of copies, each with a host end that is all of one kind.

use super::validator::GpuEnd;
use crate::driver::{StridedTransfer, Transfer};
use std::num::NonZeroUsize;

/// A copy within one allocation of pinned or managed memory.
#[derive(Clone, Copy)]
pub struct Segment {
    pub transfer: Transfer,
    /// The address of the host end in a kernel, if a kernel can reach both ends.
    pub kernel_address: Option<NonZeroUsize>,
}

/// One or more rows of pageable memory.
#[derive(Clone, Copy)]
pub struct PageableSegment {
    pub transfer: StridedTransfer,
    pub gpu: GpuEnd,
}

impl Segment {
    /// Returns the transfer with the addresses that a kernel has to use, if a kernel can make it.
    #[inline]
    pub fn for_kernel(&self) -> Option<Transfer> {
        self.kernel_address.map(|host| Transfer { host: host.get(), ..self.transfer })
    }

    /// Appends `next` if it starts where this segment ends, on the host, on the GPU, and in a kernel.
    #[inline]
    pub fn try_append(&mut self, next: &Self) -> bool {
        let continues = self.transfer.is_followed_by(&next.transfer)
            && self.kernel_address.map(|address| address.saturating_add(self.transfer.len)) == next.kernel_address;
        if continues {
            self.transfer.len += next.transfer.len;
        }
        continues
    }
}

impl PageableSegment {
    /// Returns a segment of `transfer`, as a single row if its rows have no gaps.
    pub fn new(transfer: StridedTransfer, gpu: GpuEnd) -> Self {
        Self { transfer: transfer.contiguous().map_or(transfer, StridedTransfer::from), gpu }
    }

    /// Appends `next` if both are single rows, and it starts where this one ends at both ends.
    pub fn try_append(&mut self, next: &Self) -> bool {
        let (first, second) = (self.transfer, next.transfer);
        let continues =
            (first.rows, second.rows, self.gpu) == (1, 1, next.gpu) && first.row.is_followed_by(&second.row);
        if continues {
            self.transfer = Transfer { len: first.row.len + second.row.len, ..first.row }.into();
        }
        continues
    }
}
