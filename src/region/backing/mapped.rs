//! Mapped memory: pieces that `cuMemCreate` allocates and `cuMemMap` maps into reserved addresses.

use super::allocation::{Allocation, BackingMemory};
use super::request::Request;
use crate::base::backing::Backing;
use crate::base::error::{Kind, Result};
use crate::driver::Reservation;
use crate::os::numa;
use crate::region::info::RegionInfo;
use std::ops::Range;
use std::sync::Arc;

struct MappedPiece {
    reservation: Arc<Reservation>,
    range: Range<usize>,
}

/// Maps one piece at `range`, an empty part of `reservation`.
pub fn allocate(request: &Request, reservation: &Arc<Reservation>, range: Range<usize>) -> Result<Allocation> {
    let node = map_on_some_node(request, reservation, &range)?;
    let info = RegionInfo { numa_node: Some(node), ..RegionInfo::new(range.clone(), Backing::Mapped) };
    Ok(Allocation::new(info, MappedPiece { reservation: reservation.clone(), range }))
}

/// Returns the node that supplied the memory. The driver must be given a node and never falls back to another, so the
/// others are tried here, unless the policy is strict.
fn map_on_some_node(request: &Request, reservation: &Arc<Reservation>, range: &Range<usize>) -> Result<i32> {
    let (preferred, strict) = match request.node_policy()? {
        Some(policy) => (policy.node, policy.strict),
        None => (numa::nodes()[0], false),
    };
    let Err(error) = reservation.map(range, preferred) else { return Ok(preferred) };
    if error.kind() == Kind::OutOfMemory && !strict {
        for &node in numa::nodes() {
            if node != preferred && reservation.map(range, node).is_ok() {
                return Ok(node);
            }
        }
    }
    Err(error)
}

impl BackingMemory for MappedPiece {
    unsafe fn unpin(&mut self) -> Result<()> {
        // SAFETY: the piece is mapped, and the caller guarantees that it is idle.
        unsafe { self.reservation.unmap(&self.range) }
    }
}
