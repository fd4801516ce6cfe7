//! One use of memory by the GPU.

use super::epoch::Epoch;
use super::event_pool::EventPool;
use super::graph::Graph;
use super::recorder;
use super::state::State;
use super::timeline::Timeline;
use crate::base::error::Error;
use crate::driver::{Capture, Event, Failure, Stream};
use std::sync::Arc;

#[derive(Clone)]
pub enum Fence {
    /// The use ends when this many events of the timeline have completed.
    Stream(Arc<Timeline>, u64),
    /// The use ends when the graph is destroyed.
    Graph(Graph),
    /// The use ends when the hold is closed, and the uses that were added to it have ended.
    Hold(Arc<dyn Holder>),
    /// The use could not be recorded. It ends when the epoch is drained. A use that was lost during a capture has no
    /// epoch and never ends, because the graph may be launched at any time.
    Lost(Option<Epoch>, Error),
}

/// What a fence sees of a [`Hold`](super::Hold).
pub trait Holder: Send + Sync {
    fn id(&self) -> u64;
    /// Whether more uses may be added.
    fn is_open(&self) -> bool;
    fn state(&self) -> State;
    /// Returns the uses so far. None of them is a hold.
    fn fences(&self) -> Vec<Fence>;
}

/// An open hold waits as a graph does. This bit keeps its key apart from the ids of captures.
const HOLD_KEY: u64 = 1 << 63;

/// Identifies what a fence waits for. Of two fences with the same key, the later one covers the earlier.
///
/// Streams sort before graphs, and graphs before lost uses, as their states do.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Key {
    Timeline(u64),
    Graph(u64),
    Lost(u64),
}

impl Fence {
    /// Returns a fence for the work that is queued on `stream`, or for the graph that the stream is capturing. Returns
    /// `None` if the capture has failed, since its work will never run.
    pub fn record(stream: Stream) -> Option<Self> {
        Self::record_and_offer(stream, |_, _| false)
    }

    /// Like [`Self::record`], but first offers the event's timeline and number to `taken`, and returns `None` if that
    /// returns true. This saves the warm path from cloning the timeline's `Arc`.
    #[inline(always)]
    pub fn record_and_offer(stream: Stream, taken: impl FnOnce(&Arc<Timeline>, u64) -> bool) -> Option<Self> {
        match stream.capture() {
            Ok(Capture::None) => {}
            Ok(Capture::Active) => return Self::for_capture(stream),
            Ok(Capture::Invalidated) => return None,
            Err(error) => return Some(Self::lost(error)),
        }
        let recorded = recorder::record(
            stream,
            #[inline(always)]
            |timeline, count| if taken(timeline, count) { None } else { Some((timeline.clone(), count)) },
        );
        match recorded {
            Ok(None) => None,
            Ok(Some((timeline, count))) => Some(Self::Stream(timeline, count)),
            Err(error) => Some(Self::lost(error)),
        }
    }

    #[cold]
    fn for_capture(stream: Stream) -> Option<Self> {
        match Graph::captured_by(stream) {
            Ok(graph) => graph.map(Self::Graph),
            Err(error) => Some(Self::Lost(None, error)),
        }
    }

    /// Returns a fence for an event that was recorded elsewhere. `owner` may be dropped under any lock.
    ///
    /// # Safety
    /// The event belongs to the context of `pool`, and `owner` keeps it alive.
    pub unsafe fn from_event(pool: Arc<EventPool>, event: Event, owner: Box<dyn Send + Sync>) -> Self {
        Self::Stream(Arc::new(Timeline::from_event(pool, event, owner)), 1)
    }

    /// Returns a fence for a use that `error` kept from being recorded.
    pub fn lost(error: Error) -> Self {
        Self::Lost(Some(Epoch::note_lost_use()), error)
    }

    /// Returns why the use could not be recorded, if it is lost.
    #[inline]
    pub fn record_error(&self) -> Option<Error> {
        if let Self::Lost(_, error) = self { Some(error.clone()) } else { None }
    }

    pub fn state(&self) -> State {
        match self {
            Self::Stream(timeline, count) => timeline.state(*count),
            Self::Graph(graph) if graph.is_destroyed() => State::Done,
            Self::Graph(_) => State::InGraph,
            Self::Hold(hold) => hold.state(),
            Self::Lost(Some(epoch), _) if epoch.is_drained() => State::Done,
            Self::Lost(..) => State::Unknown,
        }
    }

    /// Brings the state up to date. Returns false in a stream callback, where the driver may not be called.
    pub fn poll(&self) -> bool {
        match self {
            Self::Hold(hold) => hold.is_open() || hold.fences().iter().all(Self::poll),
            _ => self.unfinished_timeline().is_none_or(|timeline| timeline.poll()),
        }
    }

    /// Returns the cause, if the state is [`State::Unknown`].
    pub fn failure(&self) -> Option<Error> {
        if self.state() != State::Unknown {
            return None;
        }
        match self {
            Self::Stream(timeline, _) => timeline.failure(),
            _ => self.record_error(),
        }
    }

    /// Returns the timeline, if polling it could end this use.
    pub(super) fn unfinished_timeline(&self) -> Option<&Arc<Timeline>> {
        match self {
            Self::Stream(timeline, count) if timeline.state(*count) != State::Done => Some(timeline),
            _ => None,
        }
    }

    pub(super) fn key(&self) -> Key {
        match self {
            Self::Stream(timeline, _) => Key::Timeline(timeline.id()),
            Self::Graph(graph) => Key::Graph(graph.capture_id()),
            Self::Hold(hold) => Key::Graph(HOLD_KEY | hold.id()),
            Self::Lost(epoch, error) => {
                // A GPU fault has to be reported to waiters, so it gets a key of its own, above other errors.
                let is_fault = u64::from(Failure::GpuFault.caused(error));
                Key::Lost((is_fault << 62) + epoch.map_or(0, |epoch| epoch.number() + 1))
            }
        }
    }
}
