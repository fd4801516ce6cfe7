//! What memory a pool adds, and what it gives back. These are pure functions from a snapshot of the pool to a plan.

#![forbid(unsafe_code)]

pub mod growth;
mod mixed;
pub mod shrink;
mod slots;
mod snapshot;
mod steps;

pub use mixed::OWN_REGION_FROM;
pub use snapshot::{Ahead, Demand, Memory, Purpose, Snapshot};
pub use steps::is_affordable;
