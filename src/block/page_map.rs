//! The page map: from a block's address to its record. Any thread reads it without a lock, and without touching the
//! block.
//!
//! Each GiB of addresses has a leaf, of which only the pages near a block's start are ever touched. Leaves are never
//! freed, and records live for ever, so a reader that races with a writer sees an old record at worst.

use crate::base::error::{Result, ensure};
use crate::base::units::{GIB, MIB};
use crate::heap::class::{IO_UNIT, UNIT};
use crate::os::mapping::Mapping;
use std::ops::Range;
use std::ptr::{null_mut, without_provenance_mut};
use std::sync::atomic::{AtomicPtr, Ordering::*};

/// Linux returns no higher address unless asked to.
const ADDRESSES: usize = 1 << 48;
/// A long block is also inserted at each multiple of this, which bounds the search from an inner address.
const STRIDE: usize = 2 * MIB;
/// Left where a block started. No record can have this address.
const TOMBSTONE: usize = 1;

struct Leaf<T> {
    /// For blocks that start on a page: all large ones, which therefore take little of the map.
    pages: [AtomicPtr<T>; GIB / IO_UNIT],
    units: [AtomicPtr<T>; GIB / UNIT],
    strides: [AtomicPtr<T>; GIB / STRIDE],
}

pub struct PageMap<T: 'static> {
    leaves: [AtomicPtr<Leaf<T>>; ADDRESSES / GIB],
}

impl<T: Sync> PageMap<T> {
    pub const fn new() -> Self {
        Self { leaves: [const { AtomicPtr::new(null_mut()) }; ADDRESSES / GIB] }
    }

    /// Makes room for blocks anywhere in `range`.
    pub fn prepare(&self, range: &Range<usize>) -> Result<()> {
        ensure!(range.end <= ADDRESSES, Unsupported, "the system gave memory at {:#x}, beyond 48 bits", range.start);
        for slot in &self.leaves[range.start / GIB..range.end.div_ceil(GIB)] {
            if slot.load(Acquire).is_null() {
                let leaf = Mapping::sparse(size_of::<Leaf<T>>())?;
                if slot.compare_exchange(null_mut(), leaf.range().start as *mut _, AcqRel, Acquire).is_ok() {
                    leaf.leak();
                }
            }
        }
        Ok(())
    }

    /// Inserts a block that lies in a prepared range.
    pub fn insert(&self, block: &Range<usize>, record: &'static T) {
        let record = std::ptr::from_ref(record).cast_mut();
        let strides = ((block.start + 1).next_multiple_of(STRIDE)..block.end).step_by(STRIDE);
        for slot in strides.map(|address| self.stride(address)).chain([self.start(block.start)]) {
            slot.expect("the range is prepared").store(record, Release);
        }
    }

    pub fn remove(&self, start: usize) {
        if let Some(slot) = self.start(start) {
            slot.store(without_provenance_mut(TOMBSTONE), Release);
        }
    }

    /// The record of the block that starts in the same unit as `address`.
    #[inline]
    pub fn get(&self, address: usize) -> Option<&'static T> {
        Self::record(self.start(address)?)
    }

    /// Starts fetching what [`Self::get`] needs.
    #[inline]
    pub fn prefetch(&self, address: usize) {
        self.start(address).into_iter().for_each(crate::os::copy::prefetch);
    }

    /// Whether a block starts at `address`, or once did.
    pub fn has_ever_started(&self, address: usize) -> bool {
        address.is_multiple_of(UNIT) && self.start(address).is_some_and(|slot| !slot.load(Acquire).is_null())
    }

    /// Up to three records. If a block contains `address`, its record is among them. The caller checks each.
    pub fn candidates(&self, address: usize) -> impl Iterator<Item = &'static T> {
        let back = move |step: usize, count: usize| (0..count).map_while(move |i| (address / step).checked_sub(i));
        let units = back(UNIT, IO_UNIT / UNIT).find_map(|unit| self.get(unit * UNIT));
        let pages = back(IO_UNIT, address % STRIDE / IO_UNIT + 1);
        let page = std::iter::once_with(move || pages.clone().find_map(|page| self.get(page * IO_UNIT)));
        units.into_iter().chain(self.stride(address).and_then(Self::record)).chain(page.flatten())
    }

    #[inline]
    fn start(&self, address: usize) -> Option<&AtomicPtr<T>> {
        let (leaf, offset) = (self.leaf(address)?, address % GIB);
        Some(if offset % IO_UNIT < UNIT { &leaf.pages[offset / IO_UNIT] } else { &leaf.units[offset / UNIT] })
    }

    fn stride(&self, address: usize) -> Option<&AtomicPtr<T>> {
        Some(&self.leaf(address)?.strides[address % GIB / STRIDE])
    }

    #[inline]
    fn leaf(&self, address: usize) -> Option<&Leaf<T>> {
        // SAFETY: a leaf is zeroed memory that is never unmapped, and zero is a null `AtomicPtr`.
        unsafe { self.leaves.get(address / GIB)?.load(Acquire).as_ref() }
    }

    #[inline]
    fn record(slot: &AtomicPtr<T>) -> Option<&'static T> {
        let record = slot.load(Acquire);
        // SAFETY: anything else in a slot came from a `&'static T`.
        (record.addr() > TOMBSTONE).then(|| unsafe { &*record })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::heap::class;

    #[test]
    fn every_inner_address_leads_to_its_block() {
        static MAP: PageMap<Range<usize>> = PageMap::new();
        let mut random = fastrand::Rng::with_seed(1);
        let mut next = 7 * GIB - 40 * MIB;
        MAP.prepare(&(next..9 * GIB)).unwrap();
        let blocks = Vec::leak(Vec::from_iter((0..600).map(|_| {
            let len = class::block_len((8.0 + 15.0 * random.f64()).exp2() as usize);
            let start = next.next_multiple_of(class::alignment(len));
            next = start + len;
            start..next
        })));
        blocks.iter().for_each(|block| MAP.insert(block, block));
        for block in &*blocks {
            assert_eq!(MAP.get(block.start), Some(block));
            for address in [block.start, block.end - 1, random.usize(block.clone())] {
                assert_eq!(MAP.candidates(address).find(|other| other.contains(&address)), Some(block));
            }
        }
        MAP.remove(blocks[0].start);
        assert!(MAP.get(blocks[0].start).is_none() && MAP.has_ever_started(blocks[0].start));
        assert!([0, 1, GIB, usize::MAX].iter().all(|&address| MAP.candidates(address).next().is_none()));
    }
}
