//! Huge pages: their sizes here, and which memory has them.

use super::{HUGE_PAGE, page_size, procfs};
use crate::base::units::round_down;
use std::fs::{File, read_to_string};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::sync::OnceLock;

const TRANSPARENT: &str = "/sys/kernel/mm/transparent_hugepage";

/// The pages behind a range.
#[derive(Clone, Copy, Default)]
pub struct Pages {
    /// The smallest of them, leaving out ends that are too short for a huge page. Zero if it is not known.
    pub size: usize,
    pub huge_bytes: usize,
}

impl Pages {
    /// For a range of which `huge_bytes` lie on pages of `huge_size`.
    pub fn new(range: &Range<usize>, huge_size: usize, huge_bytes: usize) -> Self {
        let possible = round_down(range.end, huge_size).saturating_sub(range.start.next_multiple_of(huge_size));
        Self { size: if huge_bytes >= possible.max(1) { huge_size } else { page_size() }, huge_bytes }
    }
}

pub fn transparent_size() -> usize {
    static SIZE: OnceLock<Option<usize>> = OnceLock::new();
    let read = || Ok(procfs::read(format!("{TRANSPARENT}/hpage_pmd_size"))?.trim().parse().ok());
    match procfs::cached(&SIZE, read) {
        Ok(&Some(size)) if size.is_power_of_two() => size,
        _ => HUGE_PAGE,
    }
}

/// Whether the machine's owner lets programs have transparent huge pages.
pub fn transparent_allowed() -> bool {
    read_to_string(format!("{TRANSPARENT}/enabled")).is_ok_and(|text| !text.contains("[never]"))
}

/// The default size of reserved huge pages.
pub fn reserved_size() -> usize {
    static KIB: OnceLock<Option<usize>> = OnceLock::new();
    match procfs::cached(&KIB, || meminfo("Hugepagesize:")) {
        Ok(Some(kib)) => kib * 1024,
        _ => HUGE_PAGE,
    }
}

/// The bytes of reserved huge pages that nobody has claimed.
pub fn reserved_free() -> usize {
    let pages = |name| meminfo(name).unwrap_or(None).unwrap_or(0);
    pages("HugePages_Free:").saturating_sub(pages("HugePages_Rsvd:")) * reserved_size()
}

fn meminfo(name: &str) -> std::io::Result<Option<usize>> {
    Ok(procfs::field(&procfs::read("/proc/meminfo")?, name))
}

/// The pages of memory that somebody else mapped, once it is touched. Linux tells from 6.7 on.
pub fn survey(range: &Range<usize>) -> Option<Pages> {
    const PAGEMAP_SCAN: u32 = 0xC060_6610;
    const IS_HUGE: usize = 1 << 6;
    let (pagemap, pages) = (File::open("/proc/self/pagemap").ok()?, super::pages_of(range));
    let (mut runs, mut reached, mut huge_bytes) = ([[0usize; 3]; 256], pages.start, 0);
    while reached < pages.end {
        // A `struct pm_scan_arg`. The kernel writes where it stopped into the fifth word.
        let mut scan =
            [96, 0, reached, pages.end, 0, runs.as_mut_ptr() as usize, runs.len(), 0, 0, IS_HUGE, 0, IS_HUGE];
        // SAFETY: the kernel writes only to `scan` and `runs`, whose sizes it is told.
        let found = unsafe { libc::ioctl(pagemap.as_raw_fd(), PAGEMAP_SCAN as _, scan.as_mut_ptr()) };
        let found = &runs[..usize::try_from(found).ok()?];
        huge_bytes += found.iter().map(|&[start, end, _]| end.min(range.end) - start.max(range.start)).sum::<usize>();
        reached = scan[4].max(found.last().map_or(reached + 1, |run| run[1]));
    }
    Some(Pages::new(range, transparent_size(), huge_bytes))
}
