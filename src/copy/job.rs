//! A list of tasks that several threads work on, and the limit on their number.

use super::task::TaskList;
use crate::base::sync::Unpoisoned;
use crate::os::file::FileError;
use std::sync::atomic::{AtomicUsize, Ordering::*};
use std::sync::{Arc, Mutex};
use std::time::Duration;

/// How long a thread sleeps between checks that the last parts of its job have ended.
const JOIN_INTERVAL: Duration = Duration::from_micros(20);

/// Limits the workers on a series of jobs, such as those of one call or of one file.
#[derive(Clone)]
pub enum WorkerLimit {
    /// The tasks need only a CPU. Up to this many workers join each job, and the caller works beside them.
    PerJob(usize),
    /// The tasks wait for a disk or a file's lock. No thread spins beside them, and the caller leaves them to the
    /// workers, so that it is free to keep those supplied.
    Blocking(Arc<Semaphore>),
}

/// Counts the threads that are working on a series of blocking jobs. Nothing waits on it.
pub struct Semaphore {
    max: usize,
    active: AtomicUsize,
}

/// One thread's place in a [`Semaphore`].
pub struct Permit(Arc<Semaphore>);

pub struct Job {
    tasks: TaskList,
    pub limit: WorkerLimit,
    /// The parts that threads have claimed. It can exceed their number.
    claimed: AtomicUsize,
    finished: AtomicUsize,
    /// The failure of the first part that has failed, with that part's index.
    failure: Mutex<Option<(usize, FileError)>>,
}

/// A started job. Dropping it cancels the parts that have not started, and waits for those that have.
pub struct JobHandle(Arc<Job>);

impl WorkerLimit {
    pub fn blocking(workers: usize) -> Self {
        Self::Blocking(Arc::new(Semaphore { max: workers, active: AtomicUsize::new(0) }))
    }

    /// Returns the semaphore, if the tasks block.
    pub fn semaphore(&self) -> Option<&Arc<Semaphore>> {
        match self {
            Self::PerJob(_) => None,
            Self::Blocking(semaphore) => Some(semaphore),
        }
    }
}

impl Semaphore {
    pub fn admits_workers(&self) -> bool {
        self.max > 0
    }

    /// Returns how many more workers may join.
    pub fn room(&self) -> usize {
        self.max.saturating_sub(self.active.load(Relaxed))
    }

    pub fn try_join(self: &Arc<Self>) -> Option<Permit> {
        self.join_below(self.max)
    }

    /// Returns a permit only if no thread has one.
    pub fn try_join_alone(self: &Arc<Self>) -> Option<Permit> {
        self.join_below(1)
    }

    fn join_below(self: &Arc<Self>, max: usize) -> Option<Permit> {
        let joined = self.active.fetch_update(Relaxed, Relaxed, |active| (active < max).then_some(active + 1));
        joined.ok().map(|_| Permit(self.clone()))
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.0.active.fetch_sub(1, Relaxed);
    }
}

impl Job {
    pub fn is_claimed(&self) -> bool {
        self.claimed.load(Relaxed) >= self.tasks.part_count()
    }

    /// Claims one part and runs it. Returns false if none is left.
    pub fn run_part(&self) -> bool {
        if self.is_claimed() {
            return false;
        }
        let index = self.claimed.fetch_add(1, Relaxed);
        if index >= self.tasks.part_count() {
            return false;
        }
        // SAFETY: only this thread has claimed the part, and the handle's drop waits for it.
        if let Err(error) = unsafe { self.tasks.run_part(index) } {
            let mut failure = self.failure.lock().unpoisoned();
            if failure.as_ref().is_none_or(|(first, _)| index < *first) {
                *failure = Some((index, error));
            }
        }
        self.finished.fetch_add(1, Release);
        true
    }

    pub fn is_finished(&self) -> bool {
        self.finished.load(Acquire) == self.tasks.part_count()
    }

    pub fn has_failed(&self) -> bool {
        self.failure.lock().unpoisoned().is_some()
    }

    fn wait_until_finished(&self, parts: usize) {
        while self.finished.load(Acquire) < parts {
            std::thread::sleep(JOIN_INTERVAL);
        }
    }
}

impl JobHandle {
    /// # Safety
    /// Until the handle is dropped, every part of `tasks` is safe to run on any thread, beside the others.
    pub unsafe fn new(tasks: TaskList, limit: WorkerLimit) -> Self {
        let (claimed, finished, failure) = Default::default();
        Self(Arc::new(Job { tasks, limit, claimed, finished, failure }))
    }

    pub fn job(&self) -> &Arc<Job> {
        &self.0
    }

    /// Works on the job until it has finished, and returns its outcome.
    pub fn join(self) -> Result<(), FileError> {
        while self.0.run_part() {}
        self.0.wait_until_finished(self.0.tasks.part_count());
        match self.0.failure.lock().unpoisoned().take() {
            Some((_, error)) => Err(error),
            None => Ok(()),
        }
    }
}

impl Drop for JobHandle {
    fn drop(&mut self) {
        let (job, parts) = (&self.0, self.0.tasks.part_count());
        let started = job.claimed.fetch_max(parts, Relaxed).min(parts);
        job.wait_until_finished(started);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_limit_admits_so_many_and_the_caller_only_alone() {
        let limit = WorkerLimit::blocking(2).semaphore().unwrap().clone();
        let permits = [limit.try_join(), limit.try_join()];
        assert!(permits.iter().all(Option::is_some) && limit.try_join().is_none() && limit.room() == 0);
        let [first, second] = permits;
        drop(first);
        assert!(limit.room() == 1 && limit.try_join_alone().is_none());
        drop(second);
        assert!(limit.try_join_alone().is_some());
    }
}
