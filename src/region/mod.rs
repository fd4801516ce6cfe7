//! Regions: ranges of memory that are pinned and given back as a whole.

pub mod budget;
pub mod directory;
mod host_alloc;
mod locked;
mod mapped;
mod registered;
mod source;
pub mod table;

pub use locked::note_pageable;
pub use source::{Recipe, Source, Space};

use crate::cuda::Context;
use crate::error::Result;
use crate::leftovers;
use budget::Charge;
use std::ops::Range;

/// How memory is pinned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backing {
    Mapped,
    Registered,
    HostAlloc,
    OsLocked,
    Pageable,
}

impl Backing {
    pub fn needs_cuda(self) -> bool {
        matches!(self, Self::Mapped | Self::Registered | Self::HostAlloc)
    }

    /// Whether it is made piece by piece in a [`Space`], where free blocks merge across pieces.
    pub fn grows_in_place(self) -> bool {
        !matches!(self, Self::Registered | Self::HostAlloc)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Mapped => "mapped",
            Self::Registered => "registered",
            Self::HostAlloc => "host-alloc",
            Self::OsLocked => "OS-locked",
            Self::Pageable => "pageable",
        }
    }
}

/// What a query tells about a region.
#[derive(Clone)]
pub struct Facts {
    pub range: Range<usize>,
    pub backing: Backing,
    pub write_combined: bool,
    pub read_only: bool,
    /// Known in advance for mapped memory. For the rest the kernel is asked.
    pub numa_node: Option<i32>,
    /// The context whose reset unpins it.
    pub context: Option<Context>,
    /// Whether a reset took the memory away, and not only its pinning.
    pub lost: bool,
}

impl Facts {
    pub fn new(range: Range<usize>, backing: Backing) -> Self {
        Self { range, backing, write_combined: false, read_only: false, numa_node: None, context: None, lost: false }
    }

    /// The facts of memory that the driver pinned in a context.
    pub fn of_pin(pin: &crate::cuda::host::Pin, range: Range<usize>, backing: Backing) -> Self {
        Self { context: Some(pin.context()), ..Self::new(range, backing) }
    }

    /// Where kernels find `address`, if CUDA has pinned it.
    pub fn device_address(&self, address: usize) -> Result<Option<usize>> {
        match self.context {
            Some(context) => context.device_address(address).map(Some),
            None => Ok((self.backing == Backing::Mapped).then_some(address)),
        }
    }

    /// Takes a device reset into account. Gives whether there was one.
    pub fn refresh(&mut self) -> bool {
        let gone = self.context.is_some_and(|context| context.is_gone().unwrap_or(false));
        if gone {
            self.unpinned();
        }
        gone
    }

    fn unpinned(&mut self) {
        let (lost, read_only) = (self.backing == Backing::HostAlloc, self.read_only);
        *self = Self { lost, read_only, ..Self::new(self.range.clone(), Backing::Pageable) };
    }
}

/// The part of a region that differs between backings.
trait Memory: Send {
    /// Unpins the memory, so that dropping `self` is all that remains.
    ///
    /// # Safety
    /// It has not succeeded before, and neither the CPU nor a GPU uses the memory.
    unsafe fn unpin(&self) -> Result<()>;

    /// Notes that a device reset has unpinned it.
    fn mark_unpinned(&mut self) {}
}

/// Memory that is pinned but not yet in the directory. Dropping it undoes the pinning.
struct Pinned {
    facts: Facts,
    memory: Option<Box<dyn Memory>>,
}

impl Pinned {
    fn new(facts: Facts, memory: impl Memory + 'static) -> Self {
        Self { facts, memory: Some(Box::new(memory)) }
    }

    fn unpin(&mut self) -> Result<()> {
        if let Some(memory) = &self.memory {
            // SAFETY: success empties `memory`, and a region is only given up when no block is cut from it.
            unsafe { memory.unpin() }?;
        }
        self.memory = None;
        Ok(())
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        let Some(memory) = self.memory.take() else { return };
        // SAFETY: as in `unpin`. Until it succeeds the memory stays mapped: pages that were unmapped while registered
        // would feed the GPU their old bytes at the next use of the address.
        let unpin = move || unsafe { memory.unpin() };
        leftovers::undo(self.facts.range.len(), self.facts.context.is_some(), unpin);
    }
}

/// Memory that is pinned, charged to the budget, and listed in the directory. Its owner keeps it while any of it is
/// used.
pub struct Region {
    pinned: Pinned,
    charge: Charge,
}

impl Region {
    /// Lists the memory. It comes back if its addresses are still listed for a region that a device reset took away.
    fn new(pinned: Pinned, charge: &mut Charge) -> Result<Self, Box<Pinned>> {
        if !directory::insert(&pinned.facts) {
            return Err(Box::new(pinned));
        }
        Ok(Self { charge: charge.settle(pinned.facts.range.len()), pinned })
    }

    pub fn facts(&self) -> &Facts {
        &self.pinned.facts
    }

    pub fn range(&self) -> Range<usize> {
        self.facts().range.clone()
    }

    /// Whether giving it back waits for the GPU.
    pub fn release_waits(&self) -> bool {
        self.facts().context.is_some()
    }

    /// Notes that a device reset has unpinned it.
    pub fn mark_unpinned(&mut self) {
        self.pinned.facts.unpinned();
        self.pinned.memory.iter_mut().for_each(|memory| memory.mark_unpinned());
        directory::update(self.facts());
    }

    /// Gives the memory back to the system, and its charge to the caller. On failure the region is as it was.
    pub fn release(mut self) -> Result<Charge, Box<(Self, crate::error::Error)>> {
        // The system may hand the addresses to another thread at once, so they leave the directory first.
        directory::remove(self.range().start);
        if let Err(error) = self.pinned.unpin() {
            directory::insert(self.facts());
            return Err(Box::new((self, error)));
        }
        Ok(self.charge.settle(self.range().len()))
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        if self.pinned.memory.is_some() {
            directory::remove(self.range().start);
        }
    }
}
