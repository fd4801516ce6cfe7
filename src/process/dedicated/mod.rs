//! Dedicated regions. A large or shareable block of `pinned_alloc` gets memory of its own, which goes back with it.
//!
//! Unpinning waits for running kernels. So after `pinned_free_after` the region stays, for reuse, until a call that
//! waits anyway.

mod calls;
mod list;
mod region;

pub use calls::{
    allocate, check_at_exit, idle_bytes, invalidate, layout, part_count, release, shrink, stats, trim,
    wait_for_releases,
};
