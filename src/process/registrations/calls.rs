//! Register, import and unregister.

use super::global::{REGISTRY, timed};
use super::pin::{self, Import, Options};
use super::records::Resources;
use super::registry::Existing;
use crate::base::bookkeeping;
use crate::base::error::{Kind, Result, ensure};
use crate::base::units::Bytes;
use crate::fence::{self, State, Uses};
use crate::os::{inspect, mapping::Mapping, shared::Sealed};
use crate::pool;
use crate::process::pressure;
use crate::region::{Backing, RegionInfo, chunks};
use std::ops::Range;
use std::os::fd::RawFd;

/// Pins `size` bytes from `start`: all of them, or none.
///
/// # Safety
/// The range stays mapped until it is unregistered.
pub unsafe fn register(start: usize, size: usize, options: Options) -> Result<()> {
    if size == 0 {
        return Ok(());
    }
    let attempt = || {
        ensure!(start != 0, InvalidArgument, "ptr is NULL");
        pool::check_size(size).map_err(|error| error.with_kind(Kind::InvalidArgument))?;
        ensure!(start < isize::MAX as usize - size, InvalidArgument, "the range runs past the end of memory");
        // SAFETY: the caller keeps the range mapped.
        unsafe { add(&(start..start + size), options, None) }
    };
    attempt().map_err(|error| error.during(format_args!("cannot register {} at {start:#x}", Bytes(size))))
}

/// Maps and registers all of a file that another process shares. Returns its addresses.
///
/// # Safety
/// `fd` is not closed during the call.
pub unsafe fn import(fd: RawFd, options: Options) -> Result<Range<usize>> {
    let attempt = || -> Result<_> {
        // SAFETY: the caller keeps `fd` open.
        let file = unsafe { Sealed::new(fd) }?;
        pool::check_size(file.len)?;
        let mapping = Mapping::of_file(file.fd, file.len, file.reserved_size.unwrap_or(1), options.read_only)?;
        if !options.spec.inherit {
            mapping.hide_from_children();
        }
        let range = mapping.range();
        // SAFETY: the registration owns the mapping.
        unsafe { add(&range, options, Some(Import { mapping, hugetlb_page: file.reserved_size })) }?;
        Ok(range)
    };
    attempt().map_err(|error| error.during(format_args!("cannot import descriptor {fd}")))
}

/// # Safety
/// The range stays mapped until it is unregistered.
unsafe fn add(range: &Range<usize>, options: Options, import: Option<Import>) -> Result<()> {
    chunks::check_block_size(options.block_size, range.len())?;
    ensure!(
        inspect::is_mapped(range),
        InvalidArgument,
        "part of the range is not mapped; check the pointer and the size"
    );
    options.spec.check()?;
    bookkeeping::check()?;
    let driver = options.spec.driver()?;
    remove_stale(range)?;
    REGISTRY.claim_new(range)?;
    // SAFETY: the caller keeps the range mapped.
    match timed(|| unsafe { pin::pin(&REGISTRY, driver, range, options, import) }) {
        Ok((info, resources)) => {
            REGISTRY.commit(info, resources);
            Ok(())
        }
        Err(error) => {
            REGISTRY.remove(range.start);
            Err(error)
        }
    }
}

/// Removes the registrations in `range` that a device reset has unpinned, so that it can be registered again.
fn remove_stale(range: &Range<usize>) -> Result<()> {
    for Existing { mut info, is_import } in REGISTRY.overlapping(range)? {
        let Some(old_context) = info.context else { continue };
        if !info.refresh() {
            continue;
        }
        // Removing an import would unmap it.
        ensure!(
            !is_import,
            InvalidArgument,
            "it is an import from before a device reset; unregister it, and import it again"
        );
        // Another thread may have registered the range again meanwhile.
        let is_still_stale = |now: &RegionInfo| now.context.is_some_and(|context| context.is_same(&old_context));
        // If this fails the registration stays, and the caller's claim is refused with its address.
        let _ = remove_if(info.range.start, is_still_stale);
    }
    Ok(())
}

/// Waits for the GPU's uses of the registration at `start`, and unpins it. After a failure it stays registered.
pub fn unregister(start: usize) -> Result<()> {
    if start == 0 {
        return Ok(());
    }
    let backing = remove_if(start, |_| true)?;
    // Unregistering has waited for the GPU, so the pools may wait too.
    pressure::give_back_surplus(backing == Backing::Registered);
    Ok(())
}

/// Returns the backing that the registration had.
fn remove_if(start: usize, wanted: impl FnOnce(&RegionInfo) -> bool) -> Result<Backing> {
    let (mut info, mut resources) = REGISTRY.claim_existing(start, wanted)?;
    if let Err(error) = timed(|| unpin(&info, &mut resources)) {
        let size = Bytes(info.range.len());
        if resources.pins.is_partly_unpinned() {
            info.backing = Backing::Pageable;
        }
        REGISTRY.commit(info, resources);
        let error = error.during(format_args!("{size} at {start:#x} stays registered"));
        return Err(error.advise("keep it mapped, and try again"));
    }
    REGISTRY.remove(start);
    // This unmaps an import. It comes last, since the system may reuse the addresses at once.
    drop(resources);
    Ok(info.backing)
}

fn unpin(info: &RegionInfo, resources: &mut Resources) -> Result<()> {
    wait_until_unused(resources.uses.clone())?;
    if info.backing == Backing::OsLocked {
        REGISTRY.unlock_pages(&info.range);
    }
    resources.pins.unpin()
}

/// Waits until the GPU has finished with a range. Fails, instead of waiting for ever, if a live graph or layout uses
/// it.
fn wait_until_unused(mut uses: Uses) -> Result<()> {
    ensure!(!uses.has_open_hold(), Timeout, "a layout uses it; destroy the layout first");
    uses.poll();
    if uses.state() != State::Done {
        fence::drain()?;
        uses.keep_graphs();
    }
    uses.wait_without_deadline()
}
