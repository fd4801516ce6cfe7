//! What every takeover does first and last.

use crate::driver::{self, Code, Driver, SUCCESS};
use crate::reason::{Attempt, Reason};
use crate::settings;
use crate::summary::{self, Work};
use std::cell::Cell;
use std::time::Instant;

/// Below this size, the driver packs allocations together, and copies nearly as fast as we do.
pub const MIN_BYTES: usize = 2 << 20;

thread_local! {
    /// Whether this thread is inside one of our wrappers. Another preloaded library can lead a call through two.
    static INSIDE: Cell<bool> = const { Cell::new(false) };
}

/// Makes a call of `bytes` by `attempt`, or else by `next`, and counts it.
#[inline]
pub fn run(work: Work, bytes: usize, attempt: impl FnOnce(&Driver) -> Attempt, next: impl FnOnce() -> Code) -> Code {
    if bytes < MIN_BYTES && !settings::get().summary {
        return next();
    }
    enclose(next, |next| {
        let start = Instant::now();
        let outcome = match bytes {
            _ if !settings::get().takes_over => Err(Reason::Off),
            ..MIN_BYTES => Err(Reason::Small),
            _ => driver::get().and_then(attempt),
        };
        summary::count(work, bytes, outcome.map(|()| start.elapsed()));
        if outcome.is_ok() { SUCCESS } else { next() }
    })
}

/// Runs `body`, which gets `next`. Inside another wrapper and in a forked child, it only calls `next`.
pub fn enclose<Next: FnOnce() -> Code>(next: Next, body: impl FnOnce(Next) -> Code) -> Code {
    if !settings::get().is_of_this_process() || INSIDE.replace(true) {
        return next();
    }
    let code = body(next);
    INSIDE.set(false);
    code
}
