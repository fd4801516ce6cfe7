//! Decides how much idle memory a pool gives back, and in which regions.

use crate::pool::config::Keep;
use std::cmp::Reverse;
use std::ops::Range;

/// The default pool tolerates this fraction more than it keeps in whole regions. A block of nearly the amount that it
/// keeps would otherwise be pinned anew after every wait.
const TOLERANCE_DIVISOR: usize = 8;

/// A pool's main arena at the moment when it may shrink.
#[derive(Clone, Copy)]
pub struct Usage {
    pub keep: Keep,
    /// What it holds that is not already being given back.
    pub held: usize,
    /// The part of that which is free or in the transfer cache. With a spare, only what counts toward that.
    pub idle: usize,
    /// What was reserved. Only a trim, or memory pressure, takes the pool below it.
    pub floor: usize,
    /// The idle bytes that the spare thread provides, and the most by which a step of its may exceed them.
    pub spare: usize,
    pub spare_overshoot: usize,
}

/// How much to give back. Regions go whole, so the result may be more than is `wanted`, but not more than `most`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Quota {
    pub wanted: usize,
    pub most: usize,
}

impl Quota {
    pub const ALL: Self = Self::at_least(usize::MAX);

    pub const fn at_least(wanted: usize) -> Self {
        Self { wanted, most: usize::MAX }
    }
}

impl Usage {
    /// The idle memory beyond what the pool keeps, for regions whose release does or does not wait.
    #[inline]
    pub fn excess(&self, waits: bool) -> Quota {
        let (mut kept, tolerated) = match self.keep {
            Keep::Everything => (usize::MAX, 0),
            Keep::Bytes(bytes) => (bytes, 0),
            Keep::InUseOr(bytes) => {
                (bytes.max(self.held - self.idle), if waits { bytes / TOLERANCE_DIVISOR } else { 0 })
            }
        };
        let mut most = self.above_floor().most;
        if self.spare > 0 {
            kept = kept.max(self.spare + self.spare_overshoot);
            most = most.min(self.idle.saturating_sub(self.spare));
        }
        Quota { wanted: self.idle.saturating_sub(kept).min(most).saturating_sub(tolerated), most }
    }

    /// All that was not reserved.
    #[inline]
    pub fn above_floor(&self) -> Quota {
        let bytes = self.held.saturating_sub(self.floor);
        Quota { wanted: bytes, most: bytes }
    }
}

/// Chooses among idle regions that never merge. The longest that fit in what is kept stay, since they can serve any
/// block.
pub fn choose_regions<T>(mut idle: Vec<T>, range: impl Fn(&T) -> Range<usize>, quota: Quota) -> Vec<T> {
    let total: usize = idle.iter().map(|region| range(region).len()).sum();
    let (mut may_stay, mut may_go) = (total.saturating_sub(quota.wanted), quota.most);
    idle.sort_by_key(|region| Reverse(range(region).len()));
    let mut chosen = Vec::new();
    for region in idle {
        let len = range(&region).len();
        if may_stay < len && len <= may_go {
            may_go -= len;
            chosen.push(region);
        } else {
            may_stay = may_stay.saturating_sub(len);
        }
    }
    chosen
}

/// Chooses among idle pieces of reserved addresses. The highest go first, so that what stays is contiguous.
pub fn choose_pieces<T>(mut idle: Vec<T>, range: impl Fn(&T) -> Range<usize>, quota: Quota) -> Vec<T> {
    idle.sort_by_key(|piece| Reverse(range(piece).start));
    let (mut missing, mut chosen, mut too_long) = (quota.wanted, Vec::new(), Vec::new());
    for piece in idle {
        if range(&piece).len() <= missing {
            missing -= range(&piece).len();
            chosen.push(piece);
        } else {
            too_long.push(piece);
        }
    }
    if missing > 0
        && let Some(shortest) = too_long.into_iter().min_by_key(|piece| range(piece).len())
        && range(&shortest).len() - missing <= quota.most - quota.wanted
    {
        chosen.push(shortest);
    }
    chosen
}

#[cfg(test)]
mod tests {
    use super::*;

    fn regions(idle: &[usize], wanted: usize, most: usize) -> Vec<usize> {
        choose_regions(idle.to_vec(), |&len| 0..len, Quota { wanted, most })
    }

    #[test]
    fn the_longest_regions_that_fit_stay() {
        assert_eq!(regions(&[64, 200, 64, 32], 104, usize::MAX), [64, 64]);
        assert_eq!(regions(&[10, 100], 5, usize::MAX), [10]);
        assert_eq!(regions(&[10, 100], 20, usize::MAX), [100]);
        assert_eq!(regions(&[10, 100], usize::MAX, usize::MAX), [100, 10]);
        assert_eq!(regions(&[10, 100], 0, usize::MAX), [0; 0]);
    }

    #[test]
    fn no_more_than_the_most_goes_back() {
        assert_eq!(regions(&[8, 16], 16, 16), [16]);
        assert_eq!(regions(&[4, 16], 12, 12), [4]);
    }

    #[test]
    fn the_highest_pieces_go_and_the_last_overshoots_only_within_the_most() {
        let pieces = |wanted, most| choose_pieces(vec![0..8, 8..12, 12..14], Clone::clone, Quota { wanted, most });
        assert_eq!(pieces(6, 100), [12..14, 8..12]);
        assert_eq!(pieces(3, 6), [12..14, 8..12]);
        assert_eq!(pieces(3, 5).len(), 1);
    }

    #[test]
    fn a_pool_keeps_its_setting_and_what_was_reserved() {
        let usage = Usage { keep: Keep::Bytes(10), held: 100, idle: 70, floor: 0, spare: 0, spare_overshoot: 5 };
        assert_eq!(usage.excess(false).wanted, 60);
        assert_eq!(Usage { floor: 80, ..usage }.excess(false), Quota { wanted: 20, most: 20 });
        assert_eq!(Usage { keep: Keep::Everything, ..usage }.excess(false).wanted, 0);
        assert_eq!(Usage { spare: 20, ..usage }.excess(false), Quota { wanted: 45, most: 50 });
        let default_pool = Usage { keep: Keep::InUseOr(16), ..usage };
        assert_eq!([false, true].map(|waits| default_pool.excess(waits).wanted), [40, 38]);
    }
}
