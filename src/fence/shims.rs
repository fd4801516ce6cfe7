//! SHIM: the old names, for callers that have not switched. Delete each once it is unused, and then this file.
#![allow(dead_code)]

use super::deadline::Deadline;
use super::fence::Fence;
use super::poll::Poll;
use super::reclaim_queue::ReclaimQueue;
use super::timeline::Timeline;
use super::uses::Uses;
use super::wait_list::Reclaimable;
use crate::base::error::{Error, Result};
use std::sync::Arc;

// SHIM: use end_epoch
pub fn start_afresh() -> Result<()> {
    super::end_epoch()
}

impl Deadline {
    // SHIM: use next_sleep
    pub fn nap(&self) -> Option<std::time::Duration> {
        self.next_sleep()
    }
}

impl Fence {
    // SHIM: use record_error
    #[inline]
    pub fn refusal(&self) -> Option<Error> {
        self.record_error()
    }
}

impl Uses {
    // SHIM: use add_and_start_poll
    pub fn add_and_count(&mut self, fence: &Fence) -> Poll {
        self.add_and_start_poll(fence)
    }

    // SHIM: use wait_without_deadline
    pub fn outlast(&self) -> Result<()> {
        self.wait_without_deadline()
    }
}

impl Poll {
    // SHIM: use run
    pub fn poll(&self) {
        self.run()
    }
}

impl<T: Reclaimable> ReclaimQueue<T> {
    // SHIM: use start_poll, and make `lists` private
    pub fn timelines(&self) -> Vec<Arc<Timeline>> {
        self.lists().filter_map(|list| list.fence().unfinished_timeline().cloned()).collect()
    }

    // SHIM: use finish_poll
    pub fn sweep(&mut self, done: impl FnMut(T)) -> bool {
        self.finish_poll(Poll::new(Vec::new(), usize::MAX), done).is_some()
    }
}

// SHIM: implement it beside the type
impl Reclaimable for crate::pool::block::Idle {
    #[inline]
    fn bytes(&self) -> usize {
        self.len
    }
}
