//! Allocates, registers and pools CUDA page-locked host memory, and copies through it.
//!
//! ```
//! use pinned::{Buffer, Pool};
//!
//! let pool = Pool::builder().name("staging").max_bytes(1 << 30).build()?;
//! let mut batch = Buffer::<f32>::zeroed_in(4096, &pool)?;
//! batch.as_mut_slice()?.fill(1.0);
//! drop(batch); // back in the pool, and reused once the GPU has finished with it
//! assert_eq!(pool.stats()?.in_use_bytes, 0);
//! # Ok::<(), pinned::Error>(())
//! ```
//!
//! | To | Use |
//! |---|---|
//! | Get typed memory, which cudarc's copies take | [`Buffer`], from a [`Pool`] or a kind of [`Memory`] |
//! | Get raw memory, or wait for it | [`Block`], [`Pool::acquire_timeout`], [`Pool::acquire_async`] |
//! | Pin memory that the program has | [`Registrar`] |
//! | Copy slices, files and scattered parts | [`Copier`], [`DeviceBuffer`] |
//! | Move the blocks of a KV cache by number | [`Layout`] |
//! | Share regions between processes, or feed a transport | [`ffi`], from which `include/pinned.h` is generated |
//!
//! # The source
//!
//! The modules are layers, and each uses only those before it: `base`, `heap`, `os`, `driver`, `region`, `fence`,
//! `block`, `cache`, `pool`, `process`, `device`, `copy`, `dump`, `api`, `ffi`. `docs/architecture.md` describes them.

#[cfg(not(all(target_os = "linux", target_pointer_width = "64")))]
compile_error!("pinned supports 64-bit Linux only");

mod api;
mod base;
mod block;
mod cache;
mod copy;
mod device;
mod driver;
mod dump;
mod fence;
pub mod ffi;
mod heap;
#[doc(hidden)]
pub mod internal;
mod os;
mod pool;
mod process;
mod region;

pub use api::*;
pub use base::error::{Error, Kind as ErrorKind, Result};
pub use base::log::Level as LogLevel;
pub use base::stats::Stats;
pub use region::{Backing, HugePages};
pub use {bytemuck, bytes, cudarc};

#[cfg(doctest)]
#[doc = include_str!("../docs/rust.md")]
struct Manual;
