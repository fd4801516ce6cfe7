//! What the library asks of Linux.

pub mod barrier;
pub mod cgroup;
pub mod claims;
pub mod copy;
pub mod file;
pub mod footprint;
pub mod fork;
pub mod headroom;
pub mod huge;
pub mod inspect;
pub mod library;
pub mod lock;
pub mod mapping;
pub mod maps;
pub mod numa;
pub mod output;
pub mod parallel;
pub mod procfs;
pub mod shared;
pub mod thread;
pub mod touch;

use crate::base::error::{Error, Kind};
use crate::base::units::MIB;
use std::hash::{BuildHasher, RandomState};
use std::time::Instant;

/// The size that transparent huge pages have with 4 KiB base pages. Large mappings are aligned to it.
pub const HUGE_PAGE: usize = 2 * MIB;

pub fn page_size() -> usize {
    // SAFETY: `sysconf` has no preconditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// The major and minor version of Linux, or zeroes.
pub fn kernel_version() -> (u32, u32) {
    // SAFETY: zeroes make a valid struct, which `uname` fills with C strings.
    let release = unsafe {
        let mut names: libc::utsname = std::mem::zeroed();
        libc::uname(&mut names);
        std::ffi::CStr::from_ptr(names.release.as_ptr()).to_string_lossy().into_owned()
    };
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(|part| part.parse().unwrap_or(0));
    (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0))
}

/// Whether the process can open no more files at this moment.
pub fn lacks_descriptors() -> bool {
    std::fs::File::open("/").is_err_and(|error| matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)))
}

/// A random number. Forked processes may have the same hash keys, so the process id and the time are mixed in.
pub fn random() -> u64 {
    RandomState::new().hash_one((std::process::id(), Instant::now()))
}

/// The whole pages that `range` touches.
pub fn pages_of(range: &std::ops::Range<usize>) -> std::ops::Range<usize> {
    crate::base::units::round_down(range.start, page_size())..range.end.next_multiple_of(page_size())
}

/// The error of the system call that just failed. Our calls fail only for want of some resource.
fn last_error(call: &str) -> Error {
    let cause = std::io::Error::last_os_error();
    Error::new(Kind::OutOfMemory, format!("{call} failed: {cause}"))
}
