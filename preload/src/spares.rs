//! The pages of freed allocations, kept for the next ones. Zeroing them takes half as long as getting new ones.
//!
//! A spare is a live block of the library's, and so stays in the budget. The driver no longer has it registered, so a
//! freed pointer is as unknown to CUDA as it would be without us.

use crate::driver::ContextId;
use crate::settings;
use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

const MAX_BLOCK: usize = 64 << 20;
const MAX_TOTAL: usize = 128 << 20;

/// A block of the library's that serves an allocation, or has served one.
#[derive(Clone, Copy)]
pub struct Pages {
    pub start: usize,
    capacity: usize,
    context: ContextId,
    /// The value of [`FORKS`] when it was handed out.
    forks: u64,
}

/// Oldest first.
static SPARES: Mutex<VecDeque<Pages>> = Mutex::new(VecDeque::new());
static FORKS: AtomicU64 = AtomicU64::new(0);

fn lock() -> MutexGuard<'static, VecDeque<Pages>> {
    SPARES.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Pages {
    pub fn new(start: usize, capacity: usize, context: ContextId) -> Self {
        extern "C" fn count_fork() {
            FORKS.fetch_add(1, SeqCst);
        }
        static COUNTING: Once = Once::new();
        // SAFETY: the handler only adds to an atomic.
        COUNTING.call_once(|| _ = unsafe { libc::pthread_atfork(Some(count_fork), None, None) });
        Self { start, capacity, context, forks: FORKS.load(SeqCst) }
    }

    /// A child that was forked while the pages were in use shares them, and may read them after the parent's free.
    pub fn may_be_kept(&self) -> bool {
        self.capacity <= MAX_BLOCK && self.forks == FORKS.load(SeqCst) && settings::get().keeps_spares
    }

    /// Undoes the protection and the advice that the program may have set, and returns whether that worked.
    fn reset(&self) -> bool {
        let (start, len) = (self.start as *mut libc::c_void, self.capacity);
        // SAFETY: the pages are ours, and none of these calls takes an access away.
        unsafe {
            libc::mprotect(start, len, libc::PROT_READ | libc::PROT_WRITE) == 0
                && libc::madvise(start, len, libc::MADV_DOFORK) == 0
                && libc::madvise(start, len, libc::MADV_DODUMP) == 0
        }
    }
}

/// Takes the newest spare that holds `size` bytes, and less than twice that.
pub fn take(size: usize, context: ContextId) -> Option<Pages> {
    let mut spares = lock();
    let fits = |pages: &Pages| pages.context == context && pages.capacity >= size && pages.capacity / 2 < size;
    let index = spares.iter().rposition(fits)?;
    spares.remove(index).map(|pages| Pages { forks: FORKS.load(SeqCst), ..pages })
}

/// Keeps pages that are no longer registered, and returns those that have to be freed instead.
pub fn keep(pages: Pages) -> Vec<Pages> {
    if !pages.reset() {
        return vec![pages];
    }
    let (mut spares, mut evicted) = (lock(), Vec::new());
    spares.push_back(pages);
    while spares.iter().map(|pages| pages.capacity).sum::<usize>() > MAX_TOTAL {
        evicted.extend(spares.pop_front());
    }
    evicted
}

/// Takes the spares of these contexts.
pub fn take_all_of(contexts: &[ContextId]) -> VecDeque<Pages> {
    let mut spares = lock();
    let (taken, kept) = spares.drain(..).partition(|pages| contexts.contains(&pages.context));
    *spares = kept;
    taken
}
