//! A region that is one mapping of our own: registered in chunks or, without CUDA, locked or left pageable.

use super::budget::Charge;
use super::chunks::{Chunks, Pinning, Pins};
use super::spec::HugePages;
use super::{Backing, Memory, Pinned, RegionInfo, Shape, Source};
use crate::base::error::{Error, Result, error};
use crate::base::units::Bytes;
use crate::driver::Context;
use crate::os::touch::{Demand, Ground, Touch};
use crate::os::{self, huge, mapping::Mapping, shared};
use std::fs::File;
use std::os::fd::AsFd;
use std::sync::Arc;

struct Own {
    pins: Pins,
    _mapping: Mapping,
}

/// Addresses with no pages yet.
pub(super) struct Plot {
    mapping: Mapping,
    ground: Ground,
    file: Option<File>,
}

impl Plot {
    /// A plot on reserved huge pages, if they are wanted and to be had. The kernel sets them aside at once.
    pub fn reserved(source: &Source, shape: Shape) -> Result<Option<Self>> {
        let map = || Self::in_file(shape, Ground::Reserved(huge::reserved_size()));
        let lacking = |_| -> Error {
            let (len, free) = (Bytes(shape.len), Bytes(huge::reserved_free()));
            error!(OutOfMemory, "{len} of reserved huge pages is needed, and {free} is free; raise vm.nr_hugepages")
        };
        match source.spec.huge_pages {
            HugePages::RequireReserved => map().map(Some).map_err(lacking),
            HugePages::Require if shape.len.is_multiple_of(huge::reserved_size()) => Ok(map().ok()),
            _ => Ok(None),
        }
    }

    pub fn ordinary(source: &Source, shape: Shape, registered: bool) -> Result<Self> {
        let plot = if source.spec.shareable {
            Self::in_file(shape, Ground::Shared)?
        } else if shape.inherit && registered {
            // A child could inherit private memory too, but once that is registered `fork` has to copy all of it.
            Self { mapping: Mapping::shared(shape.len, shape.alignment)?, ground: Ground::Shared, file: None }
        } else {
            Self { mapping: Mapping::dense(shape.len, shape.alignment)?, ground: Ground::Private, file: None }
        };
        if source.spec.huge_pages == HugePages::Off {
            plot.mapping.avoid_huge_pages()?;
        }
        Ok(plot)
    }

    fn in_file(shape: Shape, ground: Ground) -> Result<Self> {
        let page = if let Ground::Reserved(size) = ground { size } else { 1 };
        let file = shared::create(shape.len, page > 1)?;
        let mapping = Mapping::of_file(file.as_fd(), shape.len, shape.alignment.max(page), false)?;
        Ok(Self { mapping, ground, file: Some(file) })
    }

    /// Brings its pages in, and registers them in `context` if there is one.
    pub fn pin(self, source: &Source, shape: Shape, context: Option<Context>, charge: &mut Charge) -> Result<Pinned> {
        let (Self { mapping, ground, file }, spec) = (self, source.spec);
        let range = mapping.range();
        let chunks = match context {
            Some(_) => Chunks::for_blocks(range.clone(), shape.block_size)?,
            None => Chunks::whole(range.clone()),
        };
        if context.is_some() && !shape.inherit {
            mapping.hide_from_children();
        }
        let first_touch = source.bind(&range, matches!(ground, Ground::Reserved(_)))?;
        let demand = match spec.huge_pages {
            HugePages::Off => Demand::None,
            HugePages::Prefer => Demand::Prefer,
            _ => Demand::Require,
        };
        let (progress, mut pins) = (&source.progress, Pins::default());
        let touch = Touch { range: range.clone(), ground, demand, first_touch, threads: progress.threads };
        // SAFETY: the mapping is new, and `Own` keeps it until it is unpinned.
        let touched =
            unsafe { Pinning { chunks: &chunks, touch, context, read_only: false, progress, charge }.run(&mut pins) };
        let backing = if context.is_some() { Backing::Registered } else { Backing::Pageable };
        let file = file.filter(|_| spec.shareable).map(Arc::new);
        let info = RegionInfo {
            context,
            chunks,
            block_size: shape.block_size,
            file,
            ..RegionInfo::new(range.clone(), backing)
        };
        let mut pinned = Pinned::new(info, Own { pins, _mapping: mapping });
        let got =
            touched.and_then(|it| Ok((it.pages(&range), first_touch.map_or(Ok(None), |first| first.outcome(&range))?)));
        (pinned.info.pages, pinned.info.numa_node) =
            got.inspect_err(|_| pinned.charge = Some(charge.settle(range.len())))?;
        if range.len() >= 16 * os::HUGE_PAGE && demand == Demand::Prefer && pinned.info.pages.size == os::page_size() {
            let (huge, len) = (Bytes(pinned.info.pages.huge_bytes), Bytes(range.len()));
            crate::base::log::warn(format_args!("only {huge} of {len} got huge pages, and the rest was slower to pin"));
        }
        Ok(pinned)
    }
}

impl Memory for Own {
    unsafe fn unpin(&mut self) -> Result<()> {
        self.pins.unpin()
    }

    fn is_broken(&self) -> bool {
        self.pins.is_broken()
    }

    fn mark_unpinned(&mut self) {
        self.pins.mark_stale();
    }
}
