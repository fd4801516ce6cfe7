//! Finds the mappings of a range of this process's addresses.

use super::parsers::{self, Vma};
use std::ffi::CStr;
use std::fs::File;
use std::io::{self, BufReader};
use std::ops::Range;
use std::os::fd::AsRawFd;

/// `struct procmap_query`.
#[repr(C)]
#[derive(Default)]
struct Query {
    size: usize,
    query_flags: u64,
    query_addr: usize,
    vma_start: usize,
    vma_end: usize,
    vma_flags: u64,
    vma_page_size: usize,
    vma_offset: u64,
    inode: u64,
    dev_major: u32,
    dev_minor: u32,
    vma_name_size: u32,
    build_id_size: u32,
    vma_name_addr: usize,
    build_id_addr: usize,
}

/// Returns the mappings that overlap `range`, in address order, or `None` if `/proc` cannot be read.
///
/// From Linux 6.11 on, this takes one `ioctl` for each mapping found. An older kernel only has the text of
/// `/proc/self/maps`, which is read from its start to the end of the range.
pub fn overlapping(range: &Range<usize>) -> Option<Vec<Vma>> {
    let file = File::open("/proc/self/maps").ok()?;
    query(&file, range).or_else(|| parsers::maps(BufReader::new(file), range))
}

/// Returns `None` if the kernel lacks `PROCMAP_QUERY`.
fn query(file: &File, range: &Range<usize>) -> Option<Vec<Vma>> {
    const PROCMAP_QUERY: u32 = 0xC068_6611;
    const READABLE: u64 = 0x1;
    const WRITABLE: u64 = 0x2;
    const SHARED: u64 = 0x8;
    const COVERING_OR_NEXT: u64 = 0x10;
    let (mut found, mut reached) = (Vec::new(), range.start);
    while reached < range.end {
        let mut name = [0u8; libc::PATH_MAX as usize];
        let mut query = Query {
            size: size_of::<Query>(),
            query_flags: COVERING_OR_NEXT,
            query_addr: reached,
            vma_name_size: name.len() as u32,
            vma_name_addr: name.as_mut_ptr() as usize,
            ..Query::default()
        };
        // SAFETY: the kernel writes only to `query` and `name`, whose sizes it is told.
        if unsafe { libc::ioctl(file.as_raw_fd(), PROCMAP_QUERY as _, &mut query) } != 0 {
            let past_the_last = io::Error::last_os_error().raw_os_error() == Some(libc::ENOENT);
            return past_the_last.then_some(found);
        }
        if query.vma_start >= range.end {
            break;
        }
        reached = query.vma_end;
        found.push(Vma {
            range: query.vma_start..query.vma_end,
            readable: query.vma_flags & READABLE != 0,
            writable: query.vma_flags & WRITABLE != 0,
            shared: query.vma_flags & SHARED != 0,
            device: libc::makedev(query.dev_major, query.dev_minor),
            path: parsers::vma_path(CStr::from_bytes_until_nul(&name).ok()?.to_bytes()),
            page_size: Some(query.vma_page_size),
        });
    }
    Some(found)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::os::{mapping::Mapping, shared};
    use std::os::fd::AsFd;

    #[test]
    fn the_query_and_the_text_describe_a_mapping_alike() {
        let file = shared::create(1 << 20, false).unwrap();
        let mapping = Mapping::of_file(file.as_fd(), 1 << 20, 1, true).unwrap();
        let inner = mapping.range().start + 1..mapping.range().end;
        let text = parsers::maps(BufReader::new(File::open("/proc/self/maps").unwrap()), &inner).unwrap();
        let [vma] = &text[..] else { panic!("{text:?}") };
        assert!(vma.range == mapping.range() && vma.readable && !vma.writable && vma.shared);
        assert_eq!(vma.path, Some("/memfd:pinned (deleted)".into()));
        let found = overlapping(&inner).unwrap().into_iter().map(|vma| Vma { page_size: None, ..vma });
        assert_eq!(found.collect::<Vec<_>>(), text);
    }
}
