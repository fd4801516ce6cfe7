//! An acquire that a task can await, under any runtime.

use super::entry::{call, give_back};
use super::{Block, Pool};
use crate::base::error::{Result, error};
use crate::base::sync::Unpoisoned;
use crate::os::fork;
use crate::pool::Request;
use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

/// The future of [`Pool::acquire_async`]. It needs no particular runtime.
///
/// A block that is free is taken at the first poll. Growing the pool, and waiting at its limit, are left to a thread
/// that serves the pool's futures in the order of their first polls, and that ends when none is left. Dropping the
/// future gives up its place, and any block that it was served, so a runtime's timeout can be put around it.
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
    pool: Pool,
    size: usize,
    /// Its ticket and its wish, while it is left to the thread.
    queued: Option<(u64, Arc<Wish>)>,
}

#[derive(Debug)]
struct Wish {
    size: usize,
    withdrawn: AtomicBool,
    answer: Mutex<Answer>,
}

#[derive(Debug)]
enum Answer {
    Awaited(Waker),
    Given(Result<Block>),
    Over,
}

/// The wishes that the thread has not started on. Its lock is a leaf.
#[derive(Default)]
pub struct Queue(Mutex<Wishes>);

#[derive(Default)]
struct Wishes {
    by_ticket: BTreeMap<u64, Arc<Wish>>,
    tickets: u64,
    has_thread: bool,
}

impl Acquire {
    pub(super) fn new(pool: Pool, size: usize) -> Self {
        Self { pool, size, queued: None }
    }

    /// Gives a block if that takes no time, and else joins the queue.
    fn start(&mut self, waker: &Waker) -> Result<Option<Block>> {
        let (size, core, queue) = (self.size, self.pool.core(), &self.pool.queue_for(self.size).0);
        let request = Request { size, ..Request::default() };
        request.check()?;
        let may_pass = || !queue.lock().unpoisoned().has_thread;
        let held = || core.acquire_cached(size).or_else(|| core.acquire_held(request));
        if let Some(address) = (size > 0 && may_pass()).then(held).flatten() {
            // SAFETY: the pool has just served it.
            return Ok(Some(unsafe { Block::adopt(address, size) }));
        }
        if size == 0 || core.could_never_serve(&request) {
            return self.pool.acquire(size).map(Some);
        }
        let wish = Arc::new(Wish { size, withdrawn: false.into(), answer: Answer::Awaited(waker.clone()).into() });
        let mut wishes = queue.lock().unpoisoned();
        if !wishes.has_thread {
            let (pool, thread) = (self.pool.clone(), std::thread::Builder::new().name("pinned-acquire".into()));
            let started = thread.spawn(move || serve(&pool, pool.queue_for(size)));
            started.map_err(|cause| error!(OutOfMemory, "cannot start a thread to wait at {core}: {cause}"))?;
        }
        let ticket = wishes.tickets;
        (wishes.has_thread, wishes.tickets) = (true, ticket + 1);
        wishes.by_ticket.insert(ticket, wish.clone());
        self.queued = Some((ticket, wish));
        Ok(None)
    }
}

fn serve(pool: &Pool, queue: &Queue) {
    let next = || {
        let mut wishes = queue.0.lock().unpoisoned();
        let first = wishes.by_ticket.pop_first();
        wishes.has_thread = first.is_some();
        first
    };
    while let Some((_, wish)) = next() {
        let request = Request { size: wish.size, timeout: Duration::MAX, ..Request::default() };
        let acquire = || {
            let address = pool.core().acquire_unless(request, Some(&wish.withdrawn))?;
            // SAFETY: the pool has just served it.
            Ok(unsafe { Block::adopt(address, wish.size) })
        };
        // A panic, of the log's callback or of a waker, must not strand the wishes behind this one.
        let outcome = catch_unwind(AssertUnwindSafe(|| call(acquire)));
        let outcome = outcome.unwrap_or_else(|_| Err(error!(Internal, "the thread that waited for it panicked")));
        let before = std::mem::replace(&mut *wish.answer.lock().unpoisoned(), Answer::Given(outcome));
        let _ = catch_unwind(AssertUnwindSafe(move || {
            // If its future is gone, this releases the block.
            drop(wish);
            if let Answer::Awaited(waker) = before {
                waker.wake();
            }
        }));
    }
}

impl Future for Acquire {
    type Output = Result<Block>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let Some((_, wish)) = &self.queued else {
            return call(|| self.start(context.waker())).transpose().map_or(Poll::Pending, Poll::Ready);
        };
        fork::check()?;
        let awaited = Answer::Awaited(context.waker().clone());
        let before = std::mem::replace(&mut *wish.answer.lock().unpoisoned(), awaited);
        let Answer::Given(outcome) = before else { return Poll::Pending };
        self.queued = None;
        Poll::Ready(outcome)
    }
}

impl Drop for Acquire {
    fn drop(&mut self) {
        let Some((ticket, wish)) = self.queued.take() else { return };
        give_back(|| {
            let untouched = self.pool.queue_for(self.size).0.lock().unpoisoned().by_ticket.remove(&ticket);
            let answer = std::mem::replace(&mut *wish.answer.lock().unpoisoned(), Answer::Over);
            if untouched.is_none() && matches!(answer, Answer::Awaited(_)) {
                self.pool.core().withdraw(&wish.withdrawn);
            }
            Ok(())
        });
    }
}
