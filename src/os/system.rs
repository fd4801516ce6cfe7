//! Facts about the running system and this process's limits.

use super::parsers;
use crate::base::error::{Error, Kind};
use std::ffi::CStr;
use std::hash::{BuildHasher, RandomState};
use std::time::Instant;

/// Returns the major and minor version of Linux, or zeroes if they are not known.
pub fn kernel_version() -> (u32, u32) {
    // SAFETY: zeroes make a valid struct.
    let mut names: libc::utsname = unsafe { std::mem::zeroed() };
    // SAFETY: the pointer is to a live struct.
    unsafe { libc::uname(&mut names) };
    // SAFETY: the field is a C string: either the kernel's, or all zeroes.
    let release = unsafe { CStr::from_ptr(names.release.as_ptr()) };
    parsers::kernel_version(&release.to_string_lossy())
}

/// Returns whether the process can open no more files at this moment.
pub fn is_out_of_descriptors() -> bool {
    std::fs::File::open("/").is_err_and(|error| matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)))
}

/// Returns a random number. Forked processes may have the same hash keys, so the process id and the time are mixed in.
pub fn random() -> u64 {
    RandomState::new().hash_one((std::process::id(), Instant::now()))
}

/// A resource limit that is measured in bytes.
#[derive(Clone, Copy)]
pub(super) enum Rlimit {
    AddressSpace = libc::RLIMIT_AS as isize,
    FileSize = libc::RLIMIT_FSIZE as isize,
    LockedMemory = libc::RLIMIT_MEMLOCK as isize,
}

impl Rlimit {
    /// Returns the soft limit, which is `usize::MAX` if there is none, or `None` if the call is refused.
    pub fn soft(self) -> Option<usize> {
        let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        // SAFETY: the pointer is to a live `rlimit`.
        let known = unsafe { libc::getrlimit(self as _, &mut limit) } == 0;
        known.then_some(limit.rlim_cur as usize)
    }
}

/// Returns the error of the system call that has just failed. Its kind is `OutOfMemory`, since the library's calls
/// have valid arguments and fail only when some resource runs out.
pub(super) fn last_error(call: &str) -> Error {
    let cause = std::io::Error::last_os_error();
    Error::new(Kind::OutOfMemory, format!("{call} failed: {cause}"))
}
