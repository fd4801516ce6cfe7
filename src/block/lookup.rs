//! Finds blocks by address, in the process's one page map.

#![forbid(unsafe_code)]

use super::handle::{Block, LiveBlock};
use super::page_map::PageMap;
use super::record::{Origin, Owner, Record};
use crate::base::error::{Error, Result, error};
use crate::fence::Uses;
use crate::heap::class::UNIT;
use crate::os;
use std::fmt::Display;
use std::ops::Range;

pub(super) static PAGE_MAP: PageMap<Record> = PageMap::new();

/// Makes room in the page map for blocks in new memory.
pub fn prepare(range: &Range<usize>) -> Result<()> {
    PAGE_MAP.prepare(range)
}

/// Prefetches for a loop over [`containing`]: the record of the block at `soon`, and the map's entry for `later`.
#[inline]
pub fn prefetch(soon: usize, later: usize) {
    PAGE_MAP.prefetch(later);
    if let Some(record) = PAGE_MAP.get(soon) {
        os::copy::prefetch(record);
    }
}

/// The live block that contains `address`.
#[inline]
pub fn containing(address: usize) -> Option<LiveBlock> {
    let check = |record| LiveBlock::containing(record, address);
    PAGE_MAP.get(address).and_then(check).or_else(|| PAGE_MAP.candidates(address).find_map(check))
}

/// Whether both addresses lie in live blocks of the same pool.
#[inline]
pub fn share_an_owner(first: usize, second: usize) -> bool {
    match (containing(first), containing(second)) {
        (Some(first), Some(second)) => first.owner() == second.owner() && first.owner() != Owner::DEDICATED,
        _ => false,
    }
}

#[inline(always)]
fn starting_at(address: usize) -> Option<&'static Record> {
    PAGE_MAP.get(address).filter(|_| address.is_multiple_of(UNIT))
}

/// If a block from `origin` starts at `address`: what its caller asked for, or 0 if it is released. The owner's lock is
/// held.
pub fn carved_at(address: usize, origin: Origin) -> Option<usize> {
    let record = starting_at(address).filter(|record| record.origin() == origin)?;
    Some(if record.state().live_at().is_some() { record.requested() } else { 0 })
}

/// Takes back the live block that starts at `address`, if its owner is `accepted` and it has no recorded uses.
#[inline(always)]
pub fn take_back_unused(address: usize, accepted: impl FnOnce(Owner) -> bool) -> Option<Block> {
    let record = starting_at(address)?;
    (accepted(record.owner()) && record.state().take_back_unused(address)).then(|| Block::new(record, address))
}

/// Takes back the live block that starts at `address`, if its owner is `accepted`. Of several threads, one succeeds.
#[inline(always)]
pub fn take_back(address: usize, accepted: impl FnOnce(Owner) -> bool) -> Option<(Block, Uses)> {
    let record = starting_at(address).filter(|record| accepted(record.owner()))?;
    let uses = record.state().take_back(address)?;
    Some((Block::new(record, address), uses))
}

/// Why [`take_back`] failed. `wrong_pool` returns the pool that the caller named, if the block's owner is not that one.
#[cold]
pub fn release_error<P: Display>(address: usize, wrong_pool: impl FnOnce(Owner) -> Option<P>) -> Error {
    if let Some(block) = containing(address) {
        let start = block.range.start;
        if start != address {
            let offset = address - start;
            return error!(
                InnerPointer,
                "{address:#x} is {offset} bytes into the block at {start:#x}; release a block by its start"
            );
        }
        if let Some(pool) = wrong_pool(block.owner()) {
            return error!(
                WrongPool,
                "the block at {address:#x} is not from {pool}; pinned_free takes a block of any pool"
            );
        }
    }
    if PAGE_MAP.has_ever_started(address) {
        return error!(DoubleFree, "the block at {address:#x} was already released; release each block once");
    }
    error!(
        UnknownPointer,
        "{address:#x} is no block of this library; give memory back to whatever made it, \
         and a registered range to pinned_unregister"
    )
}
