//! Writing to a caller's descriptor, and replacing a file atomically.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::path::{Path, PathBuf};

/// Writes to a borrowed descriptor of any kind. Blocks even if it is non-blocking, and never raises SIGPIPE.
pub struct Descriptor(RawFd);

impl Descriptor {
    /// Returns `None` unless `fd` is open for writing.
    pub fn new(fd: RawFd) -> Option<Self> {
        // SAFETY: `F_GETFL` takes no pointer, and the kernel checks the descriptor.
        let flags = unsafe { libc::fcntl(fd, libc::F_GETFL) };
        (flags >= 0 && flags & libc::O_ACCMODE != libc::O_RDONLY).then_some(Self(fd))
    }
}

impl Write for Descriptor {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        loop {
            let _quiet = NoSigpipe::new();
            // SAFETY: the pointer and the length are those of a slice.
            let written = unsafe { libc::write(self.0, bytes.as_ptr().cast(), bytes.len()) };
            if let Ok(written) = usize::try_from(written) {
                return Ok(written);
            }
            let cause = io::Error::last_os_error();
            if cause.kind() != ErrorKind::WouldBlock {
                return Err(cause);
            }
            // SAFETY: the pointer is to one live entry. If the poll fails, the next write reports the cause.
            unsafe { libc::poll(&mut libc::pollfd { fd: self.0, events: libc::POLLOUT, revents: 0 }, 1, -1) };
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Blocks SIGPIPE on this thread, and discards a pending one on drop. By default the signal would end the program.
struct NoSigpipe {
    signal: libc::sigset_t,
    /// If the program already blocks the signal, a pending one is left for the program to handle.
    was_blocked: bool,
}

impl NoSigpipe {
    fn new() -> Self {
        // SAFETY: zeroes are an empty set, and the pointers are to live sets.
        unsafe {
            let (mut signal, mut before) = std::mem::zeroed();
            libc::sigaddset(&mut signal, libc::SIGPIPE);
            libc::pthread_sigmask(libc::SIG_BLOCK, &signal, &mut before);
            Self { signal, was_blocked: libc::sigismember(&before, libc::SIGPIPE) == 1 }
        }
    }
}

impl Drop for NoSigpipe {
    fn drop(&mut self) {
        if !self.was_blocked {
            // SAFETY: the pointers are NULL where that is allowed, and else to live values.
            unsafe {
                libc::sigtimedwait(&self.signal, std::ptr::null_mut(), &libc::timespec { tv_sec: 0, tv_nsec: 0 });
                libc::pthread_sigmask(libc::SIG_UNBLOCK, &self.signal, std::ptr::null_mut());
            }
        }
    }
}

/// Replaces the file at `path` with what `fill` writes. On failure the file is unchanged. Symbolic links are followed,
/// and permissions are preserved.
///
/// A pipe or a device is appended to instead. A name of one of the process's descriptors, such as `/dev/stderr`, is
/// written through that descriptor, from its current position.
pub fn replace(path: &Path, fill: impl FnOnce(&mut Descriptor) -> io::Result<()>) -> io::Result<()> {
    let target = follow_links(path);
    if let Err(link) = &target
        && let Some(mut descriptor) = own_descriptor(link)
    {
        return fill(&mut descriptor);
    }
    // Opening the file also refuses one that is read-only, which a rename would replace.
    match File::options().append(true).open(path) {
        Ok(existing) => {
            let metadata = existing.metadata()?;
            match target {
                Ok(target) if metadata.is_file() => replace_atomically(&target, Some(metadata.permissions()), fill),
                _ => fill(&mut Descriptor(existing.as_raw_fd())),
            }
        }
        Err(cause) => match target {
            Ok(target) if cause.kind() == ErrorKind::NotFound => replace_atomically(&target, None, fill),
            _ => Err(cause),
        },
    }
}

/// Fills a temporary file in the directory of `target`, and renames it to `target`.
fn replace_atomically(
    target: &Path,
    permissions: Option<Permissions>,
    fill: impl FnOnce(&mut Descriptor) -> io::Result<()>,
) -> io::Result<()> {
    // tempfile's own way to create the file would use mode 0600, and put the temporary name in error messages.
    let create = |path: &Path| File::create_new(path);
    let temporary = tempfile::Builder::new().prefix(".pinned-").make_in(target.with_file_name(""), create)?;
    if let Some(permissions) = permissions {
        // Some file systems store no permissions, and refuse to set them.
        let _ = temporary.as_file().set_permissions(permissions);
    }
    fill(&mut Descriptor(temporary.as_raw_fd()))?;
    // A full disk or an exceeded quota may be reported only now.
    temporary.as_file().sync_data()?;
    temporary.persist(target)?;
    Ok(())
}

/// Returns the descriptor that `link` names, if it is in this process's `/proc/self/fd` and is open for writing.
fn own_descriptor(link: &Path) -> Option<Descriptor> {
    let directory = fs::canonicalize("/proc/self/fd").ok()?;
    let number = link.strip_prefix(directory).ok()?.to_str()?;
    Descriptor::new(number.parse().ok()?)
}

/// Follows symbolic links and returns the final path, which need not exist.
///
/// Returns a link that it cannot follow as the error. That includes any link in `/proc`, which names an open file
/// rather than a path.
pub fn follow_links(path: &Path) -> Result<PathBuf, PathBuf> {
    /// The kernel's own limit.
    const MAX_LINKS: usize = 40;
    let mut path = path.to_owned();
    for _ in 0..MAX_LINKS {
        let Ok(next) = fs::read_link(&path) else { return Ok(path) };
        let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else { break };
        let Ok(directory) = Path::new(".").join(parent).canonicalize() else { break };
        if directory.starts_with("/proc") {
            return Err(directory.join(name));
        }
        path = directory.join(next);
    }
    Err(path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_file_has_the_mode_that_the_umask_allows() {
        let directory = tempfile::tempdir().unwrap();
        let (ours, plain) = (directory.path().join("ours"), directory.path().join("plain"));
        replace(&ours, |file| file.write_all(b"new")).unwrap();
        fs::write(&plain, "new").unwrap();
        assert_eq!(fs::metadata(ours).unwrap().permissions(), fs::metadata(plain).unwrap().permissions());
    }

    #[test]
    fn a_loop_of_links_is_refused_and_left_alone() {
        let directory = tempfile::tempdir().unwrap();
        let link = directory.path().join("loop");
        std::os::unix::fs::symlink("loop", &link).unwrap();
        assert_eq!(replace(&link, |_| Ok(())).unwrap_err().raw_os_error(), Some(libc::ELOOP));
        assert!(link.is_symlink());
    }
}
