//! Locking pages in memory without a GPU.

use super::last_error;
use crate::error::Result;
use crate::units::Bytes;
use std::ffi::c_void;
use std::ops::Range;

/// `RLIMIT_MEMLOCK`, which does not bind a process with `CAP_IPC_LOCK`.
pub fn limit() -> usize {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the pointer is to a live `rlimit`.
    unsafe { libc::getrlimit(libc::RLIMIT_MEMLOCK, &mut limit) };
    limit.rlim_cur as usize
}

pub fn lock(pages: &Range<usize>) -> Result<()> {
    // SAFETY: locking changes no contents, and the kernel checks the range.
    if unsafe { libc::mlock(pages.start as *const c_void, pages.len()) } == 0 {
        return Ok(());
    }
    Err(last_error("mlock").advise(format_args!("RLIMIT_MEMLOCK is {}, and `ulimit -l` raises it", Bytes(limit()))))
}

/// Unlocks pages. It fails only where they are unmapped, and so unlocked already.
pub fn unlock(pages: &Range<usize>) {
    // SAFETY: as in `lock`.
    unsafe { libc::munlock(pages.start as *const c_void, pages.len()) };
}
