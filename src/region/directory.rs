//! Finds our regions by address.

use super::RegionInfo;
use crate::base::sync::Unpoisoned;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::RwLock;

static REGIONS: RwLock<BTreeMap<usize, RegionInfo>> = RwLock::new(BTreeMap::new());

/// Of a map of disjoint ranges by their start, those that share a byte with `range`, highest first.
pub fn overlapping_in<'a, T>(
    map: &'a BTreeMap<usize, T>,
    range: &Range<usize>,
    end: impl Fn(&T) -> usize,
) -> impl Iterator<Item = &'a T> {
    map.range(..range.end).rev().map(|(_, value)| value).take_while(move |value| end(value) > range.start)
}

/// Lists a region unless it overlaps another.
pub(super) fn insert(info: &RegionInfo) -> bool {
    let mut regions = REGIONS.write().unpoisoned();
    let vacant = overlapping_in(&regions, &info.range, |other| other.range.end).next().is_none();
    if vacant {
        regions.insert(info.range.start, info.clone());
    }
    vacant
}

pub(super) fn update(info: &RegionInfo) {
    REGIONS.write().unpoisoned().insert(info.range.start, info.clone());
}

pub(super) fn remove(start: usize) {
    REGIONS.write().unpoisoned().remove(&start);
}

/// The regions that share a byte with `range`, highest first.
pub fn overlapping(range: &Range<usize>) -> Vec<RegionInfo> {
    overlapping_in(&REGIONS.read().unpoisoned(), range, |info| info.range.end).cloned().collect()
}

/// Of a map of disjoint ranges by their start, the one that holds `address`, or else where the next one starts.
pub fn around_in<T>(
    map: &BTreeMap<usize, T>,
    address: usize,
    range: impl Fn(&T) -> Range<usize>,
) -> Result<Range<usize>, usize> {
    let below = map.range(..=address).next_back().map(|(_, value)| range(value)).filter(|it| it.contains(&address));
    below.ok_or_else(|| map.range(address..).next().map_or(usize::MAX, |(&start, _)| start))
}

/// The region that holds `address`, or else where the next one starts.
pub fn around(address: usize) -> Result<Range<usize>, usize> {
    around_in(&REGIONS.read().unpoisoned(), address, |info| info.range.clone())
}
