//! Private `CudaContext`s, through which cudarc records our events.
//!
//! cudarc asks for a buffer's slice before it queues a copy, and lends its stream only for that call. After queuing, it
//! can do one of two things for us: record an event, or synchronize the stream. It records only if the stream's
//! `CudaContext` tracks events and has created a stream. It does neither if that context holds an error, and it stores
//! its own failure there. So we name the stream through a proxy: a `CudaContext` that nothing else uses.

use crate::base::error::{Error, Result, ensure, error};
use crate::base::sync::Unpoisoned;
use crate::driver::Event;
use crate::fence::{EventPool, Fence};
use crate::os::fork;
use cudarc::driver::{CudaContext, CudaEvent, CudaStream, DriverError, result};
use std::mem::ManuallyDrop;
use std::sync::{Arc, Mutex};

/// A `CudaContext` for a driver context that it does not own. It is never dropped, because dropping it would destroy
/// the driver context.
struct Proxy {
    context: Arc<CudaContext>,
    /// A destroyed stream that cudarc still counts. It is kept so that a leak checker does not report it.
    _counted: Option<ManuallyDrop<Arc<CudaStream>>>,
    /// Only a primary or a green context has one.
    event: Option<(CudaEvent, Arc<EventPool>)>,
}

static IDLE: Mutex<Vec<&'static Proxy>> = Mutex::new(Vec::new());

/// The exclusive use of a proxy. On drop the proxy can be reused, unless it has failed.
pub struct ProxyLease {
    proxy: &'static Proxy,
    /// Set once cudarc has stored a failure in the proxy.
    lost: Mutex<Option<Fence>>,
}

pub fn cudarc_error(cause: DriverError) -> Error {
    let code = cause.0 as i32;
    error!(Cuda, "cudarc could not track a copy, with CUDA error {code}").with_cuda_code(code)
}

impl Proxy {
    fn new(stream: &CudaStream, event_pool: Option<&Arc<EventPool>>) -> Result<Self, DriverError> {
        let theirs = stream.context();
        // SAFETY: the context is live, and is not destroyed by a `CudaContext` that is never dropped.
        let context = unsafe { CudaContext::from_raw_context(theirs.ordinal(), theirs.cu_device(), theirs.cu_ctx()) }?;
        std::mem::forget(context.clone());
        let Some(event_pool) = event_pool else { return Ok(Self { context, event: None, _counted: None }) };
        if event_pool.context().is_green() {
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

    fn matches(&self, stream: &CudaStream, event_pool: Option<&Arc<EventPool>>) -> bool {
        let own_pool = self.event.as_ref().map(|(_, event_pool)| Arc::as_ptr(event_pool));
        &self.context == stream.context() && own_pool == event_pool.map(Arc::as_ptr)
    }
}

impl ProxyLease {
    /// Takes an idle proxy for the stream's context, or creates one.
    pub fn new(stream: &CudaStream, event_pool: Option<&Arc<EventPool>>) -> Result<Self> {
        let mut idle = IDLE.lock().unpoisoned();
        let reused = idle.iter().rposition(|proxy| proxy.matches(stream, event_pool)).map(|at| idle.swap_remove(at));
        drop(idle);
        let proxy = match reused {
            Some(proxy) => proxy,
            None => Box::leak(Box::new(Proxy::new(stream, event_pool).map_err(cudarc_error)?)),
        };
        let records = proxy.event.is_none() || proxy.context.is_managing_stream_synchronization();
        ensure!(records, Unsupported, "this release of cudarc would not record a copy; use 0.19.10");
        Ok(Self { proxy, lost: Mutex::default() })
    }

    pub fn context(&self) -> &Arc<CudaContext> {
        &self.proxy.context
    }

    pub fn event(&self) -> Option<&'static (CudaEvent, Arc<EventPool>)> {
        self.proxy.event.as_ref()
    }

    /// Returns whether the proxy is for this stream's context.
    pub fn matches(&self, stream: &CudaStream, event_pool: Option<&Arc<EventPool>>) -> bool {
        self.proxy.matches(stream, event_pool)
    }

    /// Returns a lost fence if cudarc has failed to record the event or to synchronize the stream.
    pub fn lost(&self) -> Option<Fence> {
        let mut lost = self.lost.lock().unpoisoned();
        // `check_err` clears the error, so it has to be remembered.
        if lost.is_none()
            && let Err(cause) = self.proxy.context.check_err()
        {
            *lost = Some(Fence::lost(cudarc_error(cause)));
        }
        lost.clone()
    }

    /// Returns a fence for the latest copy, or `None` if cudarc has synchronized the stream instead of recording.
    pub fn fence(self: Arc<Self>) -> Option<Fence> {
        if let Some(lost) = self.lost() {
            return Some(lost);
        }
        let (event, event_pool) = self.proxy.event.as_ref()?;
        // SAFETY: the event is of this pool's context, and the fence holds the lease, which keeps it from being reused.
        Some(unsafe { Fence::from_event(event_pool.clone(), Event::new(event.cu_event()), Box::new(self)) })
    }
}

impl Drop for ProxyLease {
    fn drop(&mut self) {
        if !fork::is_child() && self.lost().is_none() {
            IDLE.lock().unpoisoned().push(self.proxy);
        }
    }
}
