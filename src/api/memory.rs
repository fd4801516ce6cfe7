//! Kinds of memory, and the sources of blocks.

#![forbid(unsafe_code)]

use crate::base::error::Result;
use crate::pool::Request;
use crate::process::alloc;
use crate::region::{Backing, HugePages, MemorySpec, Numa, Progress};

/// A source of blocks and buffers: a [`Pool`](crate::Pool), or the process's own pools for a kind of [`Memory`].
#[expect(private_bounds, reason = "it seals the trait")]
pub trait Source: Allocate {}

pub(super) trait Allocate {
    /// Returns the address of a new block, or 0 for an empty request.
    fn allocate(&self, request: Request) -> Result<usize>;
}

/// A kind of memory, and its placement.
///
/// As a [`Source`] it works like `pinned_alloc_with`. A block below 256 MiB comes from a pool that the process shares.
/// A larger one gets a dedicated region, whose drop waits for running kernels.
///
/// ```
/// use pinned::{Buffer, Memory};
///
/// let buffer = Buffer::<f32>::zeroed_in(1024, &Memory::new().gpu(0))?;
/// assert_eq!(buffer.as_slice()?, [0.0; 1024]);
/// # Ok::<(), pinned::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct Memory {
    spec: MemorySpec,
}

/// Converts a GPU's or a NUMA node's number to CUDA's type. It saturates, so a number that is too large stays invalid.
pub(super) fn to_ordinal(index: usize) -> i32 {
    index.try_into().unwrap_or(i32::MAX)
}

impl Memory {
    /// The best backing, near the thread's current GPU. With no GPU it is locked by the OS, or else pageable.
    pub fn new() -> Self {
        Self::default()
    }

    /// Pins it in this GPU's context, and near that GPU. Every GPU can use it.
    pub fn gpu(self, ordinal: usize) -> Self {
        Self { spec: MemorySpec { gpu: Some(to_ordinal(ordinal)), ..self.spec } }
    }

    /// Puts it on this NUMA node and no other.
    pub fn numa_node(self, node: usize) -> Self {
        Self { spec: MemorySpec { numa: Numa::Only(to_ordinal(node)), ..self.spec } }
    }

    /// Puts it wherever the system, or a policy such as numactl's, does.
    pub fn numa_anywhere(self) -> Self {
        Self { spec: MemorySpec { numa: Numa::Anywhere, ..self.spec } }
    }

    /// Selects the backing.
    pub fn backing(self, backing: Backing) -> Self {
        Self { spec: MemorySpec { backing: Some(backing), ..self.spec } }
    }

    /// Requires or forbids huge pages, either of which makes it registered memory.
    pub fn huge_pages(self, huge_pages: HugePages) -> Self {
        Self { spec: MemorySpec { huge_pages, ..self.spec } }
    }

    /// Makes a [`Pool`](crate::Pool) of it behave like `cudaHostAlloc`'s memory in every CUDA call. An acquire that
    /// would otherwise fail then waits for running kernels, to free idle regions. Used directly as a [`Source`], a
    /// `Memory` always does both.
    pub fn device_map(self) -> Self {
        Self { spec: MemorySpec { device_map: true, ..self.spec } }
    }

    /// Makes it write-combined, which the CPU reads very slowly.
    pub fn write_combined(self) -> Self {
        Self { spec: MemorySpec { write_combined: true, ..self.spec } }
    }

    /// If pinning fails, returns pageable memory instead of an error. Limits still apply.
    pub fn allow_pageable(self) -> Self {
        Self { spec: MemorySpec { allow_pageable: true, ..self.spec } }
    }

    /// Implies [`Self::allow_pageable`]. If a limit would refuse a request, returns pageable memory that no limit
    /// counts.
    pub fn pageable_at_limit(self) -> Self {
        Self { spec: MemorySpec { allow_pageable: true, pageable_at_limit: true, ..self.spec } }
    }

    /// With no GPU, fails instead of returning OS-locked or pageable memory.
    pub fn require_cuda(self) -> Self {
        Self { spec: MemorySpec { require_cuda: true, ..self.spec } }
    }

    pub(super) fn spec(self) -> MemorySpec {
        self.spec
    }
}

impl Source for Memory {}

impl Allocate for Memory {
    fn allocate(&self, request: Request) -> Result<usize> {
        alloc::allocate(request, self.spec, None, Progress::default())
    }
}
