//! Page sizes, and advice to the kernel about pages.

use crate::base::units::{MIB, round_down};
use std::ffi::{c_int, c_void};
use std::ops::Range;

/// The size that transparent huge pages have with 4 KiB base pages. Large mappings are aligned to it.
pub const HUGE_PAGE: usize = 2 * MIB;

pub fn page_size() -> usize {
    // SAFETY: `sysconf` has no preconditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// Returns `range`, rounded outwards to whole pages.
pub fn pages_of(range: &Range<usize>) -> Range<usize> {
    round_down(range.start, page_size())..range.end.next_multiple_of(page_size())
}

/// Calls `madvise` with advice that changes no contents, and returns whether it succeeded. Most advice only saves time
/// or memory, so most callers ignore a failure.
pub(super) fn advise(range: &Range<usize>, advice: c_int) -> bool {
    // SAFETY: the kernel checks the range, and the contents stay as they are.
    unsafe { libc::madvise(range.start as *mut c_void, range.len(), advice) == 0 }
}

/// Unlocks and frees the pages of `range`, which stays mapped. At `vm.max_map_count` this works where changing the
/// mapping does not.
///
/// # Safety
/// Nobody needs the contents of the range.
pub(super) unsafe fn discard(range: &Range<usize>) {
    // SAFETY: the kernel checks the range, and the caller gives up its contents.
    unsafe {
        libc::munlock(range.start as *const c_void, range.len());
        libc::madvise(range.start as *mut c_void, range.len(), libc::MADV_DONTNEED);
    }
}
