//! How many threads a large request may use, and the callback that is told of its progress.

use crate::base::error::{Result, ensure};
use crate::base::units::Bytes;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// Called with the bytes that are done and the total. It returns false to cancel the request.
pub type ProgressCallback = Arc<dyn Fn(usize, usize) -> bool + Send + Sync>;

#[derive(Clone, Default)]
pub struct Progress {
    threads: Option<usize>,
    callback: Option<ProgressCallback>,
    total: usize,
    /// Shared between clones. It exists from [`Self::begin`] on, and only if there is a callback.
    done: Option<Arc<AtomicUsize>>,
}

impl Progress {
    pub fn new(threads: Option<usize>, callback: Option<ProgressCallback>) -> Self {
        Self { threads, callback, ..Self::default() }
    }

    pub fn is_default(&self) -> bool {
        self.threads.is_none() && self.callback.is_none()
    }

    /// Returns the most threads that the request may use, including the caller's.
    pub fn threads(&self) -> Option<usize> {
        self.threads
    }

    /// Reports that work on `total` bytes begins. If `total` is 0, the callback is never called.
    pub fn begin(mut self, total: usize) -> Result<Self> {
        if total == 0 {
            self.callback = None;
        }
        self.total = total;
        self.done = self.callback.is_some().then(Arc::default);
        self.report(0)?;
        Ok(self)
    }

    /// Reports that `bytes` more are done. Retried work is counted again, so the sum is capped below the total, which
    /// only [`Self::finish`] reports.
    pub fn advance(&self, bytes: usize) -> Result<()> {
        let Some(done) = &self.done else { return Ok(()) };
        let done = done.fetch_add(bytes, Relaxed) + bytes;
        self.report(done.min(self.total - 1))
    }

    pub fn finish(&self) -> Result<()> {
        self.report(self.total)
    }

    fn report(&self, done: usize) -> Result<()> {
        let Some(callback) = &self.callback else { return Ok(()) };
        ensure!(
            callback(done, self.total),
            Cancelled,
            "the progress callback cancelled it at offset {done} of {}",
            Bytes(self.total)
        );
        Ok(())
    }
}
