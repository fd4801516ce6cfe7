//! The batch copies.

use super::transfer::{Order, Shape, Transfer, direction_of};
use crate::driver::{Code, Driver, LEGACY_STREAM, Stream};
use crate::library::Entry;
use crate::reason::{Attempt, Reason, require};
use crate::summary::Work;
use crate::takeover;
use std::slice::from_raw_parts;

/// `CUmemcpyAttributes`.
#[repr(C)]
pub struct BatchAttributes {
    source_order: u32,
    /// The type and the id of a location, for the source and the destination.
    hints: [[u32; 2]; 2],
    flags: u32,
}

/// The arrays of `cuMemcpyBatchAsync`.
pub struct Batch {
    pub to: *const usize,
    pub from: *const usize,
    pub sizes: *const usize,
    pub count: usize,
    pub attributes: *const BatchAttributes,
    /// For each of `attributes`, the first entry that it applies to.
    pub firsts: *const usize,
    pub runs: usize,
}

/// Takes over a batch whose entries all go one way between pageable memory and a GPU. `failed` is where the form of CUDA
/// 12.8 returns the index of a failure.
///
/// # Safety
/// As for `cuMemcpyBatchAsync`.
pub unsafe fn batch(batch: Batch, failed: *mut usize, stream: Stream, next: impl FnOnce() -> Code) -> Code {
    if [batch.to, batch.from, batch.sizes].iter().any(|array| array.is_null()) || batch.count > u32::MAX as usize {
        return next();
    }
    // SAFETY: the array has `count` elements.
    let sizes = unsafe { from_raw_parts(batch.sizes, batch.count) };
    let bytes = sizes.iter().fold(0, |sum: usize, &size| sum.saturating_add(size));
    // SAFETY: passed on to the caller.
    let attempt = |driver: &Driver| unsafe {
        // The driver refuses the legacy stream, and may refuse NULL even where that means the per-thread one.
        require(stream > LEGACY_STREAM && !failed.is_null() && batch.has_plain_attributes(), Reason::Arguments)?;
        // Most large batches are of pinned memory, so the first entry is looked at before any is listed.
        let direction = direction_of(driver, batch.entry(0))?;
        let entries: Vec<_> = (0..batch.count).map(|index| batch.entry(index)).collect();
        for &entry in &entries {
            require(entry.len > 0, Reason::Arguments)?;
            require(direction_of(driver, entry)? == direction, Reason::Arguments)?;
        }
        Transfer { shape: Shape::Batch(&entries), direction, bytes }.run(driver, Order::on(stream))?;
        *failed = usize::MAX;
        Attempt::Ok(())
    };
    takeover::run(Work::Copy, bytes, attempt, next)
}

impl Batch {
    /// # Safety
    /// `index` is below `count`.
    unsafe fn entry(&self, index: usize) -> Entry {
        // SAFETY: each array has `count` elements.
        unsafe { Entry { to: *self.to.add(index), from: *self.from.add(index), len: *self.sizes.add(index) } }
    }

    /// Returns whether the driver would accept the attributes, and they ask for nothing that we do not do.
    ///
    /// # Safety
    /// Each of the two arrays is NULL, or has `runs` elements.
    unsafe fn has_plain_attributes(&self) -> bool {
        const PREFER_OVERLAP_WITH_COMPUTE: u32 = 1;
        if self.attributes.is_null() || self.firsts.is_null() || !(1..=self.count).contains(&self.runs) {
            return false;
        }
        // SAFETY: passed on to the caller.
        let (attributes, firsts) =
            unsafe { (from_raw_parts(self.attributes, self.runs), from_raw_parts(self.firsts, self.runs)) };
        let is_plain = |it: &BatchAttributes| {
            (1..=3).contains(&it.source_order) && it.hints == [[0; 2]; 2] && it.flags <= PREFER_OVERLAP_WITH_COMPUTE
        };
        firsts[0] == 0
            && firsts.is_sorted_by(|left, right| left < right)
            && firsts[self.runs - 1] < self.count
            && attributes.iter().all(is_plain)
    }
}
