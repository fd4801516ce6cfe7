//! The C interface. Each function checks its arguments, calls one layer down, and translates the result.
//!
//! The doc comments here become those of `include/pinned.h`, which opens with the contract that all functions share:
//! every pointer is NULL or valid for what its type says, and a handle is one that has not been destroyed.
//!
//! A struct that starts with `struct_size` may grow. Start from its `default()`, and then set fields.

#![allow(non_camel_case_types, clippy::missing_safety_doc)]

mod constants;
mod copier;
mod device;
mod dump;
mod flags;
mod guard;
mod library;
mod memory;
mod pool;
mod sharing;
mod status;
mod streams;
mod structs;
mod translate;

pub use constants::*;
pub use copier::*;
pub use device::*;
pub use dump::*;
pub use library::*;
pub use memory::*;
pub use pool::*;
pub use sharing::*;
pub use status::*;
pub use streams::*;
pub use structs::*;
