//! The queue of a pool's futures. One thread serves it, and exits when it is empty.

use super::block::Block;
use super::entry::call;
use crate::base::error::{Result, error};
use crate::base::sync::Unpoisoned;
use crate::pool::{self, Pool, Request};
use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};
use std::task::{Poll, Waker};
use std::time::Duration;

/// The requests that the thread has not started on. No other lock is taken while its lock is held.
#[derive(Default)]
pub struct AcquireQueue(Mutex<QueueState>);

#[derive(Default)]
struct QueueState {
    /// By sequence number, and so in order of arrival.
    requests: BTreeMap<u64, Arc<QueuedRequest>>,
    next_sequence: u64,
    has_thread: bool,
}

/// One request, shared by its future and the thread.
#[derive(Debug)]
pub struct QueuedRequest {
    sequence: u64,
    size: usize,
    /// Set by the pool, to end the thread's wait for this request.
    cancelled: AtomicBool,
    state: Mutex<RequestState>,
}

#[derive(Debug)]
enum RequestState {
    Waiting(Waker),
    Done(Result<Block>),
    Cancelled,
}

impl AcquireQueue {
    /// Returns whether no request is queued or being served.
    pub fn is_idle(&self) -> bool {
        !self.0.lock().unpoisoned().has_thread
    }

    /// Appends a request. If the queue is idle, it first calls `spawn`, which must start a thread on [`Self::serve`].
    pub fn push(&self, size: usize, waker: &Waker, spawn: impl FnOnce() -> Result<()>) -> Result<Arc<QueuedRequest>> {
        // Cloning a waker runs the runtime's code, so it is done outside the lock.
        let state = Mutex::new(RequestState::Waiting(waker.clone()));
        let mut queue = self.0.lock().unpoisoned();
        if !queue.has_thread {
            spawn()?;
            queue.has_thread = true;
        }
        let sequence = queue.next_sequence;
        queue.next_sequence += 1;
        let request = Arc::new(QueuedRequest { sequence, size, cancelled: AtomicBool::new(false), state });
        queue.requests.insert(sequence, request.clone());
        Ok(request)
    }

    /// Removes a request, or interrupts the thread's wait for it. Releases the block if it was already served.
    pub fn cancel(&self, request: &QueuedRequest, pool: &Pool) {
        let was_queued = self.0.lock().unpoisoned().requests.remove(&request.sequence).is_some();
        let previous = request.replace_state(RequestState::Cancelled);
        if !was_queued && matches!(previous, RequestState::Waiting(_)) {
            pool.cancel(&request.cancelled);
        }
    }

    /// Serves the requests in order, until none is left.
    pub fn serve(&self, pool: &Pool) {
        while let Some(request) = self.pop() {
            // A panic in the log callback or in a waker must not strand the requests behind this one.
            let outcome = catch_unwind(AssertUnwindSafe(|| call(|| request.acquire(pool))))
                .unwrap_or_else(|_| Err(error!(Internal, "the thread that waited for the block panicked")));
            let previous = request.replace_state(RequestState::Done(outcome));
            let _ = catch_unwind(AssertUnwindSafe(move || {
                // If the future has been dropped, this releases the block.
                drop(request);
                if let RequestState::Waiting(waker) = previous {
                    waker.wake();
                }
            }));
        }
    }

    /// Takes the oldest request. After `None` the thread must exit, because the next push starts a new one.
    fn pop(&self) -> Option<Arc<QueuedRequest>> {
        let mut queue = self.0.lock().unpoisoned();
        let first = queue.requests.pop_first();
        queue.has_thread = first.is_some();
        first.map(|(_, request)| request)
    }
}

impl QueuedRequest {
    /// Takes the outcome if there is one. Otherwise `waker` is woken when there is.
    pub fn poll(&self, waker: &Waker) -> Poll<Result<Block>> {
        match self.replace_state(RequestState::Waiting(waker.clone())) {
            RequestState::Done(outcome) => Poll::Ready(outcome),
            _ => Poll::Pending,
        }
    }

    /// The caller drops the previous state, and so any block or waker in it, outside the lock.
    fn replace_state(&self, state: RequestState) -> RequestState {
        std::mem::replace(&mut *self.state.lock().unpoisoned(), state)
    }

    fn acquire(&self, pool: &Pool) -> Result<Block> {
        let request = Request { size: self.size, timeout: Duration::MAX, ..Request::default() };
        let address = pool::acquire_cancellable(pool, request, Some(&self.cancelled))?;
        // SAFETY: the pool has just returned this block.
        Ok(unsafe { Block::adopt(address, self.size) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn requests_leave_in_order_and_one_thread_is_started_for_each_busy_period() {
        let (queue, mut threads) = (AcquireQueue::default(), 0);
        for _ in 0..2 {
            for size in [3, 1, 2] {
                let spawn = || {
                    threads += 1;
                    Ok(())
                };
                queue.push(size, Waker::noop(), spawn).unwrap();
            }
            assert!(!queue.is_idle());
            let sizes: Vec<_> = std::iter::from_fn(|| queue.pop()).map(|request| request.size).collect();
            assert_eq!(sizes, [3, 1, 2]);
            assert!(queue.is_idle());
        }
        assert_eq!(threads, 2);
    }

    #[test]
    fn a_thread_that_cannot_start_leaves_the_queue_idle_and_empty() {
        let queue = AcquireQueue::default();
        assert!(queue.push(1, Waker::noop(), || Err(error!(OutOfMemory, "no thread"))).is_err());
        assert!(queue.is_idle() && queue.pop().is_none());
    }
}
