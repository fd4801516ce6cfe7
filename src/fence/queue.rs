//! Events that complete in order, so that one query answers for all before it.
//!
//! One thread lines events up in batches, and then counts each as it records it, which takes no lock. Any thread polls.
//! No lock is held while an event is queried, so it may have been recycled and recorded again meanwhile. That is
//! harmless: it is only recycled once it has passed, and "not yet" is always safe.

use crate::base::sync::Unpoisoned;
use crate::base::sync::checked::{AtomicU64, Mutex};
use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

pub struct Queue<E> {
    /// How many events have passed. It changes only under the lock.
    passed: AtomicU64,
    /// How many have been recorded. Only the recording thread changes it.
    recorded: AtomicU64,
    events: Mutex<Events<E>>,
}

struct Events<E> {
    /// The first is number `passed + 1`. Those after `recorded` are only lined up.
    waiting: VecDeque<E>,
    spare: Vec<E>,
}

impl<E: Copy> Queue<E> {
    pub fn new() -> Self {
        let events = Mutex::new(Events { waiting: VecDeque::new(), spare: Vec::new() });
        Self { passed: AtomicU64::new(0), recorded: AtomicU64::new(0), events }
    }

    #[inline]
    pub fn passed(&self) -> u64 {
        self.passed.load(Acquire)
    }

    /// The number of the newest event.
    pub fn recorded(&self) -> u64 {
        self.recorded.load(Acquire)
    }

    /// Makes `event` the next to be recorded. No other is lined up.
    pub fn line_up(&self, event: E) {
        self.events.lock().unpoisoned().waiting.push_back(event);
    }

    /// Lines up the spare events, and moves them to `next`, from whose end they have to be recorded. It is empty.
    pub fn line_up_spare(&self, next: &mut Vec<E>) {
        let Events { waiting, spare } = &mut *self.events.lock().unpoisoned();
        waiting.extend(spare.iter().rev());
        std::mem::swap(spare, next);
    }

    /// Notes that the first event that was lined up has been recorded, and gives its number.
    #[inline(always)]
    pub fn advance(&self) -> u64 {
        let number = self.recorded.load(Relaxed) + 1;
        self.recorded.store(number, Release);
        number
    }

    /// Finds how far the events have come: one query if all have passed, two if none has, and a bisection otherwise.
    pub fn poll<Failure>(&self, has_passed: impl Fn(E) -> Result<bool, Failure>) -> Result<(), Failure> {
        let reached = |number| {
            let event = {
                let events = self.events.lock().unpoisoned();
                u64::checked_sub(number, self.passed() + 1).map(|place| events.waiting[place as usize])
            };
            let reached = event.map_or(Ok(true), &has_passed)?;
            if reached {
                self.pass(number);
            }
            Ok(reached)
        };
        let mut unreached = self.recorded();
        if reached(unreached)? {
            return Ok(());
        }
        let mut known = self.passed() + 1;
        if known >= unreached || !reached(known)? {
            return Ok(());
        }
        while unreached - known > 1 {
            let middle = known.midpoint(unreached);
            *(if reached(middle)? { &mut known } else { &mut unreached }) = middle;
        }
        Ok(())
    }

    /// Notes that the events up to `number` have passed, which makes them spare.
    pub fn pass(&self, number: u64) {
        let Events { waiting, spare } = &mut *self.events.lock().unpoisoned();
        if let Some(count) = number.checked_sub(self.passed()) {
            spare.extend(waiting.drain(..count as usize));
            self.passed.store(number, Release);
        }
    }

    /// Gives up all events. One that has not passed may still be recorded again.
    pub fn take_all(&mut self) -> Vec<E> {
        let Events { waiting, spare } = &mut *self.events.lock().unpoisoned();
        waiting.drain(..).chain(spare.drain(..)).collect()
    }
}
