//! Runs a growth or a shrink with the pool's lock released, and waits for those of other threads.

#![forbid(unsafe_code)]

use super::instance::{Guard, Pool};
use super::resizes::{Deadlock, ResizeKind, Waiting};
use super::spare::{Activity, PAUSE_AFTER_SHORTAGE};
use super::state::PoolState;
use crate::base::error::{Result, error};
use crate::fence::Deadline;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::time::{Duration, Instant};

/// Nothing notifies a waiting thread when a block is cached, the GPU moves on or a resize begins. It looks this often.
pub const RECHECK_PERIOD: Duration = Duration::from_millis(2);
/// A step of the spare thread takes less than this, unless something holds it up.
const SPARE_STEP_TIME: Duration = Duration::from_millis(50);

/// Runs `work` with the lock released, listed among the pool's resizes.
pub fn run_unlocked<R>(pool: &Pool, state: &mut Guard, kind: ResizeKind, work: impl FnOnce() -> R) -> R {
    let (resize, start) = (state.resizes.begin(kind), Instant::now());
    let (result, time) = state.unlocked(|| (catch_unwind(AssertUnwindSafe(work)), start.elapsed()));
    state.resizes.end(&resize);
    state.counts.driver_ns += time.as_nanos() as u64;
    state.notify_waiters();
    pool.resized.notify_all();
    result.unwrap_or_else(|panic| resume_unwind(panic))
}

/// Sleeps until one of the resizes under way ends, or for `timeout`.
pub fn wait(pool: &Pool, state: &mut Guard, timeout: Duration) -> Result<()> {
    let _waiting = start_waiting(state)?;
    state.wait(&pool.resized, timeout);
    Ok(())
}

/// Between two steps of a growth ahead of need, gives the acquires that waited for the last one a moment to take its
/// memory, or to start a growth of their own.
pub fn yield_to_acquires(pool: &Pool, state: &mut Guard) {
    let deadline = Deadline::after(RECHECK_PERIOD);
    while state.resizes.has_delayed_acquires()
        && let Some(left) = deadline.left()
    {
        state.wait(&pool.resized, left);
    }
}

/// Makes the spare thread add no memory until the next acquire, and waits for its present step unless that would
/// deadlock. Returns whether the thread is then out of the driver.
pub fn suspend_spare_thread(pool: &Pool, state: &mut Guard) -> bool {
    suspend_and_wait(pool, state, Duration::ZERO, Duration::MAX)
}

/// The same when the process is out of memory. The caller is an acquire of any pool, and so does not wait for a step
/// that is held up by a callback or by the GPU.
pub fn suspend_spare_thread_in_a_shortage(pool: &Pool, state: &mut Guard) {
    suspend_and_wait(pool, state, PAUSE_AFTER_SHORTAGE, SPARE_STEP_TIME);
}

fn suspend_and_wait(pool: &Pool, state: &mut Guard, pause: Duration, timeout: Duration) -> bool {
    let deadline = Deadline::after(timeout);
    loop {
        state.spare.suspend(pause);
        if state.spare.activity() != Activity::Working {
            return true;
        }
        if deadline.left().is_none() || wait(pool, state, RECHECK_PERIOD).is_err() {
            return false;
        }
    }
}

/// Declares that this thread is about to wait for the resizes under way. Fails if that would deadlock.
pub fn start_waiting(state: &PoolState) -> Result<Waiting> {
    state.resizes.start_waiting(ResizeKind::Ordinary).map_err(|deadlock| {
        let cause = match deadlock {
            Deadlock::OwnResize => "it would have to grow inside its own callback",
            Deadlock::Cycle => "it would deadlock with another thread's callback, which waits for this one",
        };
        error!(InvalidArgument, "{cause}; take the block after the callback has returned")
    })
}

/// Sleeps while other threads give back regions whose release waits, unless that would deadlock. Returns whether it
/// slept.
pub fn wait_for_unpins(pool: &Pool, state: &mut Guard) -> bool {
    let mut slept = false;
    while state.resizes.any(ResizeKind::Unpin)
        && let Ok(_waiting) = state.resizes.start_waiting(ResizeKind::Unpin)
    {
        state.wait(&pool.resized, Duration::MAX);
        slept = true;
    }
    slept
}
