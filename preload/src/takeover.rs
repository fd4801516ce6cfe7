//! What every takeover does first and last.

use crate::driver::{self, Code, Driver, SUCCESS};
use crate::reason::{Attempt, Reason};
use crate::settings;
use crate::summary::{self, Work};
use std::cell::Cell;
use std::time::Instant;

/// Below this size, the driver packs allocations together, and copies nearly as fast as we do.
pub const MIN_BYTES: usize = 2 << 20;

const PTHREAD_CANCEL_DISABLE: i32 = 1;

unsafe extern "C" {
    fn pthread_setcancelstate(state: i32, before: &mut i32) -> i32;
}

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
    let mut cancel_state = 0;
    // Our system calls would be cancellation points, and cancelling a thread inside the library aborts the process.
    // SAFETY: it only changes this thread's state.
    unsafe { pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut cancel_state) };
    let code = body(next);
    // SAFETY: as above.
    unsafe { pthread_setcancelstate(cancel_state, &mut 0) };
    INSIDE.set(false);
    code
}
