//! Following cudarc's copies, and ordering the copies of one buffer across streams.
//!
//! cudarc asks for a buffer's slice before it queues the copy, and lends its stream for no longer than the call. All
//! that it does afterwards is record an event of our choice, or wait for the stream. It records only if the stream's
//! `CudaContext` tracks events and has a stream of its own, does neither if that holds an error, and leaves a failure
//! there. So each mark names the stream through a `CudaContext` that nothing else uses.

use crate::base::error::{Error, Result, ensure, error};
use crate::base::sync::Unpoisoned;
use crate::driver::stream::Event;
use crate::fence::{EventPool, Fence, Standing, State};
use crate::os::{self, fork};
use cudarc::driver::sys::CUevent_wait_flags;
use cudarc::driver::{CudaContext, CudaEvent, CudaStream, DriverError, SyncOnDrop, result};
use std::mem::ManuallyDrop;
use std::sync::{Arc, Mutex};

/// A `CudaContext` of ours that does not own its context, with an event if that is a primary or a green one. It is
/// reused and never dropped, which would destroy the context.
struct Proxy {
    context: Arc<CudaContext>,
    /// A destroyed stream that cudarc still counts. It is kept so that a leak checker does not report it.
    _counted: Option<ManuallyDrop<Arc<CudaStream>>>,
    event: Option<(CudaEvent, Arc<EventPool>)>,
}

/// Waiting for this many marks costs a write less than asking about them.
const FEW: usize = 4;

static SPARE: Mutex<Vec<&'static Proxy>> = Mutex::new(Vec::new());

/// A proxy that becomes spare again on drop, unless it has failed.
struct Loan {
    proxy: &'static Proxy,
    /// The use that its failure has lost.
    lost: Mutex<Option<Fence>>,
}

/// The latest read, or write, of a buffer that one thread has queued on one stream.
struct Mark {
    stream: Arc<CudaStream>,
    loan: Arc<Loan>,
    thread: usize,
    writes: bool,
    /// Whether a copy of its is not among the buffer's recorded uses.
    unrecorded: bool,
}

/// None leaves while the list is shared. The driver reuses handles and the system threads, which bounds its length.
#[derive(Default)]
pub struct Marks(Mutex<Vec<Mark>>);

/// A copy that is about to be queued.
#[derive(Clone, Copy)]
pub struct Copying<'a, 'b> {
    pub stream: &'a CudaStream,
    /// That of the stream's context, which is current, if that is a primary or a green one.
    pub event_pool: Option<&'b Arc<EventPool>>,
    pub writes: bool,
}

fn translate(cause: DriverError) -> Error {
    let code = cause.0 as i32;
    error!(Cuda, "cudarc could not follow a copy, with CUDA error {code}").with_cuda_code(code)
}

impl Proxy {
    fn new(Copying { stream, event_pool, .. }: Copying) -> Result<Self, DriverError> {
        let theirs = stream.context();
        // SAFETY: the context is live, and is not destroyed by a `CudaContext` that is never dropped.
        let context = unsafe { CudaContext::from_raw_context(theirs.ordinal(), theirs.cu_device(), theirs.cu_ctx()) }?;
        std::mem::forget(context.clone());
        let Some(event_pool) = event_pool else { return Ok(Self { context, event: None, _counted: None }) };
        if event_pool.context.is_green() {
            // cudarc records only events that it made in the stream's own context, so that context has to last.
            std::mem::forget(theirs.clone());
        }
        // cudarc counts a stream until it is dropped. With tracking on, making the first would wait for the whole GPU.
        // SAFETY: no memory is allocated through this context, and the stream is not used again.
        let counted = unsafe {
            context.disable_event_tracking();
            let counted = ManuallyDrop::new(context.new_stream()?);
            result::stream::destroy(counted.cu_stream())?;
            context.enable_event_tracking();
            counted
        };
        Ok(Self { event: Some((context.new_event(None)?, event_pool.clone())), context, _counted: Some(counted) })
    }

    fn serves(&self, Copying { stream, event_pool, .. }: Copying) -> bool {
        let (ours, theirs) = (&self.context, stream.context());
        let own_station = self.event.as_ref().map(|(_, event_pool)| Arc::as_ptr(event_pool));
        ours == theirs && own_station == event_pool.map(Arc::as_ptr)
    }
}

impl Loan {
    fn take(copying: Copying) -> Result<Self> {
        let mut spare = SPARE.lock().unpoisoned();
        let known = spare.iter().rposition(|proxy| proxy.serves(copying)).map(|place| spare.swap_remove(place));
        drop(spare);
        let proxy = known.map_or_else(|| Proxy::new(copying).map(|made| &*Box::leak(Box::new(made))), Ok);
        let proxy = proxy.map_err(translate)?;
        let records = proxy.event.is_none() || proxy.context.is_managing_stream_synchronization();
        ensure!(records, Unsupported, "this release of cudarc would not record a copy; use 0.19.10");
        Ok(Self { proxy, lost: Mutex::default() })
    }

    fn lost(&self) -> Option<Fence> {
        let mut lost = self.lost.lock().unpoisoned();
        *lost = lost.take().or_else(|| self.proxy.context.check_err().err().map(translate).map(Fence::lost));
        lost.clone()
    }

    fn fence(self: Arc<Self>) -> Option<Fence> {
        let event = self.proxy.event.as_ref();
        self.lost().or_else(|| {
            // SAFETY: the loan keeps the event, which is of this event_pool.
            event
                .map(|(event, at)| unsafe { Fence::of_event(at.clone(), Event::new(event.cu_event()), Box::new(self)) })
        })
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        if !fork::is_child() && self.lost().is_none() {
            SPARE.lock().unpoisoned().push(self.proxy);
        }
    }
}

impl Mark {
    /// A handle may by now be another stream's, so a copy is ordered after its own mark too.
    fn is_for(&self, copying: Copying) -> bool {
        (self.stream.cu_stream(), self.thread) == (copying.stream.cu_stream(), os::thread::identity())
            && self.writes == copying.writes
            && self.loan.proxy.serves(copying)
            && self.loan.lost().is_none()
    }
}

impl Marks {
    /// Has the stream wait for the marked copies that this one could clash with.
    pub fn order(&self, copying: Copying) -> Result<()> {
        let marks = self.0.lock().unpoisoned();
        let clashing = marks.iter().filter(|mark| copying.writes || mark.writes || mark.is_for(copying));
        for (event, event_pool) in clashing.filter_map(|mark| mark.loan.proxy.event.as_ref()) {
            if event_pool.standing()? == Standing::Alive {
                let (stream, flags) = (copying.stream.cu_stream(), CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT);
                // SAFETY: both are live. `CudaStream::wait` would take an error that the program has yet to read.
                unsafe { result::stream::wait_event(stream, event.cu_event(), flags) }.map_err(translate)?;
            }
        }
        Ok(())
    }

    /// Gives the guard that marks a copy once it is queued, or waits for it if it has no event_pool. `recorded`
    /// tells that it will also be among the buffer's recorded uses.
    pub fn mark<'a>(&'a self, copying: Copying<'a, '_>, recorded: bool) -> Result<SyncOnDrop<'a>> {
        let mut marks = self.0.lock().unpoisoned();
        let place = marks.iter().position(|mark| mark.is_for(copying)).unwrap_or(marks.len());
        if place == marks.len() {
            let (loan, thread) = (Arc::new(Loan::take(copying)?), os::thread::identity());
            // SAFETY: the stream is of this context. The wrapper is used only in guards, which borrow the stream.
            let stream = unsafe { loan.proxy.context.wrap_borrowed_stream(copying.stream.cu_stream()) };
            marks.push(Mark { stream, loan, thread, writes: copying.writes, unrecorded: false });
        }
        let mark = &mut marks[place];
        mark.unrecorded |= !recorded;
        // SAFETY: the mark stays in the list, and keeps the wrapper, for as long as `self` is borrowed.
        let wrapper: &'a CudaStream = unsafe { &*Arc::as_ptr(&mark.stream) };
        Ok(match &mark.loan.proxy.event {
            Some((event, _)) => SyncOnDrop::Record(Some((event, wrapper))),
            None => SyncOnDrop::sync_stream(wrapper),
        })
    }

    /// Forgets the copies that have ended, once there are more than a few.
    pub fn prune(&mut self) {
        let marks = self.0.get_mut().unpoisoned();
        if marks.len() > FEW && !fork::is_child() {
            let runs = |fence: Fence| !fence.poll() || fence.state() != State::Done;
            marks.retain(|mark| mark.loan.clone().fence().is_some_and(runs));
        }
    }

    /// They cover the unrecorded copies whose guards have been dropped.
    pub fn fences(&self) -> Vec<Fence> {
        let marks = self.0.lock().unpoisoned();
        marks.iter().filter(|mark| mark.unrecorded).filter_map(|mark| mark.loan.clone().fence()).collect()
    }
}
