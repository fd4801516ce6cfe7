//! Writes to large ranges on several threads, all of which end before the call does.

use super::{HUGE_PAGE, page_size};
use crate::units::MIB;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;

/// Less work than this does not pay for starting a thread.
const BYTES_PER_THREAD: usize = 16 * MIB;
/// More threads than this only queue for the memory bus.
const MAX_THREADS: usize = 32;

/// Makes the kernel supply the pages of `range`. Writing scales with threads, and `MADV_POPULATE_WRITE` does not.
///
/// # Safety
/// `range` is whole writable pages that hold nothing yet and that nobody else uses.
pub unsafe fn touch(range: Range<usize>) {
    let page = page_size();
    in_steps(range, |step| {
        for address in step.step_by(page) {
            // SAFETY: the address is in the caller's range.
            unsafe { (address as *mut u8).write_volatile(0) };
        }
    });
}

/// Sets every byte of `range`.
///
/// # Safety
/// `range` is writable, and nobody else uses it.
pub unsafe fn fill(range: Range<usize>, value: u8) {
    // SAFETY: the steps are disjoint parts of the caller's range.
    in_steps(range, |step| unsafe { (step.start as *mut u8).write_bytes(value, step.len()) });
}

fn in_steps(range: Range<usize>, work: impl Fn(Range<usize>) + Sync) {
    let wanted = (range.len() / BYTES_PER_THREAD).min(MAX_THREADS);
    if wanted < 2 {
        return work(range);
    }
    let next = AtomicUsize::new(range.start);
    let run = || {
        let starts = std::iter::repeat_with(|| next.fetch_add(HUGE_PAGE, Relaxed));
        starts.take_while(|&start| start < range.end).for_each(|start| work(start..range.end.min(start + HUGE_PAGE)));
    };
    // This count respects the affinity mask and the cgroup's CPU quota.
    let threads = wanted.min(thread::available_parallelism().map_or(1, usize::from));
    thread::scope(|scope| {
        // A thread that cannot start leaves its share to the others.
        let start = |_| thread::Builder::new().name("pinned-touch".into()).spawn_scoped(scope, run).ok();
        let helpers: Vec<_> = (1..threads).map_while(start).collect();
        run();
        // The scope alone would wait for their work, but not for the threads to end.
        for helper in helpers {
            helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        }
    });
}
