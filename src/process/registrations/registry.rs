//! The lock over the registrations, and the claims that let a thread work on one without holding it.

#![forbid(unsafe_code)]

use super::records::{Record, Records, Resources, State};
use super::refusal;
use crate::base::error::{Result, ensure};
use crate::base::stats::Stats;
use crate::base::sync::Unpoisoned;
use crate::fence::Uses;
use crate::os::{self, lock};
use crate::region::{Backing, RegionInfo, address_map};
use std::ops::Range;
use std::sync::{Condvar, Mutex, MutexGuard};

pub struct Registry {
    records: Mutex<Records>,
    /// Notified when a record stops being busy.
    claim_ended: Condvar,
}

/// A registration as [`Registry::overlapping`] found it.
pub struct Existing {
    pub info: RegionInfo,
    pub is_import: bool,
}

impl Registry {
    pub const fn new() -> Self {
        Self { records: Mutex::new(Records::new()), claim_ended: Condvar::new() }
    }

    fn lock(&self) -> MutexGuard<'_, Records> {
        self.records.lock().unpoisoned()
    }

    /// Takes the lock once nothing in `range` is busy. Fails if this thread has a claim there, and so would deadlock.
    fn lock_when_idle(&self, range: &Range<usize>) -> Result<MutexGuard<'_, Records>> {
        let mut records = self.lock();
        loop {
            let mut busy = false;
            for record in records.overlapping(range) {
                if let State::Busy { thread } = record.state {
                    ensure!(
                        thread != os::thread::identity(),
                        InvalidArgument,
                        "the range is still being registered; let the progress callback return first"
                    );
                    busy = true;
                }
            }
            if !busy {
                return Ok(records);
            }
            records = self.claim_ended.wait(records).unpoisoned();
        }
    }

    /// Returns the registrations that overlap `range`, once none of them is busy.
    pub fn overlapping(&self, range: &Range<usize>) -> Result<Vec<Existing>> {
        let describe = |record: &Record| Existing {
            info: record.info.clone(),
            is_import: matches!(&record.state, State::Ready(resources) if resources.mapping.is_some()),
        };
        Ok(self.lock_when_idle(range)?.overlapping(range).map(describe).collect())
    }

    /// Claims `range` for this thread to pin. Fails if it overlaps a registration or a region.
    pub fn claim_new(&self, range: &Range<usize>) -> Result<()> {
        let mut records = self.lock_when_idle(range)?;
        let registered: Vec<_> = records.overlapping(range).map(|record| record.info.clone()).collect();
        refusal::check_overlap(range, &registered, &address_map::regions_in(range))?;
        let info = RegionInfo::new(range.clone(), Backing::Pageable);
        records.insert(Record { info, state: State::Busy { thread: os::thread::identity() } });
        Ok(())
    }

    /// Claims the registration at `start` for this thread to unpin, and returns its resources. Fails if there is none,
    /// or if `wanted` rejects it.
    pub fn claim_existing(
        &self,
        start: usize,
        wanted: impl FnOnce(&RegionInfo) -> bool,
    ) -> Result<(RegionInfo, Resources)> {
        let mut records = self.lock_when_idle(&(start..start.saturating_add(1)))?;
        let info = match records.around(start) {
            Some(Record { info, .. }) if info.range.start == start && wanted(info) => info.clone(),
            other => return Err(refusal::not_a_start(start, other.map(|record| record.info.range.start))),
        };
        let busy = State::Busy { thread: os::thread::identity() };
        match records.update(start, |record| std::mem::replace(&mut record.state, busy)) {
            State::Ready(resources) => Ok((info, resources)),
            State::Busy { .. } => unreachable!("the range is idle"),
        }
    }

    /// Ends this thread's claim, and leaves the range registered.
    pub fn commit(&self, info: RegionInfo, resources: Resources) {
        self.lock().update(info.range.start, |record| *record = Record { info, state: State::Ready(resources) });
        self.claim_ended.notify_all();
    }

    /// Ends this thread's claim on the range at `start`, and unlists it.
    pub fn remove(&self, start: usize) {
        self.lock().remove(start);
        self.claim_ended.notify_all();
    }

    /// Locks the pages of a claimed range with `mlock`.
    pub fn lock_pages(&self, range: &Range<usize>) -> Result<()> {
        // This comes first, so that a neighbour that is unregistered meanwhile leaves a shared page locked.
        self.lock().update(range.start, |record| record.info.backing = Backing::OsLocked);
        lock::lock(&os::pages_of(range))
    }

    /// Unlocks the pages of a claimed range. `mlock` keeps no count, so the first and the last page stay locked if
    /// another registration lies on them.
    pub fn unlock_pages(&self, range: &Range<usize>) {
        let mut records = self.lock();
        records.update(range.start, |record| record.info.backing = Backing::Pageable);
        let (mut pages, page) = (os::pages_of(range), os::page_size());
        let is_shared = |start| {
            records.overlapping(&(start..start + page)).any(|neighbour| neighbour.info.backing == Backing::OsLocked)
        };
        if is_shared(pages.start) {
            pages.start += page;
        }
        if is_shared(pages.end - page) {
            pages.end -= page;
        }
        if !pages.is_empty() {
            lock::unlock(&pages);
        }
    }

    /// Returns whether a page of `range` holds a range that the driver has registered with this value of `read_only`.
    pub fn shares_a_page_with(&self, range: &Range<usize>, read_only: bool) -> bool {
        self.lock()
            .overlapping(&os::pages_of(range))
            .any(|other| other.info.backing == Backing::Registered && other.info.read_only == read_only)
    }

    /// Runs `read` on the registration that contains `address`. Returns `None` if there is none, or if it is busy.
    pub fn read<R>(&self, address: usize, read: impl FnOnce(&RegionInfo) -> R) -> Option<R> {
        match self.lock().around(address)? {
            Record { info, state: State::Ready(_) } => Some(read(info)),
            Record { state: State::Busy { .. }, .. } => None,
        }
    }

    /// Runs `work` on the uses of the registration at `start`. Returns `None` if there is none, or if it is busy.
    pub fn with_uses<R>(&self, start: usize, work: impl FnOnce(&mut Uses) -> R) -> Option<R> {
        self.lock().uses_mut(start).map(work)
    }

    pub fn stats(&self) -> Stats {
        self.lock().stats()
    }

    /// Returns the registrations by address, and the statistics of the same moment.
    pub fn list(&self) -> (Vec<RegionInfo>, Stats) {
        let records = self.lock();
        (records.list(), records.stats())
    }
}
