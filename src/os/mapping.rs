//! Mappings that the library owns.

use super::huge;
use super::page::{HUGE_PAGE, advise, discard, page_size};
use super::system::{Rlimit, last_error};
use crate::base::error::{Kind, Result, error};
use std::ffi::{c_int, c_void};
use std::io::ErrorKind;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};

/// A mapping, which is unmapped on drop. Its memory starts out zeroed, unless it is a file's.
pub struct Mapping {
    /// `range` and the padding that aligns it. The padding is never accessed, so it costs no memory.
    whole: Range<usize>,
    range: Range<usize>,
}

const READ_WRITE: c_int = libc::PROT_READ | libc::PROT_WRITE;

impl Mapping {
    /// Maps private memory that will be used in full, on huge pages if it is large enough and the system has them.
    pub fn dense(len: usize, alignment: usize) -> Result<Self> {
        let mapping = Self::new(len, huge_alignment(len, alignment), READ_WRITE, 0)?;
        // A huge page that reached into the padding would escape the accounting.
        advise(&mapping.whole, libc::MADV_NOHUGEPAGE);
        advise(&mapping.range, libc::MADV_HUGEPAGE);
        Ok(mapping)
    }

    /// Maps the first `len` bytes of a file with `MAP_SHARED`.
    pub fn of_file(file: BorrowedFd, len: usize, alignment: usize, read_only: bool) -> Result<Self> {
        Self::new_shared(Some(file), len, alignment, if read_only { libc::PROT_READ } else { READ_WRITE })
    }

    /// Maps anonymous memory that is shared with forked children. It uses no descriptor.
    pub fn shared(len: usize, alignment: usize) -> Result<Self> {
        Self::new_shared(None, len, alignment, READ_WRITE)
    }

    fn new_shared(file: Option<BorrowedFd>, len: usize, alignment: usize, protection: c_int) -> Result<Self> {
        let (fd, anonymous) = file.map_or((-1, libc::MAP_ANONYMOUS), |file| (file.as_raw_fd(), 0));
        // A `MAP_FIXED` that fails can leave a hole in a reservation, for another thread to map. So this reserves
        // aligned addresses, unmaps them and maps them again, and retries if another thread took them in between.
        for _ in 0..64 {
            let wanted = Self::new(len, huge_alignment(len, alignment), libc::PROT_NONE, libc::MAP_NORESERVE)?.range();
            let (hint, flags) = (wanted.start as *mut c_void, libc::MAP_SHARED | libc::MAP_FIXED_NOREPLACE | anonymous);
            // SAFETY: nothing is replaced. A kernel that does not know the flag takes the address as a hint.
            let base = unsafe { libc::mmap(hint, len, protection, flags, fd, 0) };
            if base == libc::MAP_FAILED {
                match std::io::Error::last_os_error().kind() {
                    ErrorKind::AlreadyExists => continue,
                    ErrorKind::PermissionDenied => return Err(last_error("mmap").with_kind(Kind::InvalidArgument)),
                    _ => return Err(last_error("mmap")),
                }
            }
            let range = base as usize..base as usize + len;
            let mapping = Self { whole: range.clone(), range };
            if base == hint {
                advise(&wanted, libc::MADV_HUGEPAGE);
                return Ok(mapping);
            }
        }
        Err(error!(OutOfMemory, "mmap found no aligned addresses"))
    }

    /// Maps private memory of which only scattered pages will be used.
    pub fn sparse(len: usize) -> Result<Self> {
        let mapping = Self::new(len, 1, READ_WRITE, libc::MAP_NORESERVE)?;
        advise(&mapping.range, libc::MADV_NOHUGEPAGE);
        Ok(mapping)
    }

    /// Reserves addresses, which are inaccessible until [`Self::commit`].
    pub fn reserve(len: usize, alignment: usize) -> Result<Self> {
        let mapping = Self::new(len, alignment.max(HUGE_PAGE), libc::PROT_NONE, libc::MAP_NORESERVE)?;
        advise(&mapping.range, libc::MADV_HUGEPAGE);
        Ok(mapping)
    }

    fn new(len: usize, alignment: usize, protection: c_int, flags: c_int) -> Result<Self> {
        // The padding stays mapped, so aligned mappings are never adjacent. A copy that overruns one region is then
        // not mistaken for a copy into the next.
        let padded = if alignment > page_size() { len + alignment } else { len };
        let flags = flags | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let base = unsafe { libc::mmap(std::ptr::null_mut(), padded, protection, flags, -1, 0) };
        if base == libc::MAP_FAILED {
            return Err(last_error("mmap"));
        }
        let base = base as usize;
        let start = base.next_multiple_of(alignment);
        Ok(Self { whole: base..base + padded, range: start..start + len })
    }

    pub fn range(&self) -> Range<usize> {
        self.range.clone()
    }

    /// Keeps the memory out of forked children. Once it is pinned, `fork` would have to copy all of it.
    pub fn hide_from_children(&self) {
        advise(&self.range, libc::MADV_DONTFORK);
    }

    pub fn avoid_huge_pages(&self) -> Result<()> {
        // A kernel that does not know this advice has no transparent huge pages.
        let unknown = || std::io::Error::last_os_error().kind() == ErrorKind::InvalidInput;
        if advise(&self.range, libc::MADV_NOHUGEPAGE) || unknown() { Ok(()) } else { Err(last_error("madvise")) }
    }

    /// Makes part of a reservation usable.
    pub fn commit(&self, part: &Range<usize>) -> Result<()> {
        assert!(self.range.start <= part.start && part.end <= self.range.end);
        // SAFETY: the part is ours, and allowing more access breaks no user of it.
        match unsafe { libc::mprotect(part.start as *mut c_void, part.len(), READ_WRITE) } {
            0 => Ok(()),
            _ => Err(last_error("mprotect")),
        }
    }

    /// Frees the pages of part of a reservation, locked or not, and makes the part inaccessible.
    ///
    /// # Safety
    /// Nobody uses `part` until it is committed again.
    pub unsafe fn decommit(&self, part: &Range<usize>) {
        assert!(self.range.start <= part.start && part.end <= self.range.end);
        // A `MAP_FIXED` would do both at once, but where that fails it can leave a hole for another thread to map.
        // SAFETY: the part is ours and unused.
        unsafe { discard(part) };
        // SAFETY: the part is ours and unused. If this fails, it only stays accessible.
        unsafe { libc::mprotect(part.start as *mut c_void, part.len(), libc::PROT_NONE) };
    }

    /// Keeps the memory for the life of the process, and returns its address.
    pub fn leak(self) -> usize {
        std::mem::ManuallyDrop::new(self).range.start
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and its users keep it alive, so there are none.
        if unsafe { libc::munmap(self.whole.start as *mut c_void, self.whole.len()) } != 0 {
            // SAFETY: as above.
            unsafe { discard(&self.whole) };
        }
    }
}

/// Returns `RLIMIT_AS`, which `ulimit -v` sets.
pub fn address_limit() -> usize {
    Rlimit::AddressSpace.soft().unwrap_or(usize::MAX)
}

/// Raises `alignment` to that of a huge page, if a mapping of `len` can hold one.
fn huge_alignment(len: usize, alignment: usize) -> usize {
    if len >= huge::transparent_size() { alignment.max(huge::transparent_size()) } else { alignment }
}
