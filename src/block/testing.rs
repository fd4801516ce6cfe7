//! Blocks for unit tests. They have records and addresses, but no memory.

use super::handle::Block;
use super::lookup::prepare;
use super::record::{ArenaId, BlockShape, Origin, Owner};
use super::record_pool::RecordPool;
use crate::heap::{Extent, class};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

pub const ARENA: ArenaId = 7;

pub fn block(len: usize) -> Block {
    static NEXT: AtomicUsize = AtomicUsize::new(1 << 40);
    let start = NEXT.fetch_add(len.next_multiple_of(class::IO_UNIT), Relaxed);
    prepare(&(start..start + len)).unwrap();
    let origin = Origin { owner: Owner::DEDICATED, arena: ARENA, extent: Extent(0) };
    RecordPool::new().create(origin, &BlockShape { range: start..start + len, cacheable: true, slot_size: None })
}
