//! The checking mode: guard bytes after each block, and freed blocks poisoned and held back. The caches are off in it.

use super::Pool;
use super::block::Idle;
use super::central::Locked;
use crate::base::log;
use crate::base::units::{Bytes, KIB, MIB};
use crate::os::inspect;
use crate::region::directory;
use std::collections::VecDeque;
use std::ops::Range;

const GUARD: u8 = 0xAB;
const POISON: u8 = 0xDD;
const LONGEST_GUARD: usize = 4 * KIB;
/// A freed block is held back until this many blocks, or bytes, have been freed after it, or the pool needs it.
const HELD_BLOCKS: usize = 1024;
const HELD_BYTES: usize = 64 * MIB;

#[derive(Default)]
pub struct HeldBack {
    blocks: VecDeque<Idle>,
    bytes: usize,
}

impl HeldBack {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn blocks(&self) -> usize {
        self.blocks.len()
    }

    pub fn bases(&self) -> impl Iterator<Item = usize> {
        self.blocks.iter().map(|idle| idle.base)
    }

    pub fn slots(&self) -> usize {
        self.blocks.iter().filter(|idle| idle.is_slot()).count()
    }
}

/// Whether the block's memory is still there, which host-alloc memory is not after a device reset.
fn exists(idle: &Idle) -> bool {
    directory::overlapping(&idle.range()).iter_mut().all(|info| {
        info.refresh();
        !info.lost
    })
}

/// # Safety
/// The range lies in a block that exists and that the caller has the sole right to.
unsafe fn bytes<'a>(range: Range<usize>) -> &'a mut [u8] {
    // SAFETY: passed on to the caller.
    unsafe { std::slice::from_raw_parts_mut(range.start as *mut u8, range.len()) }
}

/// The guard of a block of which `size` bytes were asked for.
fn guard(idle: &Idle, size: usize) -> Range<usize> {
    idle.base + idle.usable(size)..idle.base + idle.len.min(idle.usable(size) + LONGEST_GUARD)
}

impl Pool {
    pub(super) fn set_guard(&self, idle: &Idle, size: usize) {
        if exists(idle) {
            // SAFETY: the block exists, and is not handed out yet.
            unsafe { bytes(guard(idle, size)) }.fill(GUARD);
        }
    }

    /// # Safety
    /// The block's memory exists.
    unsafe fn check_poison(&self, idle: &Idle) {
        // SAFETY: the block is idle, and the caller says that it exists.
        if let Some(offset) = unsafe { bytes(idle.range()) }.iter().position(|&byte| byte != POISON) {
            let (base, size) = (idle.base, idle.requested());
            log::report(format_args!(
                "write after free at byte {offset} of the {size}-byte block at {base:#x} of {self}"
            ));
        }
    }

    /// Reports leaks, and writes to the blocks that are still held back. It makes no CUDA call.
    pub fn check_at_exit(&self) {
        let pool = self.lock();
        // The driver may have been shut down, and its memory with it.
        let readable = |idle: &&Idle| inspect::is_readable(&idle.range());
        // SAFETY: the memory was just seen to be there.
        pool.held_back.blocks.iter().filter(readable).for_each(|idle| unsafe { self.check_poison(idle) });
        let leaked = pool.carved.blocks - pool.held_back.blocks() - pool.waiting().blocks;
        if leaked > 0 {
            let bytes = Bytes(pool.tally.requested_bytes);
            log::report(format_args!("leak at exit: {leaked} blocks of {self}, {bytes} in all, were never released"));
        }
    }
}

impl Locked<'_> {
    /// Takes back a block that neither the caller nor the GPU uses any more.
    #[inline]
    pub fn reclaim(&mut self, idle: Idle) {
        if self.pool.config.check && exists(&idle) { self.hold_back(idle) } else { self.dissolve(idle) }
    }

    fn hold_back(&mut self, idle: Idle) {
        let (pool, base, size) = (self.pool, idle.base, idle.requested());
        let guard = guard(&idle, size);
        // SAFETY: the block exists, and is idle.
        if let Some(offset) = unsafe { bytes(guard.clone()) }.iter().position(|&byte| byte != GUARD) {
            let at = guard.start + offset - base;
            log::report(format_args!("overrun at byte {at} of the {size}-byte block at {base:#x} of {pool}"));
        }
        if pool.config.dedicated || idle.stock() != self.main().id {
            return self.dissolve(idle);
        }
        // SAFETY: as above.
        unsafe { bytes(idle.range()) }.fill(POISON);
        while self.held_back.blocks() >= HELD_BLOCKS || self.held_back.bytes > HELD_BYTES {
            self.let_go_oldest();
        }
        self.held_back.bytes += idle.len;
        self.held_back.blocks.push_back(idle);
        self.line.stir();
    }

    /// Gives whether any block was held back.
    pub fn let_go_all(&mut self) -> bool {
        std::iter::from_fn(|| self.let_go_oldest()).count() > 0
    }

    fn let_go_oldest(&mut self) -> Option<()> {
        let idle = self.held_back.blocks.pop_front()?;
        self.held_back.bytes -= idle.len;
        if exists(&idle) {
            // SAFETY: it exists.
            unsafe { self.pool.check_poison(&idle) };
        }
        self.dissolve(idle);
        Some(())
    }
}
