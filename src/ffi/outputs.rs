//! The output structs that describe a block, a registration or a region.

use super::constants::*;
use super::extensible::impl_extensible;
use super::flags::{self, ALWAYS};
use crate::base::error::Result;
use crate::process::query::{Export, Info};
use std::ffi::c_void;
use std::ops::Range;
use std::os::fd::IntoRawFd;

/// A range of memory, described for a transport. Its fields are those of a NIXL descriptor. It is an array element, so
/// it has no `struct_size`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct pinned_descriptor_t {
    pub address: usize,
    pub length: usize,
    /// 0, as for all host memory.
    pub device_id: u64,
    /// `PINNED_MEMORY_DRAM`.
    pub memory_type: u32,
    /// 0 in this release.
    pub reserved: u32,
}

impl pinned_descriptor_t {
    pub(super) fn new(range: Range<usize>) -> Self {
        Self { address: range.start, length: range.len(), device_id: 0, memory_type: PINNED_MEMORY_DRAM, reserved: 0 }
    }
}

/// What another process needs to map a block. Initialise it with `PINNED_INIT(pinned_export_t)`.
#[repr(C)]
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct pinned_export_t {
    pub struct_size: usize,
    /// Where the block starts in the file.
    pub offset: usize,
    /// The size of the file, which holds the whole region that the block lies in.
    pub size: usize,
    /// The `block_size` with which an import can copy each block of the region in one call.
    pub block_size: usize,
    /// A new descriptor with `FD_CLOEXEC`, which the caller closes.
    pub fd: i32,
    /// 0 in this release.
    pub reserved: u32,
}

impl_extensible!(pinned_export_t, 40);

impl pinned_export_t {
    pub(super) fn new(Export { file, offset, len, block_size }: Export) -> Self {
        Self { offset, size: len, block_size, fd: file.into_raw_fd(), ..Self::default() }
    }
}

/// A block or a registration, as `pinned_query` describes it. Initialise it with `PINNED_INIT(pinned_info_t)`.
#[repr(C)]
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct pinned_info_t {
    pub struct_size: usize,
    /// Its start address.
    pub base: *mut c_void,
    /// The size that was requested, or a slot's `block_size`.
    pub size: usize,
    /// The address of `base` for kernels, or NULL if CUDA has not pinned it.
    pub device_ptr: *mut c_void,
    /// The start of the range around the queried address that one copy may span. It holds the whole block, unless that
    /// was given a `block_size`.
    pub region_base: *mut c_void,
    /// The size of that range.
    pub region_size: usize,
    /// Which of `PINNED_PORTABLE`, `PINNED_DEVICE_MAP`, `PINNED_WRITE_COMBINED` and `PINNED_READ_ONLY` hold.
    pub flags: u32,
    /// Its current backing, never `PINNED_BACKING_AUTO`. It is `PINNED_BACKING_PAGEABLE` if any part is not pinned.
    pub backing: u32,
    /// The NUMA node of its first page, or -1 if the system does not report it.
    pub numa_node: i32,
    /// The percentage of its region that is on huge pages, rounded down. It is 0 if `page_size` is 0.
    pub huge_page_percent: u32,
    /// The smallest page size in its region, ignoring ends that are too short for a huge page. It is 0 if the system
    /// does not report it: for mapped and host-alloc memory, and before Linux 6.7 for a registration.
    pub page_size: usize,
    /// A `PINNED_KIND_*` value, which determines the call that releases it.
    pub kind: u32,
    /// 0 in this release.
    pub reserved: u32,
}

impl_extensible!(pinned_info_t, 80);

impl pinned_info_t {
    /// `address` is the one that was queried. It selects the chunk.
    pub(super) fn new(info: Info, address: usize) -> Result<Self> {
        let region = &info.region;
        let chunk = region.chunks.around(address);
        let mut flags = 0;
        if region.backing.needs_cuda() {
            flags |= ALWAYS;
        }
        if region.write_combined {
            flags |= PINNED_WRITE_COMBINED;
        }
        if region.read_only {
            flags |= PINNED_READ_ONLY;
        }
        Ok(Self {
            struct_size: size_of::<Self>(),
            base: info.range.start as *mut c_void,
            size: info.range.len(),
            device_ptr: info.device_address()?.unwrap_or(0) as *mut c_void,
            region_base: chunk.start as *mut c_void,
            region_size: chunk.len(),
            flags,
            backing: flags::backing_constant(region.backing),
            numa_node: info.numa_node().unwrap_or(-1),
            huge_page_percent: (100 * region.pages.huge_bytes / region.range.len()) as u32,
            page_size: region.pages.size,
            kind: if info.is_block { PINNED_KIND_BLOCK } else { PINNED_KIND_REGISTRATION },
            reserved: 0,
        })
    }
}
