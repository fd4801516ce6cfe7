//! Pauses of random length, so that competing processes retry at different times.

use crate::os;
use std::time::Duration;

const FIRST: Duration = Duration::from_micros(250);
const LONGEST: Duration = Duration::from_millis(16);
/// These add up to about half a second. Pauses are counted, not timed, so a descheduled process loses no retries.
const PAUSES: u32 = 64;

pub struct Backoff {
    left: u32,
    ceiling: Duration,
}

impl Backoff {
    pub fn new() -> Self {
        Self { left: PAUSES, ceiling: FIRST }
    }

    /// Gives up after a random time of up to about a second, so that processes give up one after another.
    pub fn staggered() -> Self {
        Self { left: PAUSES / 8 + random_below(2 * PAUSES), ceiling: FIRST }
    }

    /// Sleeps, or returns false if it is time to give up.
    pub fn pause(&mut self) -> bool {
        if self.left == 0 {
            return false;
        }
        std::thread::sleep(Duration::from_micros(random_below(self.ceiling.as_micros() as u32).into()));
        self.left -= 1;
        self.ceiling = LONGEST.min(2 * self.ceiling);
        true
    }
}

fn random_below(end: u32) -> u32 {
    os::random() as u32 % end
}
