//! Finds the longest free extent without scanning a long free list.
//!
//! The longest extent is in the last occupied bin. A short list is scanned. Once a bin is crowded, its lengths are
//! counted in an ordered map until it is empty again. So only a fragmented heap pays for the map.

use super::bins;
use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

const CROWDED: u8 = 64;

pub struct Largest {
    /// The length of each bin's list. It stays at [`CROWDED`] from when it gets there until the bin is empty.
    counts: Box<[u8; bins::COUNT]>,
    /// How many extents of each length the crowded bins have.
    lengths: BTreeMap<usize, u32>,
}

#[derive(PartialEq, Eq)]
#[must_use]
pub enum Crowding {
    Unchanged,
    /// The caller has to pass all of the bin to [`Largest::index`].
    Began,
}

impl Default for Largest {
    fn default() -> Self {
        Self { counts: Box::new([0; bins::COUNT]), lengths: BTreeMap::new() }
    }
}

impl Largest {
    #[inline]
    pub fn add(&mut self, bin: usize, len: usize) -> Crowding {
        if bin < bins::FIRST_MIXED {
            return Crowding::Unchanged;
        }
        if self.counts[bin] == CROWDED {
            self.index([len]);
            return Crowding::Unchanged;
        }
        self.counts[bin] += 1;
        if self.counts[bin] == CROWDED { Crowding::Began } else { Crowding::Unchanged }
    }

    #[inline(never)]
    pub fn index(&mut self, lens: impl IntoIterator<Item = usize>) {
        for len in lens {
            *self.lengths.entry(len).or_default() += 1;
        }
    }

    #[inline]
    pub fn remove(&mut self, bin: usize, len: usize, was_last: bool) {
        if bin < bins::FIRST_MIXED {
            return;
        }
        if self.counts[bin] == CROWDED {
            self.unindex(len);
        } else {
            self.counts[bin] -= 1;
        }
        if was_last {
            self.counts[bin] = 0;
        }
    }

    #[inline(never)]
    fn unindex(&mut self, len: usize) {
        if let Entry::Occupied(mut count) = self.lengths.entry(len) {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
            }
        }
    }

    /// The longest of `lens`, which are those of the last occupied bin. It reads fewer than [`CROWDED`] of them.
    pub fn in_last_bin(&self, bin: usize, mut lens: impl Iterator<Item = usize>) -> usize {
        let longest = if bin < bins::FIRST_MIXED {
            lens.next()
        } else if self.counts[bin] == CROWDED {
            self.lengths.keys().next_back().copied()
        } else {
            lens.max()
        };
        longest.unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::units::{KIB, MIB};

    #[test]
    fn a_long_free_list_is_not_scanned() {
        for len in [4 * KIB, MIB] {
            let (mut largest, bin) = (Largest::default(), bins::of(len));
            for count in 1..=10_000 {
                if largest.add(bin, len) == Crowding::Began {
                    largest.index(vec![len; count]);
                }
                let mut read = 0;
                assert_eq!(largest.in_last_bin(bin, std::iter::repeat_n(len, count).inspect(|_| read += 1)), len);
                assert!(read < CROWDED as usize, "{read} of {count} lengths were read");
            }
        }
    }
}
