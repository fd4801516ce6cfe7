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
pub mod copy;
mod drain;
mod entered_stream;
mod event;
mod failure;
mod host;
mod instance;
mod kernel;
pub mod pointer;
mod shims;
pub mod stream;
mod table;
mod transfer;
mod vmm;

// SHIM: the `allow` goes once every caller has moved to these names.
#[allow(unused_imports)]
pub use {
    capabilities::{Capabilities, SizeLimit, largest_host_alloc, largest_registration},
    capture::{Capture, GraphCapture},
    context::Context,
    drain::drain,
    entered_stream::EnteredStream,
    event::Event,
    failure::Failure,
    host::Pin,
    instance::{Driver, get, if_loaded, if_present},
    kernel::Kernel,
    pointer::PointerAttributes,
    shims::code,
    stream::Stream,
    table::Device,
    transfer::{Direction, Transfer},
    vmm::Reservation,
};
