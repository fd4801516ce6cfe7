//! Allocates, registers and pools CUDA page-locked host memory. [`ffi`] is the interface, and `include/pinned.h` is
//! generated from it.
//!
//! The modules are layers. Each uses only those before it:
//!
//! 1. `error`, `units`, `sync`, `options`, `log`, `leftovers`
//! 2. `heap`: splitting and merging ranges
//! 3. `os`: Linux
//! 4. `cuda`: the driver
//! 5. `region`: pinned ranges, the budget, and finding them by address
//! 6. `fence`: when the GPU has finished with a block
//! 7. `pool`: caches, growth, trimming, waiting, statistics
//! 8. `process`: what there is one of
//! 9. `transfer`: staged, file and batched copies, and device buffers
//! 10. `ffi`: the C functions

#[cfg(not(all(target_os = "linux", target_pointer_width = "64")))]
compile_error!("pinned supports 64-bit Linux only");

mod cuda;
mod error;
mod fence;
pub mod ffi;
mod heap;
mod leftovers;
mod log;
mod options;
mod os;
mod pool;
mod process;
mod region;
mod sync;
mod transfer;
mod units;
