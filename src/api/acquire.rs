//! An acquire that a task can await, under any runtime.

use super::acquire_queue::QueuedRequest;
use super::block::Block;
use super::entry::{call, give_back};
use super::shared_pool::SharedPool;
use crate::base::error::{Result, error};
use crate::os::fork;
use crate::pool::{self, Request};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

/// The future of [`Pool::acquire_async`](crate::Pool::acquire_async). It needs no particular runtime.
///
/// If a block is free, the first poll returns it. Otherwise a thread grows the pool or waits at its limit. That thread
/// serves the pool's futures in the order of their first polls, and exits when none is left. Dropping the future
/// cancels the request and releases any block that it was served, so it can be wrapped in a runtime's timeout.
///
/// ```
/// # futures_lite::future::block_on(async {
/// let pool = pinned::Pool::builder().block_size(1 << 20).max_blocks(1).build()?;
/// let first = pool.acquire_async(1 << 20).await?;
/// std::thread::spawn(move || drop(first));
/// let second = pool.acquire_async(1 << 20).await?.into_zeroed::<u32>()?;
/// assert_eq!(second.len(), 1 << 18);
/// # Ok::<(), pinned::Error>(()) }).unwrap();
/// ```
#[must_use = "a future does nothing until it is polled"]
#[derive(Debug)]
pub struct Acquire {
    pool: Arc<SharedPool>,
    size: usize,
    /// Set while the request is with the queue's thread.
    queued: Option<Arc<QueuedRequest>>,
}

impl Acquire {
    pub(super) fn new(pool: Arc<SharedPool>, size: usize) -> Self {
        Self { pool, size, queued: None }
    }

    /// Returns a block if one is available without blocking. Otherwise queues the request.
    fn start(&mut self, waker: &Waker) -> Result<Option<Block>> {
        let (size, core, queue) = (self.size, self.pool.core(), self.pool.queue_for(self.size));
        let request = Request { size, ..Request::default() };
        request.check()?;
        // A new request must not overtake those that are queued.
        let mut address = None;
        if size > 0 && queue.is_idle() {
            address = core.acquire_cached(size).or_else(|| pool::try_acquire(core, size));
        }
        // The pool answers these at once.
        if address.is_none() && (size == 0 || pool::could_never_serve(core, &request)) {
            address = Some(pool::acquire(core, request)?);
        }
        if let Some(address) = address {
            // SAFETY: the pool has just returned this block.
            return Ok(Some(unsafe { Block::adopt(address, size) }));
        }
        self.queued = Some(queue.push(size, waker, || self.spawn_thread())?);
        Ok(None)
    }

    fn spawn_thread(&self) -> Result<()> {
        let (pool, size) = (self.pool.clone(), self.size);
        let thread = std::thread::Builder::new().name("pinned-acquire".into());
        match thread.spawn(move || pool.queue_for(size).serve(pool.core())) {
            Ok(_) => Ok(()),
            Err(cause) => Err(error!(OutOfMemory, "cannot start a thread to wait at {}: {cause}", self.pool.core())),
        }
    }
}

impl Future for Acquire {
    type Output = Result<Block>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let Some(request) = &self.queued else {
            return match call(|| self.start(context.waker()))? {
                Some(block) => Poll::Ready(Ok(block)),
                None => Poll::Pending,
            };
        };
        fork::check()?;
        let outcome = ready!(request.poll(context.waker()));
        self.queued = None;
        Poll::Ready(outcome)
    }
}

impl Drop for Acquire {
    fn drop(&mut self) {
        let Some(request) = self.queued.take() else { return };
        give_back(|| {
            self.pool.queue_for(self.size).cancel(&request, self.pool.core());
            Ok(())
        });
    }
}
