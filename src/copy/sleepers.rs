//! Puts idle workers to sleep and wakes them. How long they take to wake shows whether the CPUs are busy.

use crate::base::sync::Unpoisoned;
use std::sync::atomic::{AtomicUsize, Ordering::*};
use std::sync::{Condvar, Mutex, MutexGuard};
use std::time::{Duration, Instant};

/// A worker that takes this long to wake has waited for a CPU.
const SLOW_WAKE: Duration = Duration::from_millis(1);
/// The CPUs count as busy while slow wakes are this far ahead of quick ones. The lead is capped at twice as much.
const BUSY_LEAD: usize = 3;

#[derive(Default)]
pub struct Sleepers {
    state: Mutex<State>,
    signal: Condvar,
    /// The sleepers that nobody has asked to wake. It changes under the lock.
    count: AtomicUsize,
    slow_wake_lead: AtomicUsize,
}

#[derive(Default)]
struct State {
    /// The sleepers that have been signalled, and have not run yet.
    signalled: usize,
    signalled_at: Option<Instant>,
    /// The sleepers that those have to signal in turn. A signal takes microseconds, which a caller cannot spare.
    delegated: usize,
    shutting_down: bool,
}

impl Sleepers {
    pub fn count(&self) -> usize {
        self.count.load(SeqCst)
    }

    pub fn cpus_are_busy(&self) -> bool {
        self.slow_wake_lead.load(Relaxed) >= BUSY_LEAD
    }

    /// Wakes up to `count` sleepers.
    pub fn wake(&self, count: usize) {
        if count.min(self.count()) == 0 {
            return;
        }
        let mut state = self.state.lock().unpoisoned();
        let count = count.min(self.count());
        self.count.fetch_sub(count, SeqCst);
        state.delegated += count;
        let first = usize::from(state.signalled == 0).min(count);
        self.signal(state, first);
    }

    /// Sleeps until it is woken, unless `has_work` by now. Returns false if the worker has to end.
    pub fn sleep(&self, has_work: impl FnOnce() -> bool) -> bool {
        let mut state = self.state.lock().unpoisoned();
        // A submitter either sees this, or has made `has_work` true.
        self.count.fetch_add(1, SeqCst);
        if has_work() {
            self.count.fetch_sub(1, SeqCst);
            return true;
        }
        state = self.signal.wait_while(state, |state| state.signalled == 0 && !state.shutting_down).unpoisoned();
        if state.shutting_down {
            return false;
        }
        state.signalled -= 1;
        let (lead, was_slow) =
            (self.slow_wake_lead.load(Relaxed), state.signalled_at.is_some_and(|at| at.elapsed() >= SLOW_WAKE));
        self.slow_wake_lead
            .store(if was_slow { (lead + 1).min(2 * BUSY_LEAD) } else { lead.saturating_sub(1) }, Relaxed);
        let half = state.delegated.div_ceil(2);
        self.signal(state, half);
        true
    }

    /// Ends every sleep, now and later.
    pub fn shut_down(&self) {
        self.state.lock().unpoisoned().shutting_down = true;
        self.signal.notify_all();
    }

    /// Signals `count` of the delegated sleepers.
    fn signal(&self, mut state: MutexGuard<State>, count: usize) {
        if count > 0 {
            state.delegated -= count;
            state.signalled += count;
            state.signalled_at = Some(Instant::now());
        }
        drop(state);
        for _ in 0..count {
            self.signal.notify_one();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exactly_as_many_wake_as_were_asked_to() {
        let (sleepers, wakes) = (Sleepers::default(), AtomicUsize::new(0));
        std::thread::scope(|scope| {
            for _ in 0..7 {
                scope.spawn(|| {
                    while sleepers.sleep(|| false) {
                        wakes.fetch_add(1, SeqCst);
                    }
                });
            }
            let mut asked = 0;
            for count in (0..300).map(|round| round % 9) {
                while sleepers.count() < 7 || wakes.load(SeqCst) < asked {
                    std::thread::yield_now();
                }
                assert_eq!(wakes.load(SeqCst), asked);
                sleepers.wake(count);
                asked += count.min(7);
            }
            sleepers.shut_down();
        });
    }
}
