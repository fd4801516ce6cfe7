//! The safe Rust types. The crate's root exports them.
//!
//! No borrow stands for a copy in flight, since `mem::forget` could end it early. A buffer knows its own uses instead:
//! the CPU's access waits for them, and so does the reuse of its memory.

mod acquire;
mod block;
mod copier;
mod device;
mod entry;
mod marks;
mod memory;
mod pool;
mod process;
mod refused;
mod registered;
mod tracker;
mod typed;

use crate::base::stats::Stats;
pub use acquire::Acquire;
pub use block::Block;
pub use copier::{Copier, CopierBuilder, Part};
pub use device::{DeviceBuffer, DeviceSource, DeviceTarget, DeviceView, DeviceViewMut};
pub use memory::{Memory, Source};
pub use pool::{Pool, PoolBuilder};
pub use process::*;
pub use refused::Refused;
pub use registered::{Borrowed, Owned, ReadOnly, Registrar};
pub use typed::{Buffer, Storage, Writable};
