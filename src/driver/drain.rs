//! Waiting for all the work of a GPU.
//!
//! `cuCtxSynchronize` ruins other threads' captures, even in relaxed mode. Freeing memory waits for as much and ruins
//! nothing, so a drain gets a little memory just to free it. CUDA does not promise that wait, so each way is tested at
//! its first use.

use super::Context;
use super::host::Pin;
use crate::base::error::{Kind, Result};
use crate::base::{deferred, log};
use crate::os::{self, mapping::Mapping};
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

/// A driver call that may wait for the GPU, and what is known about it.
struct Way {
    call: &'static str,
    run: fn(&Context) -> Result<()>,
    passed: AtomicBool,
    /// It outranks `passed`, which another thread's test may set.
    failed: AtomicBool,
}

/// In order of preference. The last one works when the driver can pin no more.
static WAYS: [Way; 3] = [
    Way::new("cuMemHostUnregister", register_and_unregister),
    Way::new("cuMemFreeHost", allocate_and_free_on_host),
    Way::new("cuMemFree", allocate_and_free_on_device),
];

/// A non-blocking stream of our own. Its context is current for as long as it lives.
struct PrivateStream<'a> {
    context: &'a Context,
    handle: CUstream,
}

/// What a host function shares with the thread that queued it.
struct Sleep {
    length: Duration,
    ended: AtomicBool,
}

impl Context {
    /// Waits for all the work queued on its GPU. It synchronizes, which covers this context alone, only if every other
    /// way lacks memory, is not supported or does not wait.
    ///
    /// A GPU that walks the host's page tables pins nothing, so it is always synchronized.
    pub fn drain(&self) -> Result<()> {
        let _entered = self.enter()?;
        let ways = if self.walks_host_page_tables()? { &[][..] } else { &WAYS };
        let mut failure = None;
        for way in ways {
            match way.wait(self) {
                Ok(true) => return Ok(()),
                Ok(false) => {}
                Err(error) if matches!(error.kind(), Kind::OutOfMemory | Kind::Unsupported) => {}
                Err(error) => _ = failure.get_or_insert(error),
            }
        }
        match failure {
            Some(error) => Err(error),
            // SAFETY: it takes no argument.
            None => unsafe { self.driver.table.cuCtxSynchronize() }.check(),
        }
    }
}

impl Way {
    const fn new(call: &'static str, run: fn(&Context) -> Result<()>) -> Self {
        Self { call, run, passed: AtomicBool::new(false), failed: AtomicBool::new(false) }
    }

    /// Returns whether it has waited for the GPU. The context is current.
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
    /// can pass one round. So each sleep is three times as long as the round before it took.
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
    let page = Mapping::dense(os::page_size(), 1)?;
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

/// Runs `call`, which frees `host_bytes`. If it fails, it is left to the deferred clean-up.
fn free(host_bytes: usize, call: impl Fn() -> Result<()> + Send + 'static) -> Result<()> {
    let outcome = call();
    if outcome.is_err() {
        deferred::undo(host_bytes, true, call);
    }
    outcome
}

impl<'a> PrivateStream<'a> {
    fn new(context: &'a Context) -> Result<Self> {
        let (mut handle, flags) = (null_mut(), CUstream_flags::CU_STREAM_NON_BLOCKING as u32);
        // SAFETY: the pointer is to a live handle.
        unsafe { context.driver.table.cuStreamCreate(&mut handle, flags) }.check()?;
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
        let queued = unsafe { self.context.driver.table.cuLaunchHostFunc(self.handle, run, reference as *mut c_void) };
        if !queued.ok() {
            // SAFETY: the host function will not run, so the reference is still ours.
            unsafe { Arc::decrement_strong_count(reference) };
        }
        queued.check().map(|()| sleep)
    }

    fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is live.
        unsafe { self.context.driver.table.cuStreamSynchronize(self.handle) }.check()
    }
}

impl Drop for PrivateStream<'_> {
    fn drop(&mut self) {
        // SAFETY: the stream is ours, and is not used again.
        let _ = unsafe { self.context.driver.table.cuStreamDestroy_v2(self.handle) };
    }
}
