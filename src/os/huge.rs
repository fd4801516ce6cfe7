//! Huge pages: their sizes on this machine, and which memory has them.
//!
//! Transparent huge pages come from the kernel's ordinary memory. Reserved ones (hugetlb) are set aside by the
//! administrator.

use super::page::{HUGE_PAGE, page_size, pages_of};
use super::{parsers, procfs};
use crate::base::units::round_down;
use std::fs::{File, read_to_string};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::sync::OnceLock;

const TRANSPARENT: &str = "/sys/kernel/mm/transparent_hugepage";

/// The sizes of the pages that back a range.
#[derive(Clone, Copy, Default)]
pub struct Pages {
    /// The smallest page size, ignoring ends that are too short for a huge page. Zero if it is not known.
    pub size: usize,
    pub huge_bytes: usize,
}

impl Pages {
    /// Describes a range of which `huge_bytes` lie on pages of `huge_size`.
    pub fn new(range: &Range<usize>, huge_size: usize, huge_bytes: usize) -> Self {
        let possible = round_down(range.end, huge_size).saturating_sub(range.start.next_multiple_of(huge_size));
        Self { size: if huge_bytes >= possible.max(1) { huge_size } else { page_size() }, huge_bytes }
    }
}

/// Returns the size of a transparent huge page.
pub fn transparent_size() -> usize {
    static SIZE: OnceLock<Option<usize>> = OnceLock::new();
    match procfs::cached(&SIZE, || Ok(parsers::huge_page_size(&procfs::read(format!("{TRANSPARENT}/hpage_pmd_size"))?)))
    {
        Ok(&Some(size)) => size,
        _ => HUGE_PAGE,
    }
}

/// Returns whether the system lets programs have transparent huge pages.
pub fn transparent_allowed() -> bool {
    read_to_string(format!("{TRANSPARENT}/enabled")).is_ok_and(|text| parsers::transparent_huge_pages_allowed(&text))
}

/// Returns the default size of a reserved huge page.
pub fn reserved_size() -> usize {
    static SIZE: OnceLock<Option<usize>> = OnceLock::new();
    match procfs::cached(&SIZE, || Ok(procfs::meminfo()?.huge_page_size)) {
        Ok(&Some(size)) => size,
        _ => HUGE_PAGE,
    }
}

/// Returns the bytes of reserved huge pages that a new mapping could get.
pub fn reserved_free() -> usize {
    procfs::meminfo().unwrap_or_default().free_huge_pages.saturating_mul(reserved_size())
}

/// `struct pm_scan_arg`.
#[repr(C)]
#[derive(Default)]
struct ScanArguments {
    size: usize,
    flags: u64,
    start: usize,
    end: usize,
    walk_end: usize,
    vec: usize,
    vec_len: usize,
    max_pages: u64,
    category_inverted: u64,
    category_mask: u64,
    category_anyof_mask: u64,
    return_mask: u64,
}

/// `struct page_region`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
struct PageRun {
    start: usize,
    end: usize,
    categories: u64,
}

/// Returns the page sizes of a resident range, from the page tables of that range alone. Returns `None` before Linux
/// 6.7.
pub fn scan(range: &Range<usize>) -> Option<Pages> {
    const PAGEMAP_SCAN: u32 = 0xC060_6610;
    const PAGE_IS_HUGE: u64 = 1 << 6;
    let (pagemap, pages) = (File::open("/proc/self/pagemap").ok()?, pages_of(range));
    let (mut runs, mut reached, mut huge_bytes) = ([PageRun::default(); 256], pages.start, 0);
    while reached < pages.end {
        let mut arguments = ScanArguments {
            size: size_of::<ScanArguments>(),
            start: reached,
            end: pages.end,
            vec: runs.as_mut_ptr() as usize,
            vec_len: runs.len(),
            category_mask: PAGE_IS_HUGE,
            return_mask: PAGE_IS_HUGE,
            ..ScanArguments::default()
        };
        // SAFETY: the kernel writes only to `arguments` and `runs`, whose sizes it is told.
        let count = unsafe { libc::ioctl(pagemap.as_raw_fd(), PAGEMAP_SCAN as _, &mut arguments) };
        reached = arguments.walk_end.max(reached + 1);
        for run in &runs[..usize::try_from(count).ok()?] {
            huge_bytes += run.end.min(range.end) - run.start.max(range.start);
            reached = reached.max(run.end);
        }
    }
    Some(Pages::new(range, transparent_size(), huge_bytes))
}
