//! The two-level index that finds the next bin of free extents in constant time.

use super::class::UNIT;

const ROW_BITS: u32 = 5;
const ROW: usize = 1 << ROW_BITS;
const ROWS: usize = 48;

pub const COUNT: usize = ROWS * ROW;
/// In the bins below this one, all extents have the same length.
pub const FIRST_MIXED: usize = 2 * ROW;

/// The end of a list of nodes.
pub const NONE: u32 = u32::MAX;

pub struct Bins {
    /// Bit `r` is set when `columns[r]` is not zero.
    rows: u64,
    columns: [u32; ROWS],
    heads: Vec<u32>,
}

/// The bin of a length. A higher bin holds only longer extents.
pub fn of(len: usize) -> usize {
    let units = len / UNIT;
    if units < ROW {
        return units;
    }
    let shift = units.ilog2() - ROW_BITS;
    shift as usize * ROW + (units >> shift)
}

impl Default for Bins {
    fn default() -> Self {
        Self { rows: 0, columns: [0; ROWS], heads: vec![NONE; COUNT] }
    }
}

impl Bins {
    pub fn head(&self, bin: usize) -> u32 {
        self.heads[bin]
    }

    pub fn set_head(&mut self, bin: usize, node: u32) {
        let (row, bit) = (bin / ROW, 1 << (bin % ROW));
        self.heads[bin] = node;
        if node != NONE {
            self.columns[row] |= bit;
            self.rows |= 1 << row;
        } else {
            self.columns[row] &= !bit;
            if self.columns[row] == 0 {
                self.rows &= !(1 << row);
            }
        }
    }

    /// The bins that hold something, from `first` upward.
    pub fn occupied_from(&self, first: usize) -> impl Iterator<Item = usize> {
        let mut next = first;
        std::iter::from_fn(move || self.first_occupied(next).inspect(|bin| next = bin + 1))
    }

    fn first_occupied(&self, from: usize) -> Option<usize> {
        let row = from / ROW;
        let here = self.columns.get(row)? >> (from % ROW);
        if here != 0 {
            return Some(from + here.trailing_zeros() as usize);
        }
        let row = row + 1 + (self.rows >> (row + 1)).trailing_zeros() as usize;
        Some(row * ROW + self.columns.get(row)?.trailing_zeros() as usize)
    }

    pub fn last_occupied(&self) -> Option<usize> {
        let row = self.rows.checked_ilog2()? as usize;
        Some(row * ROW + self.columns[row].ilog2() as usize)
    }
}
