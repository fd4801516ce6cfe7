//! Keeps the library's long-lived threads out of the driver while the process exits and tears it down.
//!
//! It takes no lock, because `exit` may be called by a thread that holds one.

use super::fork;
use std::sync::Once;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

/// Work that is stuck, or that itself called `exit` from a callback, delays the exit by this much.
const LONGEST_DELAY: Duration = Duration::from_secs(2);

static EXITING: AtomicBool = AtomicBool::new(false);
static DELAYS: AtomicUsize = AtomicUsize::new(0);

/// `exit` waits until this is dropped.
#[must_use]
pub struct Delay(());

impl Delay {
    /// Returns `None` if the process is exiting.
    pub fn begin() -> Option<Self> {
        DELAYS.fetch_add(1, SeqCst);
        let delay = Self(());
        (!EXITING.load(SeqCst)).then_some(delay)
    }
}

impl Drop for Delay {
    fn drop(&mut self) {
        DELAYS.fetch_sub(1, SeqCst);
    }
}

/// An `atexit` handler that waits for every [`Delay`]. It runs before the handlers that were installed earlier.
pub struct Handler(Once);

impl Handler {
    pub const fn new() -> Self {
        Self(Once::new())
    }

    /// Only the first call has an effect.
    pub fn install(&self) {
        // SAFETY: the function is safe to call at any time, and the library is never unloaded before it has run.
        self.0.call_once(|| _ = unsafe { libc::atexit(wait_for_delays) });
    }
}

extern "C" fn wait_for_delays() {
    EXITING.store(true, SeqCst);
    let start = Instant::now();
    while DELAYS.load(SeqCst) > 0 && !fork::is_child() && start.elapsed() < LONGEST_DELAY {
        std::thread::sleep(Duration::from_micros(100));
    }
}
