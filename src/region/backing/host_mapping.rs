//! The `mmap` behind a stand-alone region of registered, OS-locked or pageable memory.

use super::request::{Request, resulting_node};
use crate::base::error::{Result, error};
use crate::base::log;
use crate::base::units::Bytes;
use crate::os::prefault::MemoryKind;
use crate::os::{self, huge, mapping::Mapping, shared};
use crate::region::budget::Charge;
use crate::region::info::RegionInfo;
use crate::region::pinning::{ChunkPins, PinJob};
use crate::region::shape::Shape;
use crate::region::spec::{HugePages, MemorySpec};
use std::fs::File;
use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::Arc;

/// A region this large is worth a warning if it lacks huge pages.
const WARN_FROM: usize = 16 * os::HUGE_PAGE;

/// A new mapping, with no pages until it is populated.
pub struct HostMapping {
    mapping: Mapping,
    kind: MemoryKind,
    file: Option<File>,
}

impl HostMapping {
    /// Maps reserved huge pages, which the kernel sets aside at once. Returns `None` if `spec` does not ask for them,
    /// or if there are too few and it accepts transparent ones.
    pub fn hugetlb(spec: &MemorySpec, shape: Shape) -> Result<Option<Self>> {
        let map = || Self::of_memfd(shape, MemoryKind::Hugetlb(huge::reserved_size()));
        match spec.huge_pages {
            HugePages::RequireReserved => map().map(Some).map_err(|_| {
                let (len, free) = (Bytes(shape.len), Bytes(huge::reserved_free()));
                error!(OutOfMemory, "{len} of reserved huge pages is needed, and {free} is free; raise vm.nr_hugepages")
            }),
            HugePages::Require if shape.len.is_multiple_of(huge::reserved_size()) => Ok(map().ok()),
            _ => Ok(None),
        }
    }

    /// Maps ordinary memory. It is shared if `spec` is shareable or `share_with_children` is set, and else private.
    pub(super) fn ordinary(spec: &MemorySpec, shape: Shape, share_with_children: bool) -> Result<Self> {
        let new = if spec.shareable {
            Self::of_memfd(shape, MemoryKind::Shared)?
        } else if share_with_children {
            Self { mapping: Mapping::shared(shape.len, shape.alignment)?, kind: MemoryKind::Shared, file: None }
        } else {
            Self { mapping: Mapping::dense(shape.len, shape.alignment)?, kind: MemoryKind::Private, file: None }
        };
        if spec.huge_pages == HugePages::Off {
            new.mapping.avoid_huge_pages()?;
        }
        Ok(new)
    }

    fn of_memfd(shape: Shape, kind: MemoryKind) -> Result<Self> {
        let (file, alignment) = match kind {
            MemoryKind::Hugetlb(page) => (shared::create(shape.len, true)?, shape.alignment.max(page)),
            _ => (shared::create(shape.len, false)?, shape.alignment),
        };
        let mapping = Mapping::of_file(file.as_fd(), shape.len, alignment, false)?;
        Ok(Self { mapping, kind, file: Some(file) })
    }

    pub(super) fn range(&self) -> Range<usize> {
        self.mapping.range()
    }

    pub(super) fn hide_from_children(&self) {
        self.mapping.hide_from_children();
    }

    /// Faults the pages in, registers `info.chunks` if `info` has a context, and records in `info` what pages it got.
    /// After a failure too, `pins` holds the chunks that were registered.
    ///
    /// # Safety
    /// The mapping has not been populated before, and outlives the registrations in `pins`.
    pub(super) unsafe fn populate(
        &self,
        request: &Request,
        info: &mut RegionInfo,
        charge: &mut Charge,
        pins: &mut ChunkPins,
    ) -> Result<()> {
        let range = self.range();
        let prefault = request.prefault(&range, self.kind)?;
        let first_touch = prefault.first_touch;
        let job = PinJob { prefault, chunks: &info.chunks, context: info.context, progress: request.progress, charge };
        // SAFETY: the mapping is new and of this kind, and the caller keeps it for as long as `pins` needs it.
        info.pages = unsafe { job.run(pins) }?.pages(&range);
        info.numa_node = resulting_node(first_touch, &range)?;

        let wanted_huge_pages = request.spec.huge_pages == HugePages::Prefer && range.len() >= WARN_FROM;
        if wanted_huge_pages && info.pages.size == os::page_size() {
            let (huge, len) = (Bytes(info.pages.huge_bytes), Bytes(range.len()));
            log::warn(format_args!("only {huge} of {len} got huge pages, and the rest was slower to pin"));
        }
        Ok(())
    }

    /// Returns the mapping, and its file if other processes are to map it. Any other descriptor is closed.
    pub(super) fn into_parts(self, spec: &MemorySpec) -> (Mapping, Option<Arc<File>>) {
        (self.mapping, self.file.filter(|_| spec.shareable).map(Arc::new))
    }
}
