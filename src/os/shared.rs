//! Shared memory in a sealed memfd. The kernel frees it with its last descriptor and mapping, even after a crash.

use super::system::{Rlimit, last_error};
use crate::base::error::{Result, ensure, error};
use std::fs::File;
use std::io::Error as SystemError;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, RawFd};

/// Creates a memfd of `len` zero bytes, optionally on `reserved` huge pages. It has no pages yet, and its size is
/// sealed.
pub fn create(len: usize, reserved: bool) -> Result<File> {
    let flags = libc::MFD_CLOEXEC | libc::MFD_ALLOW_SEALING | if reserved { libc::MFD_HUGETLB } else { 0 };
    // SAFETY: the name is a C string.
    let file = match unsafe { libc::memfd_create(c"pinned".as_ptr(), flags) } {
        -1 => return Err(last_error("memfd_create")),
        // SAFETY: the descriptor is new.
        fd => unsafe { File::from_raw_fd(fd) },
    };
    // Exceeding this limit would raise SIGXFSZ.
    let limit = Rlimit::FileSize.soft().unwrap_or(usize::MAX);
    ensure!(len <= limit, OutOfMemory, "shared memory counts as a file; raise `ulimit -f`");
    file.set_len(len as u64).map_err(|cause| error!(OutOfMemory, "ftruncate failed: {cause}"))?;
    let seals = libc::F_SEAL_SHRINK | libc::F_SEAL_GROW | libc::F_SEAL_SEAL;
    // SAFETY: this call takes no pointers.
    match unsafe { libc::fcntl(file.as_raw_fd(), libc::F_ADD_SEALS, seals) } {
        0 => Ok(file),
        _ => Err(last_error("sealing a memfd")),
    }
}

/// A memfd of the caller's that cannot shrink, and so is safe to map whole.
pub struct Sealed<'a> {
    pub fd: BorrowedFd<'a>,
    pub len: usize,
    /// The size of its pages, if they are reserved huge pages.
    pub reserved_size: Option<usize>,
}

impl Sealed<'_> {
    /// Fails with `InvalidArgument` unless `fd` is such a memfd, and is not empty.
    ///
    /// # Safety
    /// `fd` is not closed while the result is used.
    pub unsafe fn new(fd: RawFd) -> Result<Self> {
        // SAFETY: zeroes make valid structs.
        let (mut status, mut filesystem): (libc::stat, libc::statfs) = unsafe { std::mem::zeroed() };
        // SAFETY: the kernel checks the descriptor, and the pointers are to live structs.
        let is_open = unsafe { libc::fstat(fd, &mut status) == 0 && libc::fstatfs(fd, &mut filesystem) == 0 };
        ensure!(is_open, InvalidArgument, "{}; pass one from pinned_export", SystemError::last_os_error());
        // SAFETY: this call takes no pointers.
        let seals = unsafe { libc::fcntl(fd, libc::F_GET_SEALS) };
        ensure!(
            seals > 0 && seals & libc::F_SEAL_SHRINK != 0,
            InvalidArgument,
            "it is no memfd with F_SEAL_SHRINK, so it could shrink under its users; pass one from pinned_export"
        );
        ensure!(status.st_size > 0, InvalidArgument, "it is empty; pass one from pinned_export");
        let reserved = filesystem.f_type as u32 == libc::HUGETLBFS_MAGIC as u32;
        // SAFETY: the descriptor is open, and the caller keeps it so.
        let fd = unsafe { BorrowedFd::borrow_raw(fd) };
        Ok(Self { fd, len: status.st_size as usize, reserved_size: reserved.then_some(filesystem.f_bsize as usize) })
    }
}
