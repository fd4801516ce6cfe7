//! Blocks that were released while the GPU may still use them, and bringing them back.

use super::Pool;
use super::block::Idle;
use super::central::Locked;
use crate::fence::{State, Uses};

/// The blocks that are released but cannot be reused yet.
#[derive(Default)]
pub struct Waiting {
    pub pending: usize,
    pub in_graphs: usize,
    pub quarantined: usize,
    pub blocks: usize,
}

impl Pool {
    /// If a batch has gathered in this thread's cache, moves the blocks that the GPU has finished with to its shelf.
    pub(super) fn collect_own(&self, len: usize) {
        let Some(timelines) = self.ticket.with_front(|front| front.due_timelines(len)).flatten() else { return };
        for timeline in timelines {
            timeline.poll();
        }
        if self.ticket.with_front(|front| front.unpark()) == Some(false) {
            self.lock().unpark_front();
        }
    }
}

impl Locked<'_> {
    pub fn park(&mut self, idle: Idle, uses: Uses) {
        self.pending.push_all(idle, uses);
        self.line.stir();
    }

    /// Takes over what is parked in this thread's cache, whose shelf has no room for it.
    fn unpark_front(&mut self) {
        self.pool.ticket.with_front(|front| front.hand_over_parked(&mut self.pending));
        self.sweep();
    }

    /// Asks the driver, with the lock released, and takes back every block whose uses have ended.
    pub fn collect(&mut self) {
        // A block that was used on several streams moves on from each to the next.
        loop {
            let timelines = self.pending.timelines();
            if !timelines.is_empty() {
                self.unlocked(|| timelines.into_iter().all(|timeline| timeline.poll()));
            }
            if !self.sweep() {
                return;
            }
        }
    }

    fn sweep(&mut self) -> bool {
        let mut pending = std::mem::take(&mut self.pending);
        let moved = pending.sweep(|idle| self.reclaim(idle));
        self.pending = pending;
        moved
    }

    /// Brings back what every thread has cached, or parked and no longer needs to. The caches end up frozen and empty.
    pub fn gather(&mut self) {
        self.recall();
        if !self.pending.is_empty() {
            self.collect();
            self.shrink();
            self.recall();
        }
    }

    pub fn waiting(&self) -> Waiting {
        Waiting::of(self.pending.states())
    }
}

impl Waiting {
    pub fn of<'a>(blocks: impl Iterator<Item = (&'a Idle, State)>) -> Self {
        let mut waiting = Self::default();
        for (idle, state) in blocks {
            *(if state == State::Unknown { &mut waiting.quarantined } else { &mut waiting.pending }) += idle.len;
            waiting.in_graphs += if state == State::InGraph { idle.len } else { 0 };
            waiting.blocks += 1;
        }
        waiting
    }
}
