//! Queries about addresses that may not be valid. None of them accesses the memory.

use super::maps;
use super::page::{page_size, pages_of};
use super::parsers::Vma;
use std::ffi::c_void;
use std::ops::Range;

/// Returns the bytes of `range`'s pages that are not resident, or `None` if some are not mapped at all.
pub fn absent_bytes(range: &Range<usize>) -> Option<usize> {
    let (pages, page) = (pages_of(range), page_size());
    let (mut present, mut absent) = ([0u8; 4096], 0);
    for start in pages.clone().step_by(present.len() * page) {
        let count = present.len().min((pages.end - start) / page);
        // SAFETY: the kernel checks the range, and writes one byte for each of `count` pages.
        if unsafe { libc::mincore(start as *mut c_void, count * page, present.as_mut_ptr()) } == 0 {
            absent += present[..count].iter().filter(|&&state| state & 1 == 0).count() * page;
        } else if std::io::Error::last_os_error().raw_os_error() == Some(libc::ENOMEM) {
            return None;
        }
    }
    Some(absent)
}

/// Returns whether every page of `range` is mapped, with any protection. Returns true if the kernel refuses to tell.
pub fn is_mapped(range: &Range<usize>) -> bool {
    let pages = pages_of(range);
    // SAFETY: with this flag the kernel only checks the range.
    let synced = unsafe { libc::msync(pages.start as *mut c_void, pages.len(), libc::MS_ASYNC) } == 0;
    synced || std::io::Error::last_os_error().raw_os_error() != Some(libc::ENOMEM)
}

/// What keeps a mapped range from being pinned for writing, the most restrictive first.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Obstacle {
    Inaccessible,
    ReadOnly,
    /// A shared mapping of the file with this path.
    SharedFile(String),
}

/// Returns the most restrictive obstacle in `range`, or `None` if there is none or the mappings cannot be read.
pub fn obstacle(range: &Range<usize>) -> Option<Obstacle> {
    worst_obstacle(&maps::overlapping(range)?)
}

/// Returns whether all of `range` is mapped, and none of it is known to be unreadable.
pub fn is_readable(range: &Range<usize>) -> bool {
    is_mapped(range) && obstacle(range) != Some(Obstacle::Inaccessible)
}

/// Returns whether reading `address` is known to fault. It tries that in the kernel, which needs no list of mappings.
pub fn would_fault(address: usize) -> bool {
    let mut byte = 0u8;
    // SAFETY: the destination is ours.
    let refused = unsafe { refuses_copy(&raw mut byte as usize, address) };
    // The kernel also refuses a device's memory as a source, which the CPU can read.
    refused && !is_readable(&(address..address + 1))
}

/// Returns whether writing `address` is known to fault. It has the kernel copy the byte onto itself.
///
/// # Safety
/// Nobody else is using the byte.
pub unsafe fn would_fault_on_write(address: usize) -> bool {
    // SAFETY: passed on to the caller.
    let refused = unsafe { refuses_copy(address, address) };
    refused && obstacle(&(address..address + 1)).is_some_and(|obstacle| obstacle <= Obstacle::ReadOnly)
}

/// # Safety
/// Nobody else is using the byte at `to`.
unsafe fn refuses_copy(to: usize, from: usize) -> bool {
    let byte_at = |address: usize| libc::iovec { iov_base: address as *mut c_void, iov_len: 1 };
    // SAFETY: the kernel checks both addresses, and the caller vouches for the destination.
    let copied = unsafe { libc::process_vm_readv(libc::getpid(), &byte_at(to), 1, &byte_at(from), 1, 0) };
    copied < 0 && std::io::Error::last_os_error().raw_os_error() == Some(libc::EFAULT)
}

fn worst_obstacle(vmas: &[Vma]) -> Option<Obstacle> {
    vmas.iter().filter_map(obstacle_of).min()
}

fn obstacle_of(vma: &Vma) -> Option<Obstacle> {
    let path = vma.path.as_ref().map(|path| path.to_string_lossy());
    let in_memory = |path: &str| ["/memfd:", "/dev/", "/SYSV"].iter().any(|prefix| path.starts_with(prefix));
    match path {
        _ if !vma.readable => Some(Obstacle::Inaccessible),
        _ if !vma.writable => Some(Obstacle::ReadOnly),
        Some(path) if vma.shared && !in_memory(&path) => Some(Obstacle::SharedFile(path.into())),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn obstacle_in(maps: &str, range: &Range<usize>) -> Option<Obstacle> {
        worst_obstacle(&crate::os::parsers::maps(maps.as_bytes(), range).unwrap())
    }

    #[test]
    fn the_obstacle_is_found_anywhere_in_the_range() {
        let maps = "1000-2000 rw-p 0 00:00 0\n2000-3000 r--p 0 08:01 7 /a\n3000-4000 rw-s 0 08:01 8   /b c\n\
                    4000-5000 rw-s 0 00:01 9 /memfd:x (deleted)\n5000-6000 ---p 0 00:00 0";
        assert_eq!(obstacle_in(maps, &(0x1000..0x2000)), None);
        assert_eq!(obstacle_in(maps, &(0x1000..0x2001)), Some(Obstacle::ReadOnly));
        assert_eq!(obstacle_in(maps, &(0x3000..0x3001)), Some(Obstacle::SharedFile("/b c".into())));
        assert_eq!(obstacle_in(maps, &(0x4000..0x5000)), None);
        assert_eq!(obstacle_in(maps, &(0x4000..0x6000)), Some(Obstacle::Inaccessible));
    }

    #[test]
    fn a_read_only_page_does_not_hide_an_inaccessible_one_behind_it() {
        let maps = "1000-2000 r--p 0 00:00 0\n2000-3000 ---p 0 00:00 0";
        assert_eq!(obstacle_in(maps, &(0x1000..0x3000)), Some(Obstacle::Inaccessible));
    }
}
