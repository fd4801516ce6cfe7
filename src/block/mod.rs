//! Blocks: their records, which live outside the pinned memory, and the lookup from an address.
//!
//! A block is *carved* from a heap. It is then *live* while the caller has it, and *released* while it is cached or the
//! GPU may still use it. A released block is a [`Block`] value, which has one holder. At last it is *coalesced* into
//! the heap, and its record is reused. Records are never freed, so a stale pointer to one is harmless.

pub mod checks;
mod handle;
mod lookup;
mod page_map;
mod record;
mod record_pool;
mod state;
#[cfg(test)]
pub mod testing;

pub use handle::{Block, LiveBlock};
pub use lookup::{
    carved_at, containing, prefetch, prepare, release_error, share_an_owner, take_back, take_back_unused,
};
pub use record::{ArenaId, BlockShape, Origin, Owner};
pub use record_pool::RecordPool;
