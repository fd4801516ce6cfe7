//! What is known about a region or a registration.

use super::Backing;
use super::chunks::Chunks;
use crate::base::error::Result;
use crate::driver::Context;
use crate::os::huge::Pages;
use std::fs::File;
use std::ops::Range;
use std::sync::Arc;

/// What a query tells about a region.
#[derive(Clone)]
pub struct RegionInfo {
    pub range: Range<usize>,
    /// What one copy may span, as far as this region decides that.
    pub chunks: Chunks,
    /// No chunk ends between two multiples of this.
    pub block_size: usize,
    pub backing: Backing,
    pub pages: Pages,
    /// The file that other processes can map it from.
    pub file: Option<Arc<File>>,
    pub write_combined: bool,
    pub read_only: bool,
    /// Where it is `None`, the kernel is asked.
    pub numa_node: Option<i32>,
    /// The context whose reset unpins it.
    pub context: Option<Context>,
    /// Whether a reset took the memory away, and not only its pinning.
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

    /// The info of memory that the driver pinned in a context.
    pub fn of_pin(pin: &crate::driver::host::Pin, range: Range<usize>, backing: Backing) -> Self {
        Self { context: Some(pin.context()), ..Self::new(range, backing) }
    }

    /// Where kernels find `address`, if CUDA has pinned it.
    pub fn device_address(&self, address: usize) -> Result<Option<usize>> {
        match self.context.filter(|_| self.backing.needs_cuda()) {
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

    pub(super) fn unpinned(&mut self) {
        self.lost = self.backing == Backing::HostAlloc;
        (self.backing, self.context, self.write_combined) = (Backing::Pageable, None, false);
    }
}
