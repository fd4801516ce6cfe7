//! What the library asks of Linux.

pub mod barrier;
pub mod fork;
pub mod headroom;
pub mod inspect;
pub mod library;
pub mod lock;
pub mod mapping;
pub mod parallel;
pub mod thread;

use crate::error::{Error, Kind};
use crate::units::MIB;

/// The size that transparent huge pages have with 4 KiB base pages. Large mappings are aligned to it.
pub const HUGE_PAGE: usize = 2 * MIB;

pub fn page_size() -> usize {
    // SAFETY: `sysconf` has no preconditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// The whole pages that `range` touches.
pub fn pages_of(range: &std::ops::Range<usize>) -> std::ops::Range<usize> {
    crate::units::round_down(range.start, page_size())..range.end.next_multiple_of(page_size())
}

/// The error of the system call that just failed. Our calls fail only for want of some resource.
fn last_error(call: &str) -> Error {
    let cause = std::io::Error::last_os_error();
    Error::new(Kind::OutOfMemory, format!("{call} failed: {cause}"))
}
