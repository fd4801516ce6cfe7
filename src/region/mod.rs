//! Regions: ranges of memory that are pinned and given back as a whole.

pub mod budget;
pub mod chunks;
pub mod directory;
mod host_alloc;
mod info;
mod locked;
mod mapped;
mod own;
mod progress;
mod source;
mod space;
mod spec;
pub mod table;

pub use crate::base::backing::Backing;
pub use info::RegionInfo;
pub use locked::note_pageable;
pub use progress::{Listener, Progress};
pub use source::{Serves, Shape, Source};
pub use space::Space;
pub use spec::{HugePages, MemorySpec, Numa};

use crate::base::deferred;
use crate::base::error::{Error, Result, ensure};
use budget::Charge;
use std::ops::Range;
use std::sync::Arc;

/// The part of a region that differs between backings.
trait Memory: Send {
    /// Unpins the memory, so that dropping `self` is all that remains.
    ///
    /// # Safety
    /// It has not succeeded before, and neither the CPU nor a GPU uses the memory.
    unsafe fn unpin(&mut self) -> Result<()>;

    /// Whether a failed unpinning left it partly unpinned.
    fn is_broken(&self) -> bool {
        false
    }

    /// Notes that a device reset has unpinned it.
    fn mark_unpinned(&mut self) {}
}

/// Memory that is pinned but not yet in the directory. Dropping it undoes the pinning.
struct Pinned {
    info: RegionInfo,
    memory: Option<Box<dyn Memory>>,
    /// Set when it is given up, so that memory which cannot be unpinned stays charged.
    charge: Option<Charge>,
}

impl Pinned {
    fn new(info: RegionInfo, memory: impl Memory + 'static) -> Self {
        Self { info, memory: Some(Box::new(memory)), charge: None }
    }

    fn unpin(&mut self) -> Result<()> {
        if let Some(memory) = &mut self.memory {
            // SAFETY: success empties `memory`, and a region is only given up when no block is cut from it.
            unsafe { memory.unpin() }?;
        }
        self.memory = None;
        Ok(())
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        let Some(mut memory) = self.memory.take() else { return };
        let charge = self.charge.take();
        let unpin = move || {
            let _until_then = &charge;
            // SAFETY: as in `unpin`. Until it succeeds the memory stays mapped: pages that were unmapped while
            // registered would feed the GPU their old bytes at the next use of the address.
            unsafe { memory.unpin() }
        };
        deferred::undo(self.info.range.len(), self.info.context.is_some(), unpin);
    }
}

/// Is told that a region was added (`true`), which it may refuse, or is about to be removed.
pub type Watcher = Arc<dyn Fn(bool, Range<usize>) -> bool + Send + Sync>;

/// Memory that is pinned, charged to the budget, and listed in the directory. Its owner keeps it while any of it is
/// used.
pub struct Region {
    pinned: Pinned,
    charge: Charge,
    /// Whether a transport may know it, so that only a trim gives it back.
    for_transport: bool,
    /// Whether it is for one block, which may span its chunks.
    one_block: bool,
    serves: Serves,
    watcher: Option<Watcher>,
}

/// Why a region could not be given back. Without the region, the clean-up has become a leftover.
pub type Unreleased = Box<(Option<Region>, Error)>;

impl Region {
    /// Lists the memory. It comes back if its addresses are still listed for a region that a device reset took away.
    fn new(pinned: Pinned, charge: &mut Charge) -> Result<Self, Box<Pinned>> {
        if !directory::insert(&pinned.info) {
            return Err(Box::new(pinned));
        }
        let len = pinned.info.range.len();
        Ok(Self {
            charge: if pinned.info.backing == Backing::Mapped { charge.settle_mapped(len) } else { charge.settle(len) },
            pinned,
            for_transport: false,
            one_block: false,
            serves: Serves::AnyBlock,
            watcher: None,
        })
    }

    pub fn info(&self) -> &RegionInfo {
        &self.pinned.info
    }

    pub fn range(&self) -> Range<usize> {
        self.info().range.clone()
    }

    /// The parts that blocks must lie within.
    pub fn spans(&self) -> impl ExactSizeIterator<Item = Range<usize>> + use<> {
        if self.one_block { chunks::Chunks::whole(self.range()).iter() } else { self.info().chunks.iter() }
    }

    pub fn serves(&self) -> Serves {
        self.serves
    }

    /// Whether only a call that may wait for the GPU gives it back.
    pub fn release_waits(&self) -> bool {
        self.info().context.is_some() || self.for_transport
    }

    /// Tells `watcher` of the region now, and again before it goes.
    pub fn announce(&mut self, watcher: &Watcher) -> Result<()> {
        ensure!(watcher(true, self.range()), Cancelled, "its region callback refused the new region");
        self.watcher = Some(watcher.clone());
        Ok(())
    }

    /// Gives whether a watcher was told.
    fn withdraw(&mut self) -> bool {
        self.watcher.take().map(|watcher| watcher(false, self.range())).is_some()
    }

    /// Notes that a device reset has unpinned it.
    pub fn mark_unpinned(&mut self) {
        self.pinned.info.unpinned();
        self.pinned.memory.iter_mut().for_each(|memory| memory.mark_unpinned());
        directory::update(self.info());
    }

    /// Gives the memory back to the system, and its charge to the caller.
    pub fn release(mut self) -> Result<Charge, Unreleased> {
        let withdrawn = self.withdraw();
        // The system may hand the addresses to another thread at once, so they leave the directory first.
        directory::remove(self.range().start);
        if let Err(error) = self.pinned.unpin() {
            let usable = !withdrawn && !self.pinned.memory.as_ref().is_some_and(|memory| memory.is_broken());
            directory::insert(self.info());
            return Err(Box::new((usable.then_some(self), error)));
        }
        Ok(self.charge.settle(self.range().len()))
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        self.withdraw();
        if self.pinned.memory.is_some() {
            directory::remove(self.range().start);
            self.pinned.charge = Some(self.charge.settle(self.range().len()));
        }
    }
}
