//! Copies between the host and a GPU: single ones, strided ones, batches, and lists of files.
//!
//! Every call takes the same three steps:
//!
//! 1. A `CopyPlan`, or a `FilePlan`, splits the call's copies into segments before anything is queued. The `Validator`
//!    checks each range, and learns what is at an address from a `Lookup`.
//! 2. `route` chooses each segment's [`Route`]. It has no side effects.
//! 3. The `Pipeline` runs the plan. A `PinnedQueue` gives pinned segments to the driver or to the kernel. Pageable
//!    memory and files are packed into `Staging`, which a `WorkerPool` fills or drains: see `staged` and `files`.
//!
//! Only the calling thread calls the driver, so a default stream's handle means what it means to the caller. The
//! workers only move bytes on the host. No lock here is held while another is taken, or across a call to the driver.

mod copier;
mod counters;
mod files;
mod job;
mod kernel;
pub mod layout;
mod layout_tables;
mod lookup;
mod pinned;
mod pipeline;
mod plan;
mod route;
mod segment;
mod sleepers;
mod span;
mod staged;
mod staging;
mod staging_queue;
mod staging_shares;
mod stores;
mod task;
mod validator;
mod workers;

pub use crate::os::file::FileAccess;
pub use copier::{Config, Copier, enter_for_files, invalidate};
pub use files::{FileEntry, FileOptions};
pub use plan::Copy2d;
pub use route::Route;
