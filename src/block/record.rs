//! The record of one block.

use super::state::BlockState;
use crate::fence::Uses;
use crate::heap::{Extent, class};
use std::ops::Range;
use std::sync::atomic::{AtomicPtr, AtomicU8, AtomicU16, AtomicU32, AtomicUsize, Ordering::*};

const UNCACHED: u8 = u8::MAX;
const NOT_A_SLOT: u16 = u16::MAX;

/// The address of the pool that a block came from. This layer only compares it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Owner(*const ());

// SAFETY: it is only an address. Whoever reads through it has to show that this is sound.
unsafe impl Send for Owner {}

impl Owner {
    /// The owner of a block that has a dedicated region, and no pool.
    pub const DEDICATED: Self = Self(std::ptr::null());

    #[inline(always)]
    pub fn new<T>(pool: *const T) -> Self {
        Self(pool.cast())
    }

    #[inline(always)]
    pub fn as_ptr<T>(self) -> *const T {
        self.0.cast()
    }
}

/// Identifies one of a pool's arenas.
pub type ArenaId = u32;

/// Where a block was carved from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Origin {
    pub owner: Owner,
    pub arena: ArenaId,
    pub extent: Extent,
}

/// Where a block lies, and how it may be used.
pub struct BlockShape {
    pub range: Range<usize>,
    pub cacheable: bool,
    /// For a slot, the pool's `block_size`. The caller may use all of that, whatever it asked for.
    pub slot_size: Option<usize>,
}

/// It fills one cache line, so that threads with neighbouring blocks do not slow each other.
///
/// Only the holder of the released block writes the fields other than `state`. They are atomic because any thread may
/// read them through a stale pointer.
#[derive(Default)]
#[repr(align(64))]
pub struct Record {
    state: BlockState<Uses>,
    len: AtomicUsize,
    requested: AtomicUsize,
    owner: AtomicPtr<()>,
    arena: AtomicU32,
    extent: AtomicU32,
    /// Its size class, or [`UNCACHED`].
    class: AtomicU8,
    /// What `len` exceeds the slot size by, or [`NOT_A_SLOT`].
    slot_padding: AtomicU16,
}

const _: () = assert!(size_of::<Record>() == 64);

impl Record {
    /// Makes an unused record describe a new block.
    pub fn describe(&self, origin: Origin, shape: &BlockShape) {
        let len = shape.range.len();
        self.len.store(len, Relaxed);
        self.owner.store(origin.owner.0.cast_mut(), Relaxed);
        self.arena.store(origin.arena, Relaxed);
        self.extent.store(origin.extent.0, Relaxed);
        self.class.store(if shape.cacheable { class::of(len) as u8 } else { UNCACHED }, Relaxed);
        self.slot_padding.store(shape.slot_size.map_or(NOT_A_SLOT, |size| (len - size) as u16), Relaxed);
    }

    #[inline(always)]
    pub fn state(&self) -> &BlockState<Uses> {
        &self.state
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.len.load(Acquire)
    }

    #[inline(always)]
    pub fn requested(&self) -> usize {
        self.requested.load(Acquire)
    }

    #[inline(always)]
    pub fn set_requested(&self, size: usize) {
        self.requested.store(size, Release);
    }

    /// What a caller that asked for `requested` bytes may use.
    pub fn usable(&self, requested: usize) -> usize {
        match self.slot_padding.load(Acquire) {
            NOT_A_SLOT => requested,
            padding => self.len().saturating_sub(padding.into()),
        }
    }

    #[inline(always)]
    pub fn owner(&self) -> Owner {
        Owner(self.owner.load(Relaxed))
    }

    #[inline(always)]
    pub fn arena(&self) -> ArenaId {
        self.arena.load(Relaxed)
    }

    #[inline]
    pub fn origin(&self) -> Origin {
        Origin { owner: self.owner(), arena: self.arena(), extent: Extent(self.extent.load(Relaxed)) }
    }

    /// Its size class, if it is cacheable.
    #[inline(always)]
    pub fn class(&self) -> Option<usize> {
        let class = usize::from(self.class.load(Relaxed));
        (class < class::COUNT).then_some(class)
    }

    pub fn is_slot(&self) -> bool {
        self.slot_padding.load(Relaxed) != NOT_A_SLOT
    }
}
