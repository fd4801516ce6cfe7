//! The events that one thread has recorded on one stream. They pass in order, and a stuck lane holds up no other.

use super::State;
use super::queue::Queue;
use super::stations::{Standing, Station};
use crate::cuda::code;
use crate::cuda::stream::Event;
use crate::error::{Error, Result};
use crate::sync::Unpoisoned;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

pub struct Lane {
    pub(super) station: Arc<Station>,
    pub(super) queue: Queue<Event>,
    /// Why the latest poll failed. A later poll that works is believed.
    failure: Mutex<Option<Error>>,
    failing: AtomicBool,
    /// Keeps the lane's one event, if that is not the station's.
    lender: Option<Box<dyn Send + Sync>>,
}

impl Lane {
    pub(super) fn new(station: Arc<Station>) -> Self {
        Self { station, queue: Queue::new(), failure: Mutex::new(None), failing: AtomicBool::new(false), lender: None }
    }

    /// A lane of one event that was recorded elsewhere.
    pub(super) fn of_lent(station: Arc<Station>, event: Event, lender: Box<dyn Send + Sync>) -> Self {
        let mut lane = Self::new(station);
        lane.queue.line_up(event);
        lane.queue.advance();
        lane.lender = Some(lender);
        lane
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
        match self.station.standing()? {
            // SAFETY: the events are this context's, and it is not gone. The header forbids its end to race with this.
            Standing::Alive => self.queue.poll(unsafe { self.station.context.event_reader() }?)?,
            Standing::Draining => {}
            Standing::Doubtful => {
                return Err(crate::error::error!(Cuda, "its events may be from before a device reset"));
            }
            Standing::Gone => self.queue.pass(recorded),
        }
        Ok(())
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        if self.lender.is_none() {
            self.station.return_events(self.queue.take_all());
        }
    }
}
