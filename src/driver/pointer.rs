//! What the driver knows about an address.

use super::failure::Failure;
use super::table::{Device, Table};
use crate::base::error::Result;
use cudarc::driver::sys::{CUmemorytype, CUpointer_attribute as Attribute};
use std::ffi::c_void;
use std::ops::Range;

// cudarc has these only when it is built for a recent CUDA.
const ACCESS_FLAGS: i32 = 16;
const MAPPING_SIZE: i32 = 18;
const MAPPING_BASE: i32 = 19;
const READ_WRITE: usize = 3;

/// The attributes that are queried. Those that an old driver lacks come last.
const ATTRIBUTES: [i32; 10] = [
    Attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE as i32,
    Attribute::CU_POINTER_ATTRIBUTE_RANGE_START_ADDR as i32,
    Attribute::CU_POINTER_ATTRIBUTE_RANGE_SIZE as i32,
    Attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL as i32,
    Attribute::CU_POINTER_ATTRIBUTE_IS_MANAGED as i32,
    Attribute::CU_POINTER_ATTRIBUTE_CONTEXT as i32,
    Attribute::CU_POINTER_ATTRIBUTE_DEVICE_POINTER as i32,
    ACCESS_FLAGS,
    MAPPING_BASE,
    MAPPING_SIZE,
];
/// The memory type of an address that the driver does not know.
const UNKNOWN: usize = 0;
const ON_HOST: usize = CUmemorytype::CU_MEMORYTYPE_HOST as usize;

/// Describes an address in GPU memory, or in host memory that anyone has pinned.
#[derive(Clone, Default)]
pub struct PointerAttributes {
    /// The range around the address for which all these attributes hold.
    pub range: Range<usize>,
    /// The start of the allocation, registration or reservation that holds the address. One copy cannot span two.
    pub allocation: usize,
    /// The GPU that owns the memory, or `None` for host memory.
    pub device: Option<Device>,
    /// Managed memory counts as GPU memory, but can be either end of a copy.
    pub managed: bool,
    pub read_only: bool,
    /// The device address of `range.start`, if the context's kernels are sure to reach it without a fault.
    pub for_kernels: Option<usize>,
}

impl PointerAttributes {
    /// Returns `None` for pageable memory and for unmapped addresses. `context` is the current context's handle.
    pub(super) fn of(table: &Table, context: usize, address: usize) -> Result<Option<Self>> {
        let values = match query(table, address, ATTRIBUTES.len()) {
            // An old driver lacks the last two attributes, and an older one the last three.
            Err(error) if Failure::InvalidValue.caused(&error) => {
                query(table, address, ATTRIBUTES.len() - 2).or_else(|_| query(table, address, ATTRIBUTES.len() - 3))
            }
            outcome => outcome,
        }?;
        let [kind, start, len, ordinal, managed, owner, device_address, access, mapping, mapping_len] = values;
        let mut range = start..start + len;
        if mapping_len > 0 {
            range = range.start.max(mapping)..range.end.min(mapping + mapping_len);
        }
        if kind == UNKNOWN || !range.contains(&address) {
            return Ok(None);
        }
        let on_device = kind != ON_HOST || managed != 0;
        let in_another_context = on_device && owner != 0 && owner != context;
        let reachable = device_address != 0 && access != 0 && managed == 0 && !in_another_context;
        Ok(Some(Self {
            allocation: start,
            device: on_device.then_some(ordinal as Device),
            managed: managed != 0,
            read_only: access != 0 && access != READ_WRITE,
            for_kernels: reachable.then(|| device_address - (address - range.start)),
            range,
        }))
    }

    /// Returns whether the memory can be the host's end of a copy.
    #[inline]
    pub fn is_host_accessible(&self) -> bool {
        self.device.is_none() || self.managed
    }
}

/// Implements `Driver::host_range`.
#[inline]
pub(super) fn host_range(table: &Table, address: usize) -> Result<Option<Range<usize>>> {
    let [kind, start, len, ..] = query(table, address, 3)?;
    Ok(match kind {
        UNKNOWN if len == 0 => None,
        ON_HOST => Some(start..start + len),
        _ => Some(0..0),
    })
}

/// Queries the first `count` of [`ATTRIBUTES`]. The others keep their defaults.
#[inline]
fn query(table: &Table, address: usize, count: usize) -> Result<[usize; 10]> {
    // Each value has 4 or 8 bytes, and both architectures are little-endian.
    let (mut attributes, mut values) = (ATTRIBUTES, [0, 0, 0, 0, 0, 0, 0, READ_WRITE, 0, 0]);
    let mut outputs = values.each_mut().map(|value| std::ptr::from_mut(value).cast::<c_void>());
    // SAFETY: the driver only looks the address up, and there is an output for each attribute.
    unsafe { table.cuPointerGetAttributes(count as u32, attributes.as_mut_ptr(), outputs.as_mut_ptr(), address as _) }
        .check()?;
    Ok(values)
}
