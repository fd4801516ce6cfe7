//! A copier's threads, which copy and read on the host.
//!
//! They all work on the oldest job, one part each at a time, so that the GPU can start on it early. The thread that
//! submitted a job works on it too.

use super::source::CopySource;
use crate::base::error::{Error, Result, error};
use crate::base::sync::Unpoisoned;
use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::*};
use std::sync::{Arc, Condvar, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

/// An idle worker spins this long before it sleeps. Waking it takes about as long.
const SPIN: Duration = Duration::from_micros(100);
/// How long a thread sleeps between checks that the last parts of its job have ended.
const JOIN_INTERVAL: Duration = Duration::from_micros(20);

pub struct WorkerPool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
}

/// A submitted job. Dropping it cancels the parts that have not started, and waits for those that have.
pub struct JobHandle(Arc<Job>);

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
    sleepers: usize,
    shutting_down: bool,
}

struct Job {
    source: CopySource,
    to: usize,
    len: usize,
    part: usize,
    /// The bytes that threads have claimed. It can exceed `len`.
    claimed: AtomicUsize,
    finished: AtomicUsize,
    /// The failure at the lowest offset, with that offset.
    failure: Mutex<Option<(usize, Error)>>,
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

    /// Starts copying `len` bytes from `source` to `to`, in parts of `part` bytes. Unless it is `parallel`, only the
    /// holder of the handle works on it.
    ///
    /// # Safety
    /// Until the handle is dropped, the source is readable, and `to` is writable and used by nobody else. A direct read
    /// is rounded up to its file's alignment, so that has to divide `part`, and `to` has to reach as far.
    pub unsafe fn submit(&self, source: CopySource, to: usize, len: usize, part: usize, parallel: bool) -> JobHandle {
        let (claimed, finished, failure) = Default::default();
        let job = Arc::new(Job { source, to, len, part, claimed, finished, failure });
        if parallel && !self.workers.is_empty() {
            self.shared.push(job.clone());
        }
        JobHandle(job)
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
    /// Removes the jobs at the front that have no part left to claim.
    fn pop_claimed(&mut self) {
        while self.jobs.front().is_some_and(|job| job.is_claimed()) {
            self.jobs.pop_front();
        }
    }
}

impl Shared {
    fn push(&self, job: Arc<Job>) {
        let mut queue = self.queue.lock().unpoisoned();
        queue.pop_claimed();
        queue.jobs.push_back(job);
        let has_sleepers = queue.sleepers > 0;
        drop(queue);
        self.submitted.fetch_add(1, Relaxed);
        if has_sleepers {
            self.wake.notify_one();
        }
    }

    fn run_worker(&self) {
        // Whether this worker has spun in vain since its last job.
        let mut idle = true;
        loop {
            let seen = self.submitted.load(Relaxed);
            let mut queue = self.queue.lock().unpoisoned();
            if queue.shutting_down {
                return;
            }
            queue.pop_claimed();
            if let Some(job) = queue.jobs.front().cloned() {
                // Each worker that wakes up wakes two more, which spares the submitting thread the cost.
                let to_wake = if idle { queue.sleepers.min(2) } else { 0 };
                drop(queue);
                for _ in 0..to_wake {
                    self.wake.notify_one();
                }
                while job.run_part() {}
                idle = false;
            } else if idle {
                queue.sleepers += 1;
                self.wake.wait(queue).unpoisoned().sleepers -= 1;
            } else {
                drop(queue);
                idle = !self.spin_for_job(seen);
            }
        }
    }

    /// Returns true once more than `seen` jobs have been submitted, or false after [`SPIN`].
    fn spin_for_job(&self, seen: u64) -> bool {
        let start = Instant::now();
        while self.submitted.load(Relaxed) == seen {
            thread::yield_now();
            if start.elapsed() > SPIN {
                return false;
            }
        }
        true
    }
}

impl Job {
    fn is_claimed(&self) -> bool {
        self.claimed.load(Relaxed) >= self.len
    }

    /// Claims one part and copies it. Returns false if none is left.
    fn run_part(&self) -> bool {
        if self.is_claimed() {
            return false;
        }
        let start = self.claimed.fetch_add(self.part, Relaxed);
        if start >= self.len {
            return false;
        }
        let len = self.part.min(self.len - start);
        // SAFETY: only this thread has claimed the part, and the handle's drop waits for it.
        if let Err(error) = unsafe { self.source.advanced_by(start).read(self.to + start, len) } {
            let mut failure = self.failure.lock().unpoisoned();
            if failure.as_ref().is_none_or(|(offset, _)| start < *offset) {
                *failure = Some((start, error));
            }
        }
        self.finished.fetch_add(len, Release);
        true
    }

    fn wait_until_finished(&self, bytes: usize) {
        while self.finished.load(Acquire) < bytes {
            thread::sleep(JOIN_INTERVAL);
        }
    }
}

impl JobHandle {
    /// Copies one part on the calling thread. Returns false if none is left.
    pub fn run_part(&self) -> bool {
        self.0.run_part()
    }

    /// Returns whether the job has finished, or the error with which it has.
    pub fn poll(&self) -> Result<bool> {
        if self.0.finished.load(Acquire) < self.0.len {
            return Ok(false);
        }
        match self.0.failure.lock().unpoisoned().take() {
            Some((_, error)) => Err(error),
            None => Ok(true),
        }
    }

    /// Works on the job, and then waits until it has finished.
    pub fn join(self) -> Result<()> {
        while self.run_part() {}
        self.0.wait_until_finished(self.0.len);
        self.poll().map(drop)
    }
}

impl Drop for JobHandle {
    fn drop(&mut self) {
        let job = &self.0;
        let started = job.claimed.fetch_max(job.len, Relaxed).min(job.len);
        job.wait_until_finished(started);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_is_written_after_a_handle_is_dropped() {
        let (pool, bytes, mut random) = (WorkerPool::new(4).unwrap(), vec![7u8; 1 << 20], fastrand::Rng::with_seed(5));
        let source = CopySource::Memory { address: bytes.as_ptr() as usize, streaming: true };
        let mut targets = vec![vec![0u8; bytes.len()]; 2];
        for round in 0..300 {
            let target = &mut targets[round % 2];
            assert!(target.iter().all(|&byte| byte == 0));
            // SAFETY: both vectors outlive the handle.
            let job = unsafe { pool.submit(source, target.as_mut_ptr() as usize, bytes.len(), 5000, true) };
            let finish = random.bool();
            while !job.poll().unwrap() && (finish || random.u8(..20) != 0) {
                job.run_part();
            }
            drop(job);
            assert!(!finish || *target == bytes);
            target.fill(0);
        }
    }
}
