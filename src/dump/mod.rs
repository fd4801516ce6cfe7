//! The dump: every pool, region, block and registration of the process, as JSON.
//! `docs/troubleshooting.md` defines the format.
//!
//! The snapshot is complete before the first byte is written, so a slow reader blocks no other thread.

#![forbid(unsafe_code)]

mod encoding;
pub mod schema;
mod snapshot;
mod write;

pub use write::{to_descriptor, to_path, to_writer};
