//! The state of each registration, and the totals over all of them.

#![forbid(unsafe_code)]

use crate::base::stats::Stats;
use crate::fence::Uses;
use crate::os::mapping::Mapping;
use crate::region::address_map;
use crate::region::budget::Charge;
use crate::region::pinning::ChunkPins;
use crate::region::{Backing, RegionInfo};
use std::collections::BTreeMap;
use std::ops::Range;

/// What a registration owns.
#[derive(Default)]
pub struct Resources {
    pub pins: ChunkPins,
    pub uses: Uses,
    /// The mapping of an import.
    pub mapping: Option<Mapping>,
    pub charge: Charge,
}

pub enum State {
    /// This thread is pinning or unpinning the range, and has its resources.
    Busy {
        thread: usize,
    },
    Ready(Resources),
}

pub struct Record {
    pub info: RegionInfo,
    pub state: State,
}

impl Record {
    /// A busy range is listed as pageable before it is pinned and after it is unpinned, and is then not counted.
    fn is_counted(&self) -> bool {
        matches!(self.state, State::Ready(_)) || self.info.backing != Backing::Pageable
    }

    /// Returns its share of the registered and of the pageable bytes.
    fn counted_bytes(&self) -> (usize, usize) {
        let len = if self.is_counted() { self.info.range.len() } else { 0 };
        (len, if self.info.backing == Backing::Pageable { len } else { 0 })
    }
}

/// The records by their start. The address map lists them too, unless a region has evicted them from it.
pub struct Records {
    by_start: BTreeMap<usize, Record>,
    registered_bytes: usize,
    pageable_bytes: usize,
}

impl Records {
    pub const fn new() -> Self {
        Self { by_start: BTreeMap::new(), registered_bytes: 0, pageable_bytes: 0 }
    }

    /// Adds a record that overlaps no other.
    pub fn insert(&mut self, record: Record) {
        address_map::insert_registration(&record.info.range);
        self.recount((0, 0), record.counted_bytes());
        self.by_start.insert(record.info.range.start, record);
    }

    pub fn remove(&mut self, start: usize) {
        if let Some(record) = self.by_start.remove(&start) {
            address_map::remove_registration(&record.info.range);
            self.recount(record.counted_bytes(), (0, 0));
        }
    }

    /// Runs `change` on the record at `start`, which must exist and keep its range.
    pub fn update<R>(&mut self, start: usize, change: impl FnOnce(&mut Record) -> R) -> R {
        let record = self.by_start.get_mut(&start).expect("the registration is listed");
        let before = record.counted_bytes();
        let result = change(record);
        let after = record.counted_bytes();
        self.recount(before, after);
        result
    }

    fn recount(&mut self, before: (usize, usize), after: (usize, usize)) {
        self.registered_bytes = self.registered_bytes - before.0 + after.0;
        self.pageable_bytes = self.pageable_bytes - before.1 + after.1;
    }

    /// Returns the record that contains `address`.
    pub fn around(&self, address: usize) -> Option<&Record> {
        let (_, record) = self.by_start.range(..=address).next_back()?;
        record.info.range.contains(&address).then_some(record)
    }

    /// Returns the records that overlap `range`, lowest first.
    pub fn overlapping(&self, range: &Range<usize>) -> impl Iterator<Item = &Record> + use<'_> {
        let first = self.around(range.start).map_or(range.start, |record| record.info.range.start);
        self.by_start.range(first..range.end).map(|(_, record)| record)
    }

    /// Returns the GPU's uses of the registration at `start`, unless it is busy.
    pub fn uses_mut(&mut self, start: usize) -> Option<&mut Uses> {
        match &mut self.by_start.get_mut(&start)?.state {
            State::Ready(resources) => Some(&mut resources.uses),
            State::Busy { .. } => None,
        }
    }

    pub fn stats(&self) -> Stats {
        Stats { registered_bytes: self.registered_bytes, pageable_bytes: self.pageable_bytes, ..Stats::default() }
    }

    /// Returns the registrations that [`Self::stats`] counts, lowest first.
    pub fn list(&self) -> Vec<RegionInfo> {
        self.by_start.values().filter(|record| record.is_counted()).map(|record| record.info.clone()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The address map is shared with other tests, so these use the lowest page, which is never mapped.
    fn busy(range: Range<usize>) -> Record {
        Record { info: RegionInfo::new(range, Backing::Pageable), state: State::Busy { thread: 1 } }
    }

    #[test]
    fn the_totals_follow_every_change_of_state() {
        let mut records = Records::new();
        let totals = |records: &Records| (records.stats().registered_bytes, records.stats().pageable_bytes);
        records.insert(busy(100..110));
        records.insert(busy(110..410));
        assert_eq!((totals(&records), records.list().len()), ((0, 0), 0));
        records.update(100, |record| record.state = State::Ready(Resources::default()));
        records.update(110, |record| record.info.backing = Backing::OsLocked);
        assert_eq!((totals(&records), records.list().len()), ((310, 10), 2));
        records.remove(100);
        assert_eq!(totals(&records), (300, 0));
        records.remove(110);
        assert_eq!(totals(&records), (0, 0));
    }

    #[test]
    fn a_record_is_found_by_any_of_its_bytes_until_it_is_removed() {
        let mut records = Records::new();
        records.insert(busy(1000..1010));
        records.insert(busy(1010..1020));
        let start_around = |records: &Records, address| records.around(address).map(|record| record.info.range.start);
        let found = [999, 1000, 1009, 1010, 1019, 1020].map(|address| start_around(&records, address));
        assert_eq!(found, [None, Some(1000), Some(1000), Some(1010), Some(1010), None]);
        assert_eq!(records.overlapping(&(1000..1011)).count(), 2);
        records.remove(1000);
        assert_eq!(address_map::lookup(1005), (address_map::Occupant::Foreign, 1010));
        records.remove(1010);
    }
}
