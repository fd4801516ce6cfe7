//! What there is one of in a process.

pub mod builtin;
pub mod pools;
pub mod query;
pub mod registrations;
