//! What this driver, its GPUs and this kernel can do. Every quirk that another folder acts on has a name here.

use super::failure::Failure;
use super::table::{AllocationProperties, Device, DeviceAttribute, Table};
use crate::base::error::{Kind, Result, ensure};
use crate::base::units::GIB;
use crate::os::system;
use std::ops::Range;
use std::sync::{LazyLock, OnceLock};

/// The capabilities of a loaded driver. Those that take a driver call to find out are queried on demand.
pub struct Capabilities {
    table: Table,
    devices: Range<Device>,
    keeps_addresses: OnceLock<bool>,
}

impl Capabilities {
    pub(super) fn new(table: Table, devices: Range<Device>) -> Self {
        Self { table, devices, keeps_addresses: OnceLock::new() }
    }

    /// Returns whether a context can be told from the one that had its handle before a device reset (CUDA 12.0).
    pub fn has_context_ids(&self) -> bool {
        self.table.has_context_ids()
    }

    /// Returns whether the driver has `cuMemcpyBatchAsync` (CUDA 12.8).
    pub fn has_batch_copies(&self) -> bool {
        self.table.has_batch_copies()
    }

    /// Returns whether the device address of registered memory is its host address, on every GPU. On WSL2 it is not.
    #[inline]
    pub fn registered_memory_keeps_its_address(&self) -> Result<bool> {
        match self.keeps_addresses.get() {
            Some(&known) => Ok(known),
            None => self.query_keeps_addresses(),
        }
    }

    #[cold]
    fn query_keeps_addresses(&self) -> Result<bool> {
        let mut keeps = true;
        for device in self.devices.clone() {
            keeps = keeps && self.table.attribute(device, DeviceAttribute::CanUseHostPointerForRegisteredMemory)? != 0;
        }
        Ok(*self.keeps_addresses.get_or_init(|| keeps))
    }

    /// Returns whether the GPU walks the host's page tables, as on Grace. If so, a copy of pageable memory may still be
    /// running when its call returns.
    pub fn walks_host_page_tables(&self, device: Device) -> Result<bool> {
        walks_host_page_tables(&self.table, device)
    }

    /// Returns the unit in which host memory is mapped. Fails with `Unsupported` unless every GPU can use such memory.
    pub fn mapped_granule(&self) -> Result<usize> {
        match self.query_mapped_granule() {
            Err(error) if !Failure::InStreamCallback.caused(&error) => {
                Err(error.with_kind(Kind::Unsupported).during("this driver cannot map host memory"))
            }
            outcome => outcome,
        }
    }

    fn query_mapped_granule(&self) -> Result<usize> {
        let table = &self.table;
        for device in self.devices.clone() {
            let supported = table.attribute(device, DeviceAttribute::VirtualMemorySupported)? != 0;
            ensure!(supported, Unsupported, "GPU {device} has no virtual memory management");
            let supported_for_host = match table.attribute(device, DeviceAttribute::HostNumaVirtualMemorySupported) {
                // The first drivers that can map host memory predate this attribute.
                Err(error) if Failure::InvalidValue.caused(&error) => true,
                value => value? != 0,
            };
            ensure!(supported_for_host, Unsupported, "GPU {device} cannot use it");
        }
        // This fails before CUDA 12.2, and those drivers cannot map host memory.
        let node = table.attribute(0, DeviceAttribute::HostNumaId)?.max(0);
        let (properties, mut granule) = (AllocationProperties::pinned_on_node(node), 0);
        // SAFETY: both pointers are to live values.
        unsafe { table.cuMemGetAllocationGranularity(&mut granule, &properties, 0) }.check()?;
        ensure!(granule.is_power_of_two(), Unsupported, "its granule is {granule} bytes");
        Ok(granule)
    }
}

pub(super) fn walks_host_page_tables(table: &Table, device: Device) -> Result<bool> {
    Ok(table.attribute(device, DeviceAttribute::UsesHostPageTables)? != 0)
}

/// The most that one driver call can pin.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SizeLimit {
    pub bytes: usize,
    /// The subject of a message about the limit, such as "the driver".
    pub imposed_by: &'static str,
}

/// The limit that the running kernel imposes, if any.
static KERNEL_LIMIT: LazyLock<Option<SizeLimit>> = LazyLock::new(|| kernel_limit(system::kernel_version()));

fn kernel_limit(version: (u32, u32)) -> Option<SizeLimit> {
    // This works around a kernel bug: pinning more in one call fails, and leaks the pages until the machine restarts.
    (version == (6, 11)).then_some(SizeLimit { bytes: 2 * GIB, imposed_by: "Linux 6.11" })
}

/// Returns the most that one `cuMemHostAlloc` may be asked for. It does not load the driver.
pub fn largest_host_alloc() -> SizeLimit {
    KERNEL_LIMIT.unwrap_or(SizeLimit { bytes: usize::MAX, imposed_by: "the driver" })
}

/// Returns the most that one `cuMemHostRegister` may cover, counted in whole pages. It does not load the driver.
pub fn largest_registration() -> SizeLimit {
    KERNEL_LIMIT.unwrap_or(SizeLimit { bytes: 511 * GIB, imposed_by: "the driver" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_linux_6_11_limits_the_size_of_a_pin() {
        assert_eq!(kernel_limit((6, 11)).map(|limit| limit.bytes), Some(2 * GIB));
        assert_eq!([(5, 11), (6, 10), (6, 12), (0, 0)].map(kernel_limit), [None; 4]);
    }
}
