//! A copier's threads. They share each job part by part, oldest job first, so that the GPU can start on it early. The
//! thread that waits for a job works on it too.

use super::origin::Origin;
use crate::base::error::{Error, Result, error};
use crate::base::sync::Unpoisoned;
use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::*};
use std::sync::{Arc, Condvar, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

/// An idle thread looks for more work this long before it sleeps. Waking it takes about as much.
const LINGER: Duration = Duration::from_micros(100);

struct Job {
    origin: Origin,
    to: usize,
    len: usize,
    part: usize,
    /// The bytes that threads have taken on, which runs past `len`, and those that they have finished.
    claimed: AtomicUsize,
    finished: AtomicUsize,
    /// The failure at the lowest offset.
    failure: Mutex<Option<(usize, Error)>>,
}

/// A job under way. Dropping it returns once no thread is, or will be, at work on the job.
pub struct Ticket(Arc<Job>);

#[derive(Default)]
struct Board {
    jobs: Mutex<Jobs>,
    /// Counts the jobs that were posted, for threads that linger.
    posted: AtomicU64,
    bell: Condvar,
}

#[derive(Default)]
struct Jobs {
    open: VecDeque<Arc<Job>>,
    sleepers: usize,
    dismissed: bool,
}

pub struct Crew {
    board: Arc<Board>,
    threads: Vec<JoinHandle<()>>,
}

impl Crew {
    pub fn new(helpers: usize) -> Result<Self> {
        let mut crew = Self { board: Arc::default(), threads: Vec::new() };
        for _ in 0..helpers {
            let board = crew.board.clone();
            let started = thread::Builder::new().name("pinned-copy".into()).spawn(move || board.serve());
            crew.threads
                .push(started.map_err(|cause| error!(OutOfMemory, "a thread cannot start: {cause}; lower threads"))?);
        }
        Ok(crew)
    }

    /// Its threads, and the caller's.
    pub fn size(&self) -> usize {
        self.threads.len() + 1
    }

    /// Starts filling `len` bytes at `to`, in parts of `part` bytes. Unless it is `shared`, only the ticket's holder
    /// works.
    ///
    /// # Safety
    /// Until the ticket is dropped, the origin is readable, and `to` is writable and used by nobody else. A direct read
    /// goes on to its file's alignment, so that has to divide `part`, and `to` has to reach as far.
    pub unsafe fn start(&self, origin: Origin, to: usize, len: usize, part: usize, shared: bool) -> Ticket {
        let (claimed, finished, failure) = Default::default();
        let job = Arc::new(Job { origin, to, len, part, claimed, finished, failure });
        if shared && !self.threads.is_empty() {
            let mut jobs = self.board.jobs.lock().unpoisoned();
            jobs.drop_claimed();
            jobs.open.push_back(job.clone());
            let asleep = jobs.sleepers > 0;
            drop(jobs);
            self.board.posted.fetch_add(1, Relaxed);
            if asleep {
                self.board.bell.notify_one();
            }
        }
        Ticket(job)
    }
}

impl Drop for Crew {
    fn drop(&mut self) {
        self.board.jobs.lock().unpoisoned().dismissed = true;
        self.board.bell.notify_all();
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
    }
}

impl Jobs {
    fn drop_claimed(&mut self) {
        while self.open.front().is_some_and(|job| job.claimed.load(Relaxed) >= job.len) {
            self.open.pop_front();
        }
    }
}

impl Board {
    fn serve(&self) {
        let mut lingered = true;
        loop {
            let (seen, mut jobs) = (self.posted.load(Relaxed), self.jobs.lock().unpoisoned());
            jobs.drop_claimed();
            match jobs.open.front().cloned() {
                _ if jobs.dismissed => return,
                Some(job) => {
                    // Each thread that is woken wakes two more, which spares the caller the cost.
                    let calls = if lingered { jobs.sleepers.min(2) } else { 0 };
                    drop(jobs);
                    (0..calls).for_each(|_| self.bell.notify_one());
                    while job.work() {}
                    lingered = false;
                }
                None if lingered => {
                    jobs.sleepers += 1;
                    self.bell.wait(jobs).unpoisoned().sleepers -= 1;
                }
                None => {
                    drop(jobs);
                    let start = Instant::now();
                    while !lingered && self.posted.load(Relaxed) == seen {
                        thread::yield_now();
                        lingered = start.elapsed() > LINGER;
                    }
                }
            }
        }
    }
}

impl Job {
    fn await_bytes(&self, bytes: usize) {
        while self.finished.load(Acquire) < bytes {
            thread::sleep(Duration::from_micros(20));
        }
    }

    /// Does one part, if one is left.
    fn work(&self) -> bool {
        if self.claimed.load(Relaxed) >= self.len {
            return false;
        }
        let start = self.claimed.fetch_add(self.part, Relaxed);
        let len = self.part.min(self.len.saturating_sub(start));
        if len == 0 {
            return false;
        }
        // SAFETY: this part is claimed by this thread alone, and the ticket outlasts it.
        if let Err(error) = unsafe { self.origin.at(start).fill(self.to + start, len) } {
            let mut failure = self.failure.lock().unpoisoned();
            failure.take_if(|(other, _)| start < *other);
            failure.get_or_insert((start, error));
        }
        self.finished.fetch_add(len, Release);
        true
    }
}

impl Ticket {
    /// Does one part, if one is left.
    pub fn help(&self) -> bool {
        self.0.work()
    }

    /// Works, and then waits, until the job has ended.
    pub fn finish(self) -> Result<()> {
        while self.help() {}
        self.0.await_bytes(self.0.len);
        self.is_done().map(drop)
    }

    /// Whether the job has ended well, or the error with which it has ended.
    pub fn is_done(&self) -> Result<bool> {
        if self.0.finished.load(Acquire) < self.0.len {
            return Ok(false);
        }
        self.0.failure.lock().unpoisoned().take().map_or(Ok(true), |(_, error)| Err(error))
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.0.await_bytes(self.0.claimed.fetch_max(self.0.len, Relaxed).min(self.0.len));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_is_written_after_a_ticket_is_dropped() {
        let (crew, source, mut random) = (Crew::new(3).unwrap(), vec![7u8; 1 << 20], fastrand::Rng::with_seed(5));
        let origin = Origin::Memory { from: source.as_ptr() as usize, streaming: true };
        let mut targets = vec![vec![0u8; source.len()]; 2];
        for round in 0..300 {
            let target = &mut targets[round % 2];
            assert!(target.iter().all(|&byte| byte == 0));
            // SAFETY: both vectors outlast the ticket.
            let ticket = unsafe { crew.start(origin, target.as_mut_ptr() as usize, source.len(), 5000, true) };
            let finish = random.bool();
            while !ticket.is_done().unwrap() && (finish || random.u8(..20) != 0) {
                ticket.help();
            }
            drop(ticket);
            assert!(!finish || *target == source);
            target.fill(0);
        }
    }
}
