//! Streams, events, and tying something to the life of a graph.

use super::{Context, Driver, code};
use crate::error::{Error, Result};
use cudarc::driver::sys::{CUevent, CUevent_flags, CUgraph, CUstream, CUstreamCaptureStatus};
use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::*};

const NOT_CAPTURING: i32 = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE as i32;
const CAPTURING: i32 = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE as i32;
/// The highest of the handles that stand for a default stream of the current context.
const PER_THREAD_HANDLE: usize = 2;

/// Our user objects that the driver has not yet destroyed.
static WATCHERS: AtomicUsize = AtomicUsize::new(0);

/// Whether a graph with a user object of ours may still be launched.
pub(super) fn watches_graphs() -> bool {
    WATCHERS.load(Relaxed) > 0
}

/// A stream of the caller's, for the length of one call.
#[derive(Clone, Copy)]
pub struct Stream {
    pub(super) driver: &'static Driver,
    pub(super) handle: CUstream,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Capture {
    None,
    Active,
    /// It has failed, so none of its work will ever run.
    Ruined,
}

/// An event without timing. It must not be used once its context is gone: the driver would crash.
#[derive(Clone, Copy)]
pub struct Event(usize);

impl Event {
    /// # Safety
    /// `handle` is an event that is not destroyed while the result is used.
    pub unsafe fn new(handle: CUevent) -> Self {
        Self(handle as usize)
    }
}

impl Stream {
    /// # Safety
    /// `handle` is a live stream or a default stream's handle, and stays so while the result is used.
    pub unsafe fn new(driver: &'static Driver, handle: *mut c_void) -> Self {
        Self { driver, handle: handle.cast() }
    }

    /// This comes first: asking a capturing stream for its id ruins the capture.
    #[inline]
    pub fn capture(self) -> Result<Capture> {
        let mut status = 0;
        // SAFETY: the stream is live, and the pointer is to a live integer.
        if let Err(error) = unsafe { self.driver.table.cuStreamIsCapturing(self.handle, &mut status) }.check() {
            // A use that is lost in a capture has to outlast the graph, so a second opinion is worth having.
            status = self.capture_info().map_err(|_| explain(error))?.0;
        }
        Ok(match status {
            NOT_CAPTURING => Capture::None,
            CAPTURING => Capture::Active,
            _ => Capture::Ruined,
        })
    }

    /// The capture's status and graph.
    fn capture_info(self) -> Result<(i32, CUgraph)> {
        let (table, mut status, mut graph) = (&self.driver.table, 0, null_mut());
        // SAFETY: the stream is live, and the pointers are to live values or may be NULL.
        let answer = unsafe {
            table.cuStreamGetCaptureInfo_v2(self.handle, &mut status, null_mut(), &mut graph, null_mut(), null_mut())
        };
        answer.check().map(|()| (status, graph))
    }

    /// A name that, unlike its handle, no other stream ever has. Drivers before 12.0 have none.
    #[inline]
    pub fn identity(self) -> Result<Option<(u64, u64)>> {
        let mut id = 0;
        // SAFETY: the stream is live, and the pointer is to a live integer.
        let answer = unsafe { self.driver.table.cuStreamGetId(self.handle, &mut id) };
        if answer.code == code::NOT_SUPPORTED {
            return Ok(None);
        }
        answer.check()?;
        let context = if self.handle as usize <= PER_THREAD_HANDLE { self.context()?.id() } else { None };
        Ok(Some((id, context.unwrap_or(0))))
    }

    pub fn context(self) -> Result<Context> {
        let mut handle = null_mut();
        // SAFETY: the stream is live, and the pointer is to a live handle.
        unsafe { self.driver.table.cuStreamGetCtx(self.handle, &mut handle) }.check()?;
        self.driver.context(handle, None)
    }

    /// # Safety
    /// The event is of this stream's context.
    #[inline]
    pub unsafe fn record(self, event: Event) -> Result<()> {
        // SAFETY: the stream is live, and so therefore is the event's context.
        unsafe { self.driver.table.cuEventRecord(event.0 as CUevent, self.handle) }.check()
    }

    /// Gives a flag that is set once the graph being captured, its executables and their launches are all gone.
    pub fn watch_graph(self) -> Result<Arc<AtomicBool>> {
        const NO_DESTRUCTOR_SYNC: u32 = 1;
        const MOVE: u32 = 1;
        unsafe extern "C" fn set(flag: *mut c_void) {
            WATCHERS.fetch_sub(1, Relaxed);
            // SAFETY: this is the reference that was made for the user object, which is destroyed once.
            unsafe { Arc::from_raw(flag.cast::<AtomicBool>()) }.store(true, Release);
        }
        let (table, flag) = (&self.driver.table, Arc::new(AtomicBool::new(false)));
        let ((status, graph), mut object) = (self.capture_info()?, null_mut());
        if status != CAPTURING {
            flag.store(true, Release);
            return Ok(flag);
        }
        // SAFETY: the graph is being captured, the pointer is to a live handle, and each reference has one owner.
        unsafe {
            let reference = Arc::into_raw(flag.clone());
            let created = table.cuUserObjectCreate(&mut object, reference as *mut c_void, set, 1, NO_DESTRUCTOR_SYNC);
            created.check().inspect_err(|_| Arc::decrement_strong_count(reference))?;
            WATCHERS.fetch_add(1, Relaxed);
            let retained = table.cuGraphRetainUserObject(graph, object, 1, MOVE);
            retained.check().inspect_err(|_| drop(table.cuUserObjectRelease(object, 1).check()))?;
        }
        Ok(flag)
    }
}

#[cold]
fn explain(error: Error) -> Error {
    match error.cuda_code() {
        code::INVALID_CONTEXT => error.advise("a default stream needs a current context"),
        code::CAPTURE_IMPLICIT => error.advise("the NULL stream cannot be used while a blocking stream is captured"),
        _ => error,
    }
}

impl Context {
    pub fn new_event(&self) -> Result<Event> {
        let (_entered, mut event) = (self.enter()?, null_mut());
        // SAFETY: the pointer is to a live handle.
        unsafe { self.driver.table.cuEventCreate(&mut event, CUevent_flags::CU_EVENT_DISABLE_TIMING as u32) }
            .check()?;
        Ok(Event(event as usize))
    }

    /// Gives a function that tells whether an event has passed.
    ///
    /// # Safety
    /// It is given only events of this context, which is not gone.
    pub unsafe fn event_reader(&self) -> Result<impl Fn(Event) -> Result<bool>> {
        let (relaxed, driver) = (self.driver.relax()?, self.driver);
        Ok(move |event: Event| {
            let _while = &relaxed;
            // SAFETY: passed on to the caller.
            let answer = unsafe { driver.table.cuEventQuery(event.0 as CUevent) };
            if answer.code == code::NOT_READY { Ok(false) } else { answer.check().map(|()| true) }
        })
    }
}
