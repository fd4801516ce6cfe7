//! The safe API, as a program sees it.
//!
//! A test that needs a driver is ignored here. CTest runs every test, each in a process of its own, on the
//! machines that its `ignore` allows.

mod buffers;
mod copier;
mod current_context;
mod files;
mod futures;
mod interop;
mod interop_faults;
mod interop_green;
mod layout;
mod pools;
mod registration;
mod strided;
mod support;
