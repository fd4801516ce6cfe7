//! The log. Lines wait until their thread leaves the library, so the callback runs with no lock of ours held.

#![forbid(unsafe_code)]

use crate::base::error::Error;
use crate::base::options;
use crate::base::sync::Unpoisoned;
use std::cell::RefCell;
use std::io::Write;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, RwLock};

/// How much a line of the log matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Level {
    /// Memory is not what was hoped for or could not be given back, or `PINNED_CHECK` found a fault.
    Warning,
    /// A pool grew or shrank.
    Info,
}

pub type Sink = Arc<dyn Fn(Level, &str) + Send + Sync>;

static SINK: RwLock<Option<Sink>> = RwLock::new(None);
/// Lines waiting on any thread, so that the warm path need not look at its own queue.
static WAITING: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static QUEUE: RefCell<Vec<(Level, String)>> = const { RefCell::new(Vec::new()) };
}

pub fn set_sink(sink: Option<Sink>) {
    let old = std::mem::replace(&mut *SINK.write().unpoisoned(), sink);
    // It may own something whose drop logs.
    drop(old);
}

fn sink() -> Option<Sink> {
    let to_stderr = || -> Sink { Arc::new(|_, line| print(line)) };
    SINK.read().unpoisoned().clone().or_else(|| options::get().is_ok_and(|options| options.log).then(to_stderr))
}

pub fn warn(line: std::fmt::Arguments<'_>) {
    queue(Level::Warning, line);
}

/// For a failure that its caller may have no way to report.
pub fn failure(error: &Error) {
    warn(format_args!("{error}"));
}

/// A finding of the checking mode. It goes to standard error at once, since the program may be about to crash or end.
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
    if sink().is_some() && QUEUE.try_with(|queue| queue.borrow_mut().push((level, line.to_string()))).is_ok() {
        WAITING.fetch_add(1, Relaxed);
    }
}

/// Delivers this thread's lines. The caller holds no lock.
#[inline]
pub fn flush() {
    if WAITING.load(Relaxed) != 0 {
        deliver();
    }
}

#[cold]
fn deliver() {
    let lines = QUEUE.try_with(RefCell::take).unwrap_or_default();
    WAITING.fetch_sub(lines.len(), Relaxed);
    for (level, line) in lines {
        if let Some(sink) = sink() {
            sink(level, &line);
        }
    }
}
