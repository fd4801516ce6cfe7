//! Reads and validates a dump. The schema is the library's.

mod check;
mod read;

pub use read::{MAX_SIZE, parse, read};
