//! The thread of a pool with `spare_bytes`. It collects pending blocks and grows the pool, so that acquires need not.

use super::collect::{self, collect};
use super::grow;
use super::instance::{Guard, Pool};
use super::policy::{Ahead, Demand, Purpose, growth};
use super::resize;
use super::resizes::ResizeKind;
use super::shrink::shrink;
use super::spare::{Activity, PAUSE_AFTER_SHORTAGE, POLL_PERIOD};
use super::state::Status;
use crate::base::error::{Error, Kind, Result, error};
use crate::base::log;
use crate::fence;
use crate::os::spawn::Thread;
use crate::os::{HUGE_PAGE, exit, thread};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// The pool counts as busy for this long after the thread last had work. Meanwhile no call has to wake the thread.
const BUSY_FOR: Duration = Duration::from_millis(50);

/// Starts the thread, if the pool has `spare_bytes`. It ends when the pool is closed.
pub fn start(pool: &Arc<Pool>) -> Result<()> {
    static BEFORE_THE_DRIVER_ENDS: exit::Handler = exit::Handler::new();
    if pool.config().spare_bytes == 0 {
        return Ok(());
    }
    BEFORE_THE_DRIVER_ENDS.install();
    fence::note_current_context();
    let (mut state, own) = (pool.lock(), pool.clone());
    // SAFETY: the work is `'static`.
    let thread = unsafe { Thread::spawn(c"pinned-spare", move || SpareThread::new(&own).run()) };
    let thread = thread.map_err(|cause| error!(OutOfMemory, "the thread for spare_bytes cannot start: {cause}"))?;
    state.spare.set_thread(thread);
    Ok(())
}

struct SpareThread<'a> {
    pool: &'a Pool,
    last_work: Instant,
    /// The longest step to try. It is halved each time that the process's budget refuses one.
    longest_step: usize,
    /// Whether the last growth failed. Only the first of several failures is logged.
    is_failing: bool,
}

/// Tells the pool that the thread has ended, even by a panic. Acquires and releases then do its work.
impl Drop for SpareThread<'_> {
    fn drop(&mut self) {
        self.pool.lock().spare.set_activity(Activity::Absent);
        self.pool.resized.notify_all();
    }
}

impl<'a> SpareThread<'a> {
    fn new(pool: &'a Pool) -> Self {
        Self { pool, last_work: Instant::now(), longest_step: usize::MAX, is_failing: false }
    }

    fn run(mut self) {
        thread::block_process_signals();
        thread::never_preempt_on_waking();
        let mut state = self.pool.lock();
        while state.status == Status::Open
            && let Some(delay) = exit::Delay::begin()
        {
            state.spare.set_activity(Activity::Working);
            self.collect(&mut state);
            let grew = self.grow(&mut state);
            state.spare.set_activity(Activity::Awake);
            self.pool.resized.notify_all();
            state.unlocked(log::flush);
            drop(delay);
            if grew {
                resize::yield_to_acquires(self.pool, &mut state);
            } else if state.status == Status::Open {
                self.sleep(&mut state);
            }
        }
        // The process is exiting, so nobody will join this thread.
        if state.status == Status::Open
            && let Some(thread) = state.spare.take_thread()
        {
            thread.detach();
        }
    }

    fn collect(&mut self, state: &mut Guard) {
        // The CUDA runtime has installed its own handler by the time that a stream is in use.
        static BEFORE_THE_RUNTIME_ENDS: exit::Handler = exit::Handler::new();
        if state.pending.is_empty() {
            return;
        }
        BEFORE_THE_RUNTIME_ENDS.install();
        let carved = state.arenas.carved().blocks;
        collect(self.pool, state, collect::ALL);
        if state.arenas.carved().blocks != carved {
            self.last_work = Instant::now();
        }
        state.serve_waiters(&self.pool.shared);
        shrink(self.pool, state);
    }

    /// Tries one step toward `spare_bytes`. Returns whether the next may follow at once.
    fn grow(&mut self, state: &mut Guard) -> bool {
        let shared = &self.pool.shared;
        let missing = state.missing_spare(shared);
        if missing == 0 {
            self.longest_step = usize::MAX;
        }
        if missing == 0 || state.status != Status::Open || state.resizes.any(ResizeKind::Ordinary) {
            return false;
        }
        let ahead = |bytes| Demand::Ahead(Ahead::new(bytes, Purpose::Spare));
        let bytes = growth::spare_step(&state.snapshot(shared, ahead(missing)), self.longest_step);
        let Some(growth) = growth::plan(&state.snapshot(shared, ahead(bytes))) else {
            // What `max_bytes` leaves is less than a unit of the backing.
            state.spare.suspend(PAUSE_AFTER_SHORTAGE);
            return false;
        };
        match grow::grow(self.pool, state, ahead(bytes), growth) {
            Ok(_) => (self.last_work, self.is_failing) = (Instant::now(), false),
            Err(error) if self.try_a_shorter_step(&error, bytes) => return true,
            Err(error) => self.give_up(state, error),
        }
        state.serve_waiters(shared);
        shrink(self.pool, state);
        !self.is_failing
    }

    /// Returns whether a shorter step may succeed where one of `bytes` has failed with `error`.
    fn try_a_shorter_step(&mut self, error: &Error, bytes: usize) -> bool {
        self.longest_step = self.longest_step.min(bytes) / 2;
        error.kind() == Kind::OutOfMemory && !error.is_from_driver() && self.longest_step >= HUGE_PAGE
    }

    fn give_up(&mut self, state: &mut Guard, error: Error) {
        self.longest_step = usize::MAX;
        state.spare.suspend(PAUSE_AFTER_SHORTAGE);
        if !std::mem::replace(&mut self.is_failing, true) {
            log::failure(&error.during(format_args!("{} cannot keep its spare_bytes idle", self.pool)));
        }
    }

    fn sleep(&mut self, state: &mut Guard) {
        let is_busy = self.last_work.elapsed() < BUSY_FOR;
        let timeout = if is_busy { POLL_PERIOD } else { state.longest_spare_sleep(&self.pool.shared) };
        state.spare.set_activity(Activity::Asleep(timeout));
        state.wait(&self.pool.spare_has_work, timeout);
        if state.spare.activity() == Activity::Awake {
            self.last_work = Instant::now();
        }
    }
}
