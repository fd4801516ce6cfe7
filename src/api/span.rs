//! Ranges of elements by address, and the checks that their parts lie inside them.

use super::elements::element_count;
use crate::base::error::{Result, ensure};
use std::ops::{Bound, RangeBounds};

/// The address of some elements on the host or a GPU, and their number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Span {
    pub address: usize,
    pub len: usize,
}

/// `count` runs of `len` elements that start `stride` apart, such as the rows of a 2D copy or the blocks of a plane.
#[derive(Clone, Copy)]
pub(super) struct Runs {
    pub start: usize,
    pub stride: usize,
    pub len: usize,
    pub count: usize,
}

impl Span {
    pub fn of<T>(slice: &[T]) -> Self {
        Self { address: slice.as_ptr() as usize, len: slice.len() }
    }

    /// For a slice that is written through the address.
    pub fn of_mut<T>(slice: &mut [T]) -> Self {
        Self { address: slice.as_mut_ptr() as usize, len: slice.len() }
    }

    pub fn part<T>(self, range: impl RangeBounds<usize>) -> Result<Self> {
        let start = match range.start_bound() {
            Bound::Included(&start) => start as u128,
            Bound::Excluded(&before) => before as u128 + 1,
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&last) => last as u128 + 1,
            Bound::Excluded(&end) => end as u128,
            Bound::Unbounded => self.len as u128,
        };
        let len = self.len;
        ensure!(
            start <= end && end <= len as u128,
            InvalidArgument,
            "{start}..{end} is not a range within {len} elements"
        );
        Ok(Self { address: self.address + start as usize * size_of::<T>(), len: (end - start) as usize })
    }

    /// Returns the address of the first of `runs`, and their stride in bytes. If they do not fit, the error is the
    /// element at which the last one ends.
    pub fn locate<T>(self, runs: Runs) -> Result<(usize, usize), u128> {
        let Runs { start, len, count, .. } = runs;
        // The stride of a single run means nothing, and might overflow.
        let stride = if count > 1 { runs.stride } else { len };
        let end = start as u128 + count.saturating_sub(1) as u128 * stride as u128 + len as u128;
        if end > self.len as u128 {
            return Err(end);
        }
        Ok((self.address + start * size_of::<T>(), stride * size_of::<T>()))
    }

    pub fn cast<T, U>(self) -> Result<Self> {
        Ok(Self { len: element_count::<U>(self.address, self.len * size_of::<T>())?, ..self })
    }
}
