//! The order in which calls get staging when there is too little for all.
//!
//! Each waiter has the bytes that it asked for set aside, and a later one takes only what is left. So no call is passed
//! over, and yet none has to wait for an earlier one's thread to run.

use std::time::{Duration, Instant};

/// A waiter gives up once no earlier one has been served for this long, which is enough for the link to drain all the
/// staging. A stream that is stuck with it then blocks no other.
const TIMEOUT: Duration = Duration::from_millis(5);

pub type CallerId = u64;

#[derive(Default)]
pub struct StagingQueue {
    waiters: Vec<Waiter>,
    /// Whether a waiter has given up, and no staging has been freed since.
    stuck: bool,
}

struct Waiter {
    caller: CallerId,
    len: usize,
    /// When it arrived, or an earlier waiter was last served.
    since: Instant,
}

impl StagingQueue {
    /// Returns the bytes that are set aside for those who come before `caller`.
    pub fn reserved_before(&self, caller: CallerId) -> usize {
        self.waiters.iter().take_while(|waiter| waiter.caller != caller).map(|waiter| waiter.len).sum()
    }

    /// Notes that `caller` did not get `len` bytes. It keeps its place, if it has one.
    pub fn wait(&mut self, caller: CallerId, len: usize, now: Instant) {
        match self.position(caller) {
            Some(index) => self.waiters[index].len = len,
            None => self.waiters.push(Waiter { caller, len, since: now }),
        }
    }

    pub fn serve(&mut self, caller: CallerId, now: impl FnOnce() -> Instant) {
        let Some(index) = self.position(caller) else { return };
        self.waiters.remove(index);
        let now = now();
        for later in &mut self.waiters[index..] {
            later.since = now;
        }
    }

    /// Removes `caller` if it should wait no longer, and returns whether it did.
    pub fn give_up(&mut self, caller: CallerId, now: Instant) -> bool {
        let Some(index) = self.position(caller) else { return false };
        self.stuck |= now.saturating_duration_since(self.waiters[index].since) >= TIMEOUT;
        if self.stuck {
            self.waiters.remove(index);
        }
        self.stuck
    }

    pub fn leave(&mut self, caller: CallerId) {
        self.waiters.retain(|waiter| waiter.caller != caller);
    }

    pub fn note_freed(&mut self) {
        self.stuck = false;
    }

    fn position(&self, caller: CallerId) -> Option<usize> {
        self.waiters.iter().position(|waiter| waiter.caller == caller)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn queue_of_three(now: Instant) -> StagingQueue {
        let mut queue = StagingQueue::default();
        for (caller, len) in [(1, 10), (2, 20), (3, 40), (1, 10)] {
            queue.wait(caller, len, now);
        }
        queue
    }

    #[test]
    fn a_caller_leaves_room_for_those_who_asked_before_it() {
        let mut queue = queue_of_three(Instant::now());
        assert_eq!([1, 2, 3, 4].map(|caller| queue.reserved_before(caller)), [0, 10, 30, 70]);
        queue.serve(1, Instant::now);
        queue.leave(2);
        assert_eq!([1, 3].map(|caller| queue.reserved_before(caller)), [40, 0]);
    }

    #[test]
    fn a_waiter_gives_up_only_if_no_earlier_one_is_served() {
        let start = Instant::now();
        let mut queue = queue_of_three(start);
        queue.serve(2, || start + TIMEOUT / 2);
        assert!(!queue.give_up(3, start + TIMEOUT));
        assert!(queue.give_up(1, start + TIMEOUT));
    }

    #[test]
    fn nobody_waits_for_stuck_staging_until_some_is_freed() {
        let start = Instant::now();
        let mut queue = queue_of_three(start);
        assert!(queue.give_up(1, start + TIMEOUT) && queue.give_up(2, start));
        queue.note_freed();
        assert!(!queue.give_up(3, start));
    }
}
