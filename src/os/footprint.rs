//! How much memory it takes to pin a range that the caller mapped.

use super::page::{page_size, pages_of};
use super::parsers::Vma;
use super::{inspect, maps, shared};
use std::ffi::{CString, OsStr};
use std::fs::File;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

/// The ordinary memory that pinning a range adds or ties down. Reserved huge pages are not counted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Footprint {
    /// Bytes that the kernel has to allocate or copy for this process alone.
    pub private: usize,
    /// Bytes of files and shared memory that are not resident. Other processes may be faulting in the same pages.
    pub shared: usize,
    /// Bytes of files. Their page cache cannot be reclaimed while it is pinned.
    pub file: usize,
    /// The part of `file` that is known to be resident.
    pub cached: usize,
}

impl Footprint {
    /// Returns the bytes that are not resident yet.
    pub fn new_bytes(&self) -> usize {
        self.private + self.shared
    }

    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

/// The result of [`measure`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Residency {
    pub footprint: Footprint,
    /// All the bytes that pinning has to fault in: the footprint's new bytes, and absent reserved huge pages.
    pub absent: usize,
}

/// What backs the pages of a mapping.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Store {
    Anonymous,
    SharedMemory,
    PageCache,
    ReservedHugePages,
}

/// Measures what pinning `range` would take, in one pass over its pages.
///
/// Pinning `by_driver` breaks copy-on-write in every private mapping. `mlock` does so only in a writable one.
pub fn measure(range: &Range<usize>, by_driver: bool) -> Residency {
    let (pagemap, mut pages) = (Pagemap::open(), pages_of(range));
    // Most ranges are ordinary memory that is in use, for which the mappings need not be looked up.
    if let Some(pagemap) = &pagemap {
        pages.start = pagemap.first_not_owned(&pages);
    }
    if pages.is_empty() {
        return Residency::default();
    }
    let (mut footprint, mut absent_huge) = (Footprint::default(), 0);
    let Some(vmas) = maps::overlapping(&pages) else {
        footprint.private = absent(&pages);
        return Residency { footprint, absent: footprint.private };
    };
    for vma in vmas {
        let part = vma.range.start.max(pages.start)..vma.range.end.min(pages.end);
        let store = store_of(&vma);
        if store == Store::ReservedHugePages {
            absent_huge += absent(&part);
        } else if !vma.shared && (by_driver || vma.writable) {
            footprint.private += match &pagemap {
                Some(pagemap) => pagemap.bytes_not_owned(&part),
                None if store == Store::Anonymous => absent(&part),
                None => part.len(),
            };
        } else {
            let absent = absent_from_file(&vma, &part);
            footprint.shared += absent;
            if store == Store::PageCache {
                footprint.file += part.len();
                footprint.cached += part.len() - absent;
            }
        }
    }
    Residency { footprint, absent: footprint.new_bytes() + absent_huge }
}

fn absent(pages: &Range<usize>) -> usize {
    inspect::absent_bytes(pages).unwrap_or(pages.len())
}

/// Like [`absent`], but assumes the worst where `mincore` cannot be trusted: it reports every page of a file as
/// resident unless the process owns the file or may write to it.
fn absent_from_file(vma: &Vma, part: &Range<usize>) -> usize {
    let absent = absent(part);
    let untrusted = match &vma.path {
        Some(path) => !((vma.shared && vma.writable) || is_internal(path) || is_owned_or_writable(path)),
        None => false,
    };
    if absent == 0 && untrusted { part.len() } else { absent }
}

fn is_owned_or_writable(path: &Path) -> bool {
    let (Ok(status), Ok(name)) = (path.metadata(), CString::new(path.as_os_str().as_bytes())) else { return false };
    // SAFETY: it has no preconditions.
    let is_owner = status.uid() == unsafe { libc::geteuid() };
    // SAFETY: the name is a C string.
    is_owner || unsafe { libc::faccessat(libc::AT_FDCWD, name.as_ptr(), libc::W_OK, libc::AT_EACCESS) } == 0
}

/// Returns whether the kernel invented the path, for memory that is in no mounted file system.
fn is_internal(path: &Path) -> bool {
    let prefixes = ["/memfd:", "/SYSV", "/dev/zero", "/anon_hugepage"];
    prefixes.iter().any(|prefix| path.as_os_str().as_bytes().starts_with(prefix.as_bytes()))
}

fn store_of(vma: &Vma) -> Store {
    if vma.page_size.is_some_and(|size| size > page_size()) {
        return Store::ReservedHugePages;
    }
    let Some(path) = &vma.path else { return if vma.shared { Store::SharedMemory } else { Store::Anonymous } };
    if path == Path::new("/dev/zero") {
        return Store::Anonymous;
    }
    if is_internal(path) {
        // The kernel has one hidden file system for shared memory, and others for reserved huge pages.
        let is_huge = vma.page_size.is_none() && shared_memory_device().is_some_and(|ordinary| ordinary != vma.device);
        return if is_huge { Store::ReservedHugePages } else { Store::SharedMemory };
    }
    match file_system_of(path) {
        Some(kind) if kind == libc::HUGETLBFS_MAGIC as u32 => Store::ReservedHugePages,
        Some(kind) if kind == libc::TMPFS_MAGIC as u32 => Store::SharedMemory,
        _ => Store::PageCache,
    }
}

fn shared_memory_device() -> Option<u64> {
    Some(shared::create(0, false).ok()?.metadata().ok()?.dev())
}

/// Returns the magic number of the file system that holds `path`, or its folder if the file was deleted.
fn file_system_of(path: &Path) -> Option<u32> {
    let deleted = path.file_name().map(OsStr::as_bytes)?.ends_with(b" (deleted)");
    let name = CString::new(if deleted { path.parent()? } else { path }.as_os_str().as_bytes()).ok()?;
    // SAFETY: zeroes make a valid struct.
    let mut status: libc::statfs = unsafe { std::mem::zeroed() };
    // SAFETY: the name is a C string, and the other pointer is to a live struct.
    let known = unsafe { libc::statfs(name.as_ptr(), &mut status) } == 0;
    known.then_some(status.f_type as u32)
}

/// `/proc/self/pagemap`, which shows the pages that the process owns: those that are resident, anonymous and mapped
/// nowhere else. Pinning a private mapping allocates all its other pages, which include the zero page and pages that
/// are shared with a forked child.
struct Pagemap(File);

impl Pagemap {
    /// The number of pages that one read covers.
    const BATCH: usize = 4096;

    fn open() -> Option<Self> {
        File::open("/proc/self/pagemap").ok().map(Self)
    }

    /// Returns the address of the first page that is not owned, or else the end of `pages`.
    fn first_not_owned(&self, pages: &Range<usize>) -> usize {
        let owned = self.ownership(pages).take_while(|&owned| owned).count();
        pages.start + owned * page_size()
    }

    fn bytes_not_owned(&self, pages: &Range<usize>) -> usize {
        self.ownership(pages).filter(|&owned| !owned).count() * page_size()
    }

    /// Yields whether each page is owned.
    fn ownership(&self, pages: &Range<usize>) -> impl Iterator<Item = bool> {
        const PRESENT: u64 = 1 << 63;
        const FILE_OR_SHARED: u64 = 1 << 61;
        const EXCLUSIVE: u64 = 1 << 56;
        let (first, end) = (pages.start / page_size(), pages.end / page_size());
        let read = move |start: usize| {
            let mut entries = vec![0u64; Self::BATCH.min(end - start)];
            // What cannot be read stays zero, which counts as absent.
            _ = self.0.read_exact_at(bytemuck::cast_slice_mut(&mut entries), (start * size_of::<u64>()) as u64);
            entries
        };
        let entries = (first..end).step_by(Self::BATCH).flat_map(read);
        entries.map(|entry| entry & (PRESENT | FILE_OR_SHARED | EXCLUSIVE) == PRESENT | EXCLUSIVE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::os::mapping::Mapping;
    use std::os::fd::AsFd;

    fn footprint(range: &Range<usize>) -> Footprint {
        let Residency { footprint, absent } = measure(range, true);
        assert_eq!(absent, footprint.new_bytes());
        footprint
    }

    #[test]
    fn pages_that_were_only_read_have_yet_to_be_allocated() {
        let page = page_size();
        let mapping = Mapping::sparse(8 * page).unwrap();
        let at = |number: usize| (mapping.range().start + number * page) as *mut u8;
        // SAFETY: the pages are in the mapping.
        unsafe {
            [0, 1, 5].into_iter().for_each(|number| at(number).write_volatile(1));
            at(2).read_volatile();
        }
        assert_eq!(footprint(&mapping.range()), Footprint { private: 5 * page, ..Footprint::default() });
        assert!(footprint(&(at(0) as usize + 1..at(2) as usize)).is_empty());
    }

    #[test]
    fn only_the_absent_pages_of_shared_memory_count() {
        let page = page_size();
        let file = shared::create(8 * page, false).unwrap();
        let mapping = Mapping::of_file(file.as_fd(), 8 * page, 1, true).unwrap();
        assert_eq!(footprint(&mapping.range()), Footprint { shared: 8 * page, ..Footprint::default() });
        file.write_all_at(&vec![1; 8 * page], 0).unwrap();
        assert!(footprint(&mapping.range()).is_empty());
    }

    #[test]
    fn an_old_kernel_shows_reserved_huge_pages_by_their_device() {
        let ordinary = shared_memory_device().unwrap();
        let store = |path: &str, device| {
            let (range, path) = (0..page_size(), Some(path.into()));
            store_of(&Vma { range, readable: true, writable: true, shared: true, device, path, page_size: None })
        };
        for path in ["/memfd:x (deleted)", "/SYSV00000000 (deleted)"] {
            assert_eq!(store(path, ordinary), Store::SharedMemory);
            assert_eq!(store(path, ordinary + 1), Store::ReservedHugePages);
        }
        assert_eq!(store("/anon_hugepage (deleted)", ordinary + 1), Store::ReservedHugePages);
        assert_eq!(store("/no/such/folder/weights", ordinary + 1), Store::PageCache);
    }
}
