//! Whether the kernel would let the driver pin a range.
//!
//! The real driver's cost does not depend on the number of mappings in the process. Neither does this on Linux 6.11 and
//! later, so that a test of the library's cost does not measure the simulation's.

use std::ffi::CStr;
use std::fs::File;
use std::ops::Range;
use std::os::fd::AsRawFd;

const MAPS: &str = "/proc/self/maps";

/// A readable mapping.
struct Readable {
    end: usize,
    pinnable_for_writing: bool,
}

impl Readable {
    fn new(end: usize, writable: bool, shared: bool, name: &str) -> Self {
        let on_disk = name.starts_with('/') && !name.starts_with("/memfd:") && !name.starts_with("/dev/");
        Self { end, pinnable_for_writing: writable && !(shared && on_disk) }
    }

    /// Asks with `PROCMAP_QUERY`, whose struct is 13 words. Returns `None` if the kernel lacks that, too.
    fn queried(maps: &File, address: usize) -> Option<Self> {
        const PROCMAP_QUERY: u32 = 0xC068_6611;
        const READ: usize = 1;
        const WRITE: usize = 2;
        const SHARED: usize = 8;
        let mut name = [0u8; 4096];
        let mut words = [13 * 8, READ, address, 0, 0, 0, 0, 0, 0, 0, name.len(), name.as_mut_ptr() as usize, 0];
        // SAFETY: the kernel writes only to `words` and `name`, whose sizes it is told.
        if unsafe { libc::ioctl(maps.as_raw_fd(), PROCMAP_QUERY as _, words.as_mut_ptr()) } != 0 {
            return None;
        }
        let [_, _, _, _, end, flags, ..] = words;
        let name = CStr::from_bytes_until_nul(&name).ok()?.to_string_lossy();
        Some(Self::new(end, flags & WRITE != 0, flags & SHARED != 0, &name))
    }

    fn listed(address: usize) -> Option<Self> {
        std::fs::read_to_string(MAPS).ok()?.lines().find_map(|line| {
            let fields: Vec<_> = line.split_whitespace().collect();
            let bounds: Vec<_> = fields[0].split('-').map(|hex| usize::from_str_radix(hex, 16).unwrap()).collect();
            let (access, name) = (fields[1], fields.get(5).unwrap_or(&""));
            let found = (bounds[0]..bounds[1]).contains(&address) && access.starts_with('r');
            found.then(|| Self::new(bounds[1], access.contains('w'), access.ends_with('s'), name))
        })
    }
}

/// Returns whether all of `range` can be pinned for writing, or `None` if it is not even all readable.
pub fn protection(range: &Range<usize>) -> Option<bool> {
    let (mut reached, mut writable) = (range.start, true);
    while reached < range.end {
        // The file is closed again at once, since a test may leave only one descriptor free.
        let queried = Readable::queried(&File::open(MAPS).ok()?, reached);
        let mapping = queried.or_else(|| Readable::listed(reached))?;
        writable &= mapping.pinnable_for_writing;
        reached = mapping.end;
    }
    Some(writable)
}
