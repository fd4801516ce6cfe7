//! Memory in a file with no name. It goes when its last descriptor and mapping do, however their processes end.

use super::last_error;
use crate::base::error::{Result, ensure, error};
use std::fs::File;
use std::io::Error as SystemError;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, RawFd};

/// A new file of `len` zero bytes, on reserved huge pages or not. It has no pages yet, and its size cannot change.
pub fn create(len: usize, reserved: bool) -> Result<File> {
    let flags = libc::MFD_CLOEXEC | libc::MFD_ALLOW_SEALING | if reserved { libc::MFD_HUGETLB } else { 0 };
    // SAFETY: the name is a C string.
    let file = match unsafe { libc::memfd_create(c"pinned".as_ptr(), flags) } {
        -1 => return Err(last_error("memfd_create")),
        // SAFETY: the descriptor is new.
        fd => unsafe { File::from_raw_fd(fd) },
    };
    let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
    // SAFETY: the pointer is to a live `rlimit`.
    unsafe { libc::getrlimit(libc::RLIMIT_FSIZE, &mut limit) };
    // Passing this limit would raise SIGXFSZ.
    ensure!(len as u64 <= limit.rlim_cur, OutOfMemory, "shared memory counts as a file; raise `ulimit -f`");
    file.set_len(len as u64).map_err(|cause| error!(OutOfMemory, "ftruncate failed: {cause}"))?;
    let seals = libc::F_SEAL_SHRINK | libc::F_SEAL_GROW | libc::F_SEAL_SEAL;
    // SAFETY: this call takes no pointers.
    match unsafe { libc::fcntl(file.as_raw_fd(), libc::F_ADD_SEALS, seals) } {
        0 => Ok(file),
        _ => Err(last_error("sealing a memfd")),
    }
}

/// A file that is safe to map whole.
pub struct Sealed<'a> {
    pub fd: BorrowedFd<'a>,
    pub len: usize,
    /// The size of its pages if they are reserved huge ones.
    pub reserved_size: Option<usize>,
}

impl Sealed<'_> {
    /// # Safety
    /// `fd` is not closed while the result is used.
    pub unsafe fn new(fd: RawFd) -> Result<Self> {
        // SAFETY: the kernel checks the descriptor, zeroes make valid structs, and the pointers are to them.
        unsafe {
            let (mut status, mut filesystem): (libc::stat, libc::statfs) = std::mem::zeroed();
            if libc::fstat(fd, &mut status) != 0 || libc::fstatfs(fd, &mut filesystem) != 0 {
                return Err(error!(InvalidArgument, "{}; pass one from pinned_export", SystemError::last_os_error()));
            }
            let seals = libc::fcntl(fd, libc::F_GET_SEALS);
            ensure!(
                seals > 0 && seals & libc::F_SEAL_SHRINK != 0,
                InvalidArgument,
                "it is no memfd with F_SEAL_SHRINK, so it could shrink under its users; pass one from pinned_export"
            );
            ensure!(status.st_size > 0, InvalidArgument, "it is empty; pass one from pinned_export");
            let reserved = filesystem.f_type as u32 == libc::HUGETLBFS_MAGIC as u32;
            let reserved_size = reserved.then_some(filesystem.f_bsize as usize);
            Ok(Self { fd: BorrowedFd::borrow_raw(fd), len: status.st_size as usize, reserved_size })
        }
    }
}
