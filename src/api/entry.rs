//! What the safe calls add to [`entry`]: drops that cannot fail, and cudarc's streams.

use crate::base::error::{Error, Result, ensure, error};
use crate::base::log;
use crate::driver::stream::{Capture, Stream};
use crate::driver::{self, Context, code};
use crate::fence::{self, Fence};
use crate::os::fork;
use crate::process::entry;
use cudarc::driver::CudaStream;

pub use entry::{call, configure};

/// For a drop, which can only log a failure.
pub fn give_back(work: impl FnOnce() -> Result<()>) {
    let _ = entry::give_back(|| work().inspect_err(log::failure));
}

/// The result is for the length of the borrow.
pub(super) fn wrap_stream(stream: &CudaStream) -> Result<Stream> {
    // SAFETY: a `CudaStream` is live while it is borrowed.
    Ok(unsafe { Stream::new(driver::get()?, stream.cu_stream().cast()) })
}

/// The stream's context, if it is a primary or a green one. Our events for both are the primary context's, which we
/// retain for good. Safe code can destroy any other context just as we ask about its events.
pub(super) fn retained_context(stream: &CudaStream) -> Result<Option<Context>> {
    let (driver, owner) = (driver::get()?, stream.context());
    if owner.is_primary() {
        return driver.primary(owner.cu_device()).map(Some);
    }
    // SAFETY: a `CudaStream` keeps its context alive.
    let green = unsafe { wrap_stream(stream)?.green_context(owner.cu_ctx()) }?;
    if green.is_some() {
        driver.primary(owner.cu_device())?;
    }
    Ok(green)
}

/// Runs `work` with the stream's [`retained_context`] current, which the default streams need. It refuses any other.
pub fn on_stream<R>(stream: &CudaStream, work: impl FnOnce(Context, Stream) -> Result<R>) -> Result<R> {
    call(|| {
        let Some(context) = retained_context(stream)? else {
            let cause = "the stream is not of a primary context, nor of a green one";
            return Err(error!(Unsupported, "{cause}; use CudaContext::new"));
        };
        context.within(|| work(context, wrap_stream(stream)?))
    })
}

/// Has `record` follow work that is already queued. If it cannot even be called, `lose` is given a use that cannot be
/// followed, so that the memory does not pass for free.
pub fn record_or_lose(
    stream: &CudaStream,
    record: impl FnOnce(Stream) -> Result<()>,
    on_lost: impl FnOnce(&Fence),
) -> Result<()> {
    let error = match on_stream(stream, |_, stream| Ok(record(stream))) {
        Ok(recorded) => return recorded,
        Err(error) => error,
    };
    if !fork::is_child() {
        on_lost(&Fence::lost(error.clone()));
    }
    Err(error.during("the use cannot be recorded, so the memory is marked for quarantine"))
}

/// New memory is not initialised by work that a graph may never run, or may run again.
pub fn refuse_capture(stream: Stream, remedy: &str) -> Result<()> {
    ensure!(stream.capture()? == Capture::None, Unsupported, "a graph cannot fill a new buffer; {remedy}");
    Ok(())
}

/// For when a wait for copies of borrowed memory has failed. Such memory cannot be quarantined, so this returns only
/// if the GPU is known to have stopped, or to have finished.
pub fn finish_or_abort(cause: &Error) {
    // A stream can join a capture within one of cudarc's calls, and no wait outlasts a graph. The event that was then
    // captured gives the first code during the capture, and the second after it.
    let outcome = match cause.cuda_code() {
        code if matches!(code, code::CAPTURED_EVENT | code::INVALID_VALUE) || code::is_sticky(code) => {
            Err(cause.clone())
        }
        _ => fence::drain(),
    };
    if let Err(error) = outcome {
        abort_unless_faulted(&error);
    }
}

/// For when the GPU may still reach borrowed memory. One that has faulted for good reaches nothing.
pub fn abort_unless_faulted(cause: &Error) {
    if !code::is_sticky(cause.cuda_code()) {
        log::report(format_args!("aborting, since the GPU may still use memory whose borrow ends: {cause}"));
        std::process::abort();
    }
}
