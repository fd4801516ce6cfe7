//! Each thread's timelines. A timeline has one recording thread, so its events are in the stream's order without a lock around
//! the driver's call.

use super::Timeline;
use super::event_pool::EventPool;
use crate::base::error::Result;
use crate::driver::stream::{Event, Stream};
use crate::os::fork;
use std::cell::RefCell;
use std::sync::Arc;

/// The streams that a thread remembers. Forgetting one only starts a new timeline for it.
const REMEMBERED: usize = 32;
/// With this many events waiting and none spare, a timeline polls before it takes another, so that they stay bounded.
const POLL_AT: u64 = 64;

struct Recorder {
    timeline: Arc<Timeline>,
    /// What is lined up in the timeline, last first.
    next: Vec<Event>,
}

/// The most recently used is first.
struct Recorders(Vec<((u64, u64), Recorder)>);

thread_local! {
    static RECORDERS: RefCell<Recorders> = const { RefCell::new(Recorders(Vec::new())) };
}

/// Records an event, and gives `keep` its timeline and number.
#[inline(always)]
pub fn record<R>(stream: Stream, keep: impl FnOnce(&Arc<Timeline>, u64) -> R) -> Result<R> {
    let (identity, recorders) = (stream.identity()?, RECORDERS.try_with(std::ptr::from_ref).ok());
    // SAFETY: it is this thread's, and is not destroyed during a call. `try_with` itself would not be inlined.
    let mut remembered = identity.zip(recorders.map(|recorders| unsafe { &*recorders }.borrow_mut()));
    let mut single;
    let recorder = match &mut remembered {
        Some((identity, recorders)) => recorders.find(*identity, stream)?,
        // A stream with no identity, or a thread that is ending, gets a timeline for this one event.
        None => {
            single = Recorder::new(stream)?;
            &mut single
        }
    };
    let count = recorder.record(stream)?;
    Ok(keep(&recorder.timeline, count))
}

impl Recorders {
    #[inline]
    fn find(&mut self, identity: (u64, u64), stream: Stream) -> Result<&mut Recorder> {
        match self.0.iter().position(|(known, _)| *known == identity) {
            Some(0) => {}
            Some(place) => self.0[..=place].rotate_right(1),
            None => {
                self.0.truncate(REMEMBERED - 1);
                self.0.insert(0, (identity, Recorder::new(stream)?));
            }
        }
        Ok(&mut self.0[0].1)
    }
}

impl Recorder {
    #[cold]
    fn new(stream: Stream) -> Result<Self> {
        Ok(Self { timeline: Arc::new(Timeline::new(EventPool::of(stream.context()?))), next: Vec::new() })
    }

    #[inline(always)]
    fn record(&mut self, stream: Stream) -> Result<u64> {
        let event = self.next.last().copied().map_or_else(|| self.line_up(), Ok)?;
        // SAFETY: the timeline's event_pool is that of the stream's context.
        unsafe { stream.record(event) }?;
        self.next.pop();
        Ok(self.timeline.queue.advance())
    }

    /// Gives the first of the events that it lines up.
    #[cold]
    fn line_up(&mut self) -> Result<Event> {
        let Timeline { queue, event_pool, .. } = &*self.timeline;
        queue.line_up_spare(&mut self.next);
        if self.next.is_empty() && queue.recorded().saturating_sub(queue.passed()) >= POLL_AT {
            self.timeline.poll();
            queue.line_up_spare(&mut self.next);
        }
        if let Some(&event) = self.next.last() {
            return Ok(event);
        }
        let event = event_pool.take_event()?;
        queue.line_up(event);
        self.next.push(event);
        Ok(event)
    }
}

impl Drop for Recorders {
    fn drop(&mut self) {
        // The event_pool' locks may be held for good in a forked child.
        if fork::is_child() {
            std::mem::forget(std::mem::take(&mut self.0));
        }
    }
}
