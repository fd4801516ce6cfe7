//! Writing to a file through a mapping. `pwrite` takes the file's lock, so it uses one thread's speed at most.

use super::file::File;
use super::page::{HUGE_PAGE, advise};
use super::system::kernel_version;
use crate::base::units::round_down;
use std::ffi::c_void;
use std::ops::Range;

/// From this version on, ext4 faults a mapping in by huge pages. With small ones, the faults cost more than the lock.
const EXT4_LARGE_FOLIOS: (u32, u32) = (6, 16);

/// A shared, writable mapping of part of a file.
pub struct FileWindow {
    base: usize,
    offsets: Range<usize>,
}

impl FileWindow {
    /// Allocates and maps most of `range`, if writing through a mapping is possible and faster there.
    ///
    /// It leaves out what holds data, which a fault would read from the disk. It leaves out the end too, so that a
    /// new file does not have its full length until the writes have got there.
    pub fn new(file: &File, range: Range<usize>) -> Option<Self> {
        let offsets = range.start.max(file.data_end).next_multiple_of(HUGE_PAGE)..round_down(range.end - 1, HUGE_PAGE);
        if offsets.is_empty()
            || !file.is_mappable
            || kernel_version() < EXT4_LARGE_FOLIOS
            || !is_ext4_with_room(file, offsets.len())
        {
            return None;
        }
        let (start, len) = (offsets.start as libc::off_t, offsets.len());
        let protection = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: a new mapping replaces nothing.
        let base = unsafe { libc::mmap(std::ptr::null_mut(), len, protection, libc::MAP_SHARED, file.fd, start) };
        if base == libc::MAP_FAILED {
            return None;
        }
        let window = Self { base: base as usize, offsets };
        for advice in [libc::MADV_HUGEPAGE, libc::MADV_DONTFORK] {
            advise(&(window.base..window.base + len), advice);
        }
        // A fault that has to allocate blocks is four times as slow.
        // SAFETY: it takes no pointer.
        (unsafe { libc::fallocate(file.fd, 0, start, len as libc::off_t) } == 0).then_some(window)
    }

    /// Returns the address of `range` of the file, if all of it is mapped.
    pub fn address_of(&self, range: Range<usize>) -> Option<usize> {
        let is_inside = self.offsets.start <= range.start && range.end <= self.offsets.end;
        is_inside.then(|| self.base + (range.start - self.offsets.start))
    }
}

impl Drop for FileWindow {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours.
        unsafe { libc::munmap(self.base as *mut c_void, self.offsets.len()) };
    }
}

/// Copies into a window, and returns how many bytes that took. The kernel does the copy, so that a file that is cut
/// short meanwhile, or a failing disk, ends it early instead of raising SIGBUS.
///
/// # Safety
/// `to` lies in a live window for `len` bytes.
pub unsafe fn write(to: usize, from: usize, len: usize) -> usize {
    let vector = |address: usize| libc::iovec { iov_base: address as *mut c_void, iov_len: len };
    // SAFETY: the caller vouches for the destination, and the kernel checks the source.
    let copied = unsafe { libc::process_vm_readv(libc::getpid(), &vector(to), 1, &vector(from), 1, 0) };
    usize::try_from(copied).unwrap_or(0)
}

/// Allocates the new blocks of `range` in one step where that speeds `pwrite` up. The file's length stays the same.
pub fn preallocate(file: &File, range: Range<usize>) {
    let new = range.start.max(file.data_end)..range.end;
    if !new.is_empty() && is_ext4_with_room(file, new.len()) {
        // SAFETY: it takes no pointer. After a failure, the writes allocate the blocks or report the cause.
        unsafe { libc::fallocate(file.fd, libc::FALLOC_FL_KEEP_SIZE, new.start as _, new.len() as _) };
    }
}

/// A `fallocate` that runs out of room keeps what it got. So a disk that is too full is left to `pwrite`, which says where.
fn is_ext4_with_room(file: &File, len: usize) -> bool {
    // SAFETY: zeroes make a valid struct.
    let mut status: libc::statfs = unsafe { std::mem::zeroed() };
    // SAFETY: the pointer is to a live struct.
    let is_ext4 = unsafe { libc::fstatfs(file.fd, &mut status) } == 0 && status.f_type == libc::EXT4_SUPER_MAGIC;
    is_ext4 && status.f_bavail.saturating_mul(status.f_bsize as u64) > (len + 2 * HUGE_PAGE) as u64
}
