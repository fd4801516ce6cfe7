//! Describes the block or registration that contains an address.

use super::registrations;
use crate::base::error::{Error, Result, ensure, error};
use crate::block;
use crate::os::{huge::Pages, numa, parallel};
use crate::region::{Backing, RegionInfo, address_map, chunks::Chunks};
use std::fs::File;
use std::ops::Range;

/// A block or a registration.
pub struct Info {
    pub range: Range<usize>,
    /// For a block, the regions that it lies in, merged into one.
    pub region: RegionInfo,
    pub is_block: bool,
}

/// What another process needs to map a block.
pub struct Export {
    pub file: File,
    /// Where the block lies in the file.
    pub offset: usize,
    pub len: usize,
    pub block_size: usize,
}

impl Info {
    pub fn numa_node(&self) -> Option<i32> {
        self.region.numa_node.or_else(|| numa::node_of(self.range.start))
    }

    /// Returns the address at which kernels reach its start, or `None` if CUDA has not pinned it.
    pub fn device_address(&self) -> Result<Option<usize>> {
        self.region.device_address(self.range.start)
    }

    /// Returns the offsets at which its chunks end. One copy cannot span two chunks.
    pub fn chunk_ends(&self) -> Vec<usize> {
        let (Range { start, end }, chunks) = (self.range.clone(), &self.region.chunks);
        // The chunks cover the whole range, unless another thread has released the block meanwhile.
        let covered = chunks.range();
        let mut ends = Vec::new();
        let mut cut = chunks.around(start.max(covered.start)).end;
        while cut < end.min(covered.end) {
            ends.push(cut - start);
            cut = chunks.around(cut).end;
        }
        ends.push(end - start);
        ends
    }

    /// Returns a new descriptor of a shareable block's file, and the block's place in it.
    pub fn export(&self) -> Result<Export> {
        let RegionInfo { file, range, block_size, .. } = &self.region;
        let start = self.range.start;
        let Some(file) = file else {
            return Err(error!(
                InvalidArgument,
                "{start:#x} is not shareable; allocate it, or make its pool, with PINNED_SHAREABLE"
            ));
        };
        let file = file.try_clone().map_err(|cause| error!(Io, "cannot copy the descriptor of {start:#x}: {cause}"))?;
        Ok(Export { file, offset: start - range.start, len: range.len(), block_size: range.len().min(*block_size) })
    }
}

/// Describes the block or registration that contains `address`, taking a device reset into account.
pub fn query(address: usize) -> Result<Info> {
    let mut info = if let Some(block) = query_block(address) {
        block
    } else if let Some(region) = registrations::info(address) {
        Info { range: region.range.clone(), region, is_block: false }
    } else {
        return Err(unknown(address));
    };
    info.region.refresh();
    Ok(info)
}

fn query_block(address: usize) -> Option<Info> {
    let range = block::containing(address)?.range;
    let region = address_map::regions_in(&range).into_iter().reduce(merge)?;
    Some(Info { range, region, is_block: true })
}

/// Merges two adjacent regions of one space. The result is pageable if either is.
fn merge(lower: RegionInfo, higher: RegionInfo) -> RegionInfo {
    let range = lower.range.start..higher.range.end;
    RegionInfo {
        chunks: Chunks::whole(range.clone()),
        range,
        backing: if higher.backing == Backing::Pageable { higher.backing } else { lower.backing },
        pages: Pages {
            size: lower.pages.size.min(higher.pages.size),
            huge_bytes: lower.pages.huge_bytes + higher.pages.huge_bytes,
        },
        ..lower
    }
}

/// Returns the error for an address that lies in no block or registration.
pub fn unknown(address: usize) -> Error {
    error!(UnknownPointer, "{address:#x} is in no block or registration of this library; it may have been released")
}

/// Sets `size` bytes from `address` to `value`. Fails unless they lie in one block or writable registration.
///
/// # Safety
/// Nobody else uses those bytes.
pub unsafe fn fill(address: usize, value: u8, size: usize) -> Result<()> {
    if size == 0 {
        return Ok(());
    }
    let Info { range, region, .. } = query(address)?;
    let left = range.end - address;
    ensure!(
        size <= left,
        InvalidArgument,
        "{size} bytes from {address:#x} run past the block, which ends after {left}"
    );
    ensure!(
        !region.read_only,
        InvalidArgument,
        "{address:#x} was registered with PINNED_READ_ONLY, so it cannot be set"
    );
    ensure!(!region.lost, InvalidArgument, "the block at {address:#x} was lost in a device reset; release it");
    // SAFETY: the checks above show that the bytes are mapped and writable, and the caller has exclusive use of them.
    unsafe { parallel::fill(address..address + size, value) };
    Ok(())
}
