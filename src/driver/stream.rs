//! Streams, events, and tying something to the life of a graph.

use super::{Context, Driver, code};
use crate::base::error::{Error, Result};
use cudarc::driver::sys::{CUcontext, CUevent, CUevent_flags, CUgraph, CUstream, CUstreamCaptureStatus};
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
        let context = if self.is_default() { self.own_context()?.id() } else { None };
        Ok(Some((id, context.unwrap_or(0))))
    }

    /// Whether its handle stands for a stream of whichever context is current.
    #[inline]
    pub(super) fn is_default(self) -> bool {
        self.handle as usize <= PER_THREAD_HANDLE
    }

    /// The context whose events, kernels and memory it takes. For a green context's stream, that is the primary one.
    pub fn context(self) -> Result<Context> {
        match self.primary_if_green()? {
            Some(primary) => self.driver.context(primary, None),
            None => self.own_context(),
        }
    }

    /// `None` unless the stream is a green context's. Drivers before 12.5 cannot tell.
    fn primary_if_green(self) -> Result<Option<CUcontext>> {
        let (mut context, mut green) = (null_mut(), null_mut());
        // SAFETY: the stream is live, and the pointers are to live handles.
        let answer = unsafe { self.driver.table.cuStreamGetCtx_v2(self.handle, &mut context, &mut green) };
        if answer.code == code::NOT_SUPPORTED {
            return Ok(None);
        }
        answer.check().map(|()| (!green.is_null()).then_some(context))
    }

    /// The stream's context, if that is a green one.
    ///
    /// # Safety
    /// `handle` is the stream's context, and is live.
    pub unsafe fn green_context(self, handle: CUcontext) -> Result<Option<Context>> {
        let mut context = self.driver.context(handle, None)?;
        context.green = context.within(|| self.primary_if_green())?.is_some();
        Ok(context.green.then_some(context))
    }

    fn own_context(self) -> Result<Context> {
        let mut handle = null_mut();
        // SAFETY: the stream is live, and the pointer is to a live handle.
        unsafe { self.driver.table.cuStreamGetCtx(self.handle, &mut handle) }.check()?;
        self.driver.context(handle, None)
    }

    /// # Safety
    /// The event is of [`Self::context`].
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

impl Driver {
    /// This thread's context, or the primary one if it has a green context.
    pub fn current_full_context(&'static self) -> Result<Option<Context>> {
        let Some(current) = self.current_context()? else { return Ok(None) };
        // Only a stream can tell, and the NULL stream may not be used while a blocking stream is captured.
        let stream = Stream { driver: self, handle: null_mut() };
        if !self.has_retained(&current)
            && stream.capture().is_ok()
            && let Ok(Some(primary)) = stream.primary_if_green()
        {
            return self.context(primary, None).map(Some);
        }
        Ok(Some(current))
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
