//! The events that one thread has recorded on one stream. Each timeline is polled on its own, so a stalled stream
//! delays no other.

use super::event_pool::{EventPool, Validity};
use super::event_queue::EventQueue;
use super::state::State;
use crate::base::error::{Error, Result, error};
use crate::base::sync::Unpoisoned;
use crate::driver::{Event, Failure};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

pub struct Timeline {
    id: u64,
    queue: EventQueue<Event>,
    source: EventSource,
    /// Why the last poll failed. A later poll that succeeds clears it.
    failure: Mutex<Option<Error>>,
    /// Whether `failure` is set, for readers that take no lock.
    failing: AtomicBool,
}

enum EventSource {
    /// The events come from the pool, and go back to it.
    Pooled(Arc<EventPool>),
    /// There is one event, of the pool's context, which `_owner` keeps alive.
    Borrowed { pool: Arc<EventPool>, _owner: Box<dyn Send + Sync> },
    /// There is no driver, and a test says when the events complete.
    #[cfg(test)]
    Manual,
}

impl Timeline {
    pub(super) fn new(pool: Arc<EventPool>) -> Self {
        Self::with_source(EventSource::Pooled(pool))
    }

    /// Returns a timeline whose event number 1 is `event`, which was recorded elsewhere.
    pub(super) fn from_event(pool: Arc<EventPool>, event: Event, owner: Box<dyn Send + Sync>) -> Self {
        let timeline = Self::with_source(EventSource::Borrowed { pool, _owner: owner });
        timeline.queue.reserve(event);
        timeline.queue.count_record();
        timeline
    }

    fn with_source(source: EventSource) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let id = NEXT_ID.fetch_add(1, Relaxed);
        Self { id, queue: EventQueue::new(), source, failure: Mutex::new(None), failing: AtomicBool::new(false) }
    }

    /// Returns a number that is unique in the process. Newer timelines have higher ones.
    #[inline(always)]
    pub(super) fn id(&self) -> u64 {
        self.id
    }

    #[inline(always)]
    pub(super) fn queue(&self) -> &EventQueue<Event> {
        &self.queue
    }

    /// Returns the state of event number `count`, as of the last poll.
    #[inline]
    pub fn state(&self, count: u64) -> State {
        #[cfg(test)]
        STATE_READS.set(STATE_READS.get() + 1);
        if self.queue.completed() >= count {
            State::Done
        } else if self.failing.load(Relaxed) {
            State::Unknown
        } else {
            State::Busy
        }
    }

    pub(super) fn failure(&self) -> Option<Error> {
        self.failure.lock().unpoisoned().clone()
    }

    /// Asks the driver how far the stream has come, without waiting. Returns false in a stream callback, where the
    /// driver may not be called.
    pub fn poll(&self) -> bool {
        match self.query_events() {
            Err(error) if Failure::InStreamCallback.caused(&error) => return false,
            Err(error) => self.set_failure(Some(error)),
            Ok(()) if self.failing.load(Relaxed) => self.set_failure(None),
            Ok(()) => {}
        }
        true
    }

    pub(super) fn set_failure(&self, error: Option<Error>) {
        let mut failure = self.failure.lock().unpoisoned();
        *failure = error;
        self.failing.store(failure.is_some(), Relaxed);
    }

    fn query_events(&self) -> Result<()> {
        let recorded = self.queue.recorded();
        if recorded <= self.queue.completed() {
            return Ok(());
        }
        match &self.source {
            EventSource::Pooled(pool) | EventSource::Borrowed { pool, .. } => self.query_in(pool, recorded),
            #[cfg(test)]
            EventSource::Manual => Ok(()),
        }
    }

    fn query_in(&self, pool: &EventPool, recorded: u64) -> Result<()> {
        match pool.validity()? {
            Validity::Valid => {
                let context = pool.context();
                // SAFETY: the events belong to this context, which was just found alive. The header forbids destroying
                // a context during a call.
                let query = unsafe { context.event_reader() }?;
                self.queue.poll(query)
            }
            Validity::Draining => Ok(()),
            Validity::DrainFailed => Err(error!(Cuda, "its events may be from before a device reset")),
            Validity::Expired => {
                self.queue.complete_up_to(recorded);
                Ok(())
            }
        }
    }
}

impl Drop for Timeline {
    fn drop(&mut self) {
        if let EventSource::Pooled(pool) = &self.source {
            pool.return_events(self.queue.take_all());
        }
    }
}

#[cfg(test)]
thread_local! {
    /// The calls of [`Timeline::state`] on this thread, which tests take as the measure of work.
    pub(super) static STATE_READS: std::cell::Cell<usize> = const { std::cell::Cell::new(0) };
}

#[cfg(test)]
impl Timeline {
    /// Returns a timeline with `count` recorded events, which complete only through [`Self::complete_up_to`].
    pub fn manual(count: u64) -> Arc<Self> {
        let timeline = Self::with_source(EventSource::Manual);
        for _ in 0..count {
            // SAFETY: a manual timeline never passes its events to the driver.
            timeline.queue.reserve(unsafe { Event::new(std::ptr::null_mut()) });
            timeline.queue.count_record();
        }
        Arc::new(timeline)
    }

    pub fn complete_up_to(&self, count: u64) {
        self.queue.complete_up_to(count);
    }
}
