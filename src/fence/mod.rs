//! Tracks when the GPU has finished with memory.
//!
//! - A [`Fence`] stands for one use by the GPU: an event on a stream, a captured graph, or a use that was *lost*
//!   because the driver refused to record it.
//! - A [`Timeline`] numbers the events that one thread records on one stream. They complete in that order, so one query
//!   covers many. The events come from the context's [`EventPool`].
//! - [`Uses`] holds the fences of one block, registration or device buffer.
//! - A [`Hold`] stands for all the uses that a layout has made, and will make, of the memory under it.
//! - A [`ReclaimQueue`] holds released items until their uses have ended.
//!
//! Nothing here watches the GPU. Reading a [`State`] makes no driver call, and is allowed under any lock. Only a poll
//! queries the driver, and it runs with no lock held.

mod deadline;
mod drain;
mod epoch;
mod event_pool;
mod event_queue;
#[allow(clippy::module_inception)]
mod fence;
mod graph;
mod hold;
mod poll;
mod reclaim_queue;
mod recorder;
mod state;
mod stream_map;
#[cfg(test)]
mod tests;
mod timeline;
mod uses;
mod wait_list;
mod wait_lists;

pub use deadline::Deadline;
pub use drain::{drain, end_epoch, note_current_context};
pub use event_pool::EventPool;
pub use fence::Fence;
pub use hold::Hold;
pub use poll::{Poll, poll_locked};
pub use reclaim_queue::{ReclaimQueue, Totals};
pub use state::State;
pub use timeline::Timeline;
pub use uses::Uses;
pub use wait_list::Reclaimable;
