//! The pinned memory of a copier's layouts. Each has one block, with its count of out-of-range ids and its table of
//! planes. The block is kept, and its count followed, until no stream or graph can run the layout's kernel any more.

use super::kernel::{allocate_for_kernels, kernel_address};
use crate::base::error::Result;
use crate::base::log;
use crate::base::sync::Unpoisoned;
use crate::driver::{Context, EnteredStream};
use crate::fence::{Fence, Hold, State};
use crate::process::release::{After, release};
use crate::process::streams::UseHolder;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

/// Where a block's table begins. The count is before it, in a cache line of its own.
const TABLE_OFFSET: usize = 128;

#[derive(Default)]
pub struct LayoutTables {
    blocks: Mutex<Vec<Arc<TableBlock>>>,
    out_of_range_ids: AtomicU64,
}

/// The addresses in a kernel of the two parts of a block.
pub struct StoredTable {
    pub table: usize,
    pub out_of_range_ids: usize,
}

/// Dropping it releases the block, which the hold keeps for as long as the GPU needs it.
struct TableBlock {
    address: usize,
    context: Context,
    hold: Fence,
    /// The part of its count that the copier's total includes.
    counted: AtomicU64,
}

impl LayoutTables {
    /// Copies `table` to a new block. Returns `None` if a kernel of the stream's context cannot reach that.
    pub fn store<T: Copy>(&self, table: &[T], stream: &EnteredStream, hold: &Hold) -> Result<Option<StoredTable>> {
        self.collect();
        let address = allocate_for_kernels(TABLE_OFFSET + size_of_val(table))?;
        let block = TableBlock { address, context: stream.context, hold: hold.fence(), counted: AtomicU64::new(0) };
        let Some(in_kernel) = kernel_address(stream, address)? else { return Ok(None) };
        // SAFETY: the block is new, is aligned, and has room for both.
        unsafe {
            (address as *mut u64).write(0);
            ((address + TABLE_OFFSET) as *mut T).copy_from_nonoverlapping(table.as_ptr(), table.len());
        }
        UseHolder::of(address)?.add_use(&block.hold);
        self.blocks.lock().unpoisoned().push(Arc::new(block));
        Ok(Some(StoredTable { table: in_kernel + TABLE_OFFSET, out_of_range_ids: in_kernel }))
    }

    /// Returns the number of out-of-range ids that kernels have met so far.
    pub fn out_of_range_ids(&self) -> u64 {
        for block in self.snapshot() {
            self.count(&block);
        }
        self.collect();
        self.out_of_range_ids.load(Relaxed)
    }

    /// Releases the blocks that are no longer needed.
    pub fn collect(&self) {
        for block in self.snapshot() {
            if block.hold.poll() && block.hold.state() == State::Done {
                self.count(&block);
                self.blocks.lock().unpoisoned().retain(|other| !Arc::ptr_eq(other, &block));
            }
        }
    }

    /// Returns the blocks, for work that calls the driver and so may not hold the lock.
    fn snapshot(&self) -> Vec<Arc<TableBlock>> {
        self.blocks.lock().unpoisoned().clone()
    }

    /// Adds to the total what a block's count has gained.
    fn count(&self, block: &TableBlock) {
        // A device reset frees host-alloc memory.
        if block.context.is_gone().unwrap_or(true) {
            return;
        }
        // SAFETY: the block is ours and starts with the count, which a kernel writes in one piece.
        let count = unsafe { AtomicU64::from_ptr(block.address as *mut u64) }.load(Relaxed);
        self.out_of_range_ids.fetch_add(count.saturating_sub(block.counted.fetch_max(count, Relaxed)), Relaxed);
    }
}

impl Drop for TableBlock {
    fn drop(&mut self) {
        if let Err(error) = release(self.address, None, After::Stream(None)) {
            log::failure(&error);
        }
    }
}
