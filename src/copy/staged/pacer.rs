//! How a staged copy waits when it has nothing to do.
//!
//! It spins and then sleeps, but never yields: on a busy machine that gives the CPU away for a whole time slice.

use crate::fence::Deadline;
use std::time::Duration;

/// A pause between two polls, which keeps them from hogging the driver's lock.
const SPINS_PER_POLL: usize = 16;

/// What the copy is waiting for.
#[derive(Clone, Copy)]
pub enum Awaited {
    Gpu,
    /// Workers that are copying. If one takes longer than a part does, it has lost its CPU and may need ours.
    Workers,
    /// A disk or a file's lock, or anything while so many calls run that their spinning would slow the work.
    Slow,
}

#[derive(Default)]
pub struct Pacer {
    /// Measures the time since the copy last made progress.
    stalled: Option<Deadline>,
}

impl Pacer {
    pub fn note_progress(&mut self) {
        self.stalled = None;
    }

    pub fn stalled_for(&self) -> Duration {
        self.stalled.map_or(Duration::ZERO, |stalled| stalled.waited())
    }

    /// Spins or sleeps for a moment.
    pub fn pause(&mut self, awaited: Awaited) {
        let spin = Duration::from_micros(match awaited {
            Awaited::Gpu => 1000,
            Awaited::Workers => 300,
            Awaited::Slow => 0,
        });
        let stalled = *self.stalled.get_or_insert_with(|| Deadline::after(Duration::MAX));
        match stalled.next_sleep() {
            Some(interval) if stalled.waited() >= spin => std::thread::sleep(interval),
            _ => (0..SPINS_PER_POLL).for_each(|_| std::hint::spin_loop()),
        }
    }
}
