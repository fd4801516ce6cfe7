//! Host allocation, registration and their ends.
//!
//! Each allocation is one registration of exactly its size, from its call until its free. The driver therefore reports
//! its range, refuses a copy past its end, and waits in its free, all by itself. What is left to us is where it treats
//! registered and allocated memory differently.

use crate::context;
use crate::driver::{self, Code, ContextId, Driver, INVALID_VALUE, SUCCESS, UNKNOWN};
use crate::library;
use crate::reason::{Attempt, Reason, require};
use crate::settings;
use crate::spares::{self, Pages};
use crate::summary::{self, Work};
use crate::takeover;
use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

// Allocation and registration have the same values for these.
const PORTABLE: u32 = 1;
const DEVICE_MAP: u32 = 2;
const READ_ONLY: u32 = 8;

const ALREADY_REGISTERED: Code = 712;

/// Memory that we have pinned for the program.
#[derive(Clone, Copy)]
struct Pin {
    /// `None` for a registration of the program's own memory.
    pages: Option<Pages>,
    len: usize,
    /// The program's flags. The library's own always include `PORTABLE`.
    flags: u32,
    context: ContextId,
}

/// By start address.
static PINS: Mutex<BTreeMap<usize, Pin>> = Mutex::new(BTreeMap::new());

fn pins() -> MutexGuard<'static, BTreeMap<usize, Pin>> {
    PINS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Returns the last pin that overlaps `len` bytes from `address`, and its start.
fn find(address: usize, len: usize) -> Option<(usize, Pin)> {
    let (start, pin) = pins().range(..address.saturating_add(len)).next_back().map(|(&start, &pin)| (start, pin))?;
    if start + pin.len <= address {
        return None;
    }
    // A context can end through a call that we do not wrap.
    let driver = driver::get().ok()?;
    if driver.has_ended(pin.context) {
        release_ended(driver);
        return None;
    }
    Some((start, pin))
}

/// Returns the current context, if this thread may pin memory in it now.
fn context_to_pin_in(driver: &Driver) -> Attempt<ContextId> {
    let context = context::current(driver)?.id;
    driver.check_may_pin().map(|()| context).map_err(|_| Reason::Refused)
}

/// # Safety
/// As for `cuMemHostAlloc`.
pub unsafe fn allocate(out: *mut usize, size: usize, flags: u32, next: impl FnOnce() -> Code) -> Code {
    let attempt = |driver: &Driver| {
        require(flags & !(PORTABLE | DEVICE_MAP) == 0, Reason::Flags)?;
        // SAFETY: it is NULL or writable.
        let out = unsafe { out.as_mut() }.ok_or(Reason::Arguments)?;
        let context = context_to_pin_in(driver)?;
        let pages = pin_pages(driver, size, context)?;
        pins().insert(pages.start, Pin { pages: Some(pages), len: size, flags, context });
        *out = pages.start;
        Ok(())
    };
    summary::note_pin(Work::Allocation, takeover::run(Work::Allocation, size, attempt, next))
}

/// Returns pages whose first `size` bytes are zero, and registered.
fn pin_pages(driver: &Driver, size: usize, context: ContextId) -> Attempt<Pages> {
    let library = library::get()?;
    let Some(pages) = spares::take(size, context) else {
        return Ok(Pages::new(library.allocate(size)?, size, context));
    };
    // SAFETY: nobody else has the spare, and it stays mapped until the library unregisters it.
    let pinned = unsafe { library.zero(pages.start, size).and_then(|()| driver.register(pages.start, size)) };
    pinned.map(|()| pages).inspect_err(|_| free_spares([pages]))
}

/// # Safety
/// As for `cuMemHostRegister`.
pub unsafe fn register(start: usize, size: usize, flags: u32, next: impl FnOnce() -> Code) -> Code {
    let attempt = |driver: &Driver| {
        require(flags & !(PORTABLE | DEVICE_MAP | READ_ONLY) == 0, Reason::Flags)?;
        require(find(start, size).is_none(), Reason::Arguments)?;
        let context = context_to_pin_in(driver)?;
        // SAFETY: the program keeps the range mapped.
        unsafe { library::get()?.register(start, size, flags & READ_ONLY != 0) }?;
        pins().insert(start, Pin { pages: None, len: size, flags, context });
        Ok(())
    };
    let code = match takeover::run(Work::Registration, size, attempt, next) {
        ALREADY_REGISTERED if is_active() && find(start, size).is_some_and(|(_, pin)| pin.pages.is_some()) => {
            INVALID_VALUE
        }
        code => code,
    };
    summary::note_pin(Work::Registration, code)
}

/// # Safety
/// As for `cuMemFreeHost`.
pub unsafe fn free(block: usize, next: impl FnOnce() -> Code) -> Code {
    // SAFETY: passed on to the caller.
    let code = takeover::enclose(next, |next| unsafe { release(Work::Allocation, block, next) });
    if block == 0 { code } else { summary::note_unpin(Work::Allocation, code) }
}

/// # Safety
/// As for `cuMemHostUnregister`.
pub unsafe fn unregister(start: usize, next: impl FnOnce() -> Code) -> Code {
    // SAFETY: passed on to the caller.
    let code = takeover::enclose(next, |next| unsafe { release(Work::Registration, start, next) });
    summary::note_unpin(Work::Registration, code)
}

/// Frees or unregisters `address`, as `kind` says.
///
/// # Safety
/// The program has finished with the memory.
unsafe fn release(kind: Work, address: usize, next: impl FnOnce() -> Code) -> Code {
    let (Some((start, pin)), Ok(driver)) = (find(address, 1), driver::get()) else { return next() };
    if let Err(code) = driver.check_may_pin() {
        return code;
    }
    // Of two racing calls, one gets the pin.
    if start != address || pin.pages.is_some() != (kind == Work::Allocation) || pins().remove(&start).is_none() {
        return INVALID_VALUE;
    }
    let unpinned = match pin.pages.filter(Pages::may_be_kept) {
        Some(pages) => driver.unregister(start).map(|()| free_spares(spares::keep(pages))),
        // SAFETY: passed on to the caller.
        None => unsafe { give_back(start, pin) }.map_err(|_| UNKNOWN),
    };
    if unpinned.is_err() {
        pins().insert(start, pin);
    }
    // The kernels that this has waited for may have faulted.
    driver.check_may_pin().and(unpinned).err().unwrap_or(SUCCESS)
}

/// # Safety
/// The pin has been taken off the list, and the program has finished with its memory.
unsafe fn give_back(start: usize, pin: Pin) -> Attempt {
    let library = library::get()?;
    // SAFETY: passed on to the caller.
    if pin.pages.is_some() { unsafe { library.free(start) } } else { library.unregister(start) }
}

fn free_spares(taken: impl IntoIterator<Item = Pages>) {
    for pages in taken {
        // SAFETY: the block is ours alone.
        let _ = library::get().and_then(|library| unsafe { library.free(pages.start) });
    }
}

/// Corrects the answer of a `cuMemHostGetFlags` that has returned `code`.
///
/// # Safety
/// The arguments are those of that call.
pub unsafe fn correct_flags(code: Code, out: *mut u32, address: usize) -> Code {
    if code == SUCCESS
        && is_active()
        && let Some((_, pin)) = find(address, 1)
    {
        // SAFETY: the driver has just written it.
        unsafe { *out = *out & !PORTABLE | pin.flags & PORTABLE };
    }
    code
}

/// Makes a call that may end a context.
pub fn end_context(next: impl FnOnce() -> Code) -> Code {
    if !is_active() {
        return next();
    }
    takeover::enclose(next, |next| {
        let code = next();
        let _ = driver::get().map(release_ended);
        code
    })
}

/// Gives back all that belongs to contexts that have ended, as the driver does with its own.
fn release_ended(driver: &Driver) {
    let ended = context::remove_ended(driver);
    if ended.is_empty() {
        return;
    }
    let mut released = Vec::new();
    pins().retain(|&start, &mut pin| {
        let has_ended = ended.contains(&pin.context);
        released.extend(has_ended.then_some((start, pin)));
        !has_ended
    });
    for (start, pin) in released {
        // SAFETY: CUDA frees a context's allocations with it.
        let _ = unsafe { give_back(start, pin) };
    }
    free_spares(spares::take_all_of(&ended));
}

fn is_active() -> bool {
    settings::if_active().is_some()
}
