//! Copies between files and memory, which report progress to Python and can be interrupted.

use crate::exit;
use crate::library::{self, DROP_CACHE, FileCopy, FileOptions};
use crate::queue::Queue;
use pyo3::prelude::*;
use std::ffi::c_void;
use std::time::{Duration, Instant};

/// Taking the GIL can cost the calling thread milliseconds, in which it copies nothing.
const REPORT_INTERVAL: Duration = Duration::from_millis(50);

struct Progress {
    callback: Option<Py<PyAny>>,
    next_report: Instant,
    raised: Option<PyErr>,
}

unsafe extern "C" fn report(done: u64, total: u64, data: *mut c_void) -> i32 {
    // SAFETY: `copy_files` passes its `Progress`, and the library calls this only during that call, on its thread.
    let progress = unsafe { &mut *data.cast::<Progress>() };
    let is_an_end = done == 0 || done == total;
    if Instant::now() < progress.next_report && !(is_an_end && progress.callback.is_some()) {
        return 0;
    }
    // At exit a daemon thread cannot attach, and carries on.
    let outcome = Python::try_attach(|py| {
        exit::guarded(|| {
            py.check_signals()?;
            progress.callback.as_ref().map_or(Ok(()), |callback| callback.call1(py, (done, total)).map(drop))
        })
    });
    progress.next_report = Instant::now() + REPORT_INTERVAL;
    if let Some(Err(error)) = outcome {
        progress.raised = Some(error);
    }
    progress.raised.is_some().into()
}

/// Each copy is an address, a size, a descriptor and an offset. An exception of `progress`, or of a signal's handler,
/// cancels the call and is raised.
#[pyfunction]
pub fn copy_files(
    py: Python<'_>,
    queue: Queue,
    write: bool,
    copies: Vec<(usize, usize, i32, u64)>,
    drop_cache: bool,
    progress: Option<Py<PyAny>>,
) -> PyResult<()> {
    let entry = |(memory, size, fd, offset)| FileCopy { memory, size, offset, fd, reserved: 0 };
    let copies: Vec<_> = copies.into_iter().map(entry).collect();
    let copy = if write { library::get().pinned_write_files } else { library::get().pinned_read_files };
    let mut progress = Progress { callback: progress, next_report: Instant::now() + REPORT_INTERVAL, raised: None };
    let outcome = queue.submit(py, |copier, stream| {
        let options = FileOptions {
            struct_size: size_of::<FileOptions>(),
            progress: report,
            progress_data: std::ptr::from_mut(&mut progress).cast(),
            flags: if drop_cache { DROP_CACHE } else { 0 },
            reserved: 0,
        };
        // SAFETY: the package has taken the ranges from live arrays, and keeps those that the copy needs afterwards.
        unsafe { copy(copier, copies.as_ptr(), copies.len(), &options, stream) }
    });
    progress.raised.map_or(outcome, Err)
}
