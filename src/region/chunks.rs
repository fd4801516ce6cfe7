//! Splits a range into the chunks in which it is registered.
//!
//! Other threads' launches wait for each registration, so chunks are short. One copy cannot span two registrations, so
//! chunks end only where blocks do.

#![forbid(unsafe_code)]

use crate::base::error::{Result, ensure};
use crate::base::units::{Bytes, MIB, round_down};
use crate::driver;
use crate::os::{self, HUGE_PAGE};
use std::ops::Range;

/// The usual length of a chunk. Registering it delays launches by 2 to 4 ms, and larger chunks are no faster.
pub const CHUNK: usize = 64 * MIB;

/// A range split into equal parts, of which the last may be short.
#[derive(Clone)]
pub struct Chunks {
    range: Range<usize>,
    each: usize,
}

/// Checks a caller's `block_size` against the `size` of the whole request.
pub fn check_block_size(block_size: Option<usize>, size: usize) -> Result<()> {
    let block_size = block_size.unwrap_or(size);
    ensure!(block_size <= size, InvalidArgument, "block_size is {block_size}, above the size of {size}");
    Ok(())
}

/// Returns the fewest blocks that make up whole pages. A page size is a power of two.
pub fn blocks_in_whole_pages(block_size: usize, page: usize) -> usize {
    page >> block_size.trailing_zeros().min(page.trailing_zeros())
}

/// Returns as many blocks as fit in [`CHUNK`]. Chunks that share no page register a little faster, so up to half of the
/// blocks are given up to end on a huge page, or else on a base page.
fn blocks_per_chunk(block_size: usize) -> usize {
    let most = (CHUNK / block_size).max(1);
    for page in [HUGE_PAGE, os::page_size()] {
        let count = round_down(most, blocks_in_whole_pages(block_size, page));
        if 2 * count >= most {
            return count;
        }
    }
    most
}

impl Chunks {
    /// Returns `range` as one chunk.
    pub fn whole(range: Range<usize>) -> Self {
        Self { each: range.len(), range }
    }

    /// Splits `range` at multiples of `block_size` from its start. Fails if this machine cannot register such a chunk.
    pub fn for_blocks(range: Range<usize>, block_size: usize) -> Result<Self> {
        let chunks = Self { each: (blocks_per_chunk(block_size) * block_size).min(range.len()), range };
        let limit = driver::largest_registration();
        ensure!(
            chunks.iter().all(|chunk| os::pages_of(&chunk).len() <= limit.bytes),
            Unsupported,
            "{} would be one registration, and {} cannot take more than {}; set a block_size below that",
            Bytes(chunks.each),
            limit.imposed_by,
            Bytes(limit.bytes)
        );
        Ok(chunks)
    }

    pub fn range(&self) -> Range<usize> {
        self.range.clone()
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = Range<usize>> + use<> {
        split(self.range(), self.each)
    }

    /// Returns the length of every chunk but the last.
    pub fn each(&self) -> usize {
        self.each
    }

    /// Returns the chunk that contains `address`.
    pub fn around(&self, address: usize) -> Range<usize> {
        let start = self.range.start + round_down(address - self.range.start, self.each);
        start..self.range.end.min(start + self.each)
    }
}

/// Splits `range` into parts of `each` bytes, of which the last may be short.
pub(super) fn split(range: Range<usize>, each: usize) -> impl ExactSizeIterator<Item = Range<usize>> {
    let end = range.end;
    range.step_by(each).map(move |start| start..end.min(start + each))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::units::GIB;

    #[test]
    fn chunks_cover_the_range_and_cut_no_block() {
        let mut random = fastrand::Rng::with_seed(4);
        for _ in 0..300 {
            let block = (30.0 * random.f64()).exp2() as usize;
            let (start, len) = (random.usize(1..GIB), random.usize(block..8 * GIB));
            let chunks = Chunks::for_blocks(start..start + len, block).unwrap();
            let mut reached = start;
            for chunk in chunks.iter() {
                assert!(chunk.start == reached && (chunk.start - start).is_multiple_of(block));
                assert!(chunk.len() <= CHUNK.max(block) && (chunk.len() >= CHUNK / 4 || chunk.end == start + len));
                assert_eq!(chunks.around(random.usize(chunk.clone())), chunk);
                reached = chunk.end;
            }
            assert_eq!(reached, start + len);
        }
    }

    #[test]
    fn a_chunk_ends_on_a_page_unless_that_would_halve_it() {
        assert_eq!(blocks_per_chunk(5 * MIB), 12);
        assert_eq!(blocks_per_chunk(3 * MIB), 20);
        assert_eq!(blocks_per_chunk(100), 1 << 19);
        assert!((blocks_per_chunk(1001) * 1001).is_multiple_of(os::page_size()));
        assert_eq!(blocks_per_chunk(MIB + 1), 63);
        assert_eq!(blocks_per_chunk(GIB + 1), 1);
    }
}
