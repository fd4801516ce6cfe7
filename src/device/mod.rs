//! Buffers on a GPU, for programs that have no device allocator of their own.
//!
//! Each GPU has a best-fit cache of whole driver allocations, which are never split or merged. `cache` is the state of
//! one, and makes no driver call. `caches` keeps them behind one lock, and calls the driver without it. `buffers` has
//! the operations that the C and Rust interfaces offer.

mod allocation;
mod buffers;
mod cache;
mod caches;

pub use buffers::{Buffer, add_use, address_in, allocate, around, free, query, record_use, set_limits, stats, trim};
pub use caches::{gpus, notice_resets};
