//! The two ways to refer to a block: as its only holder while it is released, and as an observer while it is live.

#![forbid(unsafe_code)]

use super::record::{ArenaId, Origin, Owner, Record};
use crate::fence::{Reclaimable, Uses};
use std::ops::Range;

/// A released block. Only its holder may hand it out or coalesce it.
pub struct Block {
    record: &'static Record,
    // These two are copies, which spare a cache miss on the record.
    base: usize,
    len: usize,
}

impl Block {
    /// The caller has just carved the block, or marked it as released.
    #[inline(always)]
    pub(super) fn new(record: &'static Record, base: usize) -> Self {
        Self { record, base, len: record.len() }
    }

    pub(super) fn into_record(self) -> &'static Record {
        self.record
    }

    /// Makes it live for a caller that asked for `size` bytes, and returns its address.
    #[inline(always)]
    pub fn hand_out(self, size: usize) -> usize {
        self.record.set_requested(size);
        self.record.state().hand_out(self.base);
        self.base
    }

    #[inline(always)]
    pub fn base(&self) -> usize {
        self.base
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn range(&self) -> Range<usize> {
        self.base..self.base + self.len
    }

    /// What a caller that asks for `size` bytes may use.
    pub fn usable(&self, size: usize) -> usize {
        self.record.usable(size)
    }

    /// What its last user asked for.
    #[inline(always)]
    pub fn requested(&self) -> usize {
        self.record.requested()
    }

    #[inline(always)]
    pub fn owner(&self) -> Owner {
        self.record.owner()
    }

    #[inline(always)]
    pub fn arena(&self) -> ArenaId {
        self.record.arena()
    }

    #[inline]
    pub fn origin(&self) -> Origin {
        self.record.origin()
    }

    /// Its size class, if it is cacheable.
    #[inline(always)]
    pub fn class(&self) -> Option<usize> {
        self.record.class()
    }

    pub fn is_slot(&self) -> bool {
        self.record.is_slot()
    }
}

impl Reclaimable for Block {
    #[inline(always)]
    fn bytes(&self) -> usize {
        self.len
    }
}

/// A block that was live when it was looked up. Another thread may have released it since.
pub struct LiveBlock {
    /// The bytes that the caller may use.
    pub range: Range<usize>,
    record: &'static Record,
}

impl LiveBlock {
    /// The block of `record`, if it is live and contains `address`.
    #[inline]
    pub(super) fn containing(record: &'static Record, address: usize) -> Option<Self> {
        let base = record.state().live_at()?;
        let range = base..base + record.usable(record.requested());
        // The second look at the state shows that the length was not that of the record's next block.
        (range.contains(&address) && record.state().live_at() == Some(base)).then_some(Self { range, record })
    }

    /// Its range, up to where the next block can start.
    pub fn with_padding(&self) -> Range<usize> {
        self.range.start..self.range.end.max(self.range.start + self.record.len())
    }

    pub fn owner(&self) -> Owner {
        self.record.owner()
    }

    /// Runs `work` on its recorded uses, unless it has been released.
    pub fn with_uses<R>(&self, work: impl FnOnce(&mut Uses) -> R) -> Option<R> {
        self.record.state().with_uses(self.range.start, work)
    }
}
