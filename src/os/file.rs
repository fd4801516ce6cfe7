//! Reading and writing a caller's file, buffered or direct.

use super::page::{HUGE_PAGE, page_size};
use super::system::Rlimit;
use crate::base::error::{Error, Result, ensure, error};
use crate::base::sync::Unpoisoned;
use crate::base::units::{Bytes, MIB, round_down};
use std::ffi::c_int;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::fd::RawFd;
use std::sync::{Mutex, MutexGuard};

/// How far past the end of a read the kernel may have read ahead: two windows, each as large as disks have them.
const MAX_READ_AHEAD: usize = 32 * MIB;

/// Held to read a file's flags, and while [`File::write_buffered`] has changed them. A file's inode picks its lock.
static FLAG_LOCKS: [Mutex<()>; 16] = [const { Mutex::new(()) }; 16];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileAccess {
    Read,
    Write,
}

/// A descriptor of the caller's, valid for the length of one call.
#[derive(Clone, Copy)]
pub struct File {
    pub fd: RawFd,
    access: FileAccess,
    /// The alignment that the offset, length and address of a direct transfer need. It is 1 without `O_DIRECT`.
    pub alignment: usize,
    /// The device and the inode.
    pub identity: (u64, u64),
    /// Whether it keeps what is written to it: a regular file or a block device.
    pub is_storage: bool,
    /// Whether a write through a mapping would do the same as `pwrite`.
    pub is_mappable: bool,
    /// The offset from which a regular file has no data.
    pub data_end: usize,
    /// No range may end above this: the file's size for a read, and `RLIMIT_FSIZE` for a write.
    limit: usize,
}

/// A failed read or write, and the first offset and address that it did not reach.
pub struct FileError {
    pub fd: RawFd,
    pub offset: usize,
    pub address: usize,
    pub error: Error,
}

impl File {
    /// Fails unless `fd` is open for `access` at any offset.
    pub fn new(fd: RawFd, access: FileAccess) -> Result<Self> {
        let not_open = || error!(InvalidArgument, "{}; pass an open descriptor", io::Error::last_os_error());
        // SAFETY: zeroes make a valid struct.
        let mut status: libc::stat = unsafe { std::mem::zeroed() };
        // SAFETY: the kernel checks the descriptor, and the pointer is to a live struct.
        if unsafe { libc::fstat(fd, &mut status) } != 0 {
            return Err(not_open());
        }
        let flags = flags_of(fd, &lock_flags(status.st_ino)).ok_or_else(not_open)?;
        check_flags(flags, access)?;
        let is_regular = match status.st_mode & libc::S_IFMT {
            libc::S_IFDIR => return Err(error!(Io, "{}; pass a file", io::Error::from_raw_os_error(libc::EISDIR))),
            libc::S_IFIFO | libc::S_IFSOCK => {
                return Err(error!(
                    Io,
                    "{}: a pipe or socket has no offsets",
                    io::Error::from_raw_os_error(libc::ESPIPE)
                ));
            }
            kind => kind == libc::S_IFREG,
        };
        let size = status.st_size as usize;
        let limit = match access {
            // Some files, such as those of `/proc`, report a size of 0 and still have contents.
            FileAccess::Read if is_regular && (size > 0 || flags & libc::O_DIRECT != 0 || is_empty(fd)) => size,
            FileAccess::Write if is_regular => Rlimit::FileSize.soft().unwrap_or(usize::MAX),
            _ => usize::MAX,
        };
        Ok(Self {
            fd,
            access,
            alignment: if flags & libc::O_DIRECT != 0 { direct_alignment(fd) } else { 1 },
            identity: (status.st_dev, status.st_ino),
            is_storage: is_regular || status.st_mode & libc::S_IFMT == libc::S_IFBLK,
            is_mappable: is_regular && flags & (libc::O_ACCMODE | libc::O_DIRECT | libc::O_DSYNC) == libc::O_RDWR,
            data_end: if status.st_blocks == 0 { 0 } else { size },
            limit,
        })
    }

    /// Fails if it is clear without trying that `len` bytes at `offset` cannot be read or written.
    pub fn check_range(&self, offset: usize, len: usize) -> Result<()> {
        let end = offset.checked_add(len).filter(|&end| end < 1 << 62);
        let end = end.ok_or_else(|| error!(InvalidArgument, "no file is that long; check the offset and the size"))?;
        match self.access {
            _ if end <= self.limit => Ok(()),
            FileAccess::Read if self.limit == 0 => {
                Err(error!(Io, "the file ends at or before offset {offset}: it is empty"))
            }
            FileAccess::Read => Err(ends_at(self.limit)),
            // The write would raise SIGXFSZ, which ends the process.
            FileAccess::Write => {
                let (offset, cause) = (offset.max(self.limit), io::Error::from_raw_os_error(libc::EFBIG));
                Err(error!(Io, "writing would fail at offset {offset}: {cause}; raise `ulimit -f`"))
            }
        }
    }

    pub fn is_direct(&self) -> bool {
        self.alignment > 1
    }

    /// Returns whether the byte at `offset` is missing from the page cache, or false if the file system cannot tell.
    pub fn misses_the_cache(&self, offset: usize) -> bool {
        let mut byte = 0u8;
        let to = libc::iovec { iov_base: (&raw mut byte).cast(), iov_len: 1 };
        // SAFETY: the vector names one byte, which is ours.
        let got = unsafe { libc::preadv2(self.fd, &to, 1, offset as libc::off_t, libc::RWF_NOWAIT) };
        got < 0 && io::Error::last_os_error().kind() == ErrorKind::WouldBlock
    }

    /// Reads `len` bytes at `offset`. With `O_DIRECT`, `to` and `offset` are aligned, and `len` is rounded up.
    ///
    /// # Safety
    /// `to` is writable for the rounded length, and nobody else uses it.
    pub unsafe fn read(&self, to: usize, offset: usize, len: usize) -> Result<(), FileError> {
        let (asked, mut done) = (len.next_multiple_of(self.alignment), 0);
        while done < len {
            let at = offset + done;
            // SAFETY: this is the part of the caller's buffer that is not filled yet.
            let got = unsafe { libc::pread(self.fd, (to + done) as *mut _, asked - done, at as libc::off_t) };
            let error = match transferred(got) {
                Err(cause) if cause.kind() == ErrorKind::Interrupted => continue,
                Err(cause) => self.failure(at, &cause),
                Ok(0) if done == 0 => error!(Io, "the file ends at or before offset {at}; it may be cut short"),
                Ok(0) => ends_at(at),
                Ok(got) => {
                    // After a short direct read, the next one restarts at the last aligned offset, if that is progress.
                    let (reached, boundary) = (done + got, round_down(done + got, self.alignment));
                    done = if reached < len && boundary > done { boundary } else { reached };
                    continue;
                }
            };
            return Err(FileError { fd: self.fd, offset: at, address: to + done, error });
        }
        Ok(())
    }

    /// Writes exactly `len` bytes at `offset`. With `O_DIRECT`, `from` and `offset` are equally far from alignment.
    pub fn write(&self, from: usize, offset: usize, len: usize) -> Result<(), FileError> {
        let mut done = 0;
        while done < len {
            let (at, left) = (offset + done, len - done);
            let written = if at.is_multiple_of(self.alignment) && left >= self.alignment {
                self.write_once(from + done, at, round_down(left, self.alignment))
            } else {
                self.write_buffered(from + done, at, left.min(self.alignment - at % self.alignment))
            };
            match written {
                Ok(written) => done += written,
                Err(cause) if cause.kind() == ErrorKind::Interrupted => {}
                Err(cause) => {
                    return Err(FileError {
                        fd: self.fd,
                        offset: at,
                        address: from + done,
                        error: self.failure(at, &cause),
                    });
                }
            }
        }
        Ok(())
    }

    fn write_once(&self, from: usize, offset: usize, len: usize) -> io::Result<usize> {
        // SAFETY: the kernel checks the range, and only reads it.
        match transferred(unsafe { libc::pwrite(self.fd, from as *const _, len, offset as libc::off_t) }) {
            Ok(0) => Err(ErrorKind::WriteZero.into()),
            written => written,
        }
    }

    /// Writes part of a block of a direct file, with `O_DIRECT` turned off for the moment.
    ///
    /// Reading the block and writing all of it would race with the writer of its other part. Closing a second
    /// descriptor would drop the process's record locks on the file.
    fn write_buffered(&self, from: usize, offset: usize, len: usize) -> io::Result<usize> {
        let lock = lock_flags(self.identity.1);
        let flags = flags_of(self.fd, &lock).ok_or_else(io::Error::last_os_error)?;
        // SAFETY: it takes no pointer.
        let set_flags = |flags: c_int| transferred(unsafe { libc::fcntl(self.fd, libc::F_SETFL, flags) } as isize);
        set_flags(flags & !libc::O_DIRECT)?;
        let written = self.write_once(from, offset, len);
        set_flags(flags).and(written)
    }

    /// Drops the clean pages of `range` from the page cache, and starts writing the dirty ones back.
    pub fn start_dropping(&self, range: Range<usize>) {
        // SAFETY: it takes no pointer.
        unsafe { libc::posix_fadvise(self.fd, range.start as _, range.len() as _, libc::POSIX_FADV_DONTNEED) };
    }

    /// Drops all that reading or writing `range` has brought into the page cache. Written pages have to reach the disk
    /// first.
    pub fn finish_dropping(&self, range: Range<usize>) -> Result<()> {
        // SAFETY: it takes no pointer.
        if self.access == FileAccess::Write && self.is_storage && unsafe { libc::fdatasync(self.fd) } != 0 {
            return Err(error!(Io, "descriptor {} cannot be written back: {}", self.fd, io::Error::last_os_error()));
        }
        let read_ahead = if self.access == FileAccess::Read { MAX_READ_AHEAD } else { 0 };
        // The kernel keeps a folio that lies partly outside the range.
        self.start_dropping(round_down(range.start, HUGE_PAGE)..(range.end + read_ahead).next_multiple_of(HUGE_PAGE));
        Ok(())
    }

    #[cold]
    fn failure(&self, offset: usize, cause: &io::Error) -> Error {
        let (verb, noun) = if self.access == FileAccess::Read { ("reading", "reads") } else { ("writing", "writes") };
        let error = error!(Io, "{verb} failed at offset {offset}: {cause}");
        if self.is_direct() && matches!(cause.raw_os_error(), Some(libc::EINVAL | libc::EFAULT | libc::EOPNOTSUPP)) {
            let unit = Bytes(self.alignment);
            return error.advise(format_args!(
                "the descriptor has O_DIRECT, and direct {noun} in units of {unit} are refused; open the file without it"
            ));
        }
        error
    }
}

fn lock_flags(inode: u64) -> MutexGuard<'static, ()> {
    FLAG_LOCKS[inode as usize % FLAG_LOCKS.len()].lock().unpoisoned()
}

fn flags_of(fd: RawFd, _lock: &MutexGuard<()>) -> Option<c_int> {
    // SAFETY: it takes no pointer.
    let flags = unsafe { libc::fcntl(fd, libc::F_GETFL) };
    (flags >= 0).then_some(flags)
}

fn is_empty(fd: RawFd) -> bool {
    let mut byte = 0u8;
    // SAFETY: the byte is ours.
    unsafe { libc::pread(fd, (&raw mut byte).cast(), 1, 0) == 0 }
}

fn check_flags(flags: c_int, access: FileAccess) -> Result<()> {
    ensure!(flags & libc::O_PATH == 0, InvalidArgument, "it has O_PATH, so it cannot be read or written");
    let mode = flags & libc::O_ACCMODE;
    match access {
        FileAccess::Read => ensure!(mode != libc::O_WRONLY, InvalidArgument, "it is open for writing only"),
        FileAccess::Write => {
            ensure!(mode != libc::O_RDONLY, InvalidArgument, "it is open for reading only");
            ensure!(
                flags & libc::O_APPEND == 0,
                InvalidArgument,
                "it has O_APPEND, which ignores offsets; open it without"
            );
        }
    }
    Ok(())
}

/// Converts the result of a system call that has just returned a count or -1.
fn transferred(count: isize) -> io::Result<usize> {
    usize::try_from(count).map_err(|_| io::Error::last_os_error())
}

/// Returns the alignment for direct transfers of `fd`: a page, or more if the file system needs it, which Linux reports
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

fn ends_at(offset: usize) -> Error {
    error!(Io, "the file ends at offset {offset}; it may be cut short")
}
