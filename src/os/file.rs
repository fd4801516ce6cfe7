//! Reading a caller's file, buffered or direct.

use super::page_size;
use crate::error::{Result, ensure, error};
use std::io::{Error as SystemError, ErrorKind};
use std::os::fd::RawFd;

/// A descriptor of the caller's, for the length of one call.
#[derive(Clone, Copy)]
pub struct File {
    fd: RawFd,
    /// What the offsets, lengths and addresses of reads have to be multiples of: 1, unless it is direct.
    pub alignment: usize,
}

impl File {
    /// Refuses a descriptor that plainly cannot give `len` bytes from `offset`.
    pub fn new(fd: RawFd, offset: u64, len: usize) -> Result<Self> {
        // SAFETY: the kernel checks the descriptor, zeroes make a valid struct, and the pointer is to it.
        let (flags, status) = unsafe {
            let mut status: libc::stat = std::mem::zeroed();
            (if libc::fstat(fd, &mut status) == 0 { libc::fcntl(fd, libc::F_GETFL) } else { -1 }, status)
        };
        ensure!(flags >= 0, InvalidArgument, "{}; pass an open descriptor", SystemError::last_os_error());
        ensure!(flags & libc::O_ACCMODE != libc::O_WRONLY, InvalidArgument, "it is open for writing only");
        let end = offset.checked_add(len as u64).filter(|&end| end < 1 << 62);
        let end = end.ok_or_else(|| error!(InvalidArgument, "no file is that long; check the offset and the size"))?;
        // Some files that call themselves empty are not, so only a read can tell.
        if status.st_mode & libc::S_IFMT == libc::S_IFREG && (1..end).contains(&(status.st_size as u64)) {
            return Err(ends_at(status.st_size as u64));
        }
        Ok(Self { fd, alignment: if flags & libc::O_DIRECT != 0 { page_size() } else { 1 } })
    }

    /// Reads `len` bytes at `offset`, and for a direct file on to the next multiple of its alignment.
    ///
    /// # Safety
    /// `to` is writable for that much, and nobody else uses it.
    pub unsafe fn read(&self, to: usize, offset: u64, len: usize) -> Result<()> {
        let (asked, mut done) = (len.next_multiple_of(self.alignment), 0);
        while done < len {
            let at = offset + done as u64;
            // SAFETY: passed on to the caller.
            let got = unsafe { libc::pread(self.fd, (to + done) as *mut _, asked - done, at as libc::off_t) };
            match usize::try_from(got).map_err(|_| SystemError::last_os_error()) {
                Err(cause) if cause.kind() == ErrorKind::Interrupted => {}
                Err(cause) => return Err(error!(Io, "reading failed at offset {at}: {cause}")),
                Ok(0) if done == 0 => {
                    return Err(error!(Io, "the file ends at or before offset {at}; it may be cut short"));
                }
                Ok(got) if got == 0 || (done + got < len && got % self.alignment != 0) => {
                    return Err(ends_at(at + got as u64));
                }
                Ok(got) => done += got,
            }
        }
        Ok(())
    }
}

fn ends_at(offset: u64) -> crate::error::Error {
    error!(Io, "the file ends at offset {offset}; it may be cut short")
}
