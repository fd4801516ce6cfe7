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
    /// [`Work::Allocation`] or [`Work::Registration`].
    kind: Work,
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

/// Runs `pin`, which returns the start of the memory that it has pinned, and lists that.
fn add(driver: &Driver, kind: Work, len: usize, flags: u32, pin: impl FnOnce() -> Attempt<usize>) -> Attempt<usize> {
    let context = context::current(driver)?.id;
    driver.check_may_pin().map_err(|_| Reason::Refused)?;
    let start = pin()?;
    pins().insert(start, Pin { kind, len, flags, context });
    Ok(start)
}

/// # Safety
/// As for `cuMemHostAlloc`.
pub unsafe fn allocate(out: *mut usize, size: usize, flags: u32, next: impl FnOnce() -> Code) -> Code {
    let attempt = |driver: &Driver| {
        require(flags & !(PORTABLE | DEVICE_MAP) == 0, Reason::Flags)?;
        // SAFETY: it is NULL or writable.
        let out = unsafe { out.as_mut() }.ok_or(Reason::Arguments)?;
        *out = add(driver, Work::Allocation, size, flags, || library::get()?.allocate(size))?;
        Ok(())
    };
    summary::note_pin(Work::Allocation, takeover::run(Work::Allocation, size, attempt, next))
}

/// # Safety
/// As for `cuMemHostRegister`.
pub unsafe fn register(start: usize, size: usize, flags: u32, next: impl FnOnce() -> Code) -> Code {
    let attempt = |driver: &Driver| {
        require(flags & !(PORTABLE | DEVICE_MAP | READ_ONLY) == 0, Reason::Flags)?;
        require(find(start, size).is_none(), Reason::Arguments)?;
        // SAFETY: the program keeps the range mapped.
        let pin = || unsafe { library::get()?.register(start, size, flags & READ_ONLY != 0) }.map(|()| start);
        add(driver, Work::Registration, size, flags, pin).map(drop)
    };
    let code = match takeover::run(Work::Registration, size, attempt, next) {
        ALREADY_REGISTERED if is_active() && find(start, size).is_some_and(|(_, pin)| pin.kind == Work::Allocation) => {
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
    if (start, pin.kind) != (address, kind) || pins().remove(&start).is_none() {
        return INVALID_VALUE;
    }
    // SAFETY: passed on to the caller.
    let unpinned = unsafe { unpin(start, pin) };
    if unpinned.is_err() {
        pins().insert(start, pin);
    }
    // The kernels that this has waited for may have faulted.
    driver.check_may_pin().and(unpinned.map_err(|_| UNKNOWN)).err().unwrap_or(SUCCESS)
}

/// # Safety
/// The pin has been taken off the list, and the program has finished with its memory.
unsafe fn unpin(start: usize, pin: Pin) -> Attempt {
    let library = library::get()?;
    // SAFETY: passed on to the caller.
    if pin.kind == Work::Allocation { unsafe { library.free(start) } } else { library.unregister(start) }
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

/// Follows a call that may have ended a context, and has returned `code`.
pub fn after_context_ends(code: Code) -> Code {
    if is_active()
        && let Ok(driver) = driver::get()
    {
        release_ended(driver);
    }
    code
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
        let _ = unsafe { unpin(start, pin) };
    }
}

fn is_active() -> bool {
    settings::if_active().is_some()
}
