//! Querying the driver between two holds of a lock.

use super::timeline::Timeline;
use crate::base::sync::Unpoisoned;
use std::sync::{Arc, Mutex, MutexGuard};

/// Timelines that were chosen under a lock, to be queried without it.
#[must_use]
#[derive(Default)]
pub struct Poll {
    timelines: Vec<Arc<Timeline>>,
    /// How many graphs, and how many groups of lost uses, are checked when the poll is finished.
    sweep_limit: usize,
    /// How many timelines all the polls that follow from this one may still query.
    follow_up_limit: usize,
}

impl Poll {
    pub(super) fn new(timelines: Vec<Arc<Timeline>>, limit: usize) -> Self {
        Self { timelines, sweep_limit: limit, follow_up_limit: limit }
    }

    /// Returns whether [`Self::run`] would do nothing, in which case the lock need not be dropped.
    pub fn is_empty(&self) -> bool {
        self.timelines.is_empty()
    }

    /// Queries the driver. In a stream callback, it does nothing.
    pub fn run(&self) {
        for timeline in &self.timelines {
            if !timeline.poll() {
                return;
            }
        }
    }

    pub(super) fn timelines(&self) -> &[Arc<Timeline>] {
        &self.timelines
    }

    pub(super) fn sweep_limit(&self) -> usize {
        self.sweep_limit
    }

    /// Returns a poll of as many of `timelines` as the limit still allows, or `None` if that is none.
    pub(super) fn follow_up(self, mut timelines: Vec<Arc<Timeline>>) -> Option<Self> {
        timelines.sort_unstable_by_key(|timeline| timeline.id());
        timelines.dedup_by_key(|timeline| timeline.id());
        timelines.truncate(self.follow_up_limit);
        if timelines.is_empty() {
            return None;
        }
        Some(Self { follow_up_limit: self.follow_up_limit - timelines.len(), sweep_limit: 0, timelines })
    }
}

/// Runs a poll and its follow-ups on a reclaim queue that lies behind `mutex`, and returns the guard.
///
/// `start` calls the queue's `start_poll`, and `finish` its `finish_poll`. The lock is dropped for each driver query.
pub fn poll_locked<S>(
    mutex: &Mutex<S>,
    start: impl FnOnce(&mut S) -> Poll,
    mut finish: impl FnMut(&mut S, Poll) -> Option<Poll>,
) -> MutexGuard<'_, S> {
    let mut guard = mutex.lock().unpoisoned();
    let mut next = Some(start(&mut guard));
    while let Some(poll) = next {
        if !poll.is_empty() {
            drop(guard);
            poll.run();
            guard = mutex.lock().unpoisoned();
        }
        next = finish(&mut guard, poll);
    }
    guard
}
