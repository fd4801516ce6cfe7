//! Unused records. Creating a block takes one, and retiring the block returns it.

use super::handle::Block;
use super::lookup::PAGE_MAP;
use super::record::{BlockShape, Origin, Record};
use crate::base::sync::Unpoisoned;
use crate::os::{HUGE_PAGE, mapping::Mapping};
use std::mem::MaybeUninit;
use std::sync::Mutex;

/// How many records a pool takes from the process at once.
const BATCH: usize = 256;
/// How many a thread takes from its pool at once.
const RUN: usize = 32;
/// After this many slabs, records come by the huge page. Among so many records, a release would otherwise miss the TLB.
const SMALL_SLABS: usize = 64;

/// The unused records of a pool or a thread. A release must not fail, so a record that the list has no room for is
/// never used again.
#[derive(Default)]
pub struct RecordPool(Vec<&'static Record>);

struct Global {
    unused: Vec<&'static Record>,
    /// Every slab ever made, which shows leak checkers that they are still wanted.
    slabs: Vec<&'static [Record]>,
}

static GLOBAL: Mutex<Global> = Mutex::new(Global { unused: Vec::new(), slabs: Vec::new() });

impl RecordPool {
    pub const fn new() -> Self {
        Self(Vec::new())
    }

    /// Makes a released block of memory that no other block has. The page map is prepared for it.
    #[inline]
    pub fn create(&mut self, origin: Origin, shape: &BlockShape) -> Block {
        if self.0.is_empty() {
            self.refill();
        }
        let record = self.0.pop().expect("it was just refilled");
        record.describe(origin, shape);
        PAGE_MAP.insert(&shape.range, record);
        Block::new(record, shape.range.start)
    }

    /// Ends a block.
    #[inline]
    pub fn retire(&mut self, block: Block) {
        PAGE_MAP.remove(block.base());
        if self.0.try_reserve(1).is_ok() {
            self.0.push(block.into_record());
        }
    }

    /// If it is empty, takes a run of neighbouring records from `shared`. Processors prefetch neighbouring cache lines,
    /// so threads whose records alternate would slow each other.
    #[inline]
    pub fn refill_from(&mut self, shared: &mut Self) {
        if self.0.is_empty() {
            if shared.0.is_empty() {
                shared.refill();
            }
            self.0.extend(shared.0.drain(shared.0.len().saturating_sub(RUN)..));
        }
    }

    pub fn append(&mut self, other: &mut Self) {
        move_all(&mut other.0, &mut self.0);
    }

    fn refill(&mut self) {
        let Global { unused, slabs } = &mut *GLOBAL.lock().unpoisoned();
        if unused.is_empty() {
            let huge = if slabs.len() >= SMALL_SLABS { huge_slab() } else { None };
            let slab = huge.unwrap_or_else(|| Vec::leak((0..BATCH).map(|_| Record::default()).collect()));
            slabs.push(slab);
            unused.extend(slab.iter().rev());
        }
        self.0.extend(unused.drain(unused.len().saturating_sub(BATCH)..));
    }
}

impl Drop for RecordPool {
    fn drop(&mut self) {
        if !self.0.is_empty() {
            move_all(&mut self.0, &mut GLOBAL.lock().unpoisoned().unused);
        }
    }
}

fn move_all(from: &mut Vec<&'static Record>, to: &mut Vec<&'static Record>) {
    if to.try_reserve(from.len()).is_ok() {
        to.append(from);
    }
}

fn huge_slab() -> Option<&'static [Record]> {
    let page = Mapping::dense(HUGE_PAGE, 1).ok()?.leak() as *mut MaybeUninit<Record>;
    // SAFETY: the page is aligned, ours alone, and never unmapped.
    let slab = unsafe { std::slice::from_raw_parts_mut(page, HUGE_PAGE / size_of::<Record>()) };
    slab.fill_with(|| MaybeUninit::new(Record::default()));
    // SAFETY: every record was just written.
    Some(unsafe { std::slice::from_raw_parts(slab.as_ptr().cast(), slab.len()) })
}
