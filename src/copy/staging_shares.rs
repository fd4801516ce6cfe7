//! How much staging each of the calls that run at once may hold.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

pub struct Shares {
    staging_len: usize,
    calls: AtomicUsize,
    /// The calls that have a place in the staging's queue.
    waiting: AtomicUsize,
}

/// One call's part of the staging. The call is counted until this is dropped.
pub struct Share<'a> {
    shares: &'a Shares,
    is_waiting: bool,
}

impl Shares {
    pub fn new(staging_len: usize) -> Self {
        Self { staging_len, calls: AtomicUsize::new(0), waiting: AtomicUsize::new(0) }
    }

    pub fn join(&self) -> Share<'_> {
        self.calls.fetch_add(1, Relaxed);
        Share { shares: self, is_waiting: false }
    }

    pub fn count(&self) -> usize {
        self.calls.load(Relaxed)
    }
}

impl Share<'_> {
    /// Returns half of the staging, or an equal part if more than two calls are running.
    pub fn bytes(&self) -> usize {
        self.shares.staging_len / self.shares.count().max(2)
    }

    /// Returns the bytes that the call may hold now. It keeps to its share only while another is waiting.
    pub fn limit(&self) -> usize {
        let others_wait = self.shares.waiting.load(Relaxed) > usize::from(self.is_waiting);
        if others_wait { self.bytes() } else { self.shares.staging_len / 2 }
    }

    pub fn is_waiting(&self) -> bool {
        self.is_waiting
    }

    pub fn set_waiting(&mut self, is_waiting: bool) {
        match (std::mem::replace(&mut self.is_waiting, is_waiting), is_waiting) {
            (false, true) => _ = self.shares.waiting.fetch_add(1, Relaxed),
            (true, false) => _ = self.shares.waiting.fetch_sub(1, Relaxed),
            _ => {}
        }
    }
}

impl Drop for Share<'_> {
    fn drop(&mut self) {
        self.set_waiting(false);
        self.shares.calls.fetch_sub(1, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn calls_get_equal_shares_of_at_most_half() {
        let shares = Shares::new(120);
        let first = shares.join();
        assert_eq!(first.bytes(), 60);
        let others = [(); 3].map(|()| shares.join());
        assert_eq!([first.bytes(), others[2].bytes()], [30, 30]);
        drop(others);
        assert_eq!(first.bytes(), 60);
    }

    #[test]
    fn a_call_keeps_to_its_share_only_while_another_waits() {
        let shares = Shares::new(120);
        let [first, _second, _third, mut last] = [(); 4].map(|()| shares.join());
        assert_eq!(first.limit(), 60);
        last.set_waiting(true);
        last.set_waiting(true);
        assert_eq!([first.limit(), last.limit()], [30, 60]);
        last.set_waiting(false);
        assert_eq!(first.limit(), 60);
        last.set_waiting(true);
        drop(last);
        assert_eq!([first.bytes(), first.limit()], [40, 60]);
    }
}
