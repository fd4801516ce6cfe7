//! Copies between the host and a GPU: single ones, batches, and uploads of files.
//!
//! Every call takes the same three steps:
//!
//! 1. A `CopyPlan` validates the call's copies and splits them into `Segment`s, before anything is queued. It learns
//!    what is at each address from a `Lookup`.
//! 2. A `Router` chooses each segment's [`Route`]. It has no side effects.
//! 3. The `Pipeline` runs the plan. Pinned segments go to the driver or to the `GatherKernel`. Pageable memory and
//!    files go through `Staging`, which a `WorkerPool` fills or drains.
//!
//! Only the calling thread calls the driver, so a default stream's handle means what it means to the caller. The
//! workers only move bytes on the host. No lock here is held while another is taken, or across a call to the driver.

mod copier;
mod counters;
mod kernel;
pub mod layout;
mod layout_tables;
mod lookup;
mod pipeline;
mod plan;
mod route;
mod segment;
mod source;
mod span;
mod staged;
mod staging;
mod stores;
mod validator;
mod workers;

pub use copier::{Config, Copier, invalidate};
pub use route::Route;
