//! What is at an address.

use super::registrations;
use crate::base::error::{Result, ensure, error};
use crate::os::{huge::Pages, numa, parallel};
use crate::pool::block;
use crate::region::{Backing, RegionInfo, chunks::Chunks, directory};
use std::fs::File;
use std::ops::Range;

/// A block or a registration.
pub struct Info {
    pub range: Range<usize>,
    /// The regions that it lies in, taken together.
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

    /// Where kernels find its start, if CUDA has pinned it.
    pub fn device_address(&self) -> Result<Option<usize>> {
        self.region.device_address(self.range.start)
    }

    /// Where each part of it that one copy may span ends, from its start.
    pub fn chunk_ends(&self) -> Vec<usize> {
        let Range { start, end } = self.range;
        let inner = self.region.chunks.iter().map(|chunk| chunk.end).filter(|&cut| start < cut && cut < end);
        inner.chain([end]).map(|cut| cut - start).collect()
    }

    pub fn export(&self) -> Result<Export> {
        let RegionInfo { file, range, block_size, .. } = &self.region;
        let start = self.range.start;
        let file = file.as_ref().ok_or_else(|| {
            error!(InvalidArgument, "{start:#x} is not shareable; allocate it, or make its pool, with PINNED_SHAREABLE")
        })?;
        let file = file.try_clone().map_err(|cause| error!(Io, "cannot copy the descriptor of {start:#x}: {cause}"))?;
        Ok(Export { file, offset: start - range.start, len: range.len(), block_size: range.len().min(*block_size) })
    }
}

pub fn query(address: usize) -> Result<Info> {
    let of_block = || {
        let range = block::around(address)?.range;
        Some(Info { region: directory::overlapping(&range).into_iter().reduce(join)?, range, is_block: true })
    };
    let of_registration =
        || registrations::around(address).map(|region| Info { range: region.range.clone(), region, is_block: false });
    let mut info = of_block().or_else(of_registration).ok_or_else(|| unknown(address))?;
    info.region.refresh();
    Ok(info)
}

/// Two pieces of one space.
fn join(higher: RegionInfo, lower: RegionInfo) -> RegionInfo {
    let (range, above, below) = (lower.range.start..higher.range.end, higher.pages, lower.pages);
    RegionInfo {
        chunks: Chunks::whole(range.clone()),
        range,
        backing: if higher.backing == Backing::Pageable { higher.backing } else { lower.backing },
        pages: Pages { size: above.size.min(below.size), huge_bytes: above.huge_bytes + below.huge_bytes },
        ..lower
    }
}

/// Whose host memory is.
pub enum Territory {
    Pool,
    /// With its start.
    Registration(usize),
    Foreign,
}

/// Whose `address` is, and where that may change.
pub fn territory(address: usize) -> (Territory, usize) {
    match directory::around(address).map_err(|next| (next, registrations::range_around(address))) {
        Ok(region) => (Territory::Pool, region.end),
        Err((_, Ok(registered))) => (Territory::Registration(registered.start), registered.end),
        Err((next, Err(next_registered))) => (Territory::Foreign, next.min(next_registered)),
    }
}

pub fn unknown(address: usize) -> crate::base::error::Error {
    error!(UnknownPointer, "{address:#x} is in no block or registration of this library; it may have been released")
}

/// Sets `size` bytes from `address`, if they lie in one block or writable registration.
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
    // SAFETY: the bytes are writable and ours or registered, and the caller has them to itself.
    unsafe { parallel::fill(address..address + size, value) };
    Ok(())
}
