//! How a large request is carried out: on how many threads, and who is told of its progress.

use crate::base::error::{Result, ensure};
use crate::base::units::Bytes;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// Is given the bytes that are done and the total, and answers whether to go on.
pub type Listener = Arc<dyn Fn(usize, usize) -> bool + Send + Sync>;

#[derive(Clone, Default)]
pub struct Progress {
    pub threads: Option<usize>,
    listener: Option<Listener>,
    total: usize,
    done: Option<Arc<AtomicUsize>>,
}

impl Progress {
    pub fn new(threads: Option<usize>, listener: Option<Listener>) -> Self {
        Self { threads, listener, ..Self::default() }
    }

    pub fn is_default(&self) -> bool {
        self.threads.is_none() && self.listener.is_none()
    }

    /// Tells the listener that work on `total` bytes begins, unless that is none.
    pub fn begin(self, total: usize) -> Result<Self> {
        let listener = self.listener.filter(|_| total > 0);
        let begun = Self { done: listener.as_ref().map(|_| Arc::default()), listener, total, ..self };
        begun.tell(0).map(|()| begun)
    }

    /// Work that is tried again counts again, so only [`Self::finish`] reports the total.
    pub fn advance(&self, bytes: usize) -> Result<()> {
        self.done
            .as_ref()
            .map_or(Ok(()), |done| self.tell((done.fetch_add(bytes, Relaxed) + bytes).min(self.total - 1)))
    }

    pub fn finish(&self) -> Result<()> {
        self.tell(self.total)
    }

    fn tell(&self, done: usize) -> Result<()> {
        ensure!(
            self.listener.as_ref().is_none_or(|listener| listener(done, self.total)),
            Cancelled,
            "the progress callback cancelled it at offset {done} of {}",
            Bytes(self.total)
        );
        Ok(())
    }
}
