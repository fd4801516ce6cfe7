//! The events that follow a buffer's latest copies, and that order those copies across streams.

use super::proxy::{ProxyLease, cudarc_error};
use crate::base::error::Result;
use crate::base::sync::Unpoisoned;
use crate::fence::{EventPool, Fence, State};
use crate::os::{self, fork};
use cudarc::driver::sys::CUevent_wait_flags;
use cudarc::driver::{CudaStream, SyncOnDrop, result};
use std::sync::{Arc, Mutex};

/// Up to this many events, making a write wait for all of them costs less than querying them first.
const PRUNE_ABOVE: usize = 4;

/// A copy that is about to be queued.
#[derive(Clone, Copy)]
pub struct PlannedCopy<'a, 'b> {
    pub stream: &'a CudaStream,
    /// The event pool of the stream's context, which is current. `None` unless that is a primary or a green context.
    pub event_pool: Option<&'b Arc<EventPool>>,
    pub writes: bool,
}

/// The latest read, or the latest write, that one thread has queued on one stream.
struct CopyEvent {
    /// The caller's stream, named through the proxy.
    stream: Arc<CudaStream>,
    lease: Arc<ProxyLease>,
    thread: usize,
    writes: bool,
    /// Whether one of its copies is missing from the buffer's recorded uses.
    unrecorded: bool,
}

/// A buffer's events. None is removed while the list is shared. The driver reuses stream handles and the system reuses
/// thread ids, which bounds its length.
#[derive(Default)]
pub struct CopyEvents(Mutex<Vec<CopyEvent>>);

impl CopyEvent {
    fn new(copy: PlannedCopy) -> Result<Self> {
        let lease = Arc::new(ProxyLease::new(copy.stream, copy.event_pool)?);
        // SAFETY: the stream is of this context. The wrapper is used only in guards, which borrow the stream.
        let stream = unsafe { lease.context().wrap_borrowed_stream(copy.stream.cu_stream()) };
        Ok(Self { stream, lease, thread: os::thread::identity(), writes: copy.writes, unrecorded: false })
    }

    /// Returns whether `copy` would record this event again.
    fn is_for(&self, copy: PlannedCopy) -> bool {
        self.stream.cu_stream() == copy.stream.cu_stream()
            && self.thread == os::thread::identity()
            && self.writes == copy.writes
            && self.lease.matches(copy.stream, copy.event_pool)
            && self.lease.lost().is_none()
    }

    fn is_done(&self) -> bool {
        match self.lease.clone().fence() {
            Some(fence) => fence.poll() && fence.state() == State::Done,
            None => true,
        }
    }
}

impl CopyEvents {
    /// Makes the stream wait for the earlier copies that `copy` could conflict with.
    pub fn order(&self, copy: PlannedCopy) -> Result<()> {
        for earlier in self.0.lock().unpoisoned().iter() {
            // A handle may have been reused for another stream, so a copy also waits for the event that it will reuse.
            if (copy.writes || earlier.writes || earlier.is_for(copy))
                && let Some((event, event_pool)) = earlier.lease.event()
                && event_pool.is_usable()?
            {
                let (stream, flags) = (copy.stream.cu_stream(), CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT);
                // SAFETY: both are live. `CudaStream::wait` would consume an error that the program has yet to read.
                unsafe { result::stream::wait_event(stream, event.cu_event(), flags) }.map_err(cudarc_error)?;
            }
        }
        Ok(())
    }

    /// Returns a guard to drop once the copy is queued. It records the event, or synchronizes the stream if the copy
    /// has no event pool. `recorded` is whether the copy will also be among the buffer's recorded uses.
    pub fn guard<'a>(&'a self, copy: PlannedCopy<'a, '_>, recorded: bool) -> Result<SyncOnDrop<'a>> {
        let mut events = self.0.lock().unpoisoned();
        let index = events.iter().position(|event| event.is_for(copy)).unwrap_or(events.len());
        if index == events.len() {
            events.push(CopyEvent::new(copy)?);
        }
        let entry = &mut events[index];
        entry.unrecorded |= !recorded;
        // SAFETY: the entry stays in the list, and keeps the wrapper alive, for as long as `self` is borrowed.
        let wrapper: &'a CudaStream = unsafe { &*Arc::as_ptr(&entry.stream) };
        Ok(match entry.lease.event() {
            Some((event, _)) => SyncOnDrop::Record(Some((event, wrapper))),
            None => SyncOnDrop::sync_stream(wrapper),
        })
    }

    /// Removes the events of finished copies, if there are more than a few.
    pub fn prune(&mut self) {
        let events = self.0.get_mut().unpoisoned();
        if events.len() > PRUNE_ABOVE && !fork::is_child() {
            events.retain(|event| !event.is_done());
        }
    }

    /// Returns fences for the copies that are missing from the recorded uses, and whose guards have been dropped.
    pub fn fences(&self) -> Vec<Fence> {
        let events = self.0.lock().unpoisoned();
        events.iter().filter(|event| event.unrecorded).filter_map(|event| event.lease.clone().fence()).collect()
    }
}
