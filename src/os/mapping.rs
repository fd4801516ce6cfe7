//! Anonymous memory.

use super::{HUGE_PAGE, last_error, page_size};
use crate::error::Result;
use std::ffi::{c_int, c_void};
use std::ops::Range;

/// Private, zeroed addresses, unmapped on drop.
pub struct Mapping {
    /// All that was mapped. The padding that aligns `range` is never touched, so it costs no memory.
    whole: Range<usize>,
    range: Range<usize>,
}

const READ_WRITE: c_int = libc::PROT_READ | libc::PROT_WRITE;

impl Mapping {
    /// Memory to be used in full, on huge pages if it is large enough and the system has them.
    pub fn dense(len: usize, alignment: usize) -> Result<Self> {
        let alignment = if len >= HUGE_PAGE { alignment.max(HUGE_PAGE) } else { alignment };
        let mapping = Self::new(len, alignment, READ_WRITE, 0)?;
        // A huge page that reached into the padding would be memory that nobody counts.
        advise(&mapping.whole, libc::MADV_NOHUGEPAGE);
        advise(&mapping.range, libc::MADV_HUGEPAGE);
        Ok(mapping)
    }

    /// Memory of which only scattered pages will be touched.
    pub fn sparse(len: usize) -> Result<Self> {
        Self::new(len, 1, READ_WRITE, libc::MAP_NORESERVE).inspect(|new| advise(&new.range, libc::MADV_NOHUGEPAGE))
    }

    /// Addresses with no memory, for [`Self::commit`].
    pub fn reserve(len: usize, alignment: usize) -> Result<Self> {
        Self::new(len, alignment.max(HUGE_PAGE), libc::PROT_NONE, libc::MAP_NORESERVE)
            .inspect(|new| advise(&new.range, libc::MADV_HUGEPAGE))
    }

    fn new(len: usize, alignment: usize, protection: c_int, flags: c_int) -> Result<Self> {
        let padded = len + alignment.saturating_sub(page_size());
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

    /// Makes part of a reservation usable.
    pub fn commit(&self, part: &Range<usize>) -> Result<()> {
        assert!(self.range.start <= part.start && part.end <= self.range.end);
        // SAFETY: the part is ours, and allowing more access breaks no user of it.
        match unsafe { libc::mprotect(part.start as *mut c_void, part.len(), READ_WRITE) } {
            0 => Ok(()),
            _ => Err(last_error("mprotect")),
        }
    }

    /// Gives the pages of part of a reservation back, locked or not.
    ///
    /// # Safety
    /// Nobody uses `part` until it is committed again.
    pub unsafe fn decommit(&self, part: &Range<usize>) {
        assert!(self.range.start <= part.start && part.end <= self.range.end);
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE | libc::MAP_FIXED;
        // SAFETY: the part is ours and unused.
        if unsafe { libc::mmap(part.start as *mut c_void, part.len(), libc::PROT_NONE, flags, -1, 0) }
            == libc::MAP_FAILED
        {
            discard(part);
        }
        advise(part, libc::MADV_HUGEPAGE);
    }

    /// Keeps the memory for the life of the process, and gives its address.
    pub fn leak(self) -> usize {
        std::mem::ManuallyDrop::new(self).range.start
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and its users hold it alive.
        if unsafe { libc::munmap(self.whole.start as *mut c_void, self.whole.len()) } != 0 {
            discard(&self.whole);
        }
    }
}

/// Frees the pages of an unused range. At `vm.max_map_count` this works where changing the mapping does not.
fn discard(range: &Range<usize>) {
    super::lock::unlock(range);
    advise(range, libc::MADV_DONTNEED);
}

/// Gives advice about a mapping of ours. All of it only saves time or memory, so a refusal is no error.
fn advise(range: &Range<usize>, advice: c_int) {
    // SAFETY: the range is ours, and the one advice that discards contents is given to unused ranges.
    unsafe { libc::madvise(range.start as *mut c_void, range.len(), advice) };
}
