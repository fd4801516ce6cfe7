//! Registered memory: a mapping of the library's own, which `cuMemHostRegister` pins in chunks.

use super::allocation::{Allocation, BackingMemory};
use super::host_mapping::HostMapping;
use super::request::Request;
use crate::base::backing::Backing;
use crate::base::error::Result;
use crate::driver::Context;
use crate::os::mapping::Mapping;
use crate::region::budget::Charge;
use crate::region::chunks::Chunks;
use crate::region::info::RegionInfo;
use crate::region::pinning::ChunkPins;
use crate::region::shape::Shape;

struct Registered {
    pins: ChunkPins,
    _mapping: Mapping,
}

/// Registers `hugetlb`, or else a new ordinary mapping, in `context`.
pub fn allocate(
    request: &Request,
    context: Context,
    shape: Shape,
    hugetlb: Option<HostMapping>,
    charge: &mut Charge,
) -> Result<Allocation> {
    let mapping = match hugetlb {
        Some(mapping) => mapping,
        // A child could inherit private memory too, but `fork` has to copy all of it once it is registered.
        None => HostMapping::ordinary(request.spec, shape, shape.inherit)?,
    };
    if !shape.inherit {
        mapping.hide_from_children();
    }
    let start = mapping.range().start;
    let mut info = RegionInfo {
        context: Some(context),
        chunks: Chunks::for_blocks(start..start + shape.registered_len.unwrap_or(shape.len), shape.block_size)?,
        block_size: shape.block_size,
        ..RegionInfo::new(mapping.range(), Backing::Registered)
    };
    let mut pins = ChunkPins::default();
    // SAFETY: the mapping is new, and `Registered` keeps it until `pins` is unpinned.
    let populated = unsafe { mapping.populate(request, &mut info, charge, &mut pins) };

    let (mapping, file) = mapping.into_parts(request.spec);
    let mut allocation = Allocation::new(RegionInfo { file, ..info }, Registered { pins, _mapping: mapping });
    if let Err(error) = populated {
        // Dropping the allocation unregisters its chunks. If that is deferred, they stay charged.
        allocation.set_charge(charge.split_resident(shape.len));
        return Err(error);
    }
    Ok(allocation)
}

impl BackingMemory for Registered {
    unsafe fn unpin(&mut self) -> Result<()> {
        self.pins.unpin()
    }

    fn is_partly_unpinned(&self) -> bool {
        self.pins.is_partly_unpinned()
    }

    fn mark_unpinned(&mut self) {
        self.pins.mark_stale();
    }
}
