//! A numbered sequence of events that complete in order, so that one query covers all earlier events.
//!
//! One thread records. It reserves events in batches, under the lock, and then counts each record without the lock. Any
//! thread may poll. No lock is held during a query, so the event may meanwhile be recycled and recorded again. That is
//! harmless: an event is recycled only after it has completed, and the answer "not yet" is always safe.

use crate::base::sync::Unpoisoned;
use crate::base::sync::checked::{AtomicBool, AtomicU64, Mutex};
use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

pub struct EventQueue<E> {
    /// How many events are known to have completed. It changes only under the lock.
    completed: AtomicU64,
    /// How many have been recorded. Only the recording thread changes it.
    recorded: AtomicU64,
    /// Whether the last poll found no progress. It only decides which event is queried first.
    stalled: AtomicBool,
    events: Mutex<Events<E>>,
}

struct Events<E> {
    /// The first is number `completed + 1`. Those after number `recorded` are reserved.
    pending: VecDeque<E>,
    /// Completed events, which may be reserved again.
    recycled: Vec<E>,
}

impl<E: Copy> EventQueue<E> {
    pub fn new() -> Self {
        Self {
            completed: AtomicU64::new(0),
            recorded: AtomicU64::new(0),
            stalled: AtomicBool::new(false),
            events: Mutex::new(Events { pending: VecDeque::new(), recycled: Vec::new() }),
        }
    }

    #[inline]
    pub fn completed(&self) -> u64 {
        self.completed.load(Acquire)
    }

    pub fn recorded(&self) -> u64 {
        self.recorded.load(Acquire)
    }

    /// Reserves `event` for the next record. No other event may be reserved.
    pub fn reserve(&self, event: E) {
        self.events.lock().unpoisoned().pending.push_back(event);
    }

    /// Reserves the recycled events, and puts them in `reserved`, which must be empty. The caller records them from the
    /// last to the first.
    pub fn reserve_recycled(&self, reserved: &mut Vec<E>) {
        let Events { pending, recycled } = &mut *self.events.lock().unpoisoned();
        pending.extend(recycled.iter().rev());
        std::mem::swap(recycled, reserved);
    }

    /// Notes that the next reserved event has been recorded, and returns its number. Numbers start at 1.
    #[inline(always)]
    pub fn count_record(&self) -> u64 {
        let number = self.recorded.load(Relaxed) + 1;
        self.recorded.store(number, Release);
        number
    }

    /// Finds out how many events have completed. `query` returns whether one event has.
    ///
    /// It takes one query if the stream is still idle or still stalled, as at the last poll. Otherwise the number of
    /// queries grows with the logarithm of the progress, however many events are pending.
    pub fn poll<Failure>(&self, query: impl Fn(E) -> Result<bool, Failure>) -> Result<(), Failure> {
        let (oldest, newest) = (self.completed() + 1, self.recorded());
        if oldest > newest {
            return Ok(());
        }
        let has_completed = |number| self.check(number, &query);
        let stalled = self.stalled.load(Relaxed);
        if !stalled && oldest < newest && has_completed(newest)? {
            return Ok(());
        }
        let progressed = has_completed(oldest)?;
        self.stalled.store(!progressed, Relaxed);
        if !progressed || (stalled && has_completed(newest)?) {
            return Ok(());
        }
        // Gallop from the oldest event, and bisect once a step has gone too far.
        let (mut complete, mut incomplete, mut step) = (oldest, newest, 4);
        while incomplete - complete > 1 {
            let distance = step.min((incomplete - complete) / 2);
            if has_completed(complete + distance)? {
                complete += distance;
                step = 8 * distance;
            } else {
                incomplete = complete + distance;
            }
        }
        Ok(())
    }

    /// Returns whether event `number` has completed. It queries the event unless that is already known.
    fn check<Failure>(&self, number: u64, query: impl Fn(E) -> Result<bool, Failure>) -> Result<bool, Failure> {
        let events = self.events.lock().unpoisoned();
        let Some(index) = number.checked_sub(self.completed() + 1) else { return Ok(true) };
        let event = events.pending[index as usize];
        drop(events);
        let completed = query(event)?;
        if completed {
            self.complete_up_to(number);
        }
        Ok(completed)
    }

    /// Notes that the events up to `number` have completed, and recycles them.
    pub fn complete_up_to(&self, number: u64) {
        let Events { pending, recycled } = &mut *self.events.lock().unpoisoned();
        if let Some(count) = number.checked_sub(self.completed()) {
            recycled.extend(pending.drain(..count as usize));
            self.completed.store(number, Release);
        }
    }

    /// Removes and returns all events. CUDA allows an event that has not completed to be recorded again.
    pub fn take_all(&mut self) -> Vec<E> {
        let Events { pending, recycled } = &mut *self.events.lock().unpoisoned();
        pending.drain(..).chain(recycled.drain(..)).collect()
    }
}
