//! When the GPU has finished with a block.
//!
//! No thread watches the GPU. [`Fence::state`] tells what is known, and only a poll asks the driver for more.

mod event_pool;
mod queue;
#[allow(dead_code)]
mod reclaim;
mod recorder;
mod timeline;
mod uses;

pub use event_pool::{EventPool, Standing, drain, note_current_context, start_afresh};
#[allow(unused_imports)]
pub use reclaim::{Poll, ReclaimQueue, Reclaimable, Totals};
pub use timeline::Timeline;
pub use uses::{Deadline, Uses};

use crate::base::error::Error;
use crate::driver::stream::{Capture, Event, Stream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Acquire};

/// One use of a block by the GPU.
#[derive(Clone)]
pub enum Fence {
    /// It ends when the timeline has passed this many events.
    Stream(Arc<Timeline>, u64),
    /// It ends when the flag is set.
    Graph(Arc<AtomicBool>),
    /// It could not be followed. It ends with the epoch, or never if a graph may replay it.
    Lost(Option<event_pool::Epoch>, Error),
}

/// What is known of a use, from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum State {
    Done,
    Busy,
    InGraph,
    Unknown,
}

impl Fence {
    /// Covers the work that is queued on `stream`, or the graph that it is capturing. `None` needs no cover.
    pub fn record(stream: Stream) -> Option<Self> {
        Self::record_unless(stream, |_, _| false)
    }

    /// The same, but first offers an event's timeline and number to `taken`, which spares the warm path a counted
    /// reference.
    #[inline(always)]
    pub fn record_unless(stream: Stream, taken: impl FnOnce(&Arc<Timeline>, u64) -> bool) -> Option<Self> {
        match stream.capture() {
            Ok(Capture::None) => {
                let kept = recorder::record(
                    stream,
                    #[inline(always)]
                    |timeline, count| (!taken(timeline, count)).then(|| (timeline.clone(), count)),
                );
                kept.map_or_else(
                    |error| Some(Self::lost(error)),
                    |kept| kept.map(|(timeline, count)| Self::Stream(timeline, count)),
                )
            }
            Ok(Capture::Active) => Some(stream.watch_graph().map_or_else(|error| Self::Lost(None, error), Self::Graph)),
            Ok(Capture::Ruined) => None,
            Err(error) => Some(Self::lost(error)),
        }
    }

    /// Covers the work before an event that was recorded elsewhere. `lender` keeps the event, and may be dropped under
    /// any lock.
    ///
    /// # Safety
    /// The event is of the event_pool's context.
    pub unsafe fn of_event(event_pool: Arc<EventPool>, event: Event, lender: Box<dyn Send + Sync>) -> Self {
        Self::Stream(Arc::new(Timeline::of_lent(event_pool, event, lender)), 1)
    }

    pub fn lost(error: Error) -> Self {
        Self::Lost(Some(event_pool::Epoch::with_a_loss()), error)
    }

    /// Why it could not be recorded.
    #[inline]
    pub fn refusal(&self) -> Option<Error> {
        if let Self::Lost(_, error) = self { Some(error.clone()) } else { None }
    }

    pub fn state(&self) -> State {
        match self {
            Self::Stream(timeline, count) => timeline.state(*count),
            Self::Graph(gone) if !gone.load(Acquire) => State::InGraph,
            Self::Lost(epoch, _) if !epoch.is_some_and(event_pool::Epoch::is_drained) => State::Unknown,
            _ => State::Done,
        }
    }

    /// Asks the driver. Gives false in a stream callback, which may not.
    pub fn poll(&self) -> bool {
        match self {
            Self::Stream(timeline, count) => timeline.state(*count) == State::Done || timeline.poll(),
            _ => true,
        }
    }

    /// Why its state is unknown.
    pub fn failure(&self) -> Option<Error> {
        match self {
            _ if self.state() != State::Unknown => None,
            Self::Stream(timeline, _) => timeline.failure(),
            _ => self.refusal(),
        }
    }
}
