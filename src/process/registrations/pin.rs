//! Pins a range that this thread has claimed: all of it, or none.

use super::records::Resources;
use super::refusal;
use super::registry::Registry;
use crate::base::deferred;
use crate::base::error::{Error, Result};
use crate::driver::{Context, Driver};
use crate::os::footprint::{self, Footprint, Residency};
use crate::os::huge::{self, Pages};
use crate::os::prefault::{HugePagePolicy, MemoryKind, Prefault};
use crate::os::{self, inspect, mapping::Mapping};
use crate::process::pressure;
use crate::region::budget::Charge;
use crate::region::chunks::Chunks;
use crate::region::pinning::PinJob;
use crate::region::{self, Backing, MemorySpec, Progress, RegionInfo};
use std::ops::Range;

#[derive(Default)]
pub struct Options {
    pub read_only: bool,
    pub spec: MemorySpec,
    /// The range is split into chunks only at multiples of this. With `None` it is one chunk.
    pub block_size: Option<usize>,
    pub progress: Progress,
}

/// The library's mapping of another process's memory.
pub struct Import {
    pub mapping: Mapping,
    /// The size of its pages, if they are reserved huge ones.
    pub hugetlb_page: Option<usize>,
}

/// Holds the resources of a registration until it succeeds. A drop unpins the chunks that were registered.
struct Rollback {
    resources: Resources,
    len: usize,
}

impl Rollback {
    /// Returns the resources, with a charge that no longer claims headroom.
    fn take(&mut self) -> Resources {
        let mut resources = std::mem::take(&mut self.resources);
        resources.charge = resources.charge.split_resident(self.len);
        resources
    }
}

impl Drop for Rollback {
    fn drop(&mut self) {
        if !self.resources.pins.is_empty() {
            let mut resources = self.take();
            deferred::run_or_defer(self.len, true, move || {
                let _held_until_unpinned = &resources;
                resources.pins.unpin()
            });
        }
    }
}

/// Registers `range` with `driver`, or locks it if there is none.
///
/// # Safety
/// The range stays mapped until it is unregistered.
pub unsafe fn pin(
    registry: &Registry,
    driver: Option<&'static Driver>,
    range: &Range<usize>,
    options: Options,
    import: Option<Import>,
) -> Result<(RegionInfo, Resources)> {
    let (read_only, len) = (options.read_only, range.len());
    let (is_import, hugetlb_page) = (import.is_some(), import.as_ref().and_then(|import| import.hugetlb_page));
    let chunks = if driver.is_some() {
        Chunks::for_blocks(range.clone(), options.block_size.unwrap_or(len))?
    } else {
        refusal::check_access(range, read_only)?;
        Chunks::whole(range.clone())
    };
    let mut residency = footprint::measure(range, driver.is_some());
    if hugetlb_page.is_some() {
        residency.footprint = Footprint::default();
    }
    let (charge, mapping) = (charge(len, residency.footprint)?, import.map(|import| import.mapping));
    let mut rollback = Rollback { resources: Resources { mapping, charge, ..Resources::default() }, len };
    let Resources { pins, charge, .. } = &mut rollback.resources;

    let context = match driver {
        Some(driver) => Some(options.spec.context(driver)?),
        None => None,
    };
    // The driver of such a GPU accepts a read-only mapping without the flag, and the library would then write to it.
    if let Some(context) = context
        && context.walks_host_page_tables()?
    {
        refusal::check_access(range, read_only)?;
    }
    let prefault = plan_prefault(driver, range, &options, &residency, is_import)?;
    let progress = options.progress.clone().begin(len)?;
    let job = PinJob { prefault, chunks: &chunks, context, progress: &progress, charge };
    // SAFETY: a prefault of foreign memory writes nothing, and the caller keeps the range mapped.
    let backing = match (unsafe { job.run(pins) }, context) {
        (Ok(_), Some(_)) => Backing::Registered,
        (Ok(_), None) => match registry.lock_pages(range) {
            Ok(()) => Backing::OsLocked,
            Err(error) => leave_pageable(&error),
        },
        (Err(error), Some(context)) if error.is_from_driver() => {
            // The diagnosis would mistake the chunks that were registered for the program's own.
            if pins.unpin().is_err() {
                return Err(error);
            }
            fall_back(registry, context, range, &options, error)?
        }
        (Err(error), _) => return Err(error),
    };
    if let Err(cancelled) = progress.finish() {
        if backing == Backing::OsLocked {
            registry.unlock_pages(range);
        }
        return Err(cancelled);
    }

    let pages = match hugetlb_page {
        Some(size) => Pages::new(range, size, len),
        None => huge::scan(range).unwrap_or_default(),
    };
    let mut info = RegionInfo { read_only, pages, ..RegionInfo::new(range.clone(), backing) };
    if backing == Backing::Registered {
        info.context = context;
        info.chunks = chunks;
    } else {
        // The kernel's own counters show the page cache that `mlock` holds.
        charge.forget_page_cache();
    }
    Ok((info, rollback.take()))
}

/// Charges a registration to the budget. If it does not fit, the pools first release idle memory.
fn charge(len: usize, footprint: Footprint) -> Result<Charge> {
    pressure::charge_registration(len, || Charge::with_footprint(len, footprint))
}

/// Decides whether the range is faulted in before it is pinned. If not, the plan's range is empty.
fn plan_prefault(
    driver: Option<&'static Driver>,
    range: &Range<usize>,
    options: &Options,
    residency: &Residency,
    is_import: bool,
) -> Result<Prefault> {
    // The caller's mapping keeps its own NUMA policy, so only a first touch can place the pages that it lacks.
    let first_touch = match options.spec.node_policy(driver)? {
        Some(policy) if residency.absent > 0 => policy.first_touch()?,
        _ => None,
    };
    let worthwhile = residency.absent + residency.footprint.cached >= os::HUGE_PAGE || first_touch.is_some();
    // Faulting in the pages of a file for writing would dirty them, and the driver would then refuse the range anyway.
    let harmless = || options.read_only || inspect::obstacle(range).is_none();
    let pages = os::pages_of(range);
    Ok(Prefault {
        range: if is_import || (worthwhile && harmless()) { pages } else { pages.start..pages.start },
        memory: MemoryKind::Foreign { read_only: options.read_only },
        huge_pages: HugePagePolicy::Off,
        first_touch,
        threads: options.progress.threads(),
    })
}

/// Handles the driver's refusal of a range: leaves it pageable if that is allowed, or else fails with the cause.
fn fall_back(
    registry: &Registry,
    context: Context,
    range: &Range<usize>,
    options: &Options,
    error: Error,
) -> Result<Backing> {
    if let Some(cause) = refusal::diagnose(&error, context, range, options.read_only) {
        Err(cause.caused_by(&error))
    } else if options.spec.allow_pageable {
        Ok(leave_pageable(&error))
    } else if registry.shares_a_page_with(range, !options.read_only) {
        Err(error.advise(
            "it shares a page with a registration that differs in PINNED_READ_ONLY; match that, or align the range to \
             pages",
        ))
    } else {
        Err(error)
    }
}

fn leave_pageable(cause: &Error) -> Backing {
    region::note_pageable(cause);
    Backing::Pageable
}
