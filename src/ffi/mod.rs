//! The C interface. Each function checks its arguments, calls one layer down, and translates the result.
//!
//! The doc comments here become those of `include/pinned.h`, which opens with the contract that all functions share:
//! every pointer is NULL or valid for what its type says, and a handle is one that has not been destroyed.
//!
//! A struct that starts with `struct_size` may grow. Initialise it with `default()`, and then set its fields.

#![allow(non_camel_case_types, clippy::missing_safety_doc)]

mod callbacks;
mod constants;
mod copier;
mod device;
mod dump;
mod extensible;
mod files;
mod flags;
mod guard;
mod layout;
mod library;
mod memory;
mod options;
mod outputs;
mod pool;
mod sharing;
mod stats;
mod status;
mod streams;

pub use callbacks::*;
pub use constants::*;
pub use copier::*;
pub use device::*;
pub use dump::*;
pub use files::*;
pub use layout::*;
pub use library::*;
pub use memory::*;
pub use options::*;
pub use outputs::*;
pub use pool::*;
pub use sharing::*;
pub use stats::*;
pub use status::*;
pub use streams::*;
