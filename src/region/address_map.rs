//! The one map from a host address to the region or registration that contains it.
//!
//! Its lock is a leaf: no other lock is taken, and no driver call is made, while it is held.

#![forbid(unsafe_code)]

use super::info::RegionInfo;
use crate::base::sync::Unpoisoned;
use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Unbounded};
use std::ops::Range;
use std::sync::RwLock;

static MAP: RwLock<AddressMap> = RwLock::new(AddressMap::new());

/// What is at an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Occupant {
    Region,
    /// The registration that starts at this address. A thread may still be pinning or unpinning it.
    Registration(usize),
    /// Nothing that this library knows of.
    Foreign,
}

struct Entry {
    start: usize,
    /// `None` for a registration, whose state `process::registrations` keeps under its start.
    region: Option<Box<RegionInfo>>,
}

/// Disjoint ranges, keyed by their end. One search thus finds the range around an address, or else the next one.
struct AddressMap {
    by_end: BTreeMap<usize, Entry>,
}

impl AddressMap {
    const fn new() -> Self {
        Self { by_end: BTreeMap::new() }
    }

    #[inline]
    fn lookup(&self, address: usize) -> (Occupant, usize) {
        match self.by_end.range((Excluded(address), Unbounded)).next() {
            None => (Occupant::Foreign, usize::MAX),
            Some((_, entry)) if address < entry.start => (Occupant::Foreign, entry.start),
            Some((&end, entry)) if entry.region.is_some() => (Occupant::Region, end),
            Some((&end, entry)) => (Occupant::Registration(entry.start), end),
        }
    }

    /// Returns the entries that overlap `range` and their ends, lowest first.
    fn overlapping(&self, range: &Range<usize>) -> impl Iterator<Item = (&usize, &Entry)> {
        self.by_end.range((Excluded(range.start), Unbounded)).take_while(|(_, entry)| entry.start < range.end)
    }

    fn insert_region(&mut self, info: &RegionInfo) -> bool {
        let mut evicted = Vec::new();
        for (&end, entry) in self.overlapping(&info.range) {
            if entry.region.is_some() {
                return false;
            }
            evicted.push(end);
        }
        for end in evicted {
            self.by_end.remove(&end);
        }
        self.by_end.insert(info.range.end, Entry { start: info.range.start, region: Some(Box::new(info.clone())) });
        true
    }

    fn insert_registration(&mut self, range: &Range<usize>) {
        if self.overlapping(range).next().is_none() {
            self.by_end.insert(range.end, Entry { start: range.start, region: None });
        }
    }

    /// Removes the entry for exactly `range`, if it is of the given kind. Another may have replaced an evicted one.
    fn remove(&mut self, range: &Range<usize>, is_region: bool) {
        if let Some(entry) = self.by_end.get(&range.end)
            && entry.start == range.start
            && entry.region.is_some() == is_region
        {
            self.by_end.remove(&range.end);
        }
    }
}

/// Returns what is at `address`, and the first address above it where the answer may differ.
#[inline]
pub fn lookup(address: usize) -> (Occupant, usize) {
    MAP.read().unpoisoned().lookup(address)
}

/// Returns the regions that overlap `range`, lowest first.
pub fn regions_in(range: &Range<usize>) -> Vec<RegionInfo> {
    let map = MAP.read().unpoisoned();
    map.overlapping(range).filter_map(|(_, entry)| entry.region.as_deref().cloned()).collect()
}

/// Lists a region. Returns false, and changes nothing, if it overlaps another region.
///
/// Registrations that it overlaps are evicted. The system has reused their addresses, so the program must have unmapped
/// them, as it may after a device reset. They can still be unregistered by their start.
pub(super) fn insert_region(info: &RegionInfo) -> bool {
    MAP.write().unpoisoned().insert_region(info)
}

/// Replaces what is known about a listed region.
pub(super) fn update_region(info: &RegionInfo) {
    if let Some(Entry { region: Some(listed), .. }) = MAP.write().unpoisoned().by_end.get_mut(&info.range.end) {
        **listed = info.clone();
    }
}

pub(super) fn remove_region(range: &Range<usize>) {
    MAP.write().unpoisoned().remove(range, true);
}

/// Lists a registration, unless it overlaps something. The caller has checked that it does not.
pub fn insert_registration(range: &Range<usize>) {
    MAP.write().unpoisoned().insert_registration(range);
}

pub fn remove_registration(range: &Range<usize>) {
    MAP.write().unpoisoned().remove(range, false);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::backing::Backing;

    fn region(range: Range<usize>) -> RegionInfo {
        RegionInfo::new(range, Backing::Mapped)
    }

    #[test]
    fn a_lookup_is_exact_to_the_byte_and_tells_where_its_answer_ends() {
        let mut map = AddressMap::new();
        assert!(map.insert_region(&region(100..200)));
        map.insert_registration(&(200..201));
        map.insert_registration(&(300..400));
        assert_eq!(map.lookup(99), (Occupant::Foreign, 100));
        assert_eq!(map.lookup(100), (Occupant::Region, 200));
        assert_eq!(map.lookup(199), (Occupant::Region, 200));
        assert_eq!(map.lookup(200), (Occupant::Registration(200), 201));
        assert_eq!(map.lookup(201), (Occupant::Foreign, 300));
        assert_eq!(map.lookup(399), (Occupant::Registration(300), 400));
        assert_eq!(map.lookup(400), (Occupant::Foreign, usize::MAX));
        assert_eq!(map.lookup(usize::MAX), (Occupant::Foreign, usize::MAX));
    }

    #[test]
    fn regions_may_touch_but_not_overlap() {
        let mut map = AddressMap::new();
        assert!(map.insert_region(&region(100..200)));
        for overlapping in [50..101, 120..130, 199..300, 50..300] {
            assert!(!map.insert_region(&region(overlapping)));
        }
        assert!(map.insert_region(&region(50..100)) && map.insert_region(&region(200..300)));
        assert_eq!(map.overlapping(&(99..200)).map(|(_, entry)| entry.start).collect::<Vec<_>>(), [50, 100]);
    }

    #[test]
    fn a_region_evicts_a_registration_and_survives_its_removal() {
        let mut map = AddressMap::new();
        map.insert_registration(&(100..200));
        assert!(map.insert_region(&region(100..200)));
        map.remove(&(100..200), false);
        assert_eq!(map.lookup(150), (Occupant::Region, 200));
        map.remove(&(100..200), true);
        assert_eq!(map.lookup(150), (Occupant::Foreign, usize::MAX));
    }
}
