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
//! A new backing needs a variant of `Backing`, a file here, and an arm in `Source::allocate` or in `Space::fill`.

pub mod allocation;
pub mod host_alloc;
pub mod host_mapping;
pub mod mapped;
pub mod os_locked;
pub mod pageable;
pub mod registered;
pub mod request;
