//! One allocation from the driver.

use crate::fence::Reclaimable;
use std::cmp::Ordering;

/// Allocations are ordered by length and then by address, which is the order of a best-fit search.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Allocation {
    start: usize,
    len: usize,
}

impl Allocation {
    pub fn new(start: usize, len: usize) -> Self {
        Self { start, len }
    }

    pub fn start(&self) -> usize {
        self.start
    }
}

impl Reclaimable for Allocation {
    fn bytes(&self) -> usize {
        #[cfg(test)]
        LENGTH_READS.set(LENGTH_READS.get() + 1);
        self.len
    }
}

impl Ord for Allocation {
    fn cmp(&self, other: &Self) -> Ordering {
        (self.bytes(), self.start).cmp(&(other.bytes(), other.start))
    }
}

impl PartialOrd for Allocation {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

#[cfg(test)]
thread_local! {
    /// How often this thread has read or compared an allocation's length, which tests take as the measure of work.
    pub static LENGTH_READS: std::cell::Cell<usize> = const { std::cell::Cell::new(0) };
}
