//! What every safe call does on its way into the library and out of it.

use crate::cuda::stream::Stream;
use crate::cuda::{self, Context, code};
use crate::error::{Error, Result, ensure};
use crate::fence::{self, Fence};
use crate::log;
use crate::os::fork;
use cudarc::driver::CudaStream;

pub fn call<R>(work: impl FnOnce() -> Result<R>) -> Result<R> {
    let result = fork::enter().and_then(|()| work());
    log::flush();
    result
}

/// For a drop, which can only log a failure. In a forked child everything is the parent's, so it does nothing.
pub fn give_back(work: impl FnOnce() -> Result<()>) {
    if !fork::is_child() {
        let _ = call(|| work().inspect_err(|error| log::warn(format_args!("{error}"))));
    }
}

/// Runs `work` with the stream's context current, which the default streams need.
///
/// Only primary contexts are taken. We retain those for good, while safe code can destroy any other one just as we ask
/// about its events.
pub fn on_stream<R>(stream: &CudaStream, work: impl FnOnce(Context, Stream) -> Result<R>) -> Result<R> {
    call(|| {
        let (driver, owner) = (cuda::driver()?, stream.context());
        ensure!(owner.is_primary(), Unsupported, "the stream is not of a primary context; use CudaContext::new");
        let context = driver.primary(owner.cu_device())?;
        // SAFETY: a `CudaStream` is live while it is borrowed.
        context.within(|| work(context, unsafe { Stream::new(driver, stream.cu_stream().cast()) }))
    })
}

/// Has `record` follow work that is already queued. If it cannot even be called, `lose` is given a use that cannot be
/// followed, so that the memory does not pass for free.
pub fn follow(stream: &CudaStream, record: impl FnOnce(Stream) -> Result<()>, lose: impl FnOnce(&Fence)) -> Result<()> {
    on_stream(stream, |_, stream| Ok(record(stream))).unwrap_or_else(|error| {
        if !fork::is_child() {
            lose(&Fence::lost(error.clone()));
        }
        Err(error.during("the use cannot be recorded, so the memory is marked for quarantine"))
    })
}

/// For when a wait for copies of borrowed memory has failed. Such memory cannot be quarantined, so this returns only
/// if the GPU is known to have stopped, or to have finished.
pub fn finish_or_abort(cause: &Error) {
    let has_stopped = |error: &Error| code::is_sticky(error.cuda_code());
    if !has_stopped(cause) && fence::drain().is_err_and(|error| !has_stopped(&error)) {
        log::report(format_args!("aborting, since the GPU may still use memory whose borrow ends: {cause}"));
        std::process::abort();
    }
}
