//! Work on large ranges, shared among threads that all end before the call returns.

use super::page::HUGE_PAGE;
use super::spawn::Thread;
use crate::base::options;
use crate::base::units::MIB;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;

/// Filling or faulting in fewer bytes than this does not pay for starting a thread.
const BYTES_PER_THREAD: usize = 4 * MIB;
/// More threads than this only queue for the memory bus.
const MAX_THREADS: usize = 32;

/// Returns the number of CPUs that the affinity mask and the cgroup's quota allow this thread.
pub fn cpus() -> usize {
    thread::available_parallelism().map_or(1, usize::from)
}

/// Returns the number of threads that are worth using to fill or fault in `bytes`. It is at least 1.
pub(super) fn threads_for(bytes: usize) -> usize {
    match (bytes / BYTES_PER_THREAD).min(MAX_THREADS).min(options::threads().unwrap_or(usize::MAX)) {
        0 | 1 => 1,
        wanted => wanted.min(cpus()),
    }
}

/// Runs `lead` on this thread and `help` on up to `count` new ones. Threads may fail to start, so `lead` must be able
/// to do all the work.
pub fn with_helpers<R>(count: usize, help: impl Fn() + Sync, lead: impl FnOnce() -> R) -> R {
    if count == 0 {
        return lead();
    }
    // SAFETY: the threads are joined below, or by their drop if `lead` panics.
    let start = |_| unsafe { Thread::spawn(c"pinned-touch", &help) }.ok();
    let mut helpers: Vec<_> = (0..count).map_while(start).collect();
    let result = lead();
    if let Some(panic) = helpers.iter_mut().find_map(Thread::join) {
        std::panic::resume_unwind(panic);
    }
    result
}

/// Sets every byte of `range`.
///
/// # Safety
/// `range` is writable, and nobody else uses it.
pub unsafe fn fill(range: Range<usize>, value: u8) {
    // SAFETY: the parts are disjoint, and in the caller's range.
    let set = |part: Range<usize>| unsafe { (part.start as *mut u8).write_bytes(value, part.len()) };
    let (helpers, next) = (threads_for(range.len()) - 1, AtomicUsize::new(range.start));
    if helpers == 0 {
        return set(range);
    }
    let run = || {
        loop {
            let start = next.fetch_add(HUGE_PAGE, Relaxed);
            if start >= range.end {
                break;
            }
            set(start..range.end.min(start + HUGE_PAGE));
        }
    };
    with_helpers(helpers, run, run);
}
