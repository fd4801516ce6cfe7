//! Pageable memory: faulted in, and not pinned. OS-locked memory starts out as this.

use super::allocation::{Allocation, BackingMemory};
use super::host_mapping::HostMapping;
use super::request::{Request, resulting_node};
use crate::base::backing::Backing;
use crate::base::error::{Error, Result};
use crate::base::log;
use crate::os::mapping::Mapping;
use crate::os::prefault::MemoryKind;
use crate::region::budget::Charge;
use crate::region::chunks::{self, Chunks};
use crate::region::info::RegionInfo;
use crate::region::pinning::{ChunkPins, PinJob};
use crate::region::shape::Shape;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// A committed part of reserved addresses.
struct CommittedPiece {
    reservation: Arc<Mapping>,
    range: Range<usize>,
}

/// Populates `hugetlb`, or else a new ordinary mapping.
pub fn allocate(
    request: &Request,
    shape: Shape,
    hugetlb: Option<HostMapping>,
    charge: &mut Charge,
) -> Result<Allocation> {
    let mapping = match hugetlb {
        Some(mapping) => mapping,
        None => HostMapping::ordinary(request.spec, shape, false)?,
    };
    let mut info = RegionInfo { block_size: shape.block_size, ..RegionInfo::new(mapping.range(), Backing::Pageable) };
    // SAFETY: the mapping is new, and nothing is registered without a context.
    unsafe { mapping.populate(request, &mut info, charge, &mut ChunkPins::default()) }?;
    let (mapping, file) = mapping.into_parts(request.spec);
    Ok(Allocation::new(RegionInfo { file, ..info }, mapping))
}

/// Populates `range`, an empty part of `reservation`, as pieces of `piece_len` that can be freed one by one.
pub fn allocate_pieces(
    request: &Request,
    reservation: &Arc<Mapping>,
    range: &Range<usize>,
    piece_len: usize,
    charge: &mut Charge,
) -> Result<Vec<Allocation>> {
    let mut pieces = Vec::new();
    for range in chunks::split(range.clone(), piece_len) {
        reservation.commit(&range)?;
        let info = RegionInfo::new(range.clone(), Backing::Pageable);
        pieces.push(Allocation::new(info, CommittedPiece { reservation: reservation.clone(), range }));
    }

    let prefault = request.prefault(range, MemoryKind::Private)?;
    let (first_touch, chunks) = (prefault.first_touch, &Chunks::whole(range.clone()));
    let job = PinJob { prefault, chunks, context: None, progress: request.progress, charge };
    // SAFETY: the range was just committed and nobody has seen it. Nothing is registered without a context.
    let prefaulted = unsafe { job.run(&mut ChunkPins::default()) }?;
    let node = resulting_node(first_touch, range)?;
    for piece in &mut pieces {
        let info = piece.info_mut();
        info.pages = prefaulted.pages(&info.range);
        info.numa_node = node;
    }
    Ok(pieces)
}

/// Logs a warning, the first time only, that memory is left pageable because of `cause`.
pub fn note_pageable(cause: &Error) {
    static NOTED: AtomicBool = AtomicBool::new(false);
    if !NOTED.swap(true, Relaxed) {
        log::warn(format_args!("some memory is left pageable, as pageable_bytes shows: {cause}"));
    }
}

impl BackingMemory for Mapping {
    /// Dropping the mapping frees its pages, whether they are locked or not.
    unsafe fn unpin(&mut self) -> Result<()> {
        Ok(())
    }
}

impl BackingMemory for CommittedPiece {
    unsafe fn unpin(&mut self) -> Result<()> {
        // SAFETY: the caller guarantees that the piece is idle.
        unsafe { self.reservation.decommit(&self.range) };
        Ok(())
    }
}
