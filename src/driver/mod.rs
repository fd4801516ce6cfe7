//! The CUDA driver, loaded at first use. Every call leaves the thread's context and capture mode as it found them.
//!
//! No other folder reads a driver code or a version: a failure is a [`Failure`], and whatever differs between drivers,
//! GPUs and kernels is named in `capabilities`. Each file uses only those above it:
//!
//! | File | Holds |
//! |---|---|
//! | `failure` | The driver's result codes, and [`Failure`] |
//! | `table` | The entry points of `libcuda.so.1` |
//! | `capabilities` | What this driver and its GPUs can do |
//! | `capture` | Stream capture: its status, the thread's mode, and the lifetime of a graph |
//! | `event`, `pointer`, `transfer` | Plain values: an event, the attributes of an address, one copy |
//! | `context` | [`Context`], and making one current |
//! | `instance` | [`Driver`]: loading it, its GPUs and their primary contexts |
//! | `stream`, `kernel`, `entered_stream` | Queuing work |
//! | `host`, `vmm` | Pinning memory: registered or allocated in a context, or mapped without one |
//! | `drain` | Waiting for all the work of a GPU |

mod capabilities;
mod capture;
mod context;
mod drain;
mod entered_stream;
mod event;
mod failure;
mod host;
mod instance;
mod kernel;
mod pointer;
mod stream;
mod table;
mod transfer;
mod vmm;

pub use capabilities::{SizeLimit, largest_host_alloc, largest_registration};
pub use capture::Capture;
pub use context::Context;
pub use drain::drain;
pub use entered_stream::EnteredStream;
pub use event::Event;
pub use failure::Failure;
pub use host::Pin;
pub use instance::{Driver, get, if_loaded, if_present};
pub use kernel::Kernel;
pub use stream::Stream;
pub use table::Device;
pub use transfer::{Direction, StridedTransfer, Transfer};
pub use vmm::Reservation;
