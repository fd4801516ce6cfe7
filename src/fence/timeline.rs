//! The events that one thread has recorded on one stream. They pass in order, and a stuck timeline holds up no other.

use super::State;
use super::event_pool::{EventPool, Standing};
use super::queue::Queue;
use crate::base::error::{Error, Result};
use crate::base::sync::Unpoisoned;
use crate::driver::code;
use crate::driver::stream::Event;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

pub struct Timeline {
    pub(super) event_pool: Arc<EventPool>,
    pub(super) queue: Queue<Event>,
    /// Why the latest poll failed. A later poll that works is believed.
    failure: Mutex<Option<Error>>,
    failing: AtomicBool,
    /// Keeps the timeline's one event, if that is not the event_pool's.
    lender: Option<Box<dyn Send + Sync>>,
}

impl Timeline {
    pub(super) fn new(event_pool: Arc<EventPool>) -> Self {
        Self {
            event_pool,
            queue: Queue::new(),
            failure: Mutex::new(None),
            failing: AtomicBool::new(false),
            lender: None,
        }
    }

    /// A timeline of one event that was recorded elsewhere.
    pub(super) fn of_lent(event_pool: Arc<EventPool>, event: Event, lender: Box<dyn Send + Sync>) -> Self {
        let mut timeline = Self::new(event_pool);
        timeline.queue.line_up(event);
        timeline.queue.advance();
        timeline.lender = Some(lender);
        timeline
    }

    /// What is known of event number `count`.
    #[inline]
    pub fn state(&self, count: u64) -> State {
        match self.queue.passed() >= count {
            true => State::Done,
            false if self.failing.load(Relaxed) => State::Unknown,
            false => State::Busy,
        }
    }

    pub fn failure(&self) -> Option<Error> {
        self.failure.lock().unpoisoned().clone()
    }

    /// Asks the driver how far the stream has come. It does not wait. Gives false in a stream callback, which may not
    /// ask.
    pub fn poll(&self) -> bool {
        match self.ask() {
            Err(error) if error.cuda_code() == code::NOT_PERMITTED => return false,
            Ok(()) if !self.failing.load(Relaxed) => {}
            outcome => {
                let mut failure = self.failure.lock().unpoisoned();
                *failure = outcome.err();
                self.failing.store(failure.is_some(), Relaxed);
            }
        }
        true
    }

    fn ask(&self) -> Result<()> {
        let recorded = self.queue.recorded();
        if recorded <= self.queue.passed() {
            return Ok(());
        }
        match self.event_pool.standing()? {
            // SAFETY: the events are this context's, and it is not gone. The header forbids its end to race with this.
            Standing::Alive => self.queue.poll(unsafe { self.event_pool.context.event_reader() }?)?,
            Standing::Draining => {}
            Standing::Doubtful => {
                return Err(crate::base::error::error!(Cuda, "its events may be from before a device reset"));
            }
            Standing::Gone => self.queue.pass(recorded),
        }
        Ok(())
    }
}

impl Drop for Timeline {
    fn drop(&mut self) {
        if self.lender.is_none() {
            self.event_pool.return_events(self.queue.take_all());
        }
    }
}
