//! Pinning a range that has been claimed: all of it, or none.

use super::{Held, lock_own_pages, refusal, shares_a_page_with, unlock_own_pages};
use crate::base::deferred;
use crate::base::error::Result;
use crate::driver::Driver;
use crate::fence::Uses;
use crate::os::footprint::Footprint;
use crate::os::huge::{self, Pages};
use crate::os::numa::Site;
use crate::os::touch::{Demand, Ground, Touch};
use crate::os::{self, inspect, mapping::Mapping};
use crate::pool;
use crate::process::pools;
use crate::region::budget::Charge;
use crate::region::chunks::{Chunks, Pinning, Pins};
use crate::region::{self, Backing, MemorySpec, Progress, RegionInfo};
use std::ops::Range;

const MIXED_PAGE: &str =
    "it shares a page with a registration that differs in PINNED_READ_ONLY; match that, or align the range to pages";

#[derive(Default)]
pub struct Options {
    pub read_only: bool,
    pub spec: MemorySpec,
    pub block_size: Option<usize>,
    pub progress: Progress,
}

/// Unpins a range whose registration has failed.
struct Unfinished {
    pins: Pins,
    mapping: Option<Mapping>,
    charge: Charge,
    len: usize,
}

impl Drop for Unfinished {
    fn drop(&mut self) {
        if !self.pins.is_empty() {
            let (mut pins, kept) =
                (std::mem::take(&mut self.pins), (self.mapping.take(), self.charge.settle(self.len)));
            deferred::undo(self.len, true, move || {
                let _until_then = &kept;
                pins.unpin()
            });
        }
    }
}

/// Counts a registration against the budget, for which the pools give back idle memory if need be.
fn charge(len: usize, footprint: Footprint) -> Result<Charge> {
    let attempt = || Charge::with_footprint(len, footprint);
    if let Ok(charge) = attempt() {
        return Ok(charge);
    }
    pool::relieve(pools::all, len);
    let mut outcome = attempt();
    if outcome.is_err() {
        let mut for_other_code = pools::all();
        for_other_code.retain(|pool| pool.config().acquire_may_unpin());
        pool::unpin_idle_regions(for_other_code, len);
        // Even if there were none, another thread may have given them back meanwhile.
        outcome = attempt();
    }
    outcome.map_err(|error| pool::advise_trim(pools::all, error))
}

/// # Safety
/// The range stays mapped until it is unregistered.
pub(super) unsafe fn pin(
    driver: Option<&'static Driver>,
    range: &Range<usize>,
    Options { read_only, spec, block_size, progress }: Options,
    imported: Option<(Mapping, Option<usize>)>,
) -> Result<(RegionInfo, Held)> {
    let (is_import, (mapping, reserved_size)) = (imported.is_some(), imported.unzip());
    let (reserved_size, len) = (reserved_size.flatten(), range.len());
    let chunks = match driver {
        Some(_) => Chunks::for_blocks(range.clone(), block_size.unwrap_or(len))?,
        None => refusal::check_access(range, read_only).map(|()| Chunks::whole(range.clone()))?,
    };
    let footprint = if reserved_size.is_some() { Footprint::default() } else { Footprint::of(range, driver.is_some()) };
    let charge = charge(len, footprint)?;
    let mut work = Unfinished { pins: Pins::default(), mapping, charge, len };
    let context = driver.map(|driver| driver.primary(spec.device(driver))).transpose()?;
    // Such a GPU's driver takes a read-only mapping without the flag, and we would then write to it.
    if context.map_or(Ok(false), |context| context.walks_host_page_tables())? {
        refusal::check_access(range, read_only)?;
    }
    // A footprint leaves out reserved huge pages, which may be absent too.
    let absent = footprint.new_bytes().max(inspect::absent_bytes(range).unwrap_or(0));
    // The caller's mapping keeps its own policy, so only a first touch can place the pages that it lacks.
    let first_touch = spec.site(driver)?.filter(|_| absent > 0).map_or(Ok(None), Site::first_touch)?;
    // Bringing in the pages of a file for writing would dirty them, and the driver would then refuse it.
    let worthwhile = absent + footprint.cached >= os::HUGE_PAGE || first_touch.is_some();
    let lacks_pages = is_import || (worthwhile && (read_only || inspect::obstacle(range).is_none()));
    let pages = os::pages_of(range);
    let touched = if lacks_pages { pages } else { pages.start..pages.start };
    let (ground, progress) = (Ground::Foreign { read_only }, &progress.begin(len)?);
    let touch = Touch { range: touched, ground, demand: Demand::None, first_touch, threads: progress.threads };
    let pinning = Pinning { chunks: &chunks, touch, context, read_only, progress, charge: &mut work.charge };
    // SAFETY: the ground is foreign, and the caller keeps the range mapped.
    let outcome = match (unsafe { pinning.run(&mut work.pins) }, context) {
        (Ok(_), Some(_)) => Ok(Backing::Registered),
        (Ok(_), None) => lock_own_pages(range).map(|()| Backing::OsLocked),
        (Err(error), Some(context)) if error.cuda_code() != 0 => {
            // Our own chunks would pass for the program's.
            work.pins.unpin().map_err(|_| error.clone())?;
            work.pins = Pins::default();
            match refusal::explain(&error, context, range, read_only) {
                None if spec.allow_pageable => Err(error),
                None if shares_a_page_with(range, !read_only) => {
                    return Err(error.advise(MIXED_PAGE));
                }
                explained => return Err(explained.unwrap_or(error)),
            }
        }
        (Err(error), _) => return Err(error),
    };
    let backing = outcome.inspect_err(region::note_pageable).unwrap_or(Backing::Pageable);
    progress.finish().inspect_err(|_| {
        if backing == Backing::OsLocked {
            unlock_own_pages(range);
        }
    })?;
    let pages = reserved_size.map(|size| Pages::new(range, size, len)).or_else(|| huge::survey(range));
    let mut info =
        RegionInfo { read_only, pages: pages.unwrap_or_default(), ..RegionInfo::new(range.clone(), backing) };
    if backing == Backing::Registered {
        (info.context, info.chunks) = (context, chunks);
    } else {
        // The kernel's own counts show the page cache that `mlock` holds.
        work.charge.forget_page_cache();
    }
    let (pins, mapping) = (std::mem::take(&mut work.pins), work.mapping.take());
    Ok((info, Held { pins, uses: Uses::default(), mapping, _charge: work.charge.settle(len) }))
}
