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
//! | Share regions between processes, or feed a transport | [`ffi`], from which `include/pinned.h` is generated |
//!
//! # The source
//!
//! The modules are layers. Each uses only those before it:
//!
//! 1. `error`, `units`, `sync`, `bookkeeping`, `backing`, `options`, `log`, `deferred`
//! 2. `heap`: splitting and merging ranges
//! 3. `os`: Linux
//! 4. `cuda`: the driver
//! 5. `region`: pinned ranges, the budget, and finding them by address
//! 6. `fence`: when the GPU has finished with a block
//! 7. `pool`: caches, growth, trimming, waiting, statistics
//! 8. `process`: what there is one of
//! 9. `transfer`: staged, file and batched copies, and device buffers
//! 10. `dump`: all that is held, as JSON
//! 11. `buffer`: the safe Rust types
//! 12. `ffi`: the C functions
//! 13. `internal`: what `pinnedctl` shares

#[cfg(not(all(target_os = "linux", target_pointer_width = "64")))]
compile_error!("pinned supports 64-bit Linux only");

mod api;
mod base;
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
