//! The layout of a stand-alone region.

use crate::base::backing::Backing;
use crate::heap::class::IO_UNIT;

/// The blocks that a region is reserved for. A region is released only as a whole, so one small block could otherwise
/// keep a large region pinned.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Serves {
    AnyBlock,
    /// Blocks of at least this length.
    BlocksFrom(usize),
    /// One block at a time, of about the region's own length.
    OneBlock,
}

/// Describes a region to [`Source::region`](super::Source::region).
#[derive(Clone, Copy)]
pub struct Shape {
    pub len: usize,
    /// How many leading bytes are registered, if that is not all of them.
    pub registered_len: Option<usize>,
    /// Host-alloc memory ignores this.
    pub alignment: usize,
    /// Registered memory is split into chunks only at multiples of this, so each such block can be copied in one call.
    pub block_size: usize,
    pub serves: Serves,
    /// Whether forked children can read the region even if it is registered.
    pub inherit: bool,
}

impl Shape {
    /// Returns how long a region of `backing` has to be to hold an aligned block. The driver aligns host-alloc memory
    /// to a page at best, so that needs room to align the block in.
    pub fn len_for_block(backing: Backing, len: usize, alignment: usize) -> usize {
        len + if backing == Backing::HostAlloc { alignment.saturating_sub(IO_UNIT) } else { 0 }
    }
}
