//! Locking pages in memory with `mlock`, which needs no GPU.

use super::mapping::Mapping;
use super::page::page_size;
use super::system::{Rlimit, last_error};
use crate::base::error::Result;
use crate::base::units::Bytes;
use std::ffi::c_void;
use std::ops::Range;

/// Returns `RLIMIT_MEMLOCK`. A process with `CAP_IPC_LOCK` may exceed it.
pub fn limit() -> usize {
    Rlimit::LockedMemory.soft().unwrap_or(0)
}

/// Returns whether the kernel enforces [`limit`] for this process. It finds out by trying, and faults in no memory.
pub fn limit_binds() -> bool {
    let Some(len) = limit().checked_add(page_size()) else { return false };
    let Ok(mapping) = Mapping::sparse(len) else { return false };
    // SAFETY: locking changes no contents, and ends with the mapping.
    unsafe { libc::syscall(libc::SYS_mlock2, mapping.range().start, len, libc::MLOCK_ONFAULT) != 0 }
}

pub fn lock(pages: &Range<usize>) -> Result<()> {
    // SAFETY: locking changes no contents, and the kernel checks the range.
    if unsafe { libc::mlock(pages.start as *const c_void, pages.len()) } == 0 {
        return Ok(());
    }
    Err(last_error("mlock").advise(format_args!("RLIMIT_MEMLOCK is {}, and `ulimit -l` raises it", Bytes(limit()))))
}

/// Unlocks pages. A failure is ignored: it means that they are unmapped, and so no longer locked.
pub fn unlock(pages: &Range<usize>) {
    // SAFETY: as in `lock`.
    unsafe { libc::munlock(pages.start as *const c_void, pages.len()) };
}
