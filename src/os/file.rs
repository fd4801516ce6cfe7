//! Reading a caller's file, buffered or direct.

use super::page::page_size;
use crate::base::error::{Error, Result, ensure, error};
use crate::base::units::{Bytes, KIB, MIB, round_down};
use std::io::{Error as SystemError, ErrorKind};
use std::ops::Range;
use std::os::fd::RawFd;

/// Threads that take turns reading one file defeat the kernel's read-ahead. So each read advises the kernel to fetch
/// the bytes that lie this far ahead of it.
const READ_AHEAD: u64 = 64 * MIB as u64;
/// That advice slows the reading of a cached file by 8%, so it is given only if one of this many samples is not cached.
const SAMPLES: u64 = 16;
/// The kernel truncates advice to the disk's largest request or its read-ahead window, which has this size by default.
/// The advice is therefore repeated at this interval.
const ADVICE_SIZE: usize = 128 * KIB;

/// A descriptor of the caller's, valid for the length of one call.
#[derive(Clone, Copy)]
pub struct File {
    fd: RawFd,
    /// The alignment that the offset, length and address of a read need. It is 1 without `O_DIRECT`.
    pub alignment: usize,
    /// The offset at which read-ahead stops: the end of the call's range, or 0 if no read-ahead is needed.
    read_ahead_until: u64,
}

impl File {
    /// Fails if it is clear without reading that `fd` cannot supply `len` bytes from `offset`.
    pub fn new(fd: RawFd, offset: u64, len: usize) -> Result<Self> {
        // SAFETY: zeroes make a valid struct.
        let mut status: libc::stat = unsafe { std::mem::zeroed() };
        // SAFETY: the kernel checks the descriptor, and the pointer is to a live struct.
        let flags = unsafe { if libc::fstat(fd, &mut status) == 0 { libc::fcntl(fd, libc::F_GETFL) } else { -1 } };
        ensure!(flags >= 0, InvalidArgument, "{}; pass an open descriptor", SystemError::last_os_error());
        ensure!(flags & libc::O_ACCMODE != libc::O_WRONLY, InvalidArgument, "it is open for writing only");
        let end = offset.checked_add(len as u64).filter(|&end| end < 1 << 62);
        let end = end.ok_or_else(|| error!(InvalidArgument, "no file is that long; check the offset and the size"))?;
        // Some files, such as those of `/proc`, report a size of 0 and still have contents.
        if status.st_mode & libc::S_IFMT == libc::S_IFREG && (1..end).contains(&(status.st_size as u64)) {
            return Err(ends_at(status.st_size as u64));
        }
        let direct = flags & libc::O_DIRECT != 0;
        let cold = !direct && misses_the_cache(fd, offset + READ_AHEAD..end);
        Ok(Self {
            fd,
            alignment: if direct { direct_alignment(fd) } else { 1 },
            read_ahead_until: if cold { end } else { 0 },
        })
    }

    pub fn is_direct(&self) -> bool {
        self.alignment > 1
    }

    /// Reads `len` bytes at `offset`. With `O_DIRECT`, `len` is rounded up to a multiple of the alignment.
    ///
    /// # Safety
    /// `to` is writable for the rounded length, and nobody else uses it.
    pub unsafe fn read(&self, to: usize, offset: u64, len: usize) -> Result<()> {
        self.read_ahead(offset + READ_AHEAD, len);
        let (asked, mut done) = (len.next_multiple_of(self.alignment), 0);
        while done < len {
            let at = offset + done as u64;
            // SAFETY: this is the part of the caller's buffer that is not filled yet.
            let got = unsafe { libc::pread(self.fd, (to + done) as *mut _, asked - done, at as libc::off_t) };
            match usize::try_from(got).map_err(|_| SystemError::last_os_error()) {
                Err(cause) if cause.kind() == ErrorKind::Interrupted => {}
                Err(cause) => return Err(self.failure(at, &cause)),
                Ok(0) if done == 0 => {
                    return Err(error!(Io, "the file ends at or before offset {at}; it may be cut short"));
                }
                Ok(0) => return Err(ends_at(at)),
                Ok(got) => {
                    // After a short direct read, the next one restarts at the last aligned offset, if that is progress.
                    let (reached, boundary) = (done + got, round_down(done + got, self.alignment));
                    done = if reached < len && boundary > done { boundary } else { reached };
                }
            }
        }
        Ok(())
    }

    #[cold]
    fn failure(&self, offset: u64, cause: &SystemError) -> Error {
        let error = error!(Io, "reading failed at offset {offset}: {cause}");
        if self.is_direct() && matches!(cause.raw_os_error(), Some(libc::EINVAL | libc::EFAULT | libc::EOPNOTSUPP)) {
            let unit = Bytes(self.alignment);
            return error.advise(format_args!(
                "the descriptor has O_DIRECT, and direct reads in units of {unit} are refused; open the file without it"
            ));
        }
        error
    }

    /// Advises the kernel to start fetching `len` bytes at `offset`. A failure is ignored, and left for the read to
    /// find.
    fn read_ahead(&self, offset: u64, len: usize) {
        let end = self.read_ahead_until.min(offset + len as u64);
        for at in (offset..end).step_by(ADVICE_SIZE) {
            // SAFETY: it takes no pointer.
            unsafe { libc::posix_fadvise(self.fd, at as _, (end - at) as _, libc::POSIX_FADV_WILLNEED) };
        }
    }
}

/// Returns the alignment for direct reads of `fd`: a page, or more if the file system needs it, which Linux reports
/// from 6.1 on.
fn direct_alignment(fd: RawFd) -> usize {
    // SAFETY: zeroes make a valid struct.
    let mut status: libc::statx = unsafe { std::mem::zeroed() };
    let (path, flags, wanted) = (c"".as_ptr(), libc::AT_EMPTY_PATH, libc::STATX_DIOALIGN);
    // SAFETY: the path is a C string, and the pointer is to the struct. glibc has a wrapper only from 2.28.
    let answered = unsafe { libc::syscall(libc::SYS_statx, fd, path, flags, wanted, &raw mut status) } == 0;
    let needed = status.stx_dio_mem_align.max(status.stx_dio_offset_align) as usize;
    if answered && status.stx_mask & wanted != 0 && needed.is_power_of_two() {
        needed.max(page_size())
    } else {
        page_size()
    }
}

/// Returns whether any sample of `range` is missing from the page cache, or false if the file system cannot tell.
fn misses_the_cache(fd: RawFd, range: Range<u64>) -> bool {
    let step = (range.end.saturating_sub(range.start) / SAMPLES).max(MIB as u64);
    range.step_by(step as usize).any(|at| {
        let mut byte = 0u8;
        let to = libc::iovec { iov_base: (&raw mut byte).cast(), iov_len: 1 };
        // SAFETY: the vector names one byte, which is ours.
        let got = unsafe { libc::preadv2(fd, &to, 1, at as libc::off_t, libc::RWF_NOWAIT) };
        got < 0 && SystemError::last_os_error().kind() == ErrorKind::WouldBlock
    })
}

fn ends_at(offset: u64) -> Error {
    error!(Io, "the file ends at offset {offset}; it may be cut short")
}
