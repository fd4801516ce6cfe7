//! The unit of a copy plan.

use crate::driver::Transfer;
use crate::os::file::File;
use std::num::NonZeroUsize;

/// A validated part of a copy, whose host end is all of one kind.
#[derive(Clone, Copy)]
pub struct Segment<'a> {
    pub transfer: Transfer,
    pub host: HostEnd<'a>,
}

/// What is at the host end of a segment.
#[derive(Clone, Copy)]
pub enum HostEnd<'a> {
    /// One allocation of pinned or managed memory.
    Pinned {
        /// The address of the host end in a kernel, if a kernel can reach both ends.
        kernel_address: Option<NonZeroUsize>,
    },
    Pageable,
    /// The transfer's `host` is an offset in this file.
    File(&'a File),
}

impl Segment<'_> {
    /// Returns the transfer with the addresses that a kernel has to use, if a kernel can make it.
    #[inline]
    pub fn for_kernel(&self) -> Option<Transfer> {
        match self.host {
            HostEnd::Pinned { kernel_address: Some(host) } => Some(Transfer { host: host.get(), ..self.transfer }),
            _ => None,
        }
    }

    /// Whether `next` starts where this segment ends, on the host, on the GPU, and in a kernel.
    #[inline]
    pub fn is_followed_by(&self, next: &Self) -> bool {
        if !self.transfer.is_followed_by(&next.transfer) {
            return false;
        }
        match (self.host, next.host) {
            (HostEnd::Pinned { kernel_address: first }, HostEnd::Pinned { kernel_address: second }) => {
                first.map(|address| address.saturating_add(self.transfer.len)) == second
            }
            (HostEnd::Pageable, HostEnd::Pageable) => true,
            _ => false,
        }
    }
}
