//! Locking pages in memory without a GPU.

use super::{last_error, mapping::Mapping, page_size};
use crate::base::error::Result;
use crate::base::units::Bytes;
use std::ffi::c_void;
use std::ops::Range;

/// `RLIMIT_MEMLOCK`, which does not bind a process with `CAP_IPC_LOCK`.
pub fn limit() -> usize {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the pointer is to a live `rlimit`.
    unsafe { libc::getrlimit(libc::RLIMIT_MEMLOCK, &mut limit) };
    limit.rlim_cur as usize
}

/// Whether this process really cannot lock more than [`limit`]. It touches no memory to find out.
pub fn limit_binds() -> bool {
    let beyond = limit().checked_add(page_size()).and_then(|len| Mapping::sparse(len).ok());
    // SAFETY: locking changes no contents, and ends with the mapping.
    let refused = |pages: Range<usize>| unsafe {
        libc::syscall(libc::SYS_mlock2, pages.start, pages.len(), libc::MLOCK_ONFAULT) != 0
    };
    beyond.is_some_and(|mapping| refused(mapping.range()))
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
