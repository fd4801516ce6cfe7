//! Writing to a caller's descriptor, and replacing a file without ever leaving half of it.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// Writes to a descriptor of any kind. It waits for room in a non-blocking one, and a closed pipe is only an error.
pub struct Descriptor(RawFd);

impl Descriptor {
    /// Refuses one that is not open for writing.
    pub fn new(fd: RawFd) -> Option<Self> {
        // SAFETY: it takes no pointer, and the kernel checks the descriptor.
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
            match usize::try_from(written).map_err(|_| io::Error::last_os_error()) {
                Err(cause) if cause.kind() == ErrorKind::WouldBlock => {
                    // SAFETY: the pointer is to one live entry. If this fails, the next write tells why.
                    unsafe { libc::poll(&mut libc::pollfd { fd: self.0, events: libc::POLLOUT, revents: 0 }, 1, -1) };
                }
                outcome => return outcome,
            }
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Keeps from the program a SIGPIPE that this thread causes, which by default would end it.
struct NoSigpipe {
    signal: libc::sigset_t,
    /// If the program blocks it already, what is pending is the program's business.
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

/// Makes the file at `path` hold what `fill` writes, or leaves it as it was. Links and permissions stay.
///
/// What has no contents to replace is appended to instead: a pipe or a device. The name of a descriptor, such as
/// `/dev/stderr`, stands for that descriptor and its position.
pub fn replace(path: &Path, fill: impl FnOnce(&mut Descriptor) -> io::Result<()>) -> io::Result<()> {
    let target = follow_links(path);
    let own = |link: &PathBuf| {
        link.strip_prefix(Path::new("/proc/self/fd").canonicalize().ok()?).ok()?.to_str()?.parse().ok()
    };
    if let Some(mut descriptor) = target.as_ref().err().and_then(own).and_then(Descriptor::new) {
        return fill(&mut descriptor);
    }
    // This also refuses a file that is read-only, which a rename would not.
    let existing = match File::options().append(true).open(path) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => None,
        opened => Some(opened.and_then(|file| Ok((file.metadata()?, file)))?),
    };
    let (target, permissions) = match (target.ok(), existing) {
        (Some(target), Some((about, _))) if about.is_file() => (target, Some(about.permissions())),
        (_, Some((_, stream))) => return fill(&mut Descriptor(stream.as_raw_fd())),
        (target, None) => (target.ok_or(ErrorKind::NotFound)?, None),
    };
    let (draft, file) = create_beside(&target)?;
    let finish = || {
        // Some file systems keep no permissions, and refuse to set them.
        let _ = permissions.map(|permissions| file.set_permissions(permissions));
        fill(&mut Descriptor(file.as_raw_fd()))?;
        // A full disk or a quota may show only now.
        file.sync_data()?;
        fs::rename(&draft, &target)
    };
    finish().inspect_err(|_| _ = fs::remove_file(&draft))
}

/// Where `path` leads, even if nothing is there yet. The error is a link that is not followed, such as one in `/proc`,
/// which stands for a descriptor.
pub fn follow_links(path: &Path) -> Result<PathBuf, PathBuf> {
    const MOST_LINKS: usize = 40;
    let mut path = path.to_owned();
    for _ in 0..MOST_LINKS {
        let Ok(next) = fs::read_link(&path) else { return Ok(path) };
        let folder = path.parent().and_then(|parent| Path::new(".").join(parent).canonicalize().ok());
        path = match folder.zip(path.file_name()) {
            Some((folder, name)) if folder.starts_with("/proc") => return Err(folder.join(name)),
            Some((folder, _)) => folder.join(next),
            None => break,
        };
    }
    Err(path)
}

fn create_beside(target: &Path) -> io::Result<(PathBuf, File)> {
    static DRAFTS: AtomicU64 = AtomicU64::new(0);
    loop {
        let draft = target.with_file_name(format!(".pinned-{}-{}", std::process::id(), DRAFTS.fetch_add(1, Relaxed)));
        match File::create_new(&draft) {
            // Processes in different containers have the same id.
            Err(cause) if cause.kind() == ErrorKind::AlreadyExists => {}
            created => return created.map(|file| (draft, file)),
        }
    }
}
