//! One file for each [`Backing`](super::Backing): how its memory is allocated, and how it is unpinned.
//!
//! | File | Memory | Stands alone | Fills a space |
//! |---|---|---|---|
//! | [`mapped`] | `cuMemCreate` and `cuMemMap` | no | yes |
//! | [`registered`] | `mmap` and `cuMemHostRegister` | yes | no |
//! | [`host_alloc`] | `cuMemHostAlloc` | yes | no |
//! | [`os_locked`] | `mmap` and `mlock` | yes | yes |
//! | [`pageable`] | `mmap` | yes | yes |
//!
//! Each takes a [`request::Request`] and returns an [`allocation::Allocation`], which frees the memory through the
//! [`allocation::BackingMemory`] trait. Those that call `mmap` share [`host_mapping`].
//!
//! # Adding a backing
//!
//! 1. Add a variant to `Backing`. The compiler then asks for each decision: its properties, its arm in
//!    `Source::allocate`, its device address, what a reset does to it, its charge, and its word in the dump.
//! 2. Write its file here. If giving the memory back waits for running kernels, set `RegionInfo::context`. One that
//!    grows in place also needs its kind of addresses in `space.rs`.
//! 3. Say when it is chosen: `choose_cuda_backing` and `Source::step_down`, and `MemorySpec::check` for what it cannot
//!    do.
//! 4. Name it for users: `BACKINGS` in `ffi/flags.rs` and a constant beside it, `base/options.rs`, the Python package
//!    and pinnedctl.
//!
//! Pools and dedicated regions need no change.

pub mod allocation;
pub mod host_alloc;
pub mod host_mapping;
pub mod mapped;
pub mod os_locked;
pub mod pageable;
pub mod registered;
pub mod request;
