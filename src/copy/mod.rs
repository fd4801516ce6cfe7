//! Copies between the host and a GPU: direct, staged, from files and in batches. And buffers on the GPU.
//!
//! Only the calling thread calls the driver, so every stream handle means what it does to the caller. A copier's own
//! threads only move bytes on the host. Each lock here is a leaf, and none is held across a call to the driver.

mod copier;
mod crew;
mod file;
mod gather;
mod origin;
mod pipeline;
mod shortcut;
mod staging;
mod stores;
mod survey;

pub use copier::{Config, Copier, Report, Route};

/// Trusts no memory and no event from before now, on the host or on a GPU, as after a device reset.
pub fn invalidate() {
    crate::device::notice_resets();
    crate::process::pools::invalidate(None);
}
