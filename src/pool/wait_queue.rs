//! The threads that wait at a pool's limit. It is first come first served, so small requests cannot starve a large one.
//!
//! It lives under the pool's lock. Each waiter sleeps on a condition variable of its own, so a release wakes only the
//! thread that can act. Whoever holds the lock may grant the sleepers' requests. If each had to wake to serve itself,
//! the queue would move one wake-up at a time, and under load never empty.

use crate::base::sync::checked::Condvar;
use std::collections::VecDeque;
use std::sync::Arc;

/// A thread's handle to its place in the queue.
#[derive(Clone)]
pub struct Waiter(Arc<Condvar>);

impl Waiter {
    /// What the thread sleeps on.
    pub fn condvar(&self) -> &Condvar {
        &self.0
    }

    fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

struct Entry<Request> {
    waiter: Waiter,
    /// Present while the waiter sleeps. Awake, it may be serving itself with the lock released.
    request: Option<Request>,
    notified: bool,
}

pub struct WaitQueue<Request, Grant> {
    entries: VecDeque<Entry<Request>>,
    /// Waiters that have been served, and have not woken yet.
    granted: Vec<(Waiter, Grant)>,
}

impl<Request: Copy, Grant> WaitQueue<Request, Grant> {
    pub fn new() -> Self {
        Self { entries: VecDeque::new(), granted: Vec::new() }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// How many waiters come before `waiter`, or before a newcomer.
    #[inline]
    pub fn ahead_of(&self, waiter: Option<&Waiter>) -> usize {
        waiter.and_then(|waiter| self.position(waiter)).unwrap_or(self.entries.len())
    }

    fn position(&self, waiter: &Waiter) -> Option<usize> {
        self.entries.iter().position(|entry| entry.waiter.is(waiter))
    }

    pub fn join(&mut self) -> Waiter {
        let waiter = Waiter(Arc::new(Condvar::new()));
        self.entries.push_back(Entry { waiter: waiter.clone(), request: None, notified: false });
        waiter
    }

    pub fn leave(&mut self, waiter: &Waiter) {
        if let Some(index) = self.position(waiter) {
            self.entries.remove(index);
        }
        self.notify_first();
    }

    /// Lets other threads grant `request` while the waiter sleeps.
    pub fn before_sleep(&mut self, waiter: &Waiter, request: Request) {
        self.set_request(waiter, Some(request));
    }

    /// Returns what the waiter was granted while it slept. It has then left the queue.
    pub fn after_sleep(&mut self, waiter: &Waiter) -> Option<Grant> {
        self.set_request(waiter, None);
        let index = self.granted.iter().position(|(other, _)| other.is(waiter))?;
        Some(self.granted.swap_remove(index).1)
    }

    fn set_request(&mut self, waiter: &Waiter, request: Option<Request>) {
        if let Some(index) = self.position(waiter) {
            (self.entries[index].request, self.entries[index].notified) = (request, false);
        }
    }

    /// The first waiter's request, if it is asleep.
    pub fn first_request(&self) -> Option<Request> {
        self.entries.front()?.request
    }

    /// Grants [`Self::first_request`].
    pub fn grant_first(&mut self, grant: Grant) {
        self.notify_first();
        let first = self.entries.pop_front().expect("there is a request to grant");
        self.granted.push((first.waiter, grant));
        self.notify_first();
    }

    /// Wakes the first waiter, since it might now be served.
    #[inline]
    pub fn notify_first(&mut self) {
        if let Some(first) = self.entries.front_mut()
            && first.request.is_some()
            && !first.notified
        {
            first.notified = true;
            first.waiter.0.notify_one();
        }
    }
}
