//! The log. Each thread queues its lines until its call into the library returns, so the user's callback runs with no
//! lock of ours held.

#![forbid(unsafe_code)]

use crate::base::error::Error;
use crate::base::options;
use crate::base::sync::Unpoisoned;
use std::cell::RefCell;
use std::io::Write;
use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, RwLock};

/// The severity of a line of the log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Level {
    /// Memory lacks a preferred property or could not be freed, or `PINNED_CHECK` found a bug.
    Warning,
    /// A pool grew or shrank.
    Info,
}

pub type Sink = Arc<dyn Fn(Level, &str) + Send + Sync>;

static SINK: RwLock<Option<Sink>> = RwLock::new(None);
/// The number of lines queued on all threads. While it is 0, the warm path skips the thread-local lookup.
static QUEUED: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    // It has no destructor, since registering one takes the loader's lock. Every call leaves it empty.
    static QUEUE: ManuallyDrop<RefCell<Vec<(Level, String)>>> = const { ManuallyDrop::new(RefCell::new(Vec::new())) };
}

pub fn set_sink(sink: Option<Sink>) {
    let old = std::mem::replace(&mut *SINK.write().unpoisoned(), sink);
    // The lock is released first: the old sink may own something whose drop logs.
    drop(old);
}

/// Returns the user's callback, or else standard error if `PINNED_LOG` is set.
fn sink() -> Option<Sink> {
    match SINK.read().unpoisoned().clone() {
        None if options::get().is_ok_and(|options| options.log) => Some(Arc::new(|_, line| print(line))),
        sink => sink,
    }
}

pub fn warn(line: std::fmt::Arguments<'_>) {
    queue(Level::Warning, line);
}

/// Logs an error that the caller may have no way to return.
pub fn failure(error: &Error) {
    warn(format_args!("{error}"));
}

/// Reports a bug in the program. The line goes to standard error at once, since the program may be about to crash.
pub fn report(line: std::fmt::Arguments<'_>) {
    print(&line.to_string());
    if SINK.read().unpoisoned().is_some() {
        warn(line);
    }
}

fn print(line: &str) {
    let _ = std::io::stderr().write_all(format!("pinned: {line}\n").as_bytes());
}

pub fn info(line: std::fmt::Arguments<'_>) {
    queue(Level::Info, line);
}

fn queue(level: Level, line: std::fmt::Arguments<'_>) {
    if sink().is_some() {
        QUEUE.with(|queue| queue.borrow_mut().push((level, line.to_string())));
        QUEUED.fetch_add(1, Relaxed);
    }
}

/// Delivers this thread's lines. The caller must hold no lock.
#[inline]
pub fn flush() {
    if QUEUED.load(Relaxed) != 0 {
        deliver();
    }
}

#[cold]
fn deliver() {
    let lines = QUEUE.with(|queue| queue.take());
    QUEUED.fetch_sub(lines.len(), Relaxed);
    for (level, line) in lines {
        if let Some(sink) = sink() {
            sink(level, &line);
        }
    }
}
