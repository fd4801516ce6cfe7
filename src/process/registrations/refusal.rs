//! Explains why a range cannot be registered or unregistered. The driver returns the same code for most causes.

use crate::base::error::{Error, Result, ensure, error};
use crate::driver::{Context, Failure};
use crate::os::inspect::{self, Obstacle};
use crate::region::{Backing, RegionInfo};
use std::ops::Range;

/// Fails if `range` overlaps anything. `registered` and `regions` are what the library has within it.
pub fn check_overlap(range: &Range<usize>, registered: &[RegionInfo], regions: &[RegionInfo]) -> Result<()> {
    let Some(first) = registered.iter().chain(regions).next() else { return Ok(()) };
    ensure!(
        regions.iter().all(|region| region.backing != Backing::Pageable),
        InvalidArgument,
        "it is pageable memory of a pool; ask for a pinned block instead"
    );
    let shared = |info: &RegionInfo| info.range.end.min(range.end) - info.range.start.max(range.start);
    let covered: usize = registered.iter().chain(regions).map(shared).sum();
    let Range { start, end } = first.range;
    Err(match (covered >= range.len(), regions.is_empty()) {
        (true, true) => error!(AlreadyPinned, "{start:#x}..{end:#x} is registered already; unregister it first"),
        (true, false) => error!(AlreadyPinned, "it is memory of this library, pinned already; use it as it is"),
        (false, _) => {
            error!(Overlap, "{covered} of its bytes are pinned already, by {start:#x}..{end:#x}; leave them out")
        }
    })
}

/// Fails if the protection of `range` does not allow the access that was asked for.
pub fn check_access(range: &Range<usize>, read_only: bool) -> Result<()> {
    match inspect::obstacle(range) {
        Some(Obstacle::Inaccessible) => {
            Err(error!(InvalidArgument, "part of the range cannot be read; it is not host memory, or is PROT_NONE"))
        }
        Some(Obstacle::ReadOnly) if !read_only => {
            Err(error!(InvalidArgument, "the mapping is read-only; pass PINNED_READ_ONLY"))
        }
        _ => Ok(()),
    }
}

/// Returns the reason why the driver refused to register `range`, if the reason lies in the range itself.
pub fn diagnose(refusal: &Error, context: Context, range: &Range<usize>, read_only: bool) -> Option<Error> {
    let locate = |address| context.locate(address).ok().flatten();
    // Find how far from its start the driver already knows the range.
    let mut reached = range.start;
    while reached < range.end {
        let Some(known) = locate(reached) else { break };
        if known.device.is_some() {
            return Some(error!(InvalidArgument, "it is GPU memory; register host memory"));
        }
        reached = known.range.end;
    }
    if reached >= range.end {
        return Some(error!(AlreadyPinned, "the program has pinned it already; use it as it is"));
    }
    if Failure::AlreadyRegistered.caused(refusal)
        || reached > range.start
        || locate(range.end - 1).is_some_and(|known| known.device.is_none())
    {
        return Some(error!(Overlap, "the program has pinned part of it already; leave that part out"));
    }
    if let Err(error) = check_access(range, read_only) {
        return Some(error);
    }
    match inspect::obstacle(range) {
        Some(Obstacle::SharedFile(path)) if !read_only => Some(error!(
            InvalidArgument,
            "it is a shared mapping of {path}, which the GPU may not write; pass PINNED_READ_ONLY"
        )),
        _ => None,
    }
}

/// Returns the error for unregistering `address`. `around` is the start of the registration that contains it, if any.
pub fn not_a_start(address: usize, around: Option<usize>) -> Error {
    match around {
        Some(start) => error!(
            InnerPointer,
            "{address:#x} is {} bytes into the range registered at {start:#x}; unregister it by its start",
            address - start
        ),
        None => error!(UnknownPointer, "{address:#x} is not registered through this library; blocks go to pinned_free"),
    }
}
