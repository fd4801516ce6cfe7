//! Following cudarc's copies.
//!
//! cudarc asks for a buffer's slice before it queues the copy, and lends its stream for no longer than the call. All
//! that it does afterwards is record an event of our choice, and only if the stream's `CudaContext` tracks events and
//! has a stream of its own. So we name the stream through a `CudaContext` of ours, for which both always hold.

use crate::cuda::Context;
use crate::cuda::stream::{Event, Stream};
use crate::error::{Error, Result, error};
use crate::fence::Fence;
use crate::os::fork;
use crate::sync::Unpoisoned;
use cudarc::driver::{CudaContext, CudaEvent, CudaStream, DriverError, SyncOnDrop};
use std::mem::ManuallyDrop;
use std::sync::{Arc, Mutex};

/// The streams that are followed between two writes by the CPU. A copy on a further one is waited for.
const MOST_MARKS: usize = 64;

/// Our own `CudaContext` for one life of a primary context. It is never dropped, and nor are its events: that would
/// call the driver, and change the thread's context.
struct Proxy {
    life: Context,
    context: Arc<CudaContext>,
    spare: Mutex<Vec<CudaEvent>>,
    /// cudarc skips the next call on a context after one has failed, so from then on no event is believed.
    failure: Mutex<Option<Error>>,
}

static PROXIES: Mutex<Vec<&'static Proxy>> = Mutex::new(Vec::new());

/// An event that goes back to its proxy on drop.
struct Loan {
    proxy: &'static Proxy,
    event: ManuallyDrop<CudaEvent>,
}

/// The latest copy of a buffer on one stream.
struct Mark {
    identity: (u64, u64),
    stream: Arc<CudaStream>,
    loan: Arc<Loan>,
}

/// Each mark comes with whether a copy of its writes the buffer. None leaves while the list is shared.
#[derive(Default)]
pub struct Marks(Mutex<Vec<(Arc<Mark>, bool)>>);

fn translate(cause: DriverError) -> Error {
    let code = cause.0 as i32;
    error!(Cuda, "cudarc could not mark a copy, with CUDA error {code}").with_cuda_code(code)
}

impl Proxy {
    /// The context is current, and `stream` is of it.
    fn of(life: Context, stream: &CudaStream) -> Result<&'static Self> {
        let usable = |proxy: &&Self| proxy.life.is_same(&life) && proxy.failure().is_none();
        if let Some(known) = PROXIES.lock().unpoisoned().iter().copied().find(usable) {
            return Ok(known);
        }
        let context = CudaContext::new(stream.context().ordinal()).map_err(translate)?;
        // `new_stream` would wait for the whole GPU.
        // SAFETY: the stream is of this context, and outlives the wrapper.
        std::mem::forget(unsafe { context.wrap_borrowed_stream(stream.cu_stream()) }.fork().map_err(translate)?);
        let made = Box::leak(Box::new(Self { life, context, spare: Mutex::default(), failure: Mutex::default() }));
        PROXIES.lock().unpoisoned().push(made);
        Ok(made)
    }

    fn failure(&self) -> Option<Error> {
        let mut failure = self.failure.lock().unpoisoned();
        *failure = failure.take().or_else(|| self.context.check_err().err().map(translate));
        failure.clone()
    }

    fn lend(&'static self) -> Result<Loan> {
        let spare = self.spare.lock().unpoisoned().pop();
        let event = spare.map_or_else(|| self.context.new_event(None), Ok).map_err(translate);
        // The error may be that of another thread's record, which cudarc has now forgotten.
        let event = event.inspect_err(|error| *self.failure.lock().unpoisoned() = Some(error.clone()))?;
        Ok(Loan { proxy: self, event: ManuallyDrop::new(event) })
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        if !fork::is_child() {
            // SAFETY: the field is not used again.
            self.proxy.spare.lock().unpoisoned().push(unsafe { ManuallyDrop::take(&mut self.event) });
        }
    }
}

impl Marks {
    /// Orders a copy after those that it could clash with, and gives the guard that marks it, if one can. `ours` is
    /// `stream`, whose `context` is current.
    pub fn lend<'a>(
        &'a self,
        context: Context,
        ours: Stream,
        stream: &'a CudaStream,
        writes: bool,
    ) -> Result<Option<SyncOnDrop<'a>>> {
        // A driver before 12.0 cannot name a stream, so there each copy has a mark of its own.
        let identity = ours.identity()?;
        let proxy = Proxy::of(context, stream)?;
        let mut marks = self.0.lock().unpoisoned();
        let is_own = |mark: &Mark| Some(mark.identity) == identity && std::ptr::eq(mark.loan.proxy, proxy);
        for (other, _) in marks.iter().filter(|(mark, wrote)| (writes || *wrote) && !is_own(mark)) {
            if !other.loan.proxy.life.is_gone()? {
                stream.context().record_err(stream.wait(&other.loan.event));
            }
        }
        let place = marks.iter().position(|(mark, _)| is_own(mark)).unwrap_or(marks.len());
        if place == MOST_MARKS || !proxy.context.is_managing_stream_synchronization() {
            return Ok(None);
        }
        if place == marks.len() {
            // SAFETY: the stream is of this context. The wrapper is used only in guards, which borrow the stream.
            let stream = unsafe { proxy.context.wrap_borrowed_stream(stream.cu_stream()) };
            let mark = Mark { identity: identity.unwrap_or_default(), stream, loan: Arc::new(proxy.lend()?) };
            marks.push((Arc::new(mark), false));
        }
        marks[place].1 |= writes;
        // SAFETY: the mark stays in the list, and at its address, for as long as `self` is borrowed.
        let mark: &'a Mark = unsafe { &*Arc::as_ptr(&marks[place].0) };
        Ok(Some(SyncOnDrop::Record(Some((&mark.loan.event, &mark.stream)))))
    }

    /// They cover the copies whose guards have been dropped.
    pub fn fences(&self) -> Vec<Fence> {
        let loans: Vec<_> = self.0.lock().unpoisoned().iter().map(|(mark, _)| mark.loan.clone()).collect();
        let fence = |loan: Arc<Loan>| match loan.proxy.failure() {
            Some(error) => Fence::lost(error),
            // SAFETY: the loan keeps the event, which is of this context and is never lent to a capture.
            None => unsafe { Fence::of_event(loan.proxy.life, Event::new(loan.event.cu_event()), Box::new(loan)) },
        };
        loans.into_iter().map(fence).collect()
    }
}
