//! The layout of a stand-alone region.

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
    /// Host-alloc memory ignores this.
    pub alignment: usize,
    /// Registered memory is split into chunks only at multiples of this, so each such block can be copied in one call.
    pub block_size: usize,
    /// Whether the whole region is handed out as one block, which may then span chunks.
    pub one_block: bool,
    pub serves: Serves,
    /// Whether forked children can read the region even if it is registered.
    pub inherit: bool,
}
