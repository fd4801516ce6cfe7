//! A copier's threads, which copy, read and write on the host.
//!
//! They work on the oldest job that has room for them, one part each at a time, so that the GPU can start on it early.
//! A job never depends on them: the thread that submitted it takes the parts that they leave.

use super::job::{Job, JobHandle, Permit, WorkerLimit};
use super::route::WorkerLoad;
use super::task::TaskList;
use crate::base::error::{Result, error};
use crate::base::sync::Unpoisoned;
use crate::os;
use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

/// After a job, a worker spins this long before it sleeps. Waking it takes about as long.
const SPIN: Duration = Duration::from_micros(100);
/// After a copy begins, the workers expect jobs for this long. Another that begins meanwhile is part of a burst.
const EXPECT_JOBS: Duration = Duration::from_micros(300);
/// If a worker takes this long to wake, the CPUs count as busy for [`BUSY_FOR`].
const SLOW_WAKE: Duration = Duration::from_millis(1);
const BUSY_FOR: Duration = Duration::from_millis(20);
/// The queue's lock is held for far less than this, unless its holder has lost its CPU.
const LOCK_SPIN: Duration = Duration::from_micros(20);

pub struct WorkerPool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
}

#[derive(Default)]
struct Shared {
    queue: Mutex<JobQueue>,
    /// The number of jobs ever queued. Spinning workers watch it without the lock.
    submitted: AtomicU64,
    wake: Condvar,
}

#[derive(Default)]
struct JobQueue {
    jobs: VecDeque<Arc<Job>>,
    spinning: usize,
    /// The sleeping workers that nobody has woken.
    sleeping: usize,
    /// The workers that have been woken, and have not run yet.
    waking: usize,
    /// When the last workers were woken.
    woken_at: Option<Instant>,
    /// The sleepers that the next worker to wake has to wake in turn.
    to_wake: usize,
    expect_jobs_until: Option<Instant>,
    busy_until: Option<Instant>,
    shutting_down: bool,
}

impl WorkerPool {
    /// Starts `threads - 1` workers, since the calling thread is one of the `threads`.
    pub fn new(threads: usize) -> Result<Self> {
        let mut pool = Self { shared: Arc::default(), workers: Vec::new() };
        for _ in 1..threads {
            let shared = pool.shared.clone();
            match thread::Builder::new().name("pinned-copy".into()).spawn(move || shared.run_worker()) {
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

    /// Gets workers ready for a copy that is beginning, as many as `choose` returns. Returns how many it may use.
    ///
    /// They wake while the GPU copies a download's first piece, and stay awake from one copy of a burst to the next.
    pub fn enlist(&self, choose: impl FnOnce(WorkerLoad) -> Option<usize>) -> usize {
        let (mut queue, now) = (self.shared.lock(), Instant::now());
        let is_ahead = |time: Option<Instant>| time.is_some_and(|time| now < time);
        let load =
            WorkerLoad { in_burst: is_ahead(queue.expect_jobs_until), cpus_are_busy: is_ahead(queue.busy_until) };
        let Some(wanted) = choose(load) else { return 0 };
        let wanted = wanted.min(self.workers.len());
        queue.expect_jobs_until = Some(now + EXPECT_JOBS);
        let missing = wanted.saturating_sub(self.workers.len() - queue.sleeping);
        // Waking a thread takes microseconds, so the caller leaves all but one to that one.
        let count = missing.min(usize::from(queue.waking == 0));
        queue.to_wake = missing - count;
        self.shared.wake_sleepers(queue, count);
        wanted
    }

    /// Starts a job, on as many workers as `limit` admits.
    ///
    /// # Safety
    /// As for [`JobHandle::new`].
    pub unsafe fn submit(&self, tasks: TaskList, limit: Arc<WorkerLimit>) -> JobHandle {
        let is_shared = !limit.is_zero();
        // SAFETY: passed on to the caller.
        let handle = unsafe { JobHandle::new(tasks, limit) };
        if is_shared {
            self.shared.push(handle.job().clone());
        }
        handle
    }
}

impl Drop for WorkerPool {
    fn drop(&mut self) {
        self.shared.queue.lock().unpoisoned().shutting_down = true;
        self.shared.wake.notify_all();
        for worker in self.workers.drain(..) {
            let _ = worker.join();
        }
    }
}

impl JobQueue {
    /// Returns the jobs that have parts left, oldest first.
    fn open_jobs(&mut self) -> impl Iterator<Item = &Arc<Job>> {
        self.jobs.retain(|job| !job.is_claimed());
        self.jobs.iter()
    }

    fn take_job(&mut self) -> Option<(Arc<Job>, Permit)> {
        self.open_jobs().find_map(|job| job.limit.try_join().map(|permit| (job.clone(), permit)))
    }

    /// Returns how many more workers the jobs could use than are about to look for one.
    fn missing_workers(&mut self) -> usize {
        if self.sleeping == 0 {
            return 0;
        }
        let room = self.open_jobs().map(|job| job.limit.room()).max().unwrap_or(0);
        room.saturating_sub(self.spinning + self.waking)
    }
}

impl Shared {
    /// Spins for the lock first. All workers want it at once, and one that sleeps for it takes long to wake.
    fn lock(&self) -> MutexGuard<'_, JobQueue> {
        let mut end = None;
        loop {
            if let Ok(queue) = self.queue.try_lock() {
                return queue;
            }
            let now = Instant::now();
            if now >= *end.get_or_insert(now + LOCK_SPIN) {
                return self.queue.lock().unpoisoned();
            }
            std::hint::spin_loop();
        }
    }

    fn push(&self, job: Arc<Job>) {
        let mut queue = self.lock();
        // If no worker gets a CPU, nothing else removes the jobs that their callers have done.
        queue.jobs.retain(|job| !job.is_claimed());
        queue.jobs.push_back(job);
        self.submitted.fetch_add(1, Relaxed);
        // Only with no other worker to do so does the caller spend its time on waking one.
        let count = if queue.waking + queue.spinning == 0 { queue.missing_workers().min(1) } else { 0 };
        self.wake_sleepers(queue, count);
    }

    fn wake_sleepers(&self, mut queue: MutexGuard<JobQueue>, count: usize) {
        let count = count.min(queue.sleeping);
        if count > 0 {
            queue.sleeping -= count;
            queue.waking += count;
            queue.woken_at = Some(Instant::now());
        }
        drop(queue);
        for _ in 0..count {
            self.wake.notify_one();
        }
    }

    fn run_worker(&self) {
        // Otherwise a waking worker may take the caller's CPU, which on a busy machine costs that a whole time slice.
        os::thread::never_preempt_on_waking();
        let mut spin_until = None;
        let mut queue = self.lock();
        while !queue.shutting_down {
            if queue.to_wake > 0 {
                let count = std::mem::take(&mut queue.to_wake);
                self.wake_sleepers(queue, count);
                queue = self.lock();
            } else if let Some((job, permit)) = queue.take_job() {
                // If others are spinning, the last of them to take a job does this.
                let count = if queue.spinning == 0 { queue.missing_workers().min(2) } else { 0 };
                self.wake_sleepers(queue, count);
                while job.run_part() {}
                drop(permit);
                spin_until = (!job.limit.blocks).then(|| Instant::now() + SPIN);
                drop(job);
                queue = self.lock();
            } else if let Some(end) = spin_until.max(queue.expect_jobs_until).filter(|&end| Instant::now() < end) {
                queue = self.spin(queue, end);
            } else {
                queue = self.sleep(queue);
            }
        }
    }

    /// Drops the lock until another job is submitted, or until `end`. It yields, so that on a busy machine a worker
    /// loses its CPU here and not in the middle of a part.
    fn spin<'a>(&'a self, mut queue: MutexGuard<'a, JobQueue>, end: Instant) -> MutexGuard<'a, JobQueue> {
        let seen = self.submitted.load(Relaxed);
        queue.spinning += 1;
        drop(queue);
        while self.submitted.load(Relaxed) == seen && Instant::now() < end {
            thread::yield_now();
        }
        let mut queue = self.lock();
        queue.spinning -= 1;
        queue
    }

    fn sleep<'a>(&'a self, mut queue: MutexGuard<'a, JobQueue>) -> MutexGuard<'a, JobQueue> {
        queue.sleeping += 1;
        let mut queue = self.wake.wait_while(queue, |queue| queue.waking == 0 && !queue.shutting_down).unpoisoned();
        queue.waking = queue.waking.saturating_sub(1);
        if queue.woken_at.is_some_and(|woken_at| woken_at.elapsed() >= SLOW_WAKE) {
            queue.busy_until = Some(Instant::now() + BUSY_FOR);
        }
        queue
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
            let handle = unsafe { pool.submit(tasks(target, &bytes), WorkerLimit::new(3, false)) };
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
        let limits = [1, 1, 1, 2].map(|max| WorkerLimit::new(max, true));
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
