//! The one way across the boundary: no panic escapes, pointers and struct sizes are checked, and errors are kept.

use super::{PINNED_OK, pinned_status_t, status};
use crate::base::error::{Error, Result, ensure, error};
use crate::os::fork;
use crate::pool::{self, Pool, Released, Unfinished};
use crate::process::entry;
use std::cell::Cell;
use std::ffi::{c_char, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};

const MESSAGE_BYTES: usize = 1024;
/// A `struct_size` above this was never set.
const LARGEST_STRUCT: usize = 1 << 16;

thread_local! {
    // Neither has a destructor, so both work in `atexit` handlers and while a thread ends.
    static MESSAGE: Cell<[u8; MESSAGE_BYTES]> = const { Cell::new([0; MESSAGE_BYTES]) };
    static CUDA_CODE: Cell<i32> = const { Cell::new(0) };
}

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
    let text = panic.downcast_ref::<String>().map(String::as_str).or_else(|| panic.downcast_ref::<&str>().copied());
    error!(Internal, "pinned has a bug ({}); please report it", text.unwrap_or("a panic"))
}

#[cold]
fn report(error: Error) -> pinned_status_t {
    let (text, mut message) = (error.to_string(), [0; MESSAGE_BYTES]);
    let len = (0..MESSAGE_BYTES).rev().find(|&len| text.is_char_boundary(len)).unwrap_or(0);
    message[..len].copy_from_slice(&text.as_bytes()[..len]);
    MESSAGE.set(message);
    CUDA_CODE.set(error.cuda_code());
    status::of(error.kind())
}

pub fn last_message() -> *const c_char {
    MESSAGE.with(|message| message.as_ptr().cast_const().cast())
}

pub fn last_cuda_code() -> i32 {
    CUDA_CODE.get()
}

/// Runs a call that makes a pointer. `*out` is NULL unless it succeeds.
///
/// # Safety
/// `out` is NULL or writable.
#[inline(never)]
pub unsafe fn produce<T>(out: *mut *mut T, work: impl FnOnce() -> Result<usize>) -> pinned_status_t {
    let mut made = 0;
    let status = call(|| {
        ensure!(!out.is_null(), InvalidArgument, "out is NULL; pass the address of a pointer to fill");
        work().map(|address| made = address)
    });
    // SAFETY: passed on to the caller.
    unsafe { store(out, made as *mut T) };
    status
}

/// Tries the warm path of an acquire, which needs no guard. Gives whether it filled `*out`.
///
/// # Safety
/// `out` is NULL or writable.
#[inline(always)]
pub unsafe fn produce_cached(pool: Option<&Pool>, size: usize, out: *mut *mut c_void) -> bool {
    let Some(pool) = pool.filter(|_| !out.is_null() && !fork::is_child()) else { return false };
    // SAFETY: passed on to the caller.
    pool.acquire_cached(size).map(|address| unsafe { out.write(address as *mut c_void) }).is_some()
}

/// Releases a block. Only what the warm path leaves undone needs the guard.
#[inline(always)]
pub fn release(ptr: *mut c_void, pool: Option<&Pool>) -> pinned_status_t {
    #[inline(never)]
    fn finish(rest: Unfinished, address: usize, pool: Option<&Pool>) -> pinned_status_t {
        if address == 0 { PINNED_OK } else { give_back(|| rest.finish(address, pool)) }
    }
    if fork::is_child() {
        return PINNED_OK;
    }
    match pool::release_cached(ptr as usize, pool) {
        Ok(()) => PINNED_OK,
        Err(rest) => finish(rest, ptr as usize, pool),
    }
}

/// Runs a trim, and tells how much went even if some did not.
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

/// Runs a call that fills an array as far as it has room, and tells how long the whole list is.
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
        make().map(|made| items = made)
    });
    // SAFETY: passed on to the caller.
    unsafe {
        items.iter().take(capacity).enumerate().for_each(|(place, &item)| array.add(place).write(item));
        store(count, items.len());
    }
    status
}

/// # Safety
/// `out` is NULL or writable.
#[inline]
pub unsafe fn store<T>(out: *mut T, value: T) {
    if !out.is_null() {
        // SAFETY: passed on to the caller.
        unsafe { out.write(value) };
    }
}

/// A struct that starts with its size.
///
/// # Safety
/// It is `repr(C)`, has no padding, starts with a `usize`, and any bytes make a valid one.
pub unsafe trait Extensible: Copy {
    const NAME: &'static str;
    /// Its size in the first release, which never changes.
    const FIRST_SIZE: usize;
}

/// # Safety
/// `pointer` is to a struct's `struct_size`.
unsafe fn declared_size<T: Extensible>(pointer: *const T) -> Result<usize> {
    // SAFETY: passed on to the caller.
    let (size, name) = (unsafe { pointer.cast::<usize>().read() }, T::NAME);
    ensure!(
        (T::FIRST_SIZE..=LARGEST_STRUCT).contains(&size),
        InvalidArgument,
        "struct_size is {size}, but a {name} has {} bytes; initialise it with PINNED_INIT({name})",
        size_of::<T>()
    );
    Ok(size)
}

/// Reads an input struct of any release. NULL, and fields that the caller does not know, read as zero.
///
/// # Safety
/// `input` is NULL, or readable for as many bytes as it declares.
pub unsafe fn read<T: Extensible>(input: *const T) -> Result<T> {
    // SAFETY: any bytes make a valid `T`.
    let mut value: T = unsafe { std::mem::zeroed() };
    if !input.is_null() {
        // SAFETY: passed on to the caller.
        let bytes = unsafe { std::slice::from_raw_parts(input.cast::<u8>(), declared_size(input)?) };
        let (known, unknown) = bytes.split_at(bytes.len().min(size_of::<T>()));
        ensure!(
            unknown.iter().all(|&byte| byte == 0),
            InvalidArgument,
            "the {} sets a field beyond the {} bytes that pinned {} knows; link a newer release",
            T::NAME,
            known.len(),
            env!("CARGO_PKG_VERSION")
        );
        // SAFETY: `known` is no longer than a `T`, and any bytes make a valid one.
        unsafe { known.as_ptr().copy_to_nonoverlapping((&raw mut value).cast(), known.len()) };
    }
    Ok(value)
}

/// Fills as much of an output struct as both sides know, and says how much in its `struct_size`.
///
/// # Safety
/// `out` is NULL, or writable for as many bytes as it declares.
pub unsafe fn write<T: Extensible>(out: *mut T, make: impl FnOnce() -> Result<T>) -> Result<()> {
    ensure!(!out.is_null(), InvalidArgument, "out is NULL; pass the address of a {} to fill", T::NAME);
    // SAFETY: passed on to the caller.
    let (size, value) = (unsafe { declared_size(out) }?.min(size_of::<T>()), make()?);
    // SAFETY: both structs have `size` bytes, and start with a `usize`.
    unsafe {
        (&raw const value).cast::<c_void>().copy_to_nonoverlapping(out.cast(), size);
        out.cast::<usize>().write(size);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ffi::PINNED_ERR_INTERNAL;
    use std::ffi::CStr;

    fn message() -> String {
        // SAFETY: the message always ends in a zero.
        unsafe { CStr::from_ptr(last_message()) }.to_str().unwrap().into()
    }

    #[test]
    fn a_panic_becomes_a_status() {
        assert_eq!(call(|| panic!("planted")), PINNED_ERR_INTERNAL);
        assert!(message().contains("planted"));
    }

    #[test]
    fn a_long_message_is_cut_between_characters() {
        call(|| Err(error!(Internal, "{}", "é".repeat(MESSAGE_BYTES))));
        assert_eq!(message(), "é".repeat(MESSAGE_BYTES / 2 - 1));
    }
}
