//! Resolves a [`MemorySpec`] to a backing that this machine has, and allocates regions of it.

use super::backing::allocation::Allocation;
use super::backing::host_mapping::HostMapping;
use super::backing::request::Request;
use super::backing::{host_alloc, os_locked, pageable, registered};
use super::budget::Charge;
use super::progress::Progress;
use super::region::{self, Region, RegionCallback};
use super::shape::Shape;
use super::space::Space;
use super::spec::{HugePages, MemorySpec};
use crate::base::backing::Backing;
use crate::base::error::{Error, Kind, Result};
use crate::base::units::{GIB, round_down};
use crate::base::{bookkeeping, deferred, log, options};
use crate::driver::{Driver, Failure};
use crate::os::numa::NodePolicy;
use crate::os::{self, HUGE_PAGE, huge};
use std::ops::Range;
use std::sync::{Arc, OnceLock};

/// How many allocations may collide with regions from before a device reset, before a request fails.
const MAX_COLLISIONS: usize = 64;

/// Allocates the memory of one [`MemorySpec`]. Clones allocate on the same NUMA node.
#[derive(Clone)]
pub struct Source {
    spec: MemorySpec,
    driver: Option<&'static Driver>,
    node_policy: Arc<OnceLock<Option<NodePolicy>>>,
    backing: Backing,
    granule: usize,
    page: usize,
    progress: Progress,
    callback: Option<RegionCallback>,
}

impl Source {
    /// Fails if this machine cannot satisfy `spec`.
    pub fn new(spec: MemorySpec) -> Result<Self> {
        spec.check()?;
        bookkeeping::check()?;
        let driver = spec.driver()?;
        let (backing, granule) = match (driver, spec.backing) {
            (Some(driver), _) => choose_cuda_backing(&spec, driver)?,
            (None, None | Some(Backing::OsLocked)) => (Backing::OsLocked, os::page_size()),
            (None, Some(Backing::Mapped | Backing::Registered | Backing::HostAlloc | Backing::Pageable)) => {
                (Backing::Pageable, os::page_size())
            }
        };
        Ok(Self::resolved(spec, driver, backing, granule))
    }

    /// Returns the source of [`MemorySpec::past_limits`], which every machine has.
    pub fn past_limits() -> Self {
        Self::resolved(MemorySpec::past_limits(), None, Backing::Pageable, os::page_size())
    }

    fn resolved(spec: MemorySpec, driver: Option<&'static Driver>, backing: Backing, granule: usize) -> Self {
        let page = match spec.huge_pages {
            HugePages::Prefer | HugePages::Off => os::page_size(),
            HugePages::Require | HugePages::RequireTransparent => huge::transparent_size(),
            HugePages::RequireReserved => huge::reserved_size(),
        };
        let (node_policy, progress) = Default::default();
        Self { spec, driver, node_policy, backing, granule, page, progress, callback: None }
    }

    /// Ties the source to this thread's current GPU, unless the spec names one.
    pub fn on_current_gpu(mut self) -> Self {
        if let (None, Some(driver)) = (self.spec.gpu, self.driver) {
            self.spec.gpu = driver.current_device();
        }
        self
    }

    /// Returns the best backing that is not known to be unsupported.
    pub fn backing(&self) -> Backing {
        self.backing
    }

    /// Returns the unit in which a space is filled.
    pub fn granule(&self) -> usize {
        self.granule
    }

    /// Returns the unit of a stand-alone region's length.
    pub fn page(&self) -> usize {
        self.page
    }

    /// Sets the progress to which later allocations report.
    pub fn set_progress(&mut self, progress: Progress) {
        self.progress = progress;
    }

    /// Returns the callback to which the owner of a new region should [announce](Region::announce) it.
    pub fn callback(&self) -> Option<&RegionCallback> {
        self.callback.as_ref()
    }

    pub fn set_callback(&mut self, callback: Option<RegionCallback>) {
        self.callback = callback;
    }

    /// Returns whether memory comes from [`Self::fill`], as opposed to [`Self::region`].
    pub fn grows_in_place(&self) -> bool {
        self.backing.grows_in_place() && self.spec.needs_own_mapping().is_none()
    }

    /// Returns whether the backing is mapped memory, and registered memory may be used in its place.
    pub fn may_register(&self) -> bool {
        self.is_free_to_choose() && self.backing == Backing::Mapped
    }

    /// Returns whether the spec leaves the choice of backing to the library.
    pub fn is_free_to_choose(&self) -> bool {
        self.spec.backing.is_none() && self.spec.needs_own_mapping().is_none()
    }

    /// Returns the backing to try after `failed` has failed with `error`, if there is one. If the driver does not
    /// support `failed` at all, the source switches to the new backing for good.
    pub fn step_down(&mut self, failed: Backing, error: &Error) -> Option<Backing> {
        if !self.is_free_to_choose() {
            return None;
        }
        let next = match (failed, Failure::of(error)?) {
            // The driver refuses every call there.
            (_, Failure::InStreamCallback) => return None,
            (Backing::Mapped, _) => Backing::Registered,
            // A sandbox may refuse to register our pages, and still allow the driver's own.
            (Backing::Registered, Failure::NotSupported | Failure::InvalidValue | Failure::OperatingSystem) => {
                Backing::HostAlloc
            }
            _ => return None,
        };
        if error.kind() == Kind::Unsupported && failed == self.backing {
            self.backing = next;
        }
        log::info(format_args!("using {} memory: {error}", next.name()));
        Some(next)
    }

    /// Returns whether pageable memory may be used after pinning has failed with `error`.
    pub fn may_page(&self, error: &Error) -> bool {
        self.spec.allow_pageable && error.is_from_driver()
    }

    /// Returns the smallest growth that is worthwhile for a pool that holds `held` bytes.
    pub fn step(&self, held: usize) -> usize {
        if self.spec.shareable || self.spec.transport {
            // Each region costs a descriptor, or an exchange with every peer, so there should be few.
            round_down(held / 4, HUGE_PAGE).clamp(HUGE_PAGE, GIB)
        } else if self.backing == Backing::OsLocked {
            // Under a small `RLIMIT_MEMLOCK`, one large step would leave even the first block pageable.
            (os::lock::limit() / 8).clamp(self.granule, HUGE_PAGE)
        } else {
            HUGE_PAGE
        }
    }

    /// Charges `bytes` of new memory to the budget.
    pub fn charge(&self, bytes: usize) -> Result<Charge> {
        if self.spec.unlimited { Charge::unlimited(bytes) } else { Charge::new(bytes, bytes) }
    }

    /// Reserves `wanted` bytes of addresses, or as few as `needed` if addresses are scarce.
    pub fn reserve(&self, needed: usize, mut wanted: usize, alignment: usize) -> Result<Space> {
        loop {
            let len = wanted.max(needed).next_multiple_of(self.granule);
            match Space::reserve(self.driver, len, alignment, self.granule) {
                Err(error) if error.kind() == Kind::OutOfMemory && wanted > needed => wanted /= 8,
                outcome => return outcome,
            }
        }
    }

    /// Allocates all of `range`, an empty part of `space`, or none of it.
    pub fn fill(&self, space: &Space, range: Range<usize>) -> Result<Vec<Region>> {
        // A piece whose unmapping was deferred may be in the way.
        deferred::retry(false);
        let charge = self.charge(range.len())?;
        space.fill(&self.request(), self.backing, range, charge)
    }

    /// Allocates a stand-alone region. `backing` is not [`Backing::Mapped`], which exists only in a space.
    pub fn region(&self, backing: Backing, shape: Shape) -> Result<Region> {
        if let Some(hugetlb) = HostMapping::hugetlb(&self.spec, shape)? {
            match self.region_from(Some(hugetlb), backing, shape) {
                // The machine had reserved huge pages, but the node or the cgroup did not. Transparent ones will do.
                Err(error) if error.kind() == Kind::OutOfMemory && self.spec.huge_pages == HugePages::Require => {}
                outcome => return outcome,
            }
        }
        self.region_from(None, backing, shape)
    }

    fn region_from(&self, mut hugetlb: Option<HostMapping>, backing: Backing, shape: Shape) -> Result<Region> {
        // The free memory of the machine and the cgroup does not include reserved huge pages.
        let mut charge = if hugetlb.is_some() { Charge::new(shape.len, 0) } else { self.charge(shape.len) }?;
        // Allocations that collide are kept until the end, so that the next one gets other addresses.
        let mut collided = Vec::new();
        while collided.len() < MAX_COLLISIONS {
            let allocation = self.allocate(backing, shape, hugetlb, &mut charge)?;
            match Region::new(allocation, &mut charge) {
                Ok(region) => return Ok(region.with_use(shape, self.spec.transport)),
                Err(allocation) => collided.push(allocation),
            }
            hugetlb = HostMapping::hugetlb(&self.spec, shape)?;
        }
        Err(region::address_collision())
    }

    /// Dispatches to the file of `backing`.
    fn allocate(
        &self,
        backing: Backing,
        shape: Shape,
        hugetlb: Option<HostMapping>,
        charge: &mut Charge,
    ) -> Result<Allocation> {
        let request = self.request();
        let context = || self.spec.context(self.driver.expect("only a source with a driver has a CUDA backing"));
        match backing {
            Backing::Mapped => unreachable!("mapped memory exists only in a space"),
            Backing::Registered => registered::allocate(&request, context()?, shape, hugetlb, charge),
            Backing::HostAlloc => host_alloc::allocate(&request, context()?, shape.len),
            Backing::Pageable => pageable::allocate(&request, shape, hugetlb, charge),
            Backing::OsLocked => {
                let mut allocation = pageable::allocate(&request, shape, hugetlb, charge)?;
                os_locked::lock(&self.spec, std::slice::from_mut(&mut allocation))?;
                Ok(allocation)
            }
        }
    }

    fn request(&self) -> Request<'_> {
        Request { spec: &self.spec, driver: self.driver, progress: &self.progress, node_policy: &self.node_policy }
    }
}

/// Returns the best backing for `spec` on a machine with a GPU, and its granule.
fn choose_cuda_backing(spec: &MemorySpec, driver: &'static Driver) -> Result<(Backing, usize)> {
    let by_variable = options::get()?.backing.filter(|backing| backing.needs_cuda());
    let wanted = if spec.write_combined {
        Backing::HostAlloc
    } else if spec.needs_own_mapping().is_some() {
        Backing::Registered
    } else if let Some(named) = spec.backing.or(by_variable) {
        named
    } else if !spec.device_map {
        Backing::Mapped
    } else if driver.capabilities().registered_memory_keeps_its_address()? {
        Backing::Registered
    } else {
        Backing::HostAlloc
    };
    if wanted != Backing::Mapped {
        return Ok((wanted, os::page_size()));
    }
    match driver.capabilities().mapped_granule() {
        Ok(granule) => Ok((Backing::Mapped, granule)),
        Err(error) if spec.backing.is_none() && error.kind() == Kind::Unsupported => {
            Ok((Backing::Registered, os::page_size()))
        }
        Err(error) => Err(error),
    }
}
