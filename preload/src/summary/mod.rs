//! `PINNED_SUMMARY`: counts the program's calls, and prints them at exit.

mod advice;
mod tally;

use crate::driver::{Code, SUCCESS};
use crate::reason::Attempt;
use crate::{library, settings};
use advice::{PinCycles, RepeatedUploads};
use std::io::Write;
use std::ops::Range;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use tally::Tally;

pub use tally::Work;

struct Summary {
    tally: Tally,
    allocations: PinCycles,
    registrations: PinCycles,
    uploads: RepeatedUploads,
}

static SUMMARY: Mutex<Summary> = Mutex::new(Summary {
    tally: Tally::new(),
    allocations: PinCycles::new(),
    registrations: PinCycles::new(),
    uploads: RepeatedUploads::new(),
});

/// Returns the summary, if this process keeps one.
fn lock() -> Option<MutexGuard<'static, Summary>> {
    is_kept().then(|| SUMMARY.lock().unwrap_or_else(PoisonError::into_inner))
}

/// Like [`lock`], but gives up after a moment: `exit` may be called by a signal handler that has interrupted the holder.
fn lock_at_exit() -> Option<MutexGuard<'static, Summary>> {
    let attempt = |_| SUMMARY.try_lock().inspect_err(|_| std::thread::sleep(Duration::from_millis(1))).ok();
    if is_kept() { (0..100).find_map(attempt) } else { None }
}

fn is_kept() -> bool {
    settings::if_active().is_some_and(|settings| settings.summary)
}

/// Counts a call, with the time that its takeover took or the reason why there was none.
pub fn count(work: Work, bytes: usize, outcome: Attempt<Duration>) {
    if let Some(mut summary) = lock() {
        summary.tally.add(work, bytes, outcome);
    }
}

/// Notes an allocation or a registration, by us or by the driver, and returns its `code`.
pub fn note_pin(kind: Work, code: Code) -> Code {
    with_cycles(kind, code, PinCycles::pin)
}

/// Like [`note_pin`], for a free or an unregistration.
pub fn note_unpin(kind: Work, code: Code) -> Code {
    with_cycles(kind, code, PinCycles::unpin)
}

fn with_cycles(kind: Work, code: Code, note: fn(&mut PinCycles)) -> Code {
    if code == SUCCESS
        && let Some(mut summary) = lock()
    {
        note(if kind == Work::Allocation { &mut summary.allocations } else { &mut summary.registrations });
    }
    code
}

/// Notes the source of an upload that was taken over.
pub fn note_upload(source: Range<usize>) {
    if let Some(mut summary) = lock() {
        summary.uploads.add(source);
    }
}

/// This runs after the program's own `atexit` handlers and static destructors.
#[used]
#[unsafe(link_section = ".fini_array")]
static AT_EXIT: extern "C" fn() = print;

extern "C" fn print() {
    let Some(summary) = lock_at_exit() else { return };
    let mut lines = summary.tally.lines();
    lines.extend(library::last_error().map(|message| format!("the library's last error: {message}")));
    lines.extend(summary.allocations.advice(
        "allocated and freed pinned memory",
        "Keep the buffers and reuse them, or take them from pinned_alloc.",
    ));
    lines.extend(summary.registrations.advice(
        "registered and unregistered memory",
        "Leave the memory registered, or copy it without registering it.",
    ));
    lines.extend(summary.uploads.advice());
    drop(summary);

    let prefix = format!("pinned[{}]: ", std::process::id());
    let text: String = lines.iter().map(|line| format!("{prefix}{line}\n")).collect();
    // One write keeps the lines of several ranks apart. If nobody reads them, SIGPIPE must not change the exit status.
    // SAFETY: the process is ending, and this only changes how it handles that signal.
    let handler = unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) };
    let _ = std::io::stderr().write_all(text.as_bytes());
    // SAFETY: as above.
    unsafe { libc::signal(libc::SIGPIPE, handler) };
}
