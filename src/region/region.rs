//! A region, from the moment it is listed in the address map until it is released.

use super::address_map;
use super::backing::allocation::Allocation;
use super::budget::Charge;
use super::info::RegionInfo;
use super::shape::{Serves, Shape};
use crate::base::backing::Backing;
use crate::base::error::{Error, Result, ensure, error};
use std::ops::Range;
use std::sync::Arc;

/// Called with `true` after a region is added, and with `false` before it is removed. It may return false to refuse a
/// new region.
pub type RegionCallback = Arc<dyn Fn(bool, Range<usize>) -> bool + Send + Sync>;

/// Why a release failed, and the region if it is still usable. Otherwise its clean-up has been deferred.
pub type ReleaseFailure = Box<(Option<Region>, Error)>;

/// Memory that is pinned, charged to the budget and listed in the address map. Its owner keeps it for as long as the
/// CPU or a GPU may use any of it.
pub struct Region {
    allocation: Allocation,
    /// Whether a transport may have registered it too. Only a trim then releases it.
    for_transport: bool,
    serves: Serves,
    /// The callback that accepted the region, and has yet to be told of its removal.
    callback: Option<RegionCallback>,
}

impl Region {
    /// Lists `allocation` in the address map, and moves its bytes out of `charge`.
    ///
    /// Returns the allocation if another region is listed at its addresses. That happens after a device reset, which
    /// frees host-alloc memory while its region lives on.
    pub(super) fn new(mut allocation: Allocation, charge: &mut Charge) -> Result<Self, Box<Allocation>> {
        let info = allocation.info();
        if !address_map::insert_region(info) {
            return Err(Box::new(allocation));
        }
        let share = match info.backing {
            Backing::Mapped => charge.split_mapped(info.range.len()),
            Backing::Registered | Backing::HostAlloc | Backing::OsLocked | Backing::Pageable => {
                charge.split_resident(info.range.len())
            }
        };
        allocation.set_charge(share);
        Ok(Self { allocation, for_transport: false, serves: Serves::AnyBlock, callback: None })
    }

    /// Records how a stand-alone region is to be used.
    pub(super) fn with_use(mut self, shape: Shape, for_transport: bool) -> Self {
        self.serves = shape.serves;
        self.for_transport = for_transport;
        self
    }

    pub fn info(&self) -> &RegionInfo {
        self.allocation.info()
    }

    pub fn range(&self) -> Range<usize> {
        self.info().range.clone()
    }

    /// Returns the parts of the region. A block must lie within one of them.
    pub fn spans(&self) -> impl ExactSizeIterator<Item = Range<usize>> + use<> {
        self.info().chunks.iter()
    }

    pub fn serves(&self) -> Serves {
        self.serves
    }

    /// Returns whether only a call that is allowed to wait for the GPU may release the region.
    pub fn release_waits(&self) -> bool {
        self.info().context.is_some() || self.for_transport
    }

    /// Reports the new region to `callback`. If it accepts, it is called again before the region is removed.
    pub fn announce(&mut self, callback: &RegionCallback) -> Result<()> {
        ensure!(callback(true, self.range()), Cancelled, "its region callback refused the new region");
        self.callback = Some(callback.clone());
        Ok(())
    }

    fn announce_removal(&mut self) {
        if let Some(callback) = self.callback.take() {
            callback(false, self.range());
        }
    }

    /// Records that a device reset has unpinned the region.
    pub fn mark_unpinned(&mut self) {
        self.allocation.mark_unpinned();
        address_map::update_region(self.info());
    }

    /// Closes the descriptor of a shareable region that will not be exported again. The memory stays mapped.
    pub fn close_file(&mut self) {
        if self.allocation.info_mut().file.take().is_some() {
            address_map::update_region(self.info());
        }
    }

    /// Frees the memory. Returns its charge, so that the caller decides when the budget sees the room.
    pub fn release(mut self) -> Result<Charge, ReleaseFailure> {
        let was_announced = self.callback.is_some();
        self.announce_removal();
        // The system may hand the addresses to another thread as soon as they are free, so they are unlisted first.
        address_map::remove_region(&self.range());
        match self.allocation.free() {
            Ok(charge) => Ok(charge),
            Err(error) => {
                address_map::insert_region(self.info());
                let usable = !was_announced && !self.allocation.is_partly_unpinned();
                Err(Box::new((usable.then_some(self), error)))
            }
        }
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        self.announce_removal();
        if !self.allocation.is_freed() {
            address_map::remove_region(&self.range());
        }
    }
}

/// Returns the error for memory that [`Region::new`] could not list.
pub(super) fn address_collision() -> Error {
    error!(
        OutOfMemory,
        "the addresses that the system returned belong to blocks from before a device reset; free those blocks"
    )
}
