//! The contents of blocks. Each is a stretch of one endless noise, so any part can be written again or checked alone.

use std::sync::LazyLock;

/// A prime, so that the noise never lines up with a block.
pub const PERIOD: usize = 65521;

pub static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    (1..=PERIOD as u64).map(|at| ((at * at).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 56) as u8).collect()
});

pub fn map(size: usize, sharing: i32) -> usize {
    let access = libc::PROT_READ | libc::PROT_WRITE;
    let memory = unsafe { libc::mmap(std::ptr::null_mut(), size, access, sharing | libc::MAP_ANONYMOUS, -1, 0) };
    assert!(memory != libc::MAP_FAILED);
    memory as usize
}

/// Memory that has, or should have, the noise from `phase` on. The simulated GPU's memory is within reach too.
#[derive(Clone, Copy, Debug)]
pub struct Stretch {
    pub address: usize,
    pub size: usize,
    pub phase: usize,
}

impl Stretch {
    pub fn end(self) -> usize {
        self.address + self.size
    }

    pub fn overlaps(self, other: Self) -> bool {
        self.address.max(other.address) < self.end().min(other.end())
    }

    pub fn part(self, offset: usize, size: usize) -> Self {
        Self { address: self.address + offset, size, phase: self.phase + offset }
    }

    /// Its first and last bytes, which stand for the whole where touching every page would be slow.
    pub fn ends(self) -> [Self; 2] {
        let size = self.size.min(512);
        [self.part(0, size), self.part(self.size - size, size)]
    }

    fn pieces(self) -> impl Iterator<Item = (*mut u8, &'static [u8])> {
        let mut done = 0;
        std::iter::from_fn(move || {
            let noise = &NOISE[(self.phase + done) % PERIOD..];
            let (at, noise) = (self.address + done, &noise[..noise.len().min(self.size - done)]);
            done += noise.len();
            (!noise.is_empty()).then_some((at as *mut u8, noise))
        })
    }

    pub unsafe fn fill(self) {
        self.pieces().for_each(|(at, noise)| at.copy_from(noise.as_ptr(), noise.len()));
    }

    pub unsafe fn is_intact(self) -> bool {
        self.pieces().all(|(at, noise)| std::slice::from_raw_parts(at, noise.len()) == noise)
    }

    pub unsafe fn is_zero(self) -> bool {
        std::slice::from_raw_parts(self.address as *const u8, self.size) == vec![0; self.size]
    }
}
