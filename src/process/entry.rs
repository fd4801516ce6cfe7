//! What every call, from C or from Rust, does on its way into the library and out of it.

#![forbid(unsafe_code)]

use crate::base::error::Result;
use crate::base::log;
use crate::os::fork;

/// Runs a call that uses the library's state.
#[inline]
pub fn call<R>(work: impl FnOnce() -> Result<R>) -> Result<R> {
    leave(fork::enter().and_then(|()| work()))
}

/// Runs a call that gives something back. In a forked child that is the parent's business, so it does nothing.
#[inline]
pub fn give_back(work: impl FnOnce() -> Result<()>) -> Result<()> {
    match fork::enter() {
        Ok(()) => leave(work()),
        Err(_) if fork::is_child() => Ok(()),
        Err(error) => Err(error),
    }
}

/// Runs a call that does not count as first use.
pub fn configure(work: impl FnOnce()) -> Result<()> {
    leave(fork::check().map(|()| work()))
}

#[inline]
fn leave<R>(result: Result<R>) -> Result<R> {
    log::flush();
    result
}
