//! Plans a growth into one gap.

use super::class::align_up;
use std::ops::Range;

/// What a growth has to achieve.
#[derive(Clone, Copy, Debug)]
pub struct Need {
    /// A block of this length must fit afterwards. Free extents beside the gap count toward it.
    pub len: usize,
    pub alignment: usize,
    /// No less than this is added.
    pub at_least: usize,
}

/// A way to meet a [`Need`].
#[derive(Clone, Copy, Debug)]
pub struct Plan {
    pub(super) gap: u32,
    pub(super) start: usize,
    /// The bytes to add.
    pub len: usize,
    /// Whether its claim keeps the neighbours even if other requests could use them.
    pub exclusive: bool,
    /// Whether the block will reach into the free extent below the gap, and into the one above it.
    pub(super) uses_below: bool,
    pub(super) uses_above: bool,
}

/// A gap, and the lengths of the free extents that touch it.
pub struct Gap {
    pub id: u32,
    pub range: Range<usize>,
    pub free_below: usize,
    pub free_above: usize,
}

impl Gap {
    pub fn plan(&self, need: Need, granule: usize) -> Option<Plan> {
        let block_start = align_up(self.range.start - self.free_below, need.alignment);
        let block_end = block_start + need.len;
        // What a large alignment skips stays a gap.
        let start = self.range.start + block_start.saturating_sub(self.range.start) / granule * granule;
        if start >= self.range.end {
            return None;
        }
        let room = self.range.end - start;
        let len = block_end.saturating_sub(start).max(need.at_least).max(1).next_multiple_of(granule);
        let uses_below = need.len > 0 && self.free_below > 0 && start == self.range.start;
        if len <= room {
            Some(Plan { gap: self.id, start, len, exclusive: false, uses_below, uses_above: false })
        } else if need.at_least <= room && block_end <= self.range.end + self.free_above {
            Some(Plan {
                gap: self.id,
                start,
                len: room,
                exclusive: false,
                uses_below,
                uses_above: block_end > self.range.end,
            })
        } else {
            None
        }
    }
}
