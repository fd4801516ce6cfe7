//! Stream capture: a stream's status, the thread's capture mode, and the lifetime of a captured graph.

use super::failure::Failure;
use super::table::Table;
use crate::base::error::{Error, Result};
use cudarc::driver::sys::{CUgraph, CUstream, CUstreamCaptureMode, CUstreamCaptureStatus};
use std::ffi::{c_int, c_void};
use std::marker::PhantomData;
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::*};

/// The number of our user objects that the driver has not destroyed yet.
static USER_OBJECTS: AtomicUsize = AtomicUsize::new(0);

/// Returns whether a graph that holds a user object of ours may still be launched.
pub fn has_user_objects() -> bool {
    USER_OBJECTS.load(Relaxed) > 0
}

/// Whether a stream is being captured into a graph.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Capture {
    None,
    Active,
    /// The capture has failed, so none of its work will ever run.
    Invalidated,
}

impl Capture {
    /// # Safety
    /// `stream` is a live stream, or a default stream's handle.
    #[inline(always)]
    pub(super) unsafe fn of(table: &Table, stream: CUstream) -> Result<Self> {
        let mut status = 0;
        // SAFETY: the stream is live, and the pointer is to a live integer.
        match unsafe { table.cuStreamIsCapturing(stream, &mut status) }.check() {
            Ok(()) => Ok(Self::from_status(status)),
            // SAFETY: the stream is live.
            Err(error) => unsafe { Self::after_failure(table, stream, error) },
        }
    }

    /// Tries a second call. Without a status, a captured block cannot be tied to its graph.
    ///
    /// # Safety
    /// As for [`Self::of`].
    #[cold]
    unsafe fn after_failure(table: &Table, stream: CUstream, error: Error) -> Result<Self> {
        // SAFETY: passed on to the caller.
        match unsafe { capture_info(table, stream) } {
            Ok((status, ..)) => Ok(status),
            Err(_) => Err(add_advice(error)),
        }
    }

    #[inline]
    fn from_status(status: c_int) -> Self {
        const NONE: c_int = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE as c_int;
        const ACTIVE: c_int = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE as c_int;
        match status {
            NONE => Self::None,
            ACTIVE => Self::Active,
            _ => Self::Invalidated,
        }
    }
}

/// Returns a stream's status and, if that is active, the capture's id and graph.
///
/// # Safety
/// `stream` is a live stream, or a default stream's handle.
unsafe fn capture_info(table: &Table, stream: CUstream) -> Result<(Capture, u64, CUgraph)> {
    let (mut status, mut id, mut graph) = (0, 0, null_mut());
    // SAFETY: the stream is live, three pointers are to live values, and the other two may be NULL.
    unsafe { table.cuStreamGetCaptureInfo_v2(stream, &mut status, &mut id, &mut graph, null_mut(), null_mut()) }
        .check()?;
    Ok((Capture::from_status(status), id, graph))
}

#[cold]
fn add_advice(error: Error) -> Error {
    match Failure::of(&error) {
        Some(Failure::InvalidContext) => error.advise("a default stream needs a current context"),
        Some(Failure::ImplicitCapture) => {
            error.advise("the NULL stream cannot be used while a blocking stream is captured")
        }
        _ => error,
    }
}

/// A capture in progress. Like the stream that it came from, it is valid for the length of one call.
pub struct GraphCapture {
    table: &'static Table,
    id: u64,
    graph: CUgraph,
}

impl GraphCapture {
    /// Returns `None` unless the stream's status is [`Capture::Active`].
    ///
    /// # Safety
    /// `stream` is a live stream or a default stream's handle, and its capture does not end while the result is used.
    pub(super) unsafe fn of(table: &'static Table, stream: CUstream) -> Result<Option<Self>> {
        // SAFETY: the stream is live.
        let (status, id, graph) = unsafe { capture_info(table, stream) }?;
        Ok((status == Capture::Active).then_some(Self { table, id, graph }))
    }

    /// Returns a number that no other capture in this process ever has. All streams that join the capture share it.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// Returns a flag that is set once the graph and its executables are destroyed, and their launches have ended.
    /// Each call adds one CUDA user object to the graph.
    pub fn watch_graph(&self) -> Result<Arc<AtomicBool>> {
        const NO_DESTRUCTOR_SYNC: u32 = 1;
        const MOVE_REFERENCE: u32 = 1;
        unsafe extern "C" fn destroy(flag: *mut c_void) {
            USER_OBJECTS.fetch_sub(1, Relaxed);
            // SAFETY: this is the reference that was made for the user object, which is destroyed once.
            unsafe { Arc::from_raw(flag.cast::<AtomicBool>()) }.store(true, Release);
        }
        let (table, flag, mut object) = (self.table, Arc::new(AtomicBool::new(false)), null_mut());
        let reference = Arc::into_raw(flag.clone());
        // SAFETY: the pointer is to a live handle, and `destroy` takes over the reference.
        let created = unsafe { table.cuUserObjectCreate(&mut object, reference as _, destroy, 1, NO_DESTRUCTOR_SYNC) };
        if let Err(error) = created.check() {
            // SAFETY: there is no user object, so the reference is still ours.
            unsafe { Arc::decrement_strong_count(reference) };
            return Err(error);
        }
        USER_OBJECTS.fetch_add(1, Relaxed);
        // SAFETY: the graph is being captured, and we own the object's one reference.
        if let Err(error) = unsafe { table.cuGraphRetainUserObject(self.graph, object, 1, MOVE_REFERENCE) }.check() {
            // SAFETY: the graph did not take the reference.
            let _ = unsafe { table.cuUserObjectRelease(object, 1) };
            return Err(error);
        }
        Ok(flag)
    }
}

/// Keeps this thread in relaxed capture mode until drop. In any other mode, many calls would invalidate a capture that
/// is in progress on another stream.
pub struct RelaxedMode {
    table: &'static Table,
    /// `None` if the driver has no capture modes.
    previous: Option<c_int>,
    _not_send: PhantomData<*const ()>,
}

impl RelaxedMode {
    pub fn enter(table: &'static Table) -> Result<Self> {
        let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED as c_int;
        // SAFETY: the pointer is to a live integer.
        let exchanged = unsafe { table.cuThreadExchangeStreamCaptureMode(&mut mode) }.check_supported()?;
        Ok(Self { table, previous: exchanged.then_some(mode), _not_send: PhantomData })
    }
}

impl Drop for RelaxedMode {
    fn drop(&mut self) {
        if let Some(mode) = &mut self.previous {
            // SAFETY: the pointer is to a live integer.
            let _ = unsafe { self.table.cuThreadExchangeStreamCaptureMode(mode) };
        }
    }
}
