//! The guard around every C function. It catches panics, checks output pointers, and turns an error into a status.

use super::status::{PINNED_OK, pinned_status_t, report};
use crate::base::error::{Error, Result, ensure, error};
use crate::os::fork;
use crate::pool::{Pool, Released};
use crate::process::entry;
use crate::process::release::{self, Unfinished};
use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind};

/// [`entry::call`] for C.
#[inline(never)]
pub fn call(work: impl FnOnce() -> Result<()>) -> pinned_status_t {
    to_status(|| entry::call(work))
}

/// [`entry::give_back`] for C.
#[inline]
pub fn give_back(work: impl FnOnce() -> Result<()>) -> pinned_status_t {
    to_status(|| entry::give_back(work))
}

/// [`entry::configure`] for C.
pub fn configure(work: impl FnOnce()) -> pinned_status_t {
    to_status(|| entry::configure(work))
}

#[inline]
fn to_status(work: impl FnOnce() -> Result<()>) -> pinned_status_t {
    match catch_unwind(AssertUnwindSafe(work)) {
        Ok(Ok(())) => PINNED_OK,
        Ok(Err(error)) => report(error),
        Err(panic) => report(from_panic(panic)),
    }
}

#[cold]
fn from_panic(panic: Box<dyn std::any::Any + Send>) -> Error {
    let text = match panic.downcast_ref::<String>() {
        Some(text) => text,
        None => panic.downcast_ref::<&str>().copied().unwrap_or("a panic"),
    };
    error!(Internal, "pinned has a bug ({text}); please report it")
}

/// Runs a call that returns a pointer. `*out` is NULL unless it succeeds.
///
/// # Safety
/// `out` is NULL or writable.
#[inline(never)]
pub unsafe fn produce<T>(out: *mut *mut T, work: impl FnOnce() -> Result<usize>) -> pinned_status_t {
    let mut made = 0;
    let status = call(|| {
        ensure!(!out.is_null(), InvalidArgument, "out is NULL; pass the address of a pointer to fill");
        made = work()?;
        Ok(())
    });
    // SAFETY: passed on to the caller.
    unsafe { store(out, made as *mut T) };
    status
}

/// Tries the warm path of an acquire, which needs no guard. Returns whether it filled `*out`.
///
/// # Safety
/// `out` is NULL or writable.
#[inline(always)]
pub unsafe fn produce_cached(pool: Option<&Pool>, size: usize, out: *mut *mut c_void) -> bool {
    let Some(pool) = pool.filter(|_| !out.is_null() && !fork::is_child()) else { return false };
    // SAFETY: passed on to the caller.
    pool.acquire_cached(size).map(|address| unsafe { out.write(address as *mut c_void) }).is_some()
}

/// Releases a block. The guard is entered only if the warm path cannot finish.
#[inline(always)]
pub fn release(ptr: *mut c_void, pool: Option<&Pool>) -> pinned_status_t {
    #[inline(never)]
    fn finish(rest: Unfinished, address: usize, pool: Option<&Pool>) -> pinned_status_t {
        if address == 0 { PINNED_OK } else { give_back(|| rest.finish(address, pool)) }
    }
    if fork::is_child() {
        return PINNED_OK;
    }
    match release::release_cached(ptr as usize, pool) {
        Ok(()) => PINNED_OK,
        Err(rest) => finish(rest, ptr as usize, pool),
    }
}

/// Runs a trim, and stores the number of bytes freed even if it partly failed.
///
/// # Safety
/// `out` is NULL or writable.
pub unsafe fn trim(out: *mut usize, work: impl FnOnce() -> Result<Released>) -> pinned_status_t {
    let mut bytes = 0;
    let status = call(|| {
        let released = work()?;
        bytes = released.bytes;
        released.error.map_or(Ok(()), Err)
    });
    // SAFETY: passed on to the caller.
    unsafe { store(out, bytes) };
    status
}

/// Runs a call that returns a list. Copies up to `capacity` items to `array`, and stores the full length in `count`.
///
/// # Safety
/// `array` is NULL or writable for `capacity` items, and `count` is NULL or writable.
pub unsafe fn list<T: Copy>(
    array: *mut T,
    capacity: usize,
    count: *mut usize,
    make: impl FnOnce() -> Result<Vec<T>>,
) -> pinned_status_t {
    let mut items = Vec::new();
    let status = call(|| {
        ensure!(!count.is_null(), InvalidArgument, "count is NULL; pass the address of a size_t to fill");
        ensure!(
            !array.is_null() || capacity == 0,
            InvalidArgument,
            "the array is NULL; to count only, pass a capacity of 0"
        );
        items = make()?;
        Ok(())
    });
    for (index, &item) in items.iter().take(capacity).enumerate() {
        // SAFETY: the array has room for `capacity` items. If it is NULL, either that or the list's length is 0.
        unsafe { array.add(index).write(item) };
    }
    // SAFETY: passed on to the caller.
    unsafe { store(count, items.len()) };
    status
}

/// Checks an input array, which the header calls `name`.
pub fn check_array<T>(name: &str, array: *const T, count: usize) -> Result<()> {
    ensure!(!array.is_null() || count == 0, InvalidArgument, "{name} is NULL, but count is {count}");
    ensure!(count <= u32::MAX as usize, InvalidArgument, "count is {count}; check how it was computed");
    Ok(())
}

/// Writes `value` to `out`, unless that is NULL.
///
/// # Safety
/// `out` is NULL or writable.
#[inline]
pub unsafe fn store<T>(out: *mut T, value: T) {
    if !out.is_null() {
        // SAFETY: passed on to the caller.
        unsafe { out.write(value) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ffi::status::{PINNED_ERR_INTERNAL, pinned_last_error};
    use std::ffi::CStr;

    fn message() -> String {
        // SAFETY: the message always ends in a zero.
        unsafe { CStr::from_ptr(pinned_last_error()) }.to_str().unwrap().into()
    }

    #[test]
    fn a_panic_becomes_a_status() {
        assert_eq!(call(|| panic!("planted")), PINNED_ERR_INTERNAL);
        assert!(message().contains("planted"));
    }

    #[test]
    fn a_long_message_is_cut_between_characters() {
        call(|| Err(error!(Internal, "{}", "é".repeat(1024))));
        assert_eq!(message(), "é".repeat(511));
    }
}
