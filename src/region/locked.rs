//! Memory without CUDA: locked by the OS, or left pageable.

use super::{Backing, Memory, Pinned, RegionInfo};
use crate::base::error::{Error, Result};
use crate::base::log;
use crate::os::{lock, mapping::Mapping};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

struct Piece {
    reservation: Arc<Mapping>,
    range: Range<usize>,
}

/// Puts pageable memory behind `range` of a reservation.
pub(super) fn commit(reservation: &Arc<Mapping>, range: Range<usize>) -> Result<Pinned> {
    reservation.commit(&range)?;
    Ok(Pinned::new(
        RegionInfo::new(range.clone(), Backing::Pageable),
        Piece { reservation: reservation.clone(), range },
    ))
}

/// Locks all of `pieces`, which make up `range`, or none: a block that is partly locked would only waste the allowance.
pub(super) fn lock_all(pieces: &mut [Pinned], range: &Range<usize>) -> Result<()> {
    lock::lock(range).inspect_err(|_| lock::unlock(range))?;
    pieces.iter_mut().for_each(|piece| piece.info.backing = Backing::OsLocked);
    Ok(())
}

/// Logs, the first time only, that memory is left pageable.
pub fn note_pageable(cause: &Error) {
    static NOTED: AtomicBool = AtomicBool::new(false);
    if !NOTED.swap(true, Relaxed) {
        log::warn(format_args!("some memory is left pageable, as pageable_bytes shows: {cause}"));
    }
}

impl Memory for Piece {
    unsafe fn unpin(&mut self) -> Result<()> {
        // SAFETY: the caller says that the piece is idle.
        unsafe { self.reservation.decommit(&self.range) };
        Ok(())
    }
}
