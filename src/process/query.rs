//! What is at an address.

use super::registrations;
use crate::error::{Result, ensure, error};
use crate::os::{inspect, parallel};
use crate::pool::block;
use crate::region::{Backing, Facts, directory};
use std::ops::Range;

/// A block or a registration.
pub struct Info {
    pub range: Range<usize>,
    /// The regions that it lies in, taken together.
    pub region: Facts,
}

impl Info {
    pub fn numa_node(&self) -> Option<i32> {
        self.region.numa_node.or_else(|| inspect::numa_node(self.range.start))
    }
}

pub fn query(address: usize) -> Result<Info> {
    let of_block = || {
        let range = block::around(address)?.range;
        let join = |higher: Facts, lower: Facts| Facts {
            range: lower.range.start..higher.range.end,
            backing: if higher.backing == Backing::Pageable { higher.backing } else { lower.backing },
            ..lower
        };
        Some(Info { region: directory::overlapping(&range).into_iter().reduce(join)?, range })
    };
    let of_registration = || registrations::around(address).map(|region| Info { range: region.range.clone(), region });
    let mut info = of_block().or_else(of_registration).ok_or_else(|| unknown(address))?;
    info.region.refresh();
    Ok(info)
}

pub fn unknown(address: usize) -> crate::error::Error {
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
    let Info { range, region } = query(address)?;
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
