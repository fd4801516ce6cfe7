//! Each thread's lanes. A lane has one recording thread, so its events are in the stream's order without a lock around
//! the driver's call.

use super::Lane;
use super::stations::Station;
use crate::cuda::stream::{Event, Stream};
use crate::error::Result;
use crate::os::fork;
use std::cell::RefCell;
use std::sync::Arc;

/// The streams that a thread remembers. Forgetting one only starts a new lane for it.
const REMEMBERED: usize = 32;
/// With this many events waiting and none spare, a lane polls before it takes another, so that they stay bounded.
const POLL_AT: u64 = 64;

struct Recorder {
    lane: Arc<Lane>,
    /// What is lined up in the lane, last first.
    next: Vec<Event>,
}

/// The most recently used is first.
struct Recorders(Vec<((u64, u64), Recorder)>);

thread_local! {
    static RECORDERS: RefCell<Recorders> = const { RefCell::new(Recorders(Vec::new())) };
}

/// Records an event, and gives `keep` its lane and number.
#[inline(always)]
pub fn record<R>(stream: Stream, keep: impl FnOnce(&Arc<Lane>, u64) -> R) -> Result<R> {
    let (identity, recorders) = (stream.identity()?, RECORDERS.try_with(std::ptr::from_ref).ok());
    // SAFETY: it is this thread's, and is not destroyed during a call. `try_with` itself would not be inlined.
    let mut remembered = identity.zip(recorders.map(|recorders| unsafe { &*recorders }.borrow_mut()));
    let mut single;
    let recorder = match &mut remembered {
        Some((identity, recorders)) => recorders.find(*identity, stream)?,
        // A stream with no identity, or a thread that is ending, gets a lane for this one event.
        None => {
            single = Recorder::new(stream)?;
            &mut single
        }
    };
    let count = recorder.record(stream)?;
    Ok(keep(&recorder.lane, count))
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
        Ok(Self { lane: Arc::new(Lane::new(Station::of(stream.context()?))), next: Vec::new() })
    }

    #[inline(always)]
    fn record(&mut self, stream: Stream) -> Result<u64> {
        let event = self.next.last().copied().map_or_else(|| self.line_up(), Ok)?;
        // SAFETY: the lane's station is that of the stream's context.
        unsafe { stream.record(event) }?;
        self.next.pop();
        Ok(self.lane.queue.advance())
    }

    /// Gives the first of the events that it lines up.
    #[cold]
    fn line_up(&mut self) -> Result<Event> {
        let Lane { queue, station, .. } = &*self.lane;
        queue.line_up_spare(&mut self.next);
        if self.next.is_empty() && queue.recorded().saturating_sub(queue.passed()) >= POLL_AT {
            self.lane.poll();
            queue.line_up_spare(&mut self.next);
        }
        if let Some(&event) = self.next.last() {
            return Ok(event);
        }
        let event = station.take_event()?;
        queue.line_up(event);
        self.next.push(event);
        Ok(event)
    }
}

impl Drop for Recorders {
    fn drop(&mut self) {
        // The stations' locks may be held for good in a forked child.
        if fork::is_child() {
            std::mem::forget(std::mem::take(&mut self.0));
        }
    }
}
