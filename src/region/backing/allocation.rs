//! What every backing returns, and the trait through which its memory is freed.

use crate::base::deferred;
use crate::base::error::Result;
use crate::region::budget::Charge;
use crate::region::info::RegionInfo;

/// The memory of one backing. It is freed by a successful [`Self::unpin`], followed by a drop.
pub trait BackingMemory: Send {
    /// Does the part of freeing that can fail. It may be called again after a failure.
    ///
    /// # Safety
    /// No earlier call has succeeded, and neither the CPU nor a GPU uses the memory.
    unsafe fn unpin(&mut self) -> Result<()>;

    /// Returns whether a failed [`Self::unpin`] has unpinned some of the memory.
    fn is_partly_unpinned(&self) -> bool {
        false
    }

    /// Records that a device reset has unpinned the memory.
    fn mark_unpinned(&mut self) {}
}

/// Memory of any backing. Dropping it frees the memory, or defers that if the driver refuses.
pub struct Allocation {
    info: RegionInfo,
    /// `None` once it is freed.
    memory: Option<Box<dyn BackingMemory>>,
    charge: Charge,
}

impl Allocation {
    pub(super) fn new(info: RegionInfo, memory: impl BackingMemory + 'static) -> Self {
        Self { info, memory: Some(Box::new(memory)), charge: Charge::default() }
    }

    pub fn info(&self) -> &RegionInfo {
        &self.info
    }

    pub fn info_mut(&mut self) -> &mut RegionInfo {
        &mut self.info
    }

    /// Keeps `charge` until the memory is freed, even if that is deferred.
    pub fn set_charge(&mut self, charge: Charge) {
        self.charge = charge;
    }

    /// Frees the memory, and returns its charge. After a failure the allocation keeps both.
    pub fn free(&mut self) -> Result<Charge> {
        if let Some(memory) = &mut self.memory {
            // SAFETY: success empties `self.memory`, and a region's owner releases it only when no block lies in it.
            unsafe { memory.unpin() }?;
        }
        self.memory = None;
        Ok(std::mem::take(&mut self.charge))
    }

    pub fn is_freed(&self) -> bool {
        self.memory.is_none()
    }

    pub fn is_partly_unpinned(&self) -> bool {
        self.memory.as_ref().is_some_and(|memory| memory.is_partly_unpinned())
    }

    /// Records that a device reset has unpinned the memory.
    pub fn mark_unpinned(&mut self) {
        self.info.mark_unpinned();
        if let Some(memory) = &mut self.memory {
            memory.mark_unpinned();
        }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let Some(mut memory) = self.memory.take() else { return };
        let charge = std::mem::take(&mut self.charge);
        // The memory stays mapped until it is unpinned. If registered pages were unmapped, the GPU would read their old
        // bytes at the next use of the address.
        deferred::run_or_defer(self.info.range.len(), self.info.context.is_some(), move || {
            let _held_until_unpinned = &charge;
            // SAFETY: as in `free`. The closure is not called again after it succeeds.
            unsafe { memory.unpin() }
        });
    }
}
