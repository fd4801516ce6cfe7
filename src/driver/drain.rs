//! Waiting for all the work of a GPU.
//!
//! `cuCtxSynchronize` invalidates other threads' stream captures, even in relaxed mode. Freeing memory waits for the
//! same work and invalidates nothing, so a drain allocates a little memory just to free it. CUDA does not promise that
//! wait, so each method is tested at its first use.

use super::context::Context;
use super::host::Pin;
use crate::base::error::{Kind, Result};
use crate::base::{deferred, log};
use crate::os::{mapping::Mapping, page::page_size};
use cudarc::driver::sys::{CUstream, CUstream_flags};
use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::*};
use std::time::{Duration, Instant};

/// A test has this many rounds, in each of which the call has to outlast a host function that sleeps.
const ROUNDS: usize = 3;
const FIRST_SLEEP: Duration = Duration::from_millis(1);
const LONGEST_SLEEP: Duration = Duration::from_millis(60);

/// A driver call that may wait for the GPU, and the result of testing whether it does.
struct Method {
    call: &'static str,
    run: fn(&Context) -> Result<()>,
    passed: AtomicBool,
    /// Takes precedence over `passed`, since two threads may test at once.
    failed: AtomicBool,
}

/// In order of preference. The last one works when the driver can pin no more.
static METHODS: [Method; 3] = [
    Method::new("cuMemHostUnregister", register_and_unregister),
    Method::new("cuMemFreeHost", allocate_and_free_on_host),
    Method::new("cuMemFree", allocate_and_free_on_device),
];

/// A non-blocking stream of our own. Its context is current for as long as it lives.
struct PrivateStream<'a> {
    context: &'a Context,
    handle: CUstream,
}

/// The state that a sleeping host function shares with the thread that queued it.
struct Sleep {
    length: Duration,
    ended: AtomicBool,
}

/// Waits for all the work queued on the context's GPU.
///
/// It falls back to `cuCtxSynchronize`, which covers this context alone, only if every other method lacks memory, is
/// not supported or does not wait. A GPU that walks the host's page tables pins nothing, so there it always does.
pub fn drain(context: &Context) -> Result<()> {
    let _entered = context.enter()?;
    let methods = if context.walks_host_page_tables()? { &[][..] } else { &METHODS };
    let mut first_failure = None;
    for method in methods {
        match method.wait(context) {
            Ok(true) => return Ok(()),
            Ok(false) => {}
            Err(error) if matches!(error.kind(), Kind::OutOfMemory | Kind::Unsupported) => {}
            Err(error) => _ = first_failure.get_or_insert(error),
        }
    }
    match first_failure {
        Some(error) => Err(error),
        // SAFETY: it takes no argument.
        None => unsafe { context.table().cuCtxSynchronize() }.check(),
    }
}

impl Method {
    const fn new(call: &'static str, run: fn(&Context) -> Result<()>) -> Self {
        Self { call, run, passed: AtomicBool::new(false), failed: AtomicBool::new(false) }
    }

    /// Returns whether it has waited for the GPU. The context must be current.
    fn wait(&self, context: &Context) -> Result<bool> {
        if self.failed.load(Relaxed) {
            return Ok(false);
        }
        if self.passed.load(Relaxed) {
            return (self.run)(context).map(|()| true);
        }
        let waited = self.test(context)?;
        if waited {
            self.passed.store(true, Relaxed);
        } else if !self.failed.swap(true, Relaxed) {
            log::info(format_args!("{} does not wait for the GPU with this driver, so it is not relied on", self.call));
        }
        Ok(waited)
    }

    /// Returns whether the call waits for another stream. A call that is only slow, or a thread that was preempted,
    /// can pass one round by chance. Each sleep therefore lasts three times as long as the previous round did.
    fn test(&self, context: &Context) -> Result<bool> {
        let stream = PrivateStream::new(context)?;
        let mut length = FIRST_SLEEP;
        for _ in 0..ROUNDS {
            let start = Instant::now();
            let sleep = stream.queue_sleep(length)?;
            let outcome = (self.run)(context);
            let waited = sleep.ended.load(Acquire);
            stream.synchronize().and(outcome)?;
            if !waited {
                return Ok(false);
            }
            length = LONGEST_SLEEP.min(3 * start.elapsed());
        }
        Ok(true)
    }
}

fn register_and_unregister(context: &Context) -> Result<()> {
    let page = Mapping::dense(page_size(), 1)?;
    // SAFETY: the page stays mapped until it is unpinned.
    let pin = unsafe { Pin::register(*context, &page.range(), false) }?;
    free(page.range().len(), move || {
        let _mapped = &page;
        // SAFETY: nobody has seen the memory, and this is not called again once it has succeeded.
        unsafe { pin.unpin() }
    })
}

fn allocate_and_free_on_host(context: &Context) -> Result<()> {
    let pin = Pin::allocate(*context, 1, false)?;
    // SAFETY: nobody has seen the memory, and this is not called again once it has succeeded.
    free(1, move || unsafe { pin.unpin() })
}

fn allocate_and_free_on_device(&context: &Context) -> Result<()> {
    let address = context.allocate_on_device(1)?;
    // SAFETY: nobody has seen the memory, and this is not called again once it has succeeded.
    free(0, move || unsafe { context.free_on_device(address) })
}

/// Runs `call`, which frees `host_bytes`. If it fails, the deferred clean-up retries it, and the error is returned.
fn free(host_bytes: usize, call: impl Fn() -> Result<()> + Send + 'static) -> Result<()> {
    let outcome = call();
    if outcome.is_err() {
        deferred::run_or_defer(host_bytes, true, call);
    }
    outcome
}

impl<'a> PrivateStream<'a> {
    fn new(context: &'a Context) -> Result<Self> {
        let (mut handle, flags) = (null_mut(), CUstream_flags::CU_STREAM_NON_BLOCKING as u32);
        // SAFETY: the pointer is to a live handle.
        unsafe { context.table().cuStreamCreate(&mut handle, flags) }.check()?;
        Ok(Self { context, handle })
    }

    fn queue_sleep(&self, length: Duration) -> Result<Arc<Sleep>> {
        unsafe extern "C" fn run(sleep: *mut c_void) {
            // SAFETY: this is the reference that was made for the host function, which runs once.
            let sleep = unsafe { Arc::from_raw(sleep.cast::<Sleep>()) };
            std::thread::sleep(sleep.length);
            sleep.ended.store(true, Release);
        }
        let sleep = Arc::new(Sleep { length, ended: AtomicBool::new(false) });
        let reference = Arc::into_raw(sleep.clone());
        // SAFETY: the stream is live, and the host function takes the reference.
        let queued = unsafe { self.context.table().cuLaunchHostFunc(self.handle, run, reference as *mut c_void) };
        if !queued.is_ok() {
            // SAFETY: the host function will not run, so the reference is still ours.
            unsafe { Arc::decrement_strong_count(reference) };
        }
        queued.check().map(|()| sleep)
    }

    fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is live.
        unsafe { self.context.table().cuStreamSynchronize(self.handle) }.check()
    }
}

impl Drop for PrivateStream<'_> {
    fn drop(&mut self) {
        // SAFETY: the stream is ours, and is not used again.
        let _ = unsafe { self.context.table().cuStreamDestroy_v2(self.handle) };
    }
}
