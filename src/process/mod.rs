//! What there is one of in a process.

pub mod builtin;
pub mod entry;
mod exit;
pub mod pools;
pub mod query;
pub mod registrations;
pub mod streams;
