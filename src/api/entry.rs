//! Wrappers around [`entry`] for the Rust API: for drops, which cannot fail, and for calls on cudarc's streams.

use crate::base::error::{Error, Result, ensure, error};
use crate::base::log;
use crate::driver::{self, Capture, Context, Failure, Stream};
use crate::fence::{self, Fence};
use crate::os::fork;
use crate::process::entry;
use cudarc::driver::CudaStream;

pub use entry::{call, configure};

/// Runs the work of a drop, and logs a failure.
pub fn give_back(work: impl FnOnce() -> Result<()>) {
    let _ = entry::give_back(|| work().inspect_err(log::failure));
}

/// The result must not be used after the borrow of `stream` ends.
pub(super) fn wrap_stream(stream: &CudaStream) -> Result<Stream> {
    // SAFETY: a `CudaStream` is live while it is borrowed.
    Ok(unsafe { Stream::new(driver::get()?, stream.cu_stream().cast()) })
}

/// Returns the stream's context if it is a primary or a green one. The events for both belong to the primary context,
/// which this retains permanently. Safe code could destroy any other context while its events are being queried.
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

/// Runs `work` with the stream's [`retained_context`] current, as the default streams need. Fails if there is none.
pub fn on_stream<R>(stream: &CudaStream, work: impl FnOnce(Context, Stream) -> Result<R>) -> Result<R> {
    call(|| {
        let Some(context) = retained_context(stream)? else {
            let cause = "the stream is not of a primary context, nor of a green one";
            return Err(error!(Unsupported, "{cause}; use CudaContext::new"));
        };
        context.within(|| work(context, wrap_stream(stream)?))
    })
}

/// Calls `record` to record work that is already queued. If the stream is unusable, calls `on_lost` with a lost fence
/// instead, so that the memory is quarantined and not reused.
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

/// Fails if `stream` is being captured. A graph cannot initialise new memory, since it may run never or many times.
pub fn refuse_capture(stream: Stream, remedy: &str) -> Result<()> {
    ensure!(stream.capture()? == Capture::None, Unsupported, "a graph cannot fill a new buffer; {remedy}");
    Ok(())
}

/// Handles a failed wait for copies of borrowed memory. Such memory cannot be quarantined, so this aborts the process
/// unless the GPU is known to have finished or faulted.
pub fn finish_or_abort(cause: &Error) {
    // A stream can join a capture within one of cudarc's calls, and no wait can cover a graph's later launches.
    // Querying the captured event fails with `CapturedEvent` during the capture, and with `InvalidValue` after it.
    let outcome = match Failure::of(cause) {
        Some(Failure::CapturedEvent | Failure::InvalidValue | Failure::GpuFault) => Err(cause.clone()),
        _ => fence::drain(),
    };
    if let Err(error) = outcome {
        abort_unless_faulted(&error);
    }
}

/// Aborts because the GPU may still access borrowed memory, unless it has faulted permanently and so accesses nothing.
pub fn abort_unless_faulted(cause: &Error) {
    if !Failure::GpuFault.caused(cause) {
        log::report(format_args!("aborting, since the GPU may still use memory whose borrow ends: {cause}"));
        std::process::abort();
    }
}
