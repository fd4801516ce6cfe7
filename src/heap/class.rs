//! How sizes are rounded, and grouped into classes for the caches.

use crate::base::units::MIB;

/// Every block starts on, and is as long as, a multiple of this.
pub const UNIT: usize = 256;
/// The same for blocks of this size and more, so that direct I/O works.
pub const IO_UNIT: usize = 4096;
/// The largest block that has a class.
pub const LARGEST: usize = 8 * MIB;
/// More than the classes that there are, and a power of two, so that a mask takes the place of a bounds check.
pub const COUNT: usize = 64;

#[inline]
pub const fn alignment(size: usize) -> usize {
    if size > IO_UNIT - UNIT { IO_UNIT } else { UNIT }
}

/// The length of the block that serves `size` bytes.
#[inline]
pub const fn block_len(size: usize) -> usize {
    let mask = alignment(size) - 1;
    (size + mask) & !mask
}

/// Rounds up to a power of two, without the division of `next_multiple_of`.
#[inline]
pub fn align_up(address: usize, alignment: usize) -> usize {
    (address + alignment - 1) & !(alignment - 1)
}

/// The class of a size that is not zero. Sizes above [`LARGEST`] fall in the last class.
#[inline(always)]
pub fn of(size: usize) -> usize {
    static CLASSES: [u8; len_index(LARGEST) + 1] = {
        let (mut classes, mut len) = ([0; _], UNIT);
        while len <= LARGEST {
            classes[len_index(len)] = of_len(len) as u8;
            len = block_len(len + 1);
        }
        classes
    };
    CLASSES[len_index(size).min(CLASSES.len() - 1)] as usize % COUNT
}

/// Numbers the lengths that [`block_len`] gives, from 0. The table of classes is then short enough to stay in cache.
#[inline(always)]
const fn len_index(size: usize) -> usize {
    let last = size.wrapping_sub(1);
    let (in_units, in_io_units) = (last / UNIT, IO_UNIT / UNIT - 1 + last / IO_UNIT);
    if in_units < in_io_units { in_units } else { in_io_units }
}

/// The longest length in the class of `len`, which is a block's length of at most [`LARGEST`].
#[inline]
pub fn longest_len(len: usize) -> usize {
    if len <= IO_UNIT { len } else { align_up(len, 1 << ((len - 1).ilog2() - 2)) }
}

/// One class for each length up to [`IO_UNIT`], then four for each doubling.
///
/// Blocks are cut to their own length, not their class's, so that `n` blocks fit in `n` times their size.
const fn of_len(len: usize) -> usize {
    let last = len - 1;
    if len <= IO_UNIT {
        return last / UNIT;
    }
    let doubling = last.ilog2();
    IO_UNIT / UNIT + 4 * (doubling - IO_UNIT.ilog2()) as usize + ((last >> (doubling - 2)) & 3)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_of_one_class_share_an_alignment_and_differ_by_a_quarter_at_most() {
        assert!(of_len(LARGEST) < COUNT);
        let mut smallest = [0; COUNT];
        for size in (1..=LARGEST).step_by(61) {
            let len = block_len(size);
            assert!(len >= size && len - size < IO_UNIT && len.is_multiple_of(alignment(size)));
            assert_eq!(of(size), of_len(len), "{size}");
            let first = &mut smallest[of(size)];
            if *first == 0 {
                *first = len;
            }
            assert!(len <= *first + *first / 4 && alignment(len) == alignment(*first), "{len} and {first}");
        }
    }

    #[test]
    fn the_longest_length_of_a_class_is_the_last_before_the_next_class() {
        for len in (1..LARGEST).step_by(61).map(block_len) {
            let longest = longest_len(len);
            assert!(longest >= len && longest == block_len(longest), "{len}");
            assert!(of_len(longest) == of_len(len) && of_len(block_len(longest + 1)) > of_len(len), "{len}");
        }
    }
}
