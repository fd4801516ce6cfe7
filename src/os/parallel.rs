//! Work on large ranges, shared among threads that all end before the call does.

use super::HUGE_PAGE;
use crate::base::units::MIB;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;

/// Less work than this does not pay for starting a thread.
const BYTES_PER_THREAD: usize = 16 * MIB;
/// The same for bringing pages in, which is several times slower than writing to them.
const NEW_BYTES_PER_THREAD: usize = 4 * MIB;
/// More threads than this only queue for the memory bus.
const MAX_THREADS: usize = 32;

/// The CPUs that the affinity mask and the cgroup's quota leave this thread.
pub fn cpus() -> usize {
    thread::available_parallelism().map_or(1, usize::from)
}

/// How many threads are worth using to bring in the pages of so many bytes.
pub fn threads_for(bytes: usize) -> usize {
    threads_up_to(bytes / NEW_BYTES_PER_THREAD)
}

fn threads_up_to(wanted: usize) -> usize {
    match wanted.min(MAX_THREADS) {
        0 | 1 => 1,
        wanted => wanted.min(cpus()),
    }
}

/// Runs `lead` here, and `help` on up to `count` new threads. One that cannot start leaves its share to the others.
pub fn with_helpers<R>(count: usize, help: impl Fn() + Sync, lead: impl FnOnce() -> R) -> R {
    if count == 0 {
        return lead();
    }
    thread::scope(|scope| {
        let start = |_| thread::Builder::new().name("pinned-touch".into()).spawn_scoped(scope, &help).ok();
        let helpers: Vec<_> = (0..count).map_while(start).collect();
        let result = lead();
        // The scope alone would wait for their work, but not for the threads to end.
        for helper in helpers {
            helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        }
        result
    })
}

/// Sets every byte of `range`.
///
/// # Safety
/// `range` is writable, and nobody else uses it.
pub unsafe fn fill(range: Range<usize>, value: u8) {
    // SAFETY: the parts are disjoint, and in the caller's range.
    let set = |part: Range<usize>| unsafe { (part.start as *mut u8).write_bytes(value, part.len()) };
    let (helpers, next) = (threads_up_to(range.len() / BYTES_PER_THREAD) - 1, AtomicUsize::new(range.start));
    if helpers == 0 {
        return set(range);
    }
    let run = || {
        let starts = std::iter::repeat_with(|| next.fetch_add(HUGE_PAGE, Relaxed));
        starts.take_while(|&start| start < range.end).for_each(|start| set(start..range.end.min(start + HUGE_PAGE)));
    };
    with_helpers(helpers, run, run);
}
