//! The program's CUDA contexts that a takeover has met.
//!
//! All that we pin belongs to the context that was current, as the driver's own would. We retain none, so the program
//! alone decides when a context begins and ends.

use crate::driver::{ContextId, Driver};
use crate::library::{self, Copier};
use crate::reason::{Attempt, Reason, require};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

/// Failing to create a copier takes longer than the driver's copy, so it is not tried again at once.
const RETRY_AFTER: Duration = Duration::from_secs(1);

pub struct Context {
    pub id: ContextId,
    /// Why nothing is taken over in it, if that is so.
    support: Attempt,
    copier: OnceLock<Copier>,
    /// The last failure to create the copier. Its lock is held during an attempt.
    failure: Mutex<Option<(Instant, Reason)>>,
}

static CONTEXTS: Mutex<Vec<Arc<Context>>> = Mutex::new(Vec::new());

fn lock() -> MutexGuard<'static, Vec<Arc<Context>>> {
    CONTEXTS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Returns this thread's context, if calls may be taken over in it.
pub fn current(driver: &Driver) -> Attempt<Arc<Context>> {
    let id = driver.current_context()?;
    let find = |contexts: &[Arc<Context>]| contexts.iter().find(|context| context.id == id).cloned();
    let known = find(&lock());
    let context = match known {
        Some(context) => context,
        None => {
            let new =
                Arc::new(Context { id, support: support(driver)?, copier: OnceLock::new(), failure: Mutex::default() });
            let mut contexts = lock();
            find(&contexts).unwrap_or_else(|| {
                contexts.push(new.clone());
                new
            })
        }
    };
    context.support.map(|()| context)
}

/// The outer error is a passing failure to find out.
fn support(driver: &Driver) -> Attempt<Attempt> {
    const CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM: i32 = 91;
    const HOST_REGISTER_SUPPORTED: i32 = 99;
    const USES_HOST_PAGE_TABLES: i32 = 100;
    // Such a GPU copies pageable memory in the order of the stream, which staging cannot imitate.
    let reads_pageable = driver.attribute(USES_HOST_PAGE_TABLES)? != 0;
    let registers = driver.attribute(HOST_REGISTER_SUPPORTED)? != 0;
    let keeps_address = driver.attribute(CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM)? != 0;
    // The library would pin in the primary context behind a green one, which outlives it.
    let is_green = driver.is_current_context_green()?;
    Ok(require(registers && keeps_address && !reads_pageable, Reason::Platform)
        .and(require(!is_green, Reason::Context)))
}

/// Forgets the contexts that were destroyed or reset, with their copiers, and returns their ids.
pub fn remove_ended(driver: &Driver) -> Vec<ContextId> {
    let known: Vec<_> = lock().iter().map(|context| context.id).collect();
    let ids: Vec<_> = known.into_iter().filter(|&id| driver.has_ended(id)).collect();
    let ended: Vec<_> = lock().extract_if(.., |context| ids.contains(&context.id)).collect();
    // This joins the copiers' threads, so it is done without the lock.
    drop(ended);
    ids
}

impl Context {
    /// Returns its copier, and creates it at the first call. It has to be the current context.
    pub fn copier(&self) -> Attempt<&Copier> {
        if let Some(copier) = self.copier.get() {
            return Ok(copier);
        }
        library::get()?;
        let mut failure = self.failure.lock().unwrap_or_else(PoisonError::into_inner);
        match (self.copier.get(), *failure) {
            (Some(copier), _) => Ok(copier),
            (None, Some((when, reason))) if when.elapsed() < RETRY_AFTER => Err(reason),
            (None, _) => {
                let created = with_signals_blocked(Copier::new);
                *failure = created.as_ref().err().map(|&reason| (Instant::now(), reason));
                created.map(|copier| self.copier.get_or_init(|| copier))
            }
        }
    }
}

/// Threads that `work` starts inherit its mask, so they never take a signal that the program awaits on a thread of its
/// own. Faults stay unblocked: the program may handle those of its memory, on whichever thread touches it.
fn with_signals_blocked<T>(work: impl FnOnce() -> T) -> T {
    // SAFETY: zeroes make valid sets, and the calls change nothing but them and this thread's mask.
    let before = unsafe {
        let (mut blocked, mut before) = (std::mem::zeroed(), std::mem::zeroed());
        libc::sigfillset(&mut blocked);
        for fault in [libc::SIGSEGV, libc::SIGBUS, libc::SIGSYS] {
            libc::sigdelset(&mut blocked, fault);
        }
        libc::pthread_sigmask(libc::SIG_BLOCK, &blocked, &mut before);
        before
    };
    let result = work();
    // SAFETY: this restores the thread's mask.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &before, std::ptr::null_mut()) };
    result
}
