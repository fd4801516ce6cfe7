//! A copier's threads, which copy, read and write on the host.
//!
//! They work on the oldest job that has room for them, one part each at a time, so that the GPU can start on it early.
//! A job never depends on them: the thread that submitted it takes the parts that they leave.

use super::job::{Job, JobHandle, Permit, Semaphore, WorkerLimit};
use super::sleepers::Sleepers;
use super::task::TaskList;
use crate::base::error::{Result, error};
use crate::base::sync::Unpoisoned;
use crate::os::{self, spawn::Thread};
use crossbeam_queue::ArrayQueue;
use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering::*};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

/// After a job that does not block, workers spin this long before they sleep. Waking one takes about as long.
const SPIN: Duration = Duration::from_micros(100);
/// After a copy begins, they spin this long for its first job.
const FIRST_SPIN: Duration = Duration::from_micros(300);
/// A copy that begins this soon after another has ended is part of a burst.
const BURST_GAP: Duration = Duration::from_micros(100);
/// With more tickets than this waiting, the oldest are dropped.
const MAX_TICKETS: usize = 1024;

pub struct WorkerPool {
    shared: Arc<Shared>,
    workers: Vec<Thread<'static>>,
    burst: Timer,
}

struct Shared {
    /// The jobs that do not block, each once for every worker that should join it. These can be over in microseconds, so
    /// workers must not queue up at a lock for them.
    tickets: ArrayQueue<Arc<Job>>,
    /// The jobs that block. They stay here until they are claimed, since their limit may have no room at first.
    blocking: Mutex<VecDeque<Arc<Job>>>,
    /// The number of blocking jobs ever queued.
    blocking_submitted: AtomicU64,
    spin: Timer,
    sleepers: Sleepers,
}

/// A point in time that any thread can put off.
struct Timer {
    origin: Instant,
    end_ns: AtomicU64,
}

impl WorkerPool {
    /// Starts `threads - 1` workers, since the calling thread is one of the `threads`.
    pub fn new(threads: usize) -> Result<Self> {
        let (blocking, blocking_submitted, sleepers) = Default::default();
        let shared = Shared {
            tickets: ArrayQueue::new(MAX_TICKETS),
            blocking,
            blocking_submitted,
            spin: Timer::new(),
            sleepers,
        };
        let mut pool = Self { shared: Arc::new(shared), workers: Vec::new(), burst: Timer::new() };
        for _ in 1..threads {
            let shared = pool.shared.clone();
            // SAFETY: the work borrows nothing.
            match unsafe { Thread::spawn(c"pinned-copy", move || shared.run_worker()) } {
                Ok(worker) => pool.workers.push(worker),
                Err(cause) => return Err(error!(OutOfMemory, "a thread cannot start: {cause}; lower threads")),
            }
        }
        Ok(pool)
    }

    /// Returns the number of workers, plus one for the calling thread.
    pub fn threads(&self) -> usize {
        self.workers.len() + 1
    }

    /// Whether a copy has only just ended, so that more are likely to follow.
    pub fn is_in_burst(&self) -> bool {
        self.burst.is_running()
    }

    pub fn note_copy_ended(&self) {
        self.burst.run_for(BURST_GAP);
    }

    /// Whether workers have lately had to wait for a CPU. If so, it wakes one to find out whether that is still so.
    pub fn probe_for_busy_cpus(&self) -> bool {
        let are_busy = self.shared.sleepers.cpus_are_busy();
        self.keep_awake(usize::from(are_busy));
        are_busy
    }

    /// Gets up to `count` workers ready for a copy that is beginning, and returns how many there are. They wake while the
    /// GPU copies a download's first piece.
    pub fn enlist(&self, count: usize) -> usize {
        let count = count.min(self.workers.len());
        if count > 0 {
            self.shared.spin.run_for(FIRST_SPIN);
            self.keep_awake(count);
        }
        count
    }

    /// Starts a job, on as many workers as `limit` admits.
    ///
    /// # Safety
    /// As for [`JobHandle::new`].
    pub unsafe fn submit(&self, tasks: TaskList, limit: WorkerLimit) -> JobHandle {
        let parts = tasks.part_count();
        // SAFETY: passed on to the caller.
        let handle = unsafe { JobHandle::new(tasks, limit) };
        let job = handle.job();
        match &job.limit {
            WorkerLimit::Blocking(semaphore) if parts > 0 && semaphore.admits_workers() => {
                self.shared.push_blocking(job.clone(), semaphore);
            }
            &WorkerLimit::PerJob(workers) if parts > 0 && workers > 0 => {
                // The references are counted first, while no other thread has that cache line.
                for ticket in vec![job.clone(); parts.min(workers)] {
                    self.shared.tickets.force_push(ticket);
                }
                self.shared.spin.run_for(SPIN);
                self.keep_awake(workers);
            }
            _ => {}
        }
        handle
    }

    fn keep_awake(&self, count: usize) {
        let awake = self.workers.len().saturating_sub(self.shared.sleepers.count());
        self.shared.sleepers.wake(count.saturating_sub(awake));
    }
}

impl Drop for WorkerPool {
    fn drop(&mut self) {
        self.shared.sleepers.shut_down();
        self.workers.clear();
    }
}

impl Shared {
    fn push_blocking(&self, job: Arc<Job>, semaphore: &Semaphore) {
        let mut jobs = self.blocking.lock().unpoisoned();
        // If no worker gets a CPU, nothing else removes the jobs that their callers have done.
        jobs.retain(|job| !job.is_claimed());
        jobs.push_back(job);
        drop(jobs);
        self.blocking_submitted.fetch_add(1, SeqCst);
        // Without room, a worker that is within the limit takes the job next.
        self.sleepers.wake(semaphore.room().min(1));
    }

    /// Joins the oldest blocking job that has room, and wakes another worker if there is room for that one too.
    fn join_blocking(&self) -> Option<(Arc<Job>, Permit)> {
        let mut jobs = self.blocking.lock().unpoisoned();
        jobs.retain(|job| !job.is_claimed());
        let joined =
            jobs.iter().find_map(|job| job.limit.semaphore()?.try_join().map(|permit| (job.clone(), permit)))?;
        let has_more = jobs.iter().filter_map(|job| job.limit.semaphore()).any(|semaphore| semaphore.room() > 0);
        drop(jobs);
        self.sleepers.wake(usize::from(has_more));
        Some(joined)
    }

    fn run_worker(&self) {
        // Otherwise a waking worker may take the caller's CPU, which on a busy machine costs that a whole time slice.
        os::thread::never_preempt_on_waking();
        let mut spin_until = Instant::now();
        // The value of `blocking_submitted` when this worker last found no blocking job to join.
        let mut seen = None;
        loop {
            let submitted = self.blocking_submitted.load(SeqCst);
            if seen != Some(submitted) {
                match self.join_blocking() {
                    Some((job, _permit)) => while job.run_part() {},
                    None => seen = Some(submitted),
                }
            } else if let Some(job) = self.tickets.pop() {
                while job.run_part() {}
                spin_until = Instant::now() + SPIN;
            } else if Instant::now() < spin_until || self.spin.is_running() {
                // On a busy machine, a worker then loses its CPU here and not in the middle of a part.
                thread::yield_now();
            } else if self
                .sleepers
                .sleep(|| self.blocking_submitted.load(SeqCst) != submitted || !self.tickets.is_empty())
            {
                seen = None;
            } else {
                return;
            }
        }
    }
}

impl Timer {
    fn new() -> Self {
        Self { origin: Instant::now(), end_ns: AtomicU64::new(0) }
    }

    /// Makes it run for at least `duration` from now.
    fn run_for(&self, duration: Duration) {
        self.end_ns.fetch_max((self.origin.elapsed() + duration).as_nanos() as u64, Relaxed);
    }

    fn is_running(&self) -> bool {
        (self.origin.elapsed().as_nanos() as u64) < self.end_ns.load(Relaxed)
    }
}

#[cfg(test)]
mod tests {
    use super::super::task::Task;
    use super::*;
    use crate::os::copy::Rows;

    /// Returns a copy in parts of 5,000 bytes.
    fn tasks(to: &mut [u8], from: &[u8]) -> TaskList {
        let mut tasks = TaskList::default();
        for (to, from) in to.chunks_mut(5000).zip(from.chunks(5000)) {
            let rows = Rows::single(to.as_mut_ptr() as usize, from.as_ptr() as usize, from.len());
            tasks.push([Task::Copy { rows, streaming: true }], from.len(), 5000);
        }
        tasks
    }

    #[test]
    fn nothing_is_written_after_a_handle_is_dropped() {
        let (pool, bytes, mut random) = (WorkerPool::new(4).unwrap(), vec![7u8; 1 << 20], fastrand::Rng::with_seed(5));
        let mut targets = vec![vec![0u8; bytes.len()]; 2];
        for round in 0..300 {
            let target = &mut targets[round % 2];
            assert!(target.iter().all(|&byte| byte == 0));
            // SAFETY: both vectors outlive the handle.
            let handle = unsafe { pool.submit(tasks(target, &bytes), WorkerLimit::PerJob(3)) };
            let finish = random.bool();
            while !handle.job().is_finished() && (finish || random.u8(..20) != 0) {
                handle.job().run_part();
            }
            drop(handle);
            assert!(!finish || *target == bytes);
            target.fill(0);
        }
    }

    #[test]
    fn workers_finish_every_job_of_every_limit_without_the_caller() {
        let (pool, bytes) = (WorkerPool::new(3).unwrap(), vec![7u8; 20_000]);
        let limits = [1, 1, 1, 2].map(WorkerLimit::blocking);
        for _ in 0..200 {
            let mut targets = vec![vec![0u8; bytes.len()]; 8];
            let pairs = targets.iter_mut().zip(limits.iter().cycle());
            // SAFETY: the vectors outlive the handles.
            let handles: Vec<_> =
                pairs.map(|(to, limit)| unsafe { pool.submit(tasks(to, &bytes), limit.clone()) }).collect();
            while !handles.iter().all(|handle| handle.job().is_finished()) {
                thread::yield_now();
            }
            assert!(targets.iter().all(|target| *target == bytes));
        }
    }
}
