//! Tells other processes about memory that the kernel's counts do not show, through advisory locks.
//!
//! A claim is a read lock on a file that the processes have in common, such as their cgroup's folder. Its offset
//! identifies the process, and its length gives the size. Read locks never block, need no write access, and end with
//! their process.
//!
//! The file's offsets form two tables, one for each field of [`Claims`]. Each process has one slot in each table.

use super::system;
use std::ffi::c_int;
use std::fs::File;
use std::ops::Range;
use std::os::fd::{AsRawFd, IntoRawFd, RawFd};
use std::path::Path;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};
use std::sync::{LazyLock, Once};

/// The bytes of memory that one byte of a lock stands for.
const UNIT: usize = 4096;
/// The length of one process's slot. Processes with different versions of the library share this layout.
const SLOT: i64 = 1 << 32;
const TABLE: i64 = 1 << 61;
const ARRIVING: Range<i64> = TABLE..2 * TABLE;
const MAPPED: Range<i64> = 2 * TABLE..3 * TABLE;

/// The offset of this process's slot in each table. A process id alone would repeat between containers.
static OWN_SLOT: LazyLock<i64> = LazyLock::new(|| (system::random() % (TABLE / SLOT) as u64) as i64 * SLOT);

/// The descriptors of all publishers. A forked child closes them, or its copies would keep a dead parent's locks.
static DESCRIPTORS: [AtomicI32; 16] = [const { AtomicI32::new(CLOSED) }; 16];
const CLOSED: RawFd = -1;

/// Memory that processes use or are about to use, and that the kernel's counts do not show.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Claims {
    /// Bytes that are about to be faulted in.
    pub arriving: usize,
    /// Bytes made with `cuMemCreate`, for which the kernel charges no cgroup.
    pub mapped: usize,
}

/// Returns the sum of the other processes' claims on `path`, or zero if the file cannot be opened or locked.
pub fn of_others(path: &Path) -> Claims {
    let Ok(file) = File::open(path) else { return Claims::default() };
    // Bytes move from the first table to the second, so in this order none is missed.
    let arriving = sum(&file, ARRIVING);
    Claims { arriving, mapped: sum(&file, MAPPED) }
}

/// Adds up the other processes' claims in a table. `F_OFD_GETLK` reports an arbitrary lock in a range, so the search
/// continues on both sides of each one found.
fn sum(file: &File, table: Range<i64>) -> usize {
    let own = table.start + *OWN_SLOT;
    let (mut unsearched, mut bytes) = (vec![table], 0usize);
    while let Some(range) = unsearched.pop() {
        let Some(found) = control(file.as_raw_fd(), libc::F_OFD_GETLK, libc::F_WRLCK, &range) else { continue };
        let (start, len) = (found.l_start, found.l_len);
        let is_claim = range.contains(&start) && start % SLOT == 0 && (1..SLOT).contains(&len);
        if c_int::from(found.l_type) == libc::F_UNLCK || !is_claim {
            continue;
        }
        if start != own {
            bytes = bytes.saturating_add(len as usize * UNIT);
        }
        unsearched.extend([range.start..start, start + SLOT..range.end].into_iter().filter(|side| !side.is_empty()));
    }
    bytes
}

/// Holds this process's claims on one file until drop.
pub struct Publisher {
    descriptor: &'static AtomicI32,
    published: Claims,
}

impl Publisher {
    /// Returns `None` if the file cannot be opened, or if there are too many publishers.
    pub fn open(path: &Path) -> Option<Self> {
        extern "C" fn close_all() {
            DESCRIPTORS.iter().for_each(close);
        }
        static AT_FORK: Once = Once::new();
        // SAFETY: the handler only swaps atomics and closes descriptors.
        AT_FORK.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(close_all)) });
        let file = File::open(path).ok()?;
        let take = |free: &&AtomicI32| free.compare_exchange(CLOSED, file.as_raw_fd(), Relaxed, Relaxed).is_ok();
        let descriptor = DESCRIPTORS.iter().find(take)?;
        let _owned_by_the_table = file.into_raw_fd();
        Some(Self { descriptor, published: Claims::default() })
    }

    pub fn set(&mut self, claims: Claims) {
        // Bytes enter the second table before they leave the first, so that a reader never misses them.
        self.resize(MAPPED, self.published.mapped, claims.mapped);
        self.resize(ARRIVING, self.published.arriving, claims.arriving);
        self.published = claims;
    }

    fn resize(&self, table: Range<i64>, from: usize, to: usize) {
        let (fd, start) = (self.descriptor.load(Relaxed), table.start + *OWN_SLOT);
        let end = |bytes: usize| start + (bytes.div_ceil(UNIT) as i64).min(SLOT - 1);
        if end(to) > end(from) {
            control(fd, libc::F_OFD_SETLK, libc::F_RDLCK, &(start..end(to)));
        } else if end(to) < end(from) {
            control(fd, libc::F_OFD_SETLK, libc::F_UNLCK, &(end(to)..start + SLOT));
        }
    }
}

impl Drop for Publisher {
    fn drop(&mut self) {
        // Closing is not enough while a child that is being spawned has a copy of the descriptor.
        self.set(Claims::default());
        close(self.descriptor);
    }
}

fn close(descriptor: &AtomicI32) {
    let fd = descriptor.swap(CLOSED, Relaxed);
    if fd != CLOSED {
        // SAFETY: the table owned the descriptor, and no longer lists it.
        unsafe { libc::close(fd) };
    }
}

/// Sets or tests a lock on `range`, which must not be empty. Returns `None` if `fcntl` fails.
fn control(fd: RawFd, command: c_int, kind: c_int, range: &Range<i64>) -> Option<libc::flock> {
    let (l_start, l_len) = (range.start, range.end - range.start);
    let mut lock = libc::flock { l_type: kind as _, l_whence: libc::SEEK_SET as _, l_start, l_len, l_pid: 0 };
    // SAFETY: the kernel checks the descriptor, and writes only to `lock`.
    let result = unsafe { libc::fcntl(fd, command, &mut lock) };
    (result == 0).then_some(lock)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Takes a lock as another process would.
    fn lock(path: &Path, range: Range<i64>) -> File {
        let file = File::open(path).unwrap();
        control(file.as_raw_fd(), libc::F_OFD_SETLK, libc::F_RDLCK, &range).unwrap();
        file
    }

    #[test]
    fn the_claims_of_others_are_added_up_and_ours_are_left_out() {
        let folder = tempfile::tempdir().unwrap();
        let claim = |table: Range<i64>, slot: i64, units| {
            let start = table.start + (*OWN_SLOT + slot * SLOT).rem_euclid(TABLE);
            lock(folder.path(), start..start + units)
        };
        let mut ours = Publisher::open(folder.path()).unwrap();
        ours.set(Claims { arriving: 100 * UNIT, mapped: 100 * UNIT });
        let others = [claim(ARRIVING, 1, 1), claim(ARRIVING, -9, 2), claim(ARRIVING, 77, 4), claim(MAPPED, 1, 8)];
        assert_eq!(of_others(folder.path()), Claims { arriving: 7 * UNIT, mapped: 8 * UNIT });
        drop(others);
        assert_eq!(of_others(folder.path()), Claims::default());
    }

    #[test]
    fn a_claim_grows_shrinks_and_ends_with_its_publisher() {
        let folder = tempfile::tempdir().unwrap();
        let reader = File::open(folder.path()).unwrap();
        let units = || {
            let found = control(reader.as_raw_fd(), libc::F_OFD_GETLK, libc::F_WRLCK, &ARRIVING).unwrap();
            if c_int::from(found.l_type) == libc::F_UNLCK { 0 } else { found.l_len }
        };
        let mut ours = Publisher::open(folder.path()).unwrap();
        for (arriving, expected) in [(1, 1), (9 * UNIT, 9), (4 * UNIT, 4), (0, 0), (usize::MAX, SLOT - 1)] {
            ours.set(Claims { arriving, mapped: 0 });
            assert_eq!(units(), expected);
        }
        drop(ours);
        assert_eq!(units(), 0);
    }

    #[test]
    fn another_programs_lock_is_no_claim() {
        let folder = tempfile::tempdir().unwrap();
        let _whole_file = lock(folder.path(), 0..i64::MAX);
        assert_eq!(of_others(folder.path()), Claims::default());
    }
}
