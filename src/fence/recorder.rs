//! Recording events. Each thread has its own timeline for each stream, so a timeline's events are in stream order
//! without a lock around the driver call.

use super::event_pool::EventPool;
use super::stream_map::StreamMap;
use super::timeline::Timeline;
use crate::base::error::Result;
use crate::driver::{Event, Stream};
use crate::os::fork;
use std::cell::RefCell;
use std::sync::Arc;

/// With this many events pending, a recorder polls before it takes more from the pool. This bounds the events of a
/// timeline that nobody else polls.
const POLL_AT: u64 = 64;
/// The fewest records between two such polls, so that a busy stream is not queried at every record.
const POLL_INTERVAL: u64 = 32;

/// The recording end of a timeline.
struct Recorder {
    timeline: Arc<Timeline>,
    pool: Arc<EventPool>,
    /// The events that are reserved in the timeline. The last is recorded next.
    reserved: Vec<Event>,
    /// How many events had been recorded at this recorder's last poll.
    polled_at: u64,
}

struct Recorders(StreamMap<Recorder>);

thread_local! {
    static RECORDERS: RefCell<Recorders> = const { RefCell::new(Recorders(StreamMap::new())) };
}

/// Records an event on `stream`, and calls `then` with its timeline and number.
#[inline(always)]
pub fn record<R>(stream: Stream, then: impl FnOnce(&Arc<Timeline>, u64) -> R) -> Result<R> {
    let identity = stream.identity()?;
    let (mut recorders, mut temporary);
    // The work is done outside `try_with`, whose closure would not be inlined.
    let recorder = match (identity, RECORDERS.try_with(std::ptr::from_ref)) {
        (Some(identity), Ok(cell)) => {
            // SAFETY: the value belongs to this thread, so it is not destroyed during this call.
            recorders = unsafe { &*cell }.borrow_mut();
            recorders.0.get_or_insert(identity, || Recorder::new(stream))?
        }
        // The driver has no stream ids, or the thread is exiting. The event gets a timeline of its own.
        _ => {
            temporary = Recorder::new(stream)?;
            &mut temporary
        }
    };
    let count = recorder.record(stream)?;
    Ok(then(&recorder.timeline, count))
}

impl Recorder {
    #[cold]
    fn new(stream: Stream) -> Result<Self> {
        let pool = EventPool::of(stream.context()?);
        Ok(Self { timeline: Arc::new(Timeline::new(pool.clone())), pool, reserved: Vec::new(), polled_at: 0 })
    }

    #[inline(always)]
    fn record(&mut self, stream: Stream) -> Result<u64> {
        let event = match self.reserved.last() {
            Some(&event) => event,
            None => self.reserve_events()?,
        };
        // SAFETY: the event is from the pool of the stream's context.
        unsafe { stream.record(event) }?;
        self.reserved.pop();
        Ok(self.timeline.queue().count_record())
    }

    /// Reserves at least one event, and returns the one to record next.
    #[cold]
    fn reserve_events(&mut self) -> Result<Event> {
        let queue = self.timeline.queue();
        queue.reserve_recycled(&mut self.reserved);
        let recorded = queue.recorded();
        let poll_is_due = recorded >= queue.completed() + POLL_AT && recorded >= self.polled_at + POLL_INTERVAL;
        if self.reserved.is_empty() && poll_is_due {
            self.polled_at = recorded;
            self.timeline.poll();
            queue.reserve_recycled(&mut self.reserved);
        }
        if let Some(&event) = self.reserved.last() {
            return Ok(event);
        }
        let event = self.pool.take_event()?;
        queue.reserve(event);
        self.reserved.push(event);
        Ok(event)
    }
}

impl Drop for Recorders {
    fn drop(&mut self) {
        // Dropping a timeline locks its event pool. In a forked child, that lock may never be released.
        if fork::is_child() {
            std::mem::forget(std::mem::replace(&mut self.0, StreamMap::new()));
        }
    }
}
