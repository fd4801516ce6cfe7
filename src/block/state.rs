//! Whether a block is live, and the uses that were recorded for it.
//!
//! The state is the block's address with flags in its low bits, so one compare-and-swap both checks a pointer and marks
//! the block as released. A record that now describes another block fails the comparison.

use crate::base::sync::Unpoisoned;
use crate::base::sync::checked::{AtomicUsize, Mutex};
use std::sync::atomic::Ordering::*;

/// The caller has the block.
const LIVE: usize = 1;
/// It has recorded uses, so a release has to take the lock.
const USED: usize = 2;

#[derive(Default)]
pub struct BlockState<Uses> {
    word: AtomicUsize,
    uses: Mutex<Option<Box<Uses>>>,
}

impl<Uses: Default> BlockState<Uses> {
    /// Makes the released block at `base` live.
    #[inline(always)]
    pub fn hand_out(&self, base: usize) {
        self.word.store(base | LIVE, Release);
    }

    /// The block's address, if it is live.
    pub fn live_at(&self) -> Option<usize> {
        let word = self.word.load(Acquire);
        (word & LIVE != 0).then_some(word & !(LIVE | USED))
    }

    /// Makes the live block at `base` released, if it has no uses. Of several threads that try, one succeeds.
    #[inline(always)]
    pub fn take_back_unused(&self, base: usize) -> bool {
        self.word.compare_exchange(base | LIVE, base, AcqRel, Relaxed).is_ok()
    }

    /// Makes the live block at `base` released, and returns its uses.
    #[inline(always)]
    pub fn take_back(&self, base: usize) -> Option<Uses> {
        if self.take_back_unused(base) { Some(Uses::default()) } else { self.take_back_used(base) }
    }

    fn take_back_used(&self, base: usize) -> Option<Uses> {
        let mut uses = self.uses.lock().unpoisoned();
        self.replace_if_live(base, base)?;
        Some(*uses.take().unwrap_or_default())
    }

    /// Runs `work` on the uses of the block at `base`, if it is live.
    pub fn with_uses<R>(&self, base: usize, work: impl FnOnce(&mut Uses) -> R) -> Option<R> {
        let mut uses = self.uses.lock().unpoisoned();
        self.replace_if_live(base, base | LIVE | USED)?;
        Some(work(uses.get_or_insert_default()))
    }

    fn replace_if_live(&self, base: usize, new: usize) -> Option<usize> {
        self.word.fetch_update(AcqRel, Relaxed, |word| (word & !USED == base | LIVE).then_some(new)).ok()
    }
}
