//! Pinning in the thread's current context, as `PINNED_CURRENT_CONTEXT` does.
//!
//! The methods are unsafe because the library retains no such context, and safe code can destroy one at any time.

use super::copier::CopierBuilder;
use super::memory::{Allocate, Memory, Source};
use super::registrar::Registrar;
use crate::base::error::Result;
use crate::copy::Config;
use crate::pool::Request;
use crate::process::alloc;
use crate::region::{MemorySpec, Progress};

/// A [`Source`] of memory that the allocating thread's current context pins. [`Memory::current_context`] returns it.
///
/// It is not a [`Memory`], because a pool cannot hold it. Each block gets a dedicated region, whose drop waits for
/// running kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct CurrentContextMemory(MemorySpec);

fn in_current_context(spec: MemorySpec) -> MemorySpec {
    MemorySpec { current_context: true, require_cuda: true, ..spec }
}

impl Memory {
    /// Has the allocating thread's current context pin it, as in CUDA's own calls. No primary context is created or
    /// retained, and the pinning ends with that context. It implies [`Self::require_cuda`], and excludes [`Self::gpu`].
    ///
    /// # Safety
    /// While such memory exists, the destruction of its context must not race with a call to this library, or a drop of
    /// one of its values. Copies of the memory must have ended before it.
    pub unsafe fn current_context(self) -> CurrentContextMemory {
        CurrentContextMemory(in_current_context(self.spec()))
    }
}

impl Source for CurrentContextMemory {}

impl Allocate for CurrentContextMemory {
    fn allocate(&self, request: Request) -> Result<usize> {
        alloc::allocate(request, self.0, None, Progress::default())
    }
}

impl Registrar {
    /// Pins in the registering thread's current context. It implies [`Self::require_cuda`], and excludes [`Self::gpu`].
    ///
    /// # Safety
    /// As for [`Memory::current_context`].
    pub unsafe fn current_context(mut self) -> Self {
        self.spec = in_current_context(self.spec);
        self
    }
}

impl CopierBuilder {
    /// Pins the staging, and loads the kernel, in the building thread's current context. It excludes [`Self::gpu`].
    ///
    /// # Safety
    /// As for [`Memory::current_context`]. Once the context is destroyed, the copier may only be dropped.
    pub unsafe fn current_context(self) -> Self {
        Self(Config { current_context: true, ..self.0 })
    }
}
