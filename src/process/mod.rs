//! What there is one of in a process.

pub mod builtin;
mod exit;
pub mod pools;
pub mod query;
pub mod registrations;
pub mod streams;
