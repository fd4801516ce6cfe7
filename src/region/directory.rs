//! Finds our regions by address.

use super::Facts;
use crate::sync::Unpoisoned;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::RwLock;

static REGIONS: RwLock<BTreeMap<usize, Facts>> = RwLock::new(BTreeMap::new());

/// Of a map of disjoint ranges by their start, those that share a byte with `range`, highest first.
pub fn overlapping_in<'a, T>(
    map: &'a BTreeMap<usize, T>,
    range: &Range<usize>,
    end: impl Fn(&T) -> usize,
) -> impl Iterator<Item = &'a T> {
    map.range(..range.end).rev().map(|(_, value)| value).take_while(move |value| end(value) > range.start)
}

/// Lists a region unless it overlaps another.
pub(super) fn insert(facts: &Facts) -> bool {
    let mut regions = REGIONS.write().unpoisoned();
    let vacant = overlapping_in(&regions, &facts.range, |other| other.range.end).next().is_none();
    if vacant {
        regions.insert(facts.range.start, facts.clone());
    }
    vacant
}

pub(super) fn update(facts: &Facts) {
    REGIONS.write().unpoisoned().insert(facts.range.start, facts.clone());
}

pub(super) fn remove(start: usize) {
    REGIONS.write().unpoisoned().remove(&start);
}

/// The regions that share a byte with `range`, highest first.
pub fn overlapping(range: &Range<usize>) -> Vec<Facts> {
    overlapping_in(&REGIONS.read().unpoisoned(), range, |facts| facts.range.end).cloned().collect()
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
    around_in(&REGIONS.read().unpoisoned(), address, |facts| facts.range.clone())
}
