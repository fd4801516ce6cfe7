//! Turns a spec into the backing that this machine can give, and makes regions of it.

use super::budget::{self, Charge};
use super::own::Plot;
use super::{Backing, HugePages, MemorySpec, Pinned, Progress, Region, Watcher, host_alloc, locked};
use crate::base::error::{Error, Kind, Result, error};
use crate::base::units::{GIB, round_down};
use crate::base::{bookkeeping, options};
use crate::driver::{Context, Driver, code};
use crate::os::numa::{FirstTouch, Site};
use crate::os::{self, huge};
use std::ops::Range;
use std::sync::{Arc, OnceLock};

/// A spec that this machine can follow.
#[derive(Clone)]
pub struct Source {
    pub(super) spec: MemorySpec,
    pub(super) driver: Option<&'static Driver>,
    /// The best backing that is known to work.
    pub backing: Backing,
    /// The unit in which a space is filled.
    pub granule: usize,
    /// The unit of a region of its own.
    pub page: usize,
    /// Settled when the first memory is made, so that all of it is on one node.
    site: Arc<OnceLock<Option<Site>>>,
    pub progress: Progress,
    pub watcher: Option<Watcher>,
}

/// Which blocks a region is kept for. A region goes back only as a whole, so one short block would keep a long one
/// pinned.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Serves {
    AnyBlock,
    BlocksFrom(usize),
    /// One at a time, of about its own length.
    OneBlock,
}

/// What a region of its own is like.
#[derive(Clone, Copy)]
pub struct Shape {
    pub len: usize,
    /// Host-alloc memory ignores it.
    pub alignment: usize,
    /// Only each multiple of this from the start has to be copied in one call.
    pub block_size: usize,
    /// Whether all of it is handed out as one block.
    pub one_block: bool,
    pub serves: Serves,
    /// Whether forked children can read it even if it is registered.
    pub inherit: bool,
}

impl Source {
    pub fn new(spec: MemorySpec) -> Result<Self> {
        spec.check()?;
        bookkeeping::check()?;
        let driver = spec.driver()?;
        let page = match spec.huge_pages {
            HugePages::Prefer | HugePages::Off => os::page_size(),
            HugePages::Require | HugePages::RequireTransparent => huge::transparent_size(),
            HugePages::RequireReserved => huge::reserved_size(),
        };
        let (backing, granule) = match (driver, spec.backing) {
            (None, None | Some(Backing::OsLocked)) => (Backing::OsLocked, None),
            (None, Some(_)) => (Backing::Pageable, None),
            (Some(driver), _) => choose_backing(&spec, driver)?,
        };
        Ok(Self { spec, driver, backing, granule: granule.unwrap_or_else(os::page_size), page, ..Self::past_limits() })
    }

    /// The source of [`MemorySpec::past_limits`], which every machine has.
    pub fn past_limits() -> Self {
        let (spec, page) = (MemorySpec::past_limits(), os::page_size());
        let (site, progress, watcher) = Default::default();
        Self { spec, driver: None, backing: Backing::Pageable, granule: page, page, site, progress, watcher }
    }

    /// Ties the source to this thread's current GPU, if none was named.
    pub fn on_current_gpu(mut self) -> Self {
        self.spec.gpu = self.spec.gpu.or_else(|| self.driver?.current_device());
        self
    }

    /// Whether it fills a space piece by piece, instead of making regions of their own.
    pub fn grows_in_place(&self) -> bool {
        self.backing.grows_in_place() && self.spec.needs_own_mapping().is_none()
    }

    /// Whether registered memory may stand in for mapped memory.
    pub fn may_register(&self) -> bool {
        self.is_free_to_choose() && self.backing == Backing::Mapped
    }

    pub fn is_free_to_choose(&self) -> bool {
        self.spec.backing.is_none() && self.spec.needs_own_mapping().is_none()
    }

    /// The backing to try after the driver refused `failed` with `error`, if we may choose. If the driver lacks
    /// `failed` altogether, the next one takes its place for good.
    pub fn step_down(&mut self, failed: Backing, error: &Error) -> Option<Backing> {
        let next = match (failed, error.cuda_code()) {
            _ if !self.is_free_to_choose() => return None,
            // Either the driver had no part in it, or this is a stream callback, where it refuses every call.
            (_, 0 | code::NOT_PERMITTED) => return None,
            (Backing::Mapped, _) => Backing::Registered,
            // A sandbox may refuse to register these pages, and still allow the driver's own.
            (Backing::Registered, code::NOT_SUPPORTED | code::INVALID_VALUE | code::OPERATING_SYSTEM) => {
                Backing::HostAlloc
            }
            _ => return None,
        };
        if error.kind() == Kind::Unsupported && failed == self.backing {
            self.backing = next;
        }
        crate::base::log::info(format_args!("using {} memory: {error}", next.name()));
        Some(next)
    }

    /// Whether pageable memory may stand in after `error`.
    pub fn may_page(&self, error: &Error) -> bool {
        self.spec.allow_pageable && error.cuda_code() != 0
    }

    /// The least that is worth adding at once to a pool that holds `held`.
    pub fn step(&self, held: usize) -> usize {
        match self.backing {
            // Each region costs a descriptor, or an exchange with every peer, so there should be few.
            _ if self.spec.shareable || self.spec.transport => {
                round_down(held / 4, os::HUGE_PAGE).clamp(os::HUGE_PAGE, GIB)
            }
            // With a small allowance, one large step would leave even the first block pageable.
            Backing::OsLocked => (os::lock::limit() / 8).clamp(self.granule, os::HUGE_PAGE),
            _ => os::HUGE_PAGE,
        }
    }

    /// Counts `bytes` of new memory against the budget.
    pub fn charge(&self, bytes: usize) -> Result<Charge> {
        if self.spec.unlimited { Charge::unlimited(bytes) } else { Charge::new(bytes, bytes) }
    }

    /// Makes a region of its own, of any backing but mapped.
    pub fn region(&self, backing: Backing, shape: Shape) -> Result<Region> {
        let reserved = Plot::reserved(self, shape)?;
        let may_step_down = reserved.is_some() && self.spec.huge_pages == HugePages::Require;
        match self.region_on(reserved, backing, shape) {
            // The machine had reserved pages, but the node or the cgroup did not.
            Err(error) if may_step_down && error.kind() == Kind::OutOfMemory => self.region_on(None, backing, shape),
            made => made,
        }
    }

    fn region_on(&self, mut reserved: Option<Plot>, backing: Backing, shape: Shape) -> Result<Region> {
        // Reserved huge pages are not among the memory that the machine and the cgroup call free.
        let mut charge = if reserved.is_some() { Charge::new(shape.len, 0) } else { self.charge(shape.len) }?;
        // Memory at an address that is still listed is kept until the end, so that the next try lands elsewhere.
        let mut misplaced = Vec::new();
        while misplaced.len() < 64 {
            let driver = self.driver.filter(|_| backing.needs_cuda());
            let context = driver.map(|driver| driver.primary(self.spec.device(driver))).transpose()?;
            let mut pinned = match context {
                Some(context) if backing == Backing::HostAlloc => self.host_alloc(context, shape.len)?,
                _ => {
                    let again = || if misplaced.is_empty() { Ok(None) } else { Plot::reserved(self, shape) };
                    let plot = reserved.take().map_or_else(again, |plot| Ok(Some(plot)))?;
                    let plot = plot.map_or_else(|| Plot::ordinary(self, shape, context.is_some()), Ok)?;
                    plot.pin(self, shape, context, &mut charge)?
                }
            };
            if backing == Backing::OsLocked {
                let range = pinned.info.range.clone();
                self.lock(std::slice::from_mut(&mut pinned), &range)?;
            }
            match Region::new(pinned, &mut charge) {
                Ok(mut region) => {
                    region.for_transport = self.spec.transport;
                    (region.one_block, region.serves) = (shape.one_block, shape.serves);
                    return Ok(region);
                }
                Err(pinned) => misplaced.push(pinned),
            }
        }
        Err(still_listed())
    }

    /// The driver takes these pages from the node of the calling thread.
    fn host_alloc(&self, context: Context, len: usize) -> Result<Pinned> {
        let first_touch = self.site()?.map_or(Ok(None), Site::first_touch)?;
        let _visit = first_touch.map(|first| first.visit());
        let mut pinned = host_alloc::pin(context, len, self.spec.write_combined)?;
        pinned.info.numa_node = first_touch.map_or(Ok(None), |first| first.outcome(&pinned.info.range))?;
        Ok(pinned)
    }

    /// Locks `pieces`, which make up `range`, or leaves them pageable if the spec allows that.
    pub(super) fn lock(&self, pieces: &mut [Pinned], range: &Range<usize>) -> Result<()> {
        locked::lock_all(pieces, range).or_else(|error| match self.spec {
            MemorySpec { backing: Some(_), allow_pageable: false, .. } => Err(error),
            _ => {
                locked::note_pageable(&error);
                Ok(())
            }
        })
    }

    pub(super) fn site(&self) -> Result<Option<Site>> {
        match self.site.get() {
            Some(site) => Ok(*site),
            None => self.spec.site(self.driver).map(|site| *self.site.get_or_init(|| site)),
        }
    }

    /// Places the pages of a new mapping, which may be `reserved` huge ones, or gives the way to do so.
    pub(super) fn bind(&self, range: &Range<usize>, reserved: bool) -> Result<Option<FirstTouch>> {
        let Some(site) = self.site()? else { return Ok(None) };
        budget::check_node(site, if reserved { 0 } else { range.len() })?;
        site.bind(range)
    }
}

/// The best backing for `spec` on a machine with a GPU, and its granule if that is mapped memory.
fn choose_backing(spec: &MemorySpec, driver: &Driver) -> Result<(Backing, Option<usize>)> {
    let by_variable = options::get()?.backing.filter(|backing| backing.needs_cuda());
    let wanted = match spec.backing.or(by_variable) {
        _ if spec.write_combined => Backing::HostAlloc,
        _ if spec.needs_own_mapping().is_some() => Backing::Registered,
        Some(named) => named,
        None if !spec.device_map => Backing::Mapped,
        None if driver.registered_memory_keeps_its_address()? => Backing::Registered,
        None => Backing::HostAlloc,
    };
    if wanted != Backing::Mapped {
        return Ok((wanted, None));
    }
    match driver.map_granule() {
        Ok(granule) => Ok((Backing::Mapped, Some(granule))),
        Err(error) if spec.backing.is_none() && error.kind() == Kind::Unsupported => Ok((Backing::Registered, None)),
        Err(error) => Err(error),
    }
}

pub(super) fn still_listed() -> Error {
    error!(OutOfMemory, "the addresses on offer belong to blocks from before a device reset; free those blocks")
}
