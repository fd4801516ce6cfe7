//! Detects a child process that was forked after the library's first use. CUDA does not work in such a child, and any
//! lock may have been held by a thread that no longer exists.

use crate::base::error::{Result, ensure, error};
use std::sync::atomic::{AtomicU8, Ordering};

const UNUSED: u8 = 0;
const USED: u8 = 1;
const CHILD: u8 = 2;

static STATE: AtomicU8 = AtomicU8::new(UNUSED);

/// Marks the library as used, or fails in a forked child. Call it before taking any lock.
#[inline]
pub fn enter() -> Result<()> {
    if STATE.load(Ordering::Acquire) == USED { Ok(()) } else { enter_first() }
}

#[cold]
fn enter_first() -> Result<()> {
    extern "C" fn in_child() {
        STATE.store(CHILD, Ordering::Relaxed);
    }
    check()?;
    // Threads that race here each add the handler, which is harmless. A `Once` would hang a child that was forked
    // while it ran.
    // SAFETY: the handler only stores to an atomic.
    if unsafe { libc::pthread_atfork(None, None, Some(in_child)) } != 0 {
        return Err(error!(OutOfMemory, "pthread_atfork failed: out of memory"));
    }
    STATE.store(USED, Ordering::Release);
    Ok(())
}

/// Fails in a forked child, without marking the library as used.
pub fn check() -> Result<()> {
    ensure!(
        !is_child(),
        Forked,
        "this process was forked after its parent used pinned, and CUDA does not survive that; \
         fork before the first call, or start the child with exec"
    );
    Ok(())
}

/// Returns whether this process was forked after the library's first use.
#[inline]
pub fn is_child() -> bool {
    STATE.load(Ordering::Relaxed) == CHILD
}
