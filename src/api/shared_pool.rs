//! The state that a pool's handles, its futures and their thread share.

#![forbid(unsafe_code)]

use super::acquire_queue::AcquireQueue;
use super::entry::give_back;
use crate::pool::Pool;
use crate::process::pools;
use std::fmt;
use std::sync::Arc;

/// Destroys the pool on drop.
pub struct SharedPool {
    core: Arc<Pool>,
    /// One for each of the pool's wait queues, so that oversize requests and slots do not wait behind each other.
    queues: [AcquireQueue; 2],
}

impl SharedPool {
    pub fn new(core: Arc<Pool>) -> Self {
        Self { core, queues: Default::default() }
    }

    #[inline]
    pub fn core(&self) -> &Arc<Pool> {
        &self.core
    }

    pub fn queue_for(&self, size: usize) -> &AcquireQueue {
        &self.queues[self.core.config().wait_queue(size)]
    }
}

impl fmt::Debug for SharedPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.core, f)
    }
}

impl Drop for SharedPool {
    fn drop(&mut self) {
        give_back(|| {
            pools::destroy(&self.core);
            Ok(())
        });
    }
}
