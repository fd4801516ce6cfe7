//! The record of one block, kept outside the pinned memory.
//!
//! A block is *carved* from a heap, then goes back and forth between *idle* (cached, or waiting for the GPU) and *out*
//! (with the caller), and is at last *dissolved* into the heap. Records are reused but never freed, so a stale pointer
//! to one is harmless.

use super::Pool;
use super::custody::Custody;
use super::stock::StockId;
use crate::base::error::{Error, Result, error};
use crate::base::sync::Unpoisoned;
use crate::fence::Uses;
use crate::heap::Extent;
use crate::heap::class::{self, UNIT};
use crate::os::{self, HUGE_PAGE, mapping::Mapping};
use crate::region::table::Table;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicPtr, AtomicU8, AtomicU16, AtomicU32, AtomicUsize, Ordering::*};

static BLOCKS: Table<Block> = Table::new();

const UNCACHED: u8 = u8::MAX;
const NO_SLOT: u16 = u16::MAX;

/// One cache line, so that threads with neighbouring blocks do not slow each other.
#[derive(Default)]
#[repr(align(64))]
pub struct Block {
    custody: Custody<Uses>,
    len: AtomicUsize,
    requested: AtomicUsize,
    pool: AtomicPtr<Pool>,
    stock: AtomicU32,
    extent: AtomicU32,
    /// Its size class, or `UNCACHED`.
    class: AtomicU8,
    /// For a slot, its length beyond the pool's `block_size`. Else `NO_SLOT`.
    slot_padding: AtomicU16,
}

/// The sole right to a carved block that is not out. The address and length are copies, to spare a cache miss.
pub struct Idle {
    block: &'static Block,
    pub base: usize,
    pub len: usize,
}

/// A block that was out when it was looked up.
pub struct Found {
    /// The bytes that the caller may use.
    pub range: Range<usize>,
    block: &'static Block,
}

const _: () = assert!(size_of::<Block>() == 64);

impl Block {
    #[inline(always)]
    fn is_from(&self, pool: &Pool) -> bool {
        let owner = self.pool.load(Relaxed);
        std::ptr::eq(pool, owner) || pool.overflow().is_some_and(|overflow| std::ptr::eq(overflow, owner))
    }

    /// What the caller may use: what it asked for, or all of a slot.
    fn usable(&self, requested: usize) -> usize {
        match self.slot_padding.load(Acquire) {
            NO_SLOT => requested,
            padding => self.len.load(Acquire).saturating_sub(padding.into()),
        }
    }
}

impl Found {
    /// Its range, up to where the next block can start.
    pub fn with_padding(&self) -> Range<usize> {
        self.range.start..self.range.end.max(self.range.start + self.block.len.load(Relaxed))
    }

    /// Runs `work` on its recorded uses, unless it has been released since.
    pub fn with_uses<R>(&self, work: impl FnOnce(&mut Uses) -> R) -> Option<R> {
        self.block.custody.with_uses(self.range.start, work)
    }
}

/// Makes room for blocks in new memory.
pub fn prepare(range: &Range<usize>) -> Result<()> {
    BLOCKS.prepare(range)
}

/// Starts fetching what [`around`] needs for a block at `soon`, and what this function needs for one at `later`.
#[inline]
pub fn foresee(soon: usize, later: usize) {
    BLOCKS.foresee(later);
    BLOCKS.get(soon).into_iter().for_each(os::copy::prefetch);
}

/// The block that is out and holds `address`.
#[inline]
pub fn around(address: usize) -> Option<Found> {
    let holding = |block: &'static Block| {
        let base = block.custody.out_at()?;
        let found = Found { range: base..base + block.usable(block.requested.load(Acquire)), block };
        (found.range.contains(&address) && block.custody.out_at() == Some(base)).then_some(found)
    };
    BLOCKS.get(address).and_then(holding).or_else(|| BLOCKS.candidates(address).find_map(holding))
}

/// Whether both addresses lie in blocks that are out, and of the same pool.
#[inline]
pub fn are_out_of_one_pool(first: usize, second: usize) -> bool {
    let pool_at = |address| around(address).map(|found| found.block.pool.load(Relaxed));
    pool_at(second).is_some_and(|pool| pool_at(first) == Some(pool))
}

#[inline(always)]
fn starting_at(address: usize, pool: Option<&Pool>) -> Option<&'static Block> {
    let block = BLOCKS.get(address).filter(|_| address.is_multiple_of(UNIT))?;
    pool.is_none_or(|pool| block.is_from(pool)).then_some(block)
}

/// If this extent, which starts at `address`, is a carved block: what its caller asked for, or 0 unless it is out.
/// The pool's lock is held.
pub(super) fn requested_of(pool: &Pool, stock: StockId, extent: Extent, address: usize) -> Option<usize> {
    let block = starting_at(address, None).filter(|block| std::ptr::eq(pool, block.pool.load(Relaxed)))?;
    let same = (block.stock.load(Relaxed), block.extent.load(Relaxed)) == (stock, extent.0);
    same.then(|| block.custody.out_at().map_or(0, |_| block.requested.load(Acquire)))
}

/// Takes back the block that starts at `address`, if no use of it was recorded.
#[inline(always)]
pub fn take_back_unused(address: usize, pool: Option<&Pool>) -> Option<Idle> {
    let block = starting_at(address, pool).filter(|block| block.custody.take_back_unused(address))?;
    Some(Idle { block, base: address, len: block.len.load(Relaxed) })
}

/// Takes back the block that starts at `address`. Of several threads that try, one succeeds.
#[inline(always)]
pub fn take_back(address: usize, pool: Option<&Pool>) -> Option<(Idle, Uses)> {
    let block = starting_at(address, pool)?;
    let uses = block.custody.take_back(address)?;
    Some((Idle { block, base: address, len: block.len.load(Relaxed) }, uses))
}

/// Why [`take_back`] failed.
#[cold]
pub fn refusal(address: usize, pool: Option<&Pool>) -> Error {
    let elsewhere = |pool: &&Pool| BLOCKS.get(address).is_some_and(|block| !block.is_from(pool));
    match (around(address), pool.filter(elsewhere)) {
        (Some(Found { range, .. }), _) if range.start != address => error!(
            InnerPointer,
            "{address:#x} is {} bytes into the block at {:#x}; release a block by its start",
            address - range.start,
            range.start
        ),
        (Some(_), Some(pool)) => {
            error!(WrongPool, "the block at {address:#x} is not from {pool}; pinned_free takes a block of any pool")
        }
        _ if BLOCKS.has_known(address) => {
            error!(DoubleFree, "the block at {address:#x} was already released; release each block once")
        }
        _ => error!(
            UnknownPointer,
            "{address:#x} is no block of this library; give memory back to whatever made it, \
             and a registered range to pinned_unregister"
        ),
    }
}

impl Idle {
    /// Gives the block to the caller, who asked for `size` bytes.
    #[inline]
    pub fn hand_out(self, size: usize) -> usize {
        self.block.requested.store(size, Release);
        self.block.custody.hand_out(self.base);
        self.base
    }

    pub fn range(&self) -> Range<usize> {
        self.base..self.base + self.len
    }

    /// What a caller that asked for `size` bytes may use.
    pub fn usable(&self, size: usize) -> usize {
        self.block.usable(size)
    }

    /// What its last user asked for.
    #[inline]
    pub fn requested(&self) -> usize {
        self.block.requested.load(Relaxed)
    }

    #[inline]
    pub fn stock(&self) -> StockId {
        self.block.stock.load(Relaxed)
    }

    #[inline]
    pub fn is_cacheable(&self) -> bool {
        self.block.class.load(Relaxed) != UNCACHED
    }

    #[inline]
    pub fn class(&self) -> usize {
        self.block.class.load(Relaxed) as usize % class::COUNT
    }

    pub fn is_slot(&self) -> bool {
        self.block.slot_padding.load(Relaxed) != NO_SLOT
    }

    /// Its pool, which the list of pools keeps alive for as long as the block is carved.
    #[inline]
    pub fn pool(&self) -> *const Pool {
        self.block.pool.load(Relaxed)
    }
}

/// Unused records, of a pool or of a thread's cache. A release must not fail, so a record for which there is no room is
/// never used again.
#[derive(Default)]
pub struct Records(Vec<&'static Block>);

struct Spare {
    /// The records of no pool.
    records: Vec<&'static Block>,
    /// Every batch ever made, which shows leak checkers that they are still wanted.
    batches: Vec<&'static [Block]>,
}

static SPARE: Mutex<Spare> = Mutex::new(Spare { records: Vec::new(), batches: Vec::new() });
const BATCH: usize = 256;
const RUN: usize = 32;
/// After this many batches, records come by the huge page: among so many, a release would else miss the TLB.
const SMALL_BATCHES: usize = 64;

fn new_batch(huge: bool) -> &'static [Block] {
    let Some(Ok(page)) = huge.then(|| Mapping::dense(HUGE_PAGE, 1)) else {
        return Vec::leak((0..BATCH).map(|_| Block::default()).collect());
    };
    // SAFETY: the page is aligned, ours alone, and never unmapped.
    let room = unsafe {
        std::slice::from_raw_parts_mut(page.leak() as *mut MaybeUninit<Block>, HUGE_PAGE / size_of::<Block>())
    };
    room.fill_with(|| MaybeUninit::new(Block::default()));
    // SAFETY: every record was just written.
    unsafe { std::slice::from_raw_parts(room.as_ptr().cast(), room.len()) }
}

impl Records {
    pub fn carve(
        &mut self,
        pool: &Pool,
        stock: StockId,
        extent: Extent,
        range: Range<usize>,
        slot_size: Option<usize>,
    ) -> Idle {
        if self.0.is_empty() {
            self.refill();
        }
        let block = self.0.pop().expect("it was just refilled");
        block.len.store(range.len(), Relaxed);
        block.pool.store(std::ptr::from_ref(pool).cast_mut(), Relaxed);
        block.stock.store(stock, Relaxed);
        block.extent.store(extent.0, Relaxed);
        let cached = range.len() <= pool.config.largest_cached();
        block.class.store(if cached { class::of(range.len()) as u8 } else { UNCACHED }, Relaxed);
        block.slot_padding.store(slot_size.map_or(NO_SLOT, |size| (range.len() - size) as u16), Relaxed);
        BLOCKS.insert(&range, block);
        Idle { block, base: range.start, len: range.len() }
    }

    /// Takes a run of neighbouring records if there are none here. Processors fetch neighbouring cache lines unasked,
    /// so threads whose records alternate would slow each other.
    pub fn stock_up(&mut self, from: &mut Self) {
        if self.0.is_empty() {
            if from.0.is_empty() {
                from.refill();
            }
            self.0.extend(from.0.drain(from.0.len().saturating_sub(RUN)..));
        }
    }

    pub fn append(&mut self, other: &mut Self) {
        if self.0.try_reserve(other.0.len()).is_ok() {
            self.0.append(&mut other.0);
        }
    }

    /// Gives the extent for the heap to free.
    pub fn dissolve(&mut self, idle: Idle) -> Extent {
        BLOCKS.remove(idle.base);
        if self.0.try_reserve(1).is_ok() {
            self.0.push(idle.block);
        }
        Extent(idle.block.extent.load(Relaxed))
    }

    fn refill(&mut self) {
        let Spare { records: spare, batches } = &mut *SPARE.lock().unpoisoned();
        if spare.is_empty() {
            let batch = new_batch(batches.len() >= SMALL_BATCHES);
            batches.push(batch);
            spare.extend(batch.iter().rev());
        }
        self.0.extend(spare.drain(spare.len().saturating_sub(BATCH)..));
    }
}

impl Drop for Records {
    fn drop(&mut self) {
        if !self.0.is_empty() {
            let spare = &mut SPARE.lock().unpoisoned().records;
            if spare.try_reserve(self.0.len()).is_ok() {
                spare.append(&mut self.0);
            }
        }
    }
}
