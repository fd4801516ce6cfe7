//! The safe Rust types. The crate's root exports them.
//!
//! A copy in flight is not modelled as a borrow, because `mem::forget` could end that early. Instead, a buffer tracks
//! its own uses by the GPU. Access by the CPU waits for them, and so does the reuse of its memory.

mod acquire;
mod acquire_queue;
mod block;
mod buffer;
mod copier;
mod copier_stats;
mod copy_events;
mod current_context;
mod device;
mod elements;
mod entry;
mod files;
mod layout;
mod memory;
mod pool;
mod process;
mod proxy;
pub(crate) mod raw;
mod refused;
mod registrar;
mod shared_pool;
mod span;
mod storage;
mod strided;
mod tracker;

pub use acquire::Acquire;
pub use block::Block;
pub use buffer::Buffer;
pub use copier::{Copier, CopierBuilder, Part};
pub use copier_stats::CopierStats;
pub use current_context::CurrentContextMemory;
pub use device::{DeviceBuffer, DeviceSource, DeviceTarget, DeviceView, DeviceViewMut};
pub use files::{FileOptions, FileRead, FileWrite};
pub use layout::{BlockId, Blocks, Geometry, Ids, Layout, Plane};
pub use memory::{Memory, Source};
pub use pool::{Pool, PoolBuilder};
pub use process::*;
pub use refused::Refused;
pub use registrar::Registrar;
pub use storage::{Borrowed, Owned, ReadOnly, Storage, Writable};
pub use strided::Rows;
