//! Turns what a caller asks for into the backing that this machine can give, and makes regions of it.

use super::budget::Charge;
use super::{Backing, Pinned, Region, host_alloc, locked, mapped, registered};
use crate::cuda::vmm::Reservation;
use crate::cuda::{self, Device, Driver};
use crate::error::{Error, Kind, Result, ensure, error};
use crate::options;
use crate::os::{self, mapping::Mapping};
use crate::units::MIB;
use std::ops::Range;
use std::sync::Arc;

/// Only whole pieces can be given back, and small ones cost twice as much to map. A growth is cut into about this many.
const PIECES: usize = 8;
const LARGEST_PIECE: usize = 32 * MIB;

/// What the caller asks of the memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Recipe {
    /// `None` lets us choose.
    pub backing: Option<Backing>,
    /// `None` means the GPU that is current when memory is pinned.
    pub gpu: Option<Device>,
    pub write_combined: bool,
    pub allow_pageable: bool,
    pub require_cuda: bool,
}

/// A recipe that this machine can follow.
#[derive(Clone, Copy)]
pub struct Source {
    recipe: Recipe,
    driver: Option<&'static Driver>,
    /// The best backing that is known to work.
    pub backing: Backing,
    /// The unit in which a [`Space`] is filled.
    pub granule: usize,
}

/// Reserved addresses that are filled piece by piece.
#[derive(Clone)]
pub struct Space(Addresses);

#[derive(Clone)]
enum Addresses {
    Driver(Arc<Reservation>),
    System(Arc<Mapping>),
}

impl Recipe {
    /// Refuses what no machine could do.
    pub fn check(&self) -> Result<()> {
        ensure!(self.gpu.is_none_or(|gpu| gpu >= 0), InvalidArgument, "gpu is negative; ordinals start at 0");
        let Some(backing) = self.backing else { return Ok(()) };
        let name = backing.name();
        ensure!(
            !self.write_combined || backing == Backing::HostAlloc,
            InvalidArgument,
            "{name} memory cannot be PINNED_WRITE_COMBINED; use PINNED_BACKING_HOST_ALLOC or PINNED_BACKING_AUTO"
        );
        ensure!(
            !self.require_cuda || backing.needs_cuda(),
            InvalidArgument,
            "PINNED_REQUIRE_CUDA contradicts the {name} backing; drop one of them"
        );
        Ok(())
    }

    /// The driver that pins this memory, or `None` if the OS has to.
    pub fn driver(&self) -> Result<Option<&'static Driver>> {
        let by_variable = options::get()?.require_cuda;
        let required = |why| cuda::driver().map(Some).map_err(|error| error.advise(why));
        let driver = match self.backing {
            Some(backing) if !backing.needs_cuda() => None,
            _ if self.require_cuda => required("drop PINNED_REQUIRE_CUDA to get OS-locked memory")?,
            Some(_) if !self.allow_pageable => required("PINNED_BACKING_AUTO gives OS-locked memory")?,
            _ if by_variable => required("unset PINNED_REQUIRE_CUDA to get OS-locked memory")?,
            _ => cuda::driver_if_any()?,
        };
        if let (Some(driver), Some(gpu)) = (driver, self.gpu) {
            let count = driver.devices().len();
            ensure!(driver.devices().contains(&gpu), InvalidArgument, "there is no GPU {gpu}; the driver sees {count}");
        }
        Ok(driver)
    }
}

impl Source {
    pub fn new(recipe: Recipe) -> Result<Self> {
        recipe.check()?;
        let driver = recipe.driver()?;
        let mut source = Self { recipe, driver, backing: Backing::OsLocked, granule: os::page_size() };
        source.backing = match (driver, recipe.backing) {
            (None, None | Some(Backing::OsLocked)) => Backing::OsLocked,
            (None, Some(_)) => Backing::Pageable,
            (Some(_), _) if recipe.write_combined => Backing::HostAlloc,
            (Some(driver), None | Some(Backing::Mapped)) => match driver.map_granule() {
                Ok(granule) => return Ok(Self { backing: Backing::Mapped, granule, ..source }),
                Err(error) if recipe.backing.is_none() && error.kind() == Kind::Unsupported => Backing::Registered,
                Err(error) => return Err(error),
            },
            (Some(_), Some(named)) => named,
        };
        Ok(source)
    }

    /// Ties the source to this thread's current GPU, if none was named.
    pub fn on_current_gpu(mut self) -> Self {
        self.recipe.gpu = self.recipe.gpu.or_else(|| self.driver?.current_device());
        self
    }

    /// Whether registered memory may stand in for mapped memory.
    pub fn may_register(&self) -> bool {
        self.recipe.backing.is_none() && self.backing == Backing::Mapped
    }

    /// After `failed` gave `error`, moves on to the next backing, if there is one and the caller named none.
    pub fn step_down(&mut self, failed: Backing, error: &Error) -> bool {
        self.backing = match failed {
            _ if self.recipe.backing.is_some() || error.kind() != Kind::Unsupported => return false,
            Backing::Mapped => Backing::Registered,
            Backing::Registered => Backing::HostAlloc,
            _ => return false,
        };
        crate::log::info(format_args!("using {} memory: {error}", self.backing.name()));
        true
    }

    /// Whether pageable memory may stand in after `error`.
    pub fn may_page(&self, error: &Error) -> bool {
        self.recipe.allow_pageable && error.cuda_code() != 0
    }

    /// The least that is worth adding to a pool at once.
    pub fn step(&self) -> usize {
        match self.backing {
            // With a small allowance, one large step would leave even the first block pageable.
            Backing::OsLocked => (os::lock::limit() / 8).clamp(self.granule, os::HUGE_PAGE),
            _ => os::HUGE_PAGE,
        }
    }

    /// Makes a region of its own. `backing` does not grow in place, or is pageable. Host-alloc memory ignores
    /// `alignment`.
    pub fn region(&self, backing: Backing, len: usize, alignment: usize) -> Result<Region> {
        let mut charge = Charge::new(len, len)?;
        // Memory at an address that is still listed is kept until the end, so that the next try lands elsewhere.
        let mut misplaced = Vec::new();
        while misplaced.len() < 64 {
            let context = |driver: &'static Driver| driver.primary(self.device(driver));
            let pinned = match (backing, self.driver) {
                (Backing::Registered, Some(driver)) => registered::pin(context(driver)?, len, alignment, &mut charge),
                (Backing::HostAlloc, Some(driver)) => {
                    host_alloc::pin(context(driver)?, len, self.recipe.write_combined)
                }
                _ => locked::pageable(len, alignment),
            };
            match Region::new(pinned?, &mut charge) {
                Ok(region) => return Ok(region),
                Err(pinned) => misplaced.push(pinned),
            }
        }
        Err(still_listed())
    }

    /// Reserves `wanted` addresses, or as few as `needed` where they are scarce.
    pub fn reserve(&self, needed: usize, wanted: usize, alignment: usize) -> Result<Space> {
        let len = wanted.max(needed).next_multiple_of(self.granule);
        let addresses = match self.driver {
            Some(driver) => {
                Reservation::new(driver, len, alignment.max(self.granule)).map(Arc::new).map(Addresses::Driver)
            }
            None => Mapping::reserve(len, alignment).map(Arc::new).map(Addresses::System),
        };
        match addresses {
            Err(error) if error.kind() == Kind::OutOfMemory && wanted > needed => {
                self.reserve(needed, wanted / 8, alignment)
            }
            other => other.map(Space),
        }
    }

    /// Puts memory behind `range`, an empty part of `space`: all of it, or none.
    pub fn fill(&self, space: &Space, range: Range<usize>) -> Result<Vec<Region>> {
        // A piece that an earlier failure left mapped may be in the way.
        crate::leftovers::retry(false);
        let mut charge = Charge::new(range.len(), range.len())?;
        let piece = (range.len() / PIECES).clamp(os::HUGE_PAGE, LARGEST_PIECE);
        let piece = piece.next_multiple_of(self.granule.max(os::HUGE_PAGE));
        let parts = range.clone().step_by(piece).map(|start| start..range.end.min(start + piece));
        let mut list = |pinned| Region::new(pinned, &mut charge).map_err(|_| still_listed());
        match &space.0 {
            Addresses::Driver(reservation) => {
                let node = reservation.driver().host_node(self.device(reservation.driver()))?;
                parts.map(|part| list(mapped::pin(reservation, part, node)?)).collect()
            }
            Addresses::System(reservation) => {
                let mut pieces = parts.map(|part| locked::commit(reservation, part)).collect::<Result<Vec<_>>>()?;
                // SAFETY: the pages were just committed, and nobody has seen them.
                unsafe { os::parallel::touch(range.clone()) };
                if self.backing == Backing::OsLocked
                    && let Err(error) = locked::lock_all(&mut pieces, &range)
                {
                    if self.recipe.backing.is_some() && !self.recipe.allow_pageable {
                        return Err(error);
                    }
                    locked::note_pageable(&error);
                }
                pieces.into_iter().map(|pinned: Pinned| list(pinned)).collect()
            }
        }
    }

    fn device(&self, driver: &Driver) -> Device {
        self.recipe.gpu.unwrap_or_else(|| driver.default_device())
    }
}

impl Space {
    pub fn range(&self) -> Range<usize> {
        match &self.0 {
            Addresses::Driver(reservation) => reservation.range(),
            Addresses::System(mapping) => mapping.range(),
        }
    }
}

fn still_listed() -> Error {
    error!(OutOfMemory, "the addresses on offer belong to blocks from before a device reset; free those blocks")
}
