//! SHIM: use `driver::{Direction, EnteredStream, Kernel, Transfer}`.

#![allow(unused_imports)]

pub use super::entered_stream::EnteredStream as Queue;
pub use super::kernel::Kernel;
pub use super::transfer::{Direction, Transfer as Move};
