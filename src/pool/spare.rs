//! What a pool knows about its spare thread, which keeps `spare_bytes` idle. `spare_thread` has the thread's work.

#![forbid(unsafe_code)]

use crate::os::spawn::Thread;
use std::time::{Duration, Instant};

/// How often the thread looks for work while the pool is busy.
pub const POLL_PERIOD: Duration = Duration::from_millis(1);
/// How often it polls blocks that stay pending for long, as they do behind a long kernel or in a graph.
pub const SLOW_POLL_PERIOD: Duration = Duration::from_millis(50);
/// How long it leaves the process's memory to others, once that has run short.
pub const PAUSE_AFTER_SHORTAGE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Spare {
    thread: Option<Thread<'static>>,
    activity: Activity,
    /// While this is set, the thread adds no memory. The first acquire from this moment on clears it.
    suspended_until: Option<Instant>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Activity {
    /// There is no thread, or it has ended.
    #[default]
    Absent,
    /// It may be inside the driver or a region callback.
    Working,
    /// It looks for work before it sleeps again.
    Awake,
    /// For this long, unless it is woken.
    Asleep(Duration),
}

impl Spare {
    pub fn set_thread(&mut self, thread: Thread<'static>) {
        (self.thread, self.activity) = (Some(thread), Activity::Awake);
    }

    pub fn take_thread(&mut self) -> Option<Thread<'static>> {
        self.thread.take()
    }

    #[inline]
    pub fn activity(&self) -> Activity {
        self.activity
    }

    pub fn set_activity(&mut self, activity: Activity) {
        self.activity = activity;
    }

    #[inline]
    pub fn is_running(&self) -> bool {
        self.activity != Activity::Absent
    }

    #[inline]
    pub fn is_suspended(&self) -> bool {
        self.suspended_until.is_some()
    }

    /// Stops growth until the first acquire that comes at least `pause` from now.
    pub fn suspend(&mut self, pause: Duration) {
        if self.is_running() {
            self.suspended_until = self.suspended_until.max(Some(Instant::now() + pause));
        }
    }

    #[inline]
    pub fn note_acquire(&mut self) {
        self.suspended_until.take_if(|end| *end <= Instant::now());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_suspension_ends_with_an_acquire_after_its_longest_pause() {
        let mut spare = Spare { activity: Activity::Awake, ..Spare::default() };
        spare.suspend(Duration::ZERO);
        assert!(spare.is_suspended());
        spare.note_acquire();
        assert!(!spare.is_suspended());

        spare.suspend(Duration::from_secs(1000));
        spare.suspend(Duration::ZERO);
        spare.note_acquire();
        assert!(spare.is_suspended());
    }
}
