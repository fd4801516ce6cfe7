//! Mapped memory: pieces that the driver makes and maps into a reserved range.

use super::{Backing, Memory, Pinned, RegionInfo};
use crate::base::error::Result;
use crate::driver::vmm::Reservation;
use std::ops::Range;
use std::sync::Arc;

struct Piece {
    reservation: Arc<Reservation>,
    range: Range<usize>,
}

pub(super) fn pin(reservation: &Arc<Reservation>, range: Range<usize>, node: i32) -> Result<Pinned> {
    reservation.map(&range, node)?;
    let info = RegionInfo { numa_node: Some(node), ..RegionInfo::new(range.clone(), Backing::Mapped) };
    Ok(Pinned::new(info, Piece { reservation: reservation.clone(), range }))
}

impl Memory for Piece {
    unsafe fn unpin(&mut self) -> Result<()> {
        // SAFETY: this piece was mapped, and the caller says that it is idle.
        unsafe { self.reservation.unmap(&self.range) }
    }
}
