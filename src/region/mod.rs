//! Regions: ranges of host memory that are pinned and released as a whole.
//!
//! A [`MemorySpec`] says what a caller wants, and a [`Source`] resolves it to a [`Backing`] that this machine has. The
//! source charges the [`budget`], has the backing's file in `backing/` allocate the memory, and returns a [`Region`].
//! A region either stands alone or fills part of a [`Space`], and is listed in the [`address_map`] while it lives.

pub mod address_map;
mod backing;
pub mod budget;
pub mod chunks;
mod info;
pub mod pinning;
mod progress;
#[expect(clippy::module_inception)]
mod region;
mod shape;
mod source;
mod space;
mod spec;

pub use crate::base::backing::Backing;
pub use backing::pageable::note_pageable;
pub use info::RegionInfo;
pub use progress::{Progress, ProgressCallback};
pub use region::{Region, RegionCallback};
pub use shape::{Serves, Shape};
pub use source::Source;
pub use space::Space;
pub use spec::{HugePages, MemorySpec, Numa};
