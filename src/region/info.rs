//! What is known about a region or a registration.

use super::chunks::Chunks;
use crate::base::backing::Backing;
use crate::base::error::Result;
use crate::driver::Context;
use crate::os::huge::Pages;
use std::fs::File;
use std::ops::Range;
use std::sync::Arc;

/// Describes a region or a registration.
#[derive(Clone)]
pub struct RegionInfo {
    pub range: Range<usize>,
    /// The parts that were registered separately. One copy cannot span two of them.
    pub chunks: Chunks,
    /// Chunks end only at multiples of this from the start.
    pub block_size: usize,
    pub backing: Backing,
    pub pages: Pages,
    /// The file from which other processes can map it.
    pub file: Option<Arc<File>>,
    pub write_combined: bool,
    pub read_only: bool,
    /// The node of its pages, if that is known without asking the kernel.
    pub numa_node: Option<i32>,
    /// The context whose reset unpins it.
    pub context: Option<Context>,
    /// Whether a device reset has freed the memory, and not only unpinned it.
    pub lost: bool,
}

impl RegionInfo {
    pub fn new(range: Range<usize>, backing: Backing) -> Self {
        Self {
            chunks: Chunks::whole(range.clone()),
            block_size: range.len(),
            range,
            backing,
            pages: Pages::default(),
            file: None,
            write_combined: false,
            read_only: false,
            numa_node: None,
            context: None,
            lost: false,
        }
    }

    /// Returns the address at which kernels reach `address`, or `None` if CUDA has not pinned it.
    pub fn device_address(&self, address: usize) -> Result<Option<usize>> {
        match (self.backing, self.context) {
            (Backing::Mapped, _) => Ok(Some(address)),
            (Backing::Registered | Backing::HostAlloc, Some(context)) => context.device_address(address).map(Some),
            (Backing::Registered | Backing::HostAlloc, None) | (Backing::OsLocked | Backing::Pageable, _) => Ok(None),
        }
    }

    /// Asks the driver whether a device reset has unpinned the memory. If so, records that and returns true.
    pub fn refresh(&mut self) -> bool {
        let gone = self.context.is_some_and(|context| context.is_gone().unwrap_or(false));
        if gone {
            self.mark_unpinned();
        }
        gone
    }

    pub(super) fn mark_unpinned(&mut self) {
        self.lost = match self.backing {
            Backing::HostAlloc => true,
            Backing::Mapped | Backing::Registered | Backing::OsLocked | Backing::Pageable => false,
        };
        self.backing = Backing::Pageable;
        self.context = None;
        self.write_combined = false;
    }
}
