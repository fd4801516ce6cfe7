//! The time limit of a wait, and how often the wait polls.

use std::time::{Duration, Instant};

const SHORTEST_SLEEP: Duration = Duration::from_micros(10);
const LONGEST_SLEEP: Duration = Duration::from_millis(2);

#[derive(Clone, Copy)]
pub struct Deadline {
    start: Instant,
    allowed: Duration,
}

impl Deadline {
    pub fn after(allowed: Duration) -> Self {
        Self { start: Instant::now(), allowed }
    }

    pub fn allowed(&self) -> Duration {
        self.allowed
    }

    pub fn waited(&self) -> Duration {
        self.start.elapsed()
    }

    /// Returns the time that remains, or `None` once the deadline has passed.
    pub fn left(&self) -> Option<Duration> {
        self.allowed.checked_sub(self.waited()).filter(|left| !left.is_zero())
    }

    /// Returns how long to sleep before the next poll, or `None` once the deadline has passed.
    ///
    /// The driver has no wait with a timeout, so waiters poll. Each sleep is an eighth of the time waited so far: a
    /// short wait ends promptly, and a long one uses little CPU time.
    pub fn next_sleep(&self) -> Option<Duration> {
        let sleep = (self.waited() / 8).clamp(SHORTEST_SLEEP, LONGEST_SLEEP);
        Some(sleep.min(self.left()?))
    }
}
