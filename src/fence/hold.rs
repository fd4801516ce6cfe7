//! Keeps memory from being reused for as long as a layout may copy it.
//!
//! A layout adds one [`Fence::Hold`] to each block, registration and device buffer under it, when it is created. Its
//! copies are then recorded here alone, so their cost does not depend on how much memory the layout covers.

use super::fence::{Fence, Holder};
use super::state::State;
use super::uses::Uses;
use crate::base::sync::Unpoisoned;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::*};
use std::sync::{Arc, Mutex};

/// Dropping it closes the hold. The memory then waits for the uses that were added.
pub struct Hold(Arc<Shared>);

struct Shared {
    id: u64,
    is_open: AtomicBool,
    /// It may be taken under any other lock. No lock is taken under it.
    uses: Mutex<Uses>,
}

impl Hold {
    pub fn open() -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Self(Arc::new(Shared { id: NEXT_ID.fetch_add(1, Relaxed), is_open: true.into(), uses: Mutex::default() }))
    }

    /// Returns the fence to add to the memory that is held.
    pub fn fence(&self) -> Fence {
        Fence::Hold(self.0.clone())
    }

    /// Adds a use, by a stream or a graph, of all the memory that is held.
    pub fn add_use(&self, fence: &Fence) {
        let poll = self.0.uses.lock().unpoisoned().add_and_start_poll(fence);
        poll.run();
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.0.is_open.store(false, Release);
    }
}

impl Holder for Shared {
    fn id(&self) -> u64 {
        self.id
    }

    fn is_open(&self) -> bool {
        self.is_open.load(Acquire)
    }

    fn state(&self) -> State {
        if self.is_open() { State::InGraph } else { self.uses.lock().unpoisoned().state() }
    }

    fn fences(&self) -> Vec<Fence> {
        self.uses.lock().unpoisoned().fences().to_vec()
    }
}
