//! Validates flags and enumerations, and translates them to the library's own types.

use super::constants::*;
use crate::base::error::{Error, Result, error};
use crate::pool::Request;
use crate::region::{Backing, HugePages, MemorySpec, Numa};

const BACKINGS: [(u32, Backing); 5] = [
    (PINNED_BACKING_MAPPED, Backing::Mapped),
    (PINNED_BACKING_REGISTERED, Backing::Registered),
    (PINNED_BACKING_HOST_ALLOC, Backing::HostAlloc),
    (PINNED_BACKING_OS_LOCKED, Backing::OsLocked),
    (PINNED_BACKING_PAGEABLE, Backing::Pageable),
];

/// The flags that hold for all memory that CUDA pins, and so are accepted by every call that pins.
pub const ALWAYS: u32 = PINNED_PORTABLE | PINNED_DEVICE_MAP;
/// The flags that say what to do if the memory cannot be pinned.
pub const FALLBACKS: u32 = PINNED_ALLOW_PAGEABLE | PINNED_REQUIRE_CUDA;
/// The flags that select the kind of memory to allocate.
pub const KINDS: u32 = PINNED_WRITE_COMBINED | PINNED_SHAREABLE | PINNED_INHERIT | PINNED_PAGEABLE_AT_LIMIT | FALLBACKS;

/// Flags that a call is known to accept.
#[derive(Clone, Copy)]
pub struct Flags(u32);

impl Flags {
    /// Accepts `allowed` and [`ALWAYS`]. `call` names the operation in the error.
    #[inline]
    pub fn new(flags: u32, allowed: u32, call: &str) -> Result<Self> {
        Self::exactly(flags, allowed | ALWAYS, call)
    }

    /// Accepts only `allowed`. It is for a call that pins no memory for the caller.
    #[inline]
    pub fn exactly(flags: u32, allowed: u32, call: &str) -> Result<Self> {
        let unexpected = flags & !allowed;
        if unexpected == 0 { Ok(Self(flags)) } else { Err(unexpected_flags(unexpected, call)) }
    }

    #[inline]
    pub fn for_allocation(flags: u32) -> Result<Self> {
        Self::new(flags, KINDS | PINNED_ZERO | PINNED_CURRENT_CONTEXT, "an allocation")
    }

    #[inline]
    pub fn has(self, flag: u32) -> bool {
        self.0 & flag != 0
    }

    #[inline]
    pub fn request(self, size: usize, alignment: usize) -> Request {
        Request { size, alignment, zero: self.has(PINNED_ZERO), ..Request::default() }
    }

    #[inline]
    pub fn spec(self) -> MemorySpec {
        MemorySpec {
            write_combined: self.has(PINNED_WRITE_COMBINED),
            device_map: self.has(PINNED_DEVICE_MAP),
            allow_pageable: self.has(PINNED_ALLOW_PAGEABLE | PINNED_PAGEABLE_AT_LIMIT),
            pageable_at_limit: self.has(PINNED_PAGEABLE_AT_LIMIT),
            require_cuda: self.has(PINNED_REQUIRE_CUDA | PINNED_CURRENT_CONTEXT),
            current_context: self.has(PINNED_CURRENT_CONTEXT),
            shareable: self.has(PINNED_SHAREABLE),
            inherit: self.has(PINNED_INHERIT),
            transport: self.has(PINNED_TRANSPORT),
            ..MemorySpec::default()
        }
    }
}

/// Returns `None` for 0, which in a struct's field means the default.
pub fn nonzero(value: usize) -> Option<usize> {
    (value != 0).then_some(value)
}

pub fn backing(number: u32) -> Result<Option<Backing>> {
    match BACKINGS.iter().find(|(known, _)| *known == number) {
        Some(&(_, backing)) => Ok(Some(backing)),
        None if number == PINNED_BACKING_AUTO => Ok(None),
        None => Err(error!(InvalidArgument, "backing is {number:#x}; it must be a PINNED_BACKING_* value")),
    }
}

/// Returns the `PINNED_BACKING_*` value of a backing.
pub fn backing_constant(backing: Backing) -> u32 {
    BACKINGS.iter().find(|(_, known)| *known == backing).expect("every backing is listed").0
}

pub fn gpu(kind: u32, gpu: i32) -> Result<Option<i32>> {
    match (kind, gpu) {
        (PINNED_GPU_CURRENT, 0) => Ok(None),
        (PINNED_GPU_CURRENT, _) => {
            Err(error!(InvalidArgument, "gpu is {gpu}; to name a GPU, set gpu_kind to PINNED_GPU_ORDINAL"))
        }
        (PINNED_GPU_ORDINAL, _) => Ok(Some(gpu)),
        _ => Err(error!(InvalidArgument, "gpu_kind is {kind}; it must be a PINNED_GPU_* value")),
    }
}

pub fn numa(kind: u32, node: i32) -> Result<Numa> {
    match (kind, node) {
        (PINNED_NUMA_NEAR_GPU, 0) => Ok(Numa::NearGpu),
        (PINNED_NUMA_ANYWHERE, 0) => Ok(Numa::Anywhere),
        (PINNED_NUMA_NEAR_GPU | PINNED_NUMA_ANYWHERE, _) => {
            Err(error!(InvalidArgument, "numa_node is {node}; to name a node, set numa_kind to PINNED_NUMA_NODE"))
        }
        (PINNED_NUMA_NODE, _) => Ok(Numa::Only(node)),
        _ => Err(error!(InvalidArgument, "numa_kind is {kind}; it must be a PINNED_NUMA_* value")),
    }
}

pub fn huge_pages(number: u32) -> Result<HugePages> {
    match number {
        PINNED_HUGE_PAGES_PREFER => Ok(HugePages::Prefer),
        PINNED_HUGE_PAGES_REQUIRE => Ok(HugePages::Require),
        PINNED_HUGE_PAGES_REQUIRE_TRANSPARENT => Ok(HugePages::RequireTransparent),
        PINNED_HUGE_PAGES_REQUIRE_RESERVED => Ok(HugePages::RequireReserved),
        PINNED_HUGE_PAGES_OFF => Ok(HugePages::Off),
        _ => Err(error!(InvalidArgument, "huge_pages is {number}; it must be a PINNED_HUGE_PAGES_* value")),
    }
}

#[cold]
fn unexpected_flags(unexpected: u32, call: &str) -> Error {
    let names = [
        (PINNED_PORTABLE, "PINNED_PORTABLE"),
        (PINNED_DEVICE_MAP, "PINNED_DEVICE_MAP"),
        (PINNED_WRITE_COMBINED, "PINNED_WRITE_COMBINED"),
        (PINNED_READ_ONLY, "PINNED_READ_ONLY"),
        (PINNED_ZERO, "PINNED_ZERO"),
        (PINNED_ALLOW_PAGEABLE, "PINNED_ALLOW_PAGEABLE"),
        (PINNED_REQUIRE_CUDA, "PINNED_REQUIRE_CUDA"),
        (PINNED_NO_OVERSIZE, "PINNED_NO_OVERSIZE"),
        (PINNED_SHAREABLE, "PINNED_SHAREABLE"),
        (PINNED_INHERIT, "PINNED_INHERIT"),
        (PINNED_TRANSPORT, "PINNED_TRANSPORT"),
        (PINNED_NO_KERNEL, "PINNED_NO_KERNEL"),
        (PINNED_CACHED_STORES, "PINNED_CACHED_STORES"),
        (PINNED_STREAMING_STORES, "PINNED_STREAMING_STORES"),
        (PINNED_PAGEABLE_AT_LIMIT, "PINNED_PAGEABLE_AT_LIMIT"),
        (PINNED_DROP_CACHE, "PINNED_DROP_CACHE"),
        (PINNED_CURRENT_CONTEXT, "PINNED_CURRENT_CONTEXT"),
    ];
    match names.iter().find(|(flag, _)| unexpected & flag != 0) {
        Some((_, name)) => error!(InvalidArgument, "{name} does not apply to {call}; drop it from flags"),
        None if BACKINGS.iter().any(|(backing, _)| *backing == unexpected) => {
            error!(InvalidArgument, "flags holds a PINNED_BACKING_* value; put it in the backing field")
        }
        None => error!(InvalidArgument, "flags holds the unknown bits {unexpected:#x}; drop them"),
    }
}
