//! The uses of one block or registration, and waiting for them.

use super::{Fence, State};
use crate::base::error::{Error, Result, ensure, error};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// The driver tells that a graph is gone a little after it is destroyed.
const GRAPH_GRACE: Duration = Duration::from_millis(250);

#[derive(Clone, Default)]
pub struct Uses(pub(super) Vec<Fence>);

/// When a wait gives up.
#[derive(Clone, Copy)]
pub struct Deadline {
    start: Instant,
    pub allowed: Duration,
}

impl Deadline {
    pub fn after(allowed: Duration) -> Self {
        Self { start: Instant::now(), allowed }
    }

    /// The time that is left, if any.
    pub fn left(&self) -> Option<Duration> {
        self.allowed.checked_sub(self.waited()).filter(|left| !left.is_zero())
    }

    pub fn waited(&self) -> Duration {
        self.start.elapsed()
    }

    /// How long to sleep before the GPU is asked again, if there is time left. The driver has no wait with a timeout.
    /// The sleeps grow with the wait, so that they make it an eighth longer at most, and a long one costs no CPU.
    pub fn nap(&self) -> Option<Duration> {
        Some((self.waited() / 8).clamp(Duration::from_micros(10), Duration::from_millis(2)).min(self.left()?))
    }
}

impl From<Fence> for Uses {
    fn from(fence: Fence) -> Self {
        Self(vec![fence])
    }
}

impl Uses {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Adds a use, and forgets those that it outlasts or that are known to have ended.
    pub fn add(&mut self, new: Fence) {
        let covers = |first: &Fence, second: &Fence| match (first, second) {
            (Fence::Stream(timeline, count), Fence::Stream(other, earlier)) => {
                Arc::ptr_eq(timeline, other) && count >= earlier
            }
            (Fence::Graph(graph), Fence::Graph(other)) => Arc::ptr_eq(graph, other),
            (Fence::Lost(epoch, _), Fence::Lost(other, _)) => epoch.is_none() || epoch == other,
            _ => false,
        };
        self.0.retain(|old| !covers(&new, old) && old.state() != State::Done);
        self.0.push(new);
    }

    /// Adds a use. Gives those to poll with no lock held, which is none until it is time to forget some.
    pub fn add_and_count(&mut self, new: &Fence) -> Self {
        match (&mut self.0[..], new) {
            // A block that is copied again and again needs no counted reference each time.
            ([Fence::Stream(timeline, count)], Fence::Stream(same, later)) if Arc::ptr_eq(timeline, same) => {
                *count = *later.max(count)
            }
            _ => self.add(new.clone()),
        }
        if self.0.len() >= 16 && self.0.len().is_power_of_two() { self.clone() } else { Self::default() }
    }

    /// The worst of their states.
    pub fn state(&self) -> State {
        self.0.iter().map(Fence::state).max().unwrap_or(State::Done)
    }

    /// Asks the driver. Gives false in a stream callback, which may not.
    pub fn poll(&self) -> bool {
        self.0.iter().all(Fence::poll)
    }

    /// Keeps only the uses that a graph may replay, for after the GPUs were drained.
    pub fn keep_graphs(&mut self) {
        self.0.retain(|fence| matches!(fence, Fence::Graph(_) | Fence::Lost(None, _)));
    }

    /// Sleeps until all have ended. One that cannot be followed fails it at once.
    pub fn wait(&self, deadline: Deadline) -> Result<()> {
        loop {
            ensure!(self.poll(), Unsupported, "a stream callback cannot ask the GPU; wait on another thread");
            let state = self.state();
            if let Some(error) = self.failure() {
                return Err(error.during("a use by the GPU cannot be followed"));
            }
            match (state, deadline.nap()) {
                (State::Done, _) => return Ok(()),
                (_, Some(nap)) => std::thread::sleep(nap),
                (State::InGraph, None) => {
                    return Err(error!(Timeout, "a CUDA graph uses it; destroy the graph and its executables first"));
                }
                (_, None) => {
                    return Err(error!(Timeout, "the GPU still uses it after {:?}; wait longer", deadline.allowed));
                }
            }
        }
    }

    /// Sleeps for as long as streams need. A graph that lives on makes it fail instead of waiting for ever.
    pub fn outlast(&self) -> Result<()> {
        let streams = self.0.iter().filter(|fence| !matches!(fence, Fence::Graph(_)));
        Self(streams.cloned().collect()).wait(Deadline::after(Duration::MAX))?;
        self.wait(Deadline::after(GRAPH_GRACE))
    }

    pub(super) fn failure(&self) -> Option<Error> {
        self.0.iter().find_map(Fence::failure)
    }
}
