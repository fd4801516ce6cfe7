//! The kernel's list of this process's mappings.

use std::ffi::{CStr, OsStr};
use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

/// One line of `/proc/self/maps`.
#[derive(Debug, PartialEq, Eq)]
pub struct Vma {
    pub range: Range<usize>,
    pub readable: bool,
    pub writable: bool,
    pub shared: bool,
    /// The device of its file system, as `st_dev` has it.
    pub device: u64,
    /// The kernel adds ` (deleted)` to the path of a file that has no name.
    pub path: Option<PathBuf>,
    /// Linux tells from 6.11 on. It is above the base size only for reserved huge pages and DAX devices.
    pub page_size: Option<usize>,
}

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

/// The mappings that overlap `range`, by address. Before Linux 6.11, this reads the list up to the end of the range.
pub fn overlapping(range: &Range<usize>) -> Option<Vec<Vma>> {
    let file = File::open("/proc/self/maps").ok()?;
    query(&file, range).or_else(|| parse(BufReader::new(file), range))
}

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
            path: path_of(CStr::from_bytes_until_nul(&name).ok()?.to_bytes()),
            page_size: Some(query.vma_page_size),
        });
    }
    Some(found)
}

pub(super) fn parse(maps: impl BufRead, range: &Range<usize>) -> Option<Vec<Vma>> {
    let mut found = Vec::new();
    for line in maps.split(b'\n') {
        match parse_line(&line.ok()?) {
            Some(vma) if vma.range.start >= range.end => break,
            Some(vma) if vma.range.end > range.start => found.push(vma),
            _ => {}
        }
    }
    Some(found)
}

fn parse_line(line: &[u8]) -> Option<Vma> {
    let mut fields = line.splitn(6, |&byte| byte == b' ');
    let mut next = || str::from_utf8(fields.next()?).ok();
    let (span, access, _offset, device, _inode) = (next()?, next()?.as_bytes(), next()?, next()?, next()?);
    let ((start, end), (major, minor)) = (span.split_once('-')?, device.split_once(':')?);
    Some(Vma {
        range: usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?,
        readable: access.contains(&b'r'),
        writable: access.contains(&b'w'),
        shared: access.contains(&b's'),
        device: libc::makedev(u32::from_str_radix(major, 16).ok()?, u32::from_str_radix(minor, 16).ok()?),
        path: path_of(fields.next().unwrap_or_default().trim_ascii_start()),
        page_size: None,
    })
}

/// A name such as `[heap]` is no path.
fn path_of(name: &[u8]) -> Option<PathBuf> {
    name.starts_with(b"/").then(|| OsStr::from_bytes(name).into())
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
        let text = parse(BufReader::new(File::open("/proc/self/maps").unwrap()), &inner).unwrap();
        let [vma] = &text[..] else { panic!("{text:?}") };
        assert!(vma.range == mapping.range() && vma.readable && !vma.writable && vma.shared);
        assert_eq!(vma.path, Some("/memfd:pinned (deleted)".into()));
        let found = overlapping(&inner).unwrap().into_iter().map(|vma| Vma { page_size: None, ..vma });
        assert_eq!(found.collect::<Vec<_>>(), text);
    }
}
