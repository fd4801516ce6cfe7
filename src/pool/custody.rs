//! Who has a block, and what uses were recorded while it was out.
//!
//! The state is the block's address with flags in its low bits, so one compare-and-swap both checks a pointer and wins
//! its release. A record that now describes another block fails the comparison.

use crate::base::sync::Unpoisoned;
use crate::base::sync::checked::{AtomicUsize, Mutex};
use std::sync::atomic::Ordering::*;

/// The caller has the block.
const OUT: usize = 1;
/// It has uses, which turns the warm release away.
const USED: usize = 2;
const FLAGS: usize = OUT | USED;

#[derive(Default)]
pub struct Custody<U> {
    state: AtomicUsize,
    uses: Mutex<Option<Box<U>>>,
}

impl<U: Default> Custody<U> {
    /// The caller has the sole right to the block at `base`.
    #[inline(always)]
    pub fn hand_out(&self, base: usize) {
        self.state.store(base | OUT, Release);
    }

    /// The block's address, if it is out.
    pub fn out_at(&self) -> Option<usize> {
        Some(self.state.load(Acquire)).filter(|state| state & OUT != 0).map(|state| state & !FLAGS)
    }

    /// Takes back the block at `base` if it has no uses. Of several threads that try, one succeeds.
    #[inline(always)]
    pub fn take_back_unused(&self, base: usize) -> bool {
        self.state.compare_exchange(base | OUT, base, AcqRel, Relaxed).is_ok()
    }

    /// Takes back the block at `base` with its uses.
    #[inline(always)]
    pub fn take_back(&self, base: usize) -> Option<U> {
        if self.take_back_unused(base) { Some(U::default()) } else { self.take_back_used(base) }
    }

    fn take_back_used(&self, base: usize) -> Option<U> {
        let mut uses = self.uses.lock().unpoisoned();
        let out = |state| (state & !USED == base | OUT).then_some(base);
        self.state.fetch_update(AcqRel, Relaxed, out).ok()?;
        Some(uses.take().map_or_else(U::default, |uses| *uses))
    }

    /// Runs `work` on the uses of the block at `base`, unless it has been taken back.
    pub fn with_uses<R>(&self, base: usize, work: impl FnOnce(&mut U) -> R) -> Option<R> {
        let mut uses = self.uses.lock().unpoisoned();
        let used = |state| (state & !USED == base | OUT).then_some(state | USED);
        self.state.fetch_update(AcqRel, Relaxed, used).ok()?;
        Some(work(uses.get_or_insert_default()))
    }
}
