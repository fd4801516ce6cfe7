//! What a request does when the process is out of memory: it takes idle memory from the pools, and tries again.

#![forbid(unsafe_code)]

use super::hooks::ProcessHooks;
use crate::base::error::{Error, Result};
use crate::region::budget;

/// Other threads may take the room that a wait for idle regions has made, so a request waits up to this often.
const MAX_ROUNDS: u32 = 16;

/// What the pools may be asked to give back.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Relief {
    None,
    WithoutWaiting,
    /// Also the idle regions whose release waits for running kernels.
    WithWaiting,
}

/// Counts the times that one request has run out of memory.
#[derive(Default)]
pub struct Shortage(u32);

impl Shortage {
    pub fn has_begun(&self) -> bool {
        self.0 > 0
    }

    /// Takes the next step after a request for `needed` bytes has failed with the out-of-memory `error`. Returns the
    /// final error unless another try is worthwhile. No lock is held.
    pub fn relieve(&mut self, process: &dyn ProcessHooks, allowed: Relief, needed: usize, error: Error) -> Result<()> {
        self.0 += 1;
        if self.0 == 1 {
            if allowed != Relief::None {
                process.give_back_all_idle(needed);
            }
            return Ok(());
        }
        if allowed == Relief::WithWaiting && self.0 <= MAX_ROUNDS {
            // Another thread may have made room since the budget refused.
            if process.unpin_idle(needed) || (!error.is_from_driver() && needed <= budget::room()) {
                return Ok(());
            }
        }
        Err(if allowed == Relief::None { error } else { process.advise_trim(error) })
    }
}
