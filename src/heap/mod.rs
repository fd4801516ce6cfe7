//! Splits and merges ranges of numbers by two-level segregated fit. It knows no memory and no driver.
//!
//! A heap holds *spans*, which never merge with each other. A span is cut into *extents*. Each is free, taken, or a
//! *gap*: addresses with no memory behind them, into which the span can grow.

#![forbid(unsafe_code)]

mod bins;
pub mod class;
mod extents;
mod gaps;
mod largest;
#[cfg(test)]
mod tests;

pub use extents::{Claim, Extent, Heap};
pub use gaps::{Need, Plan};
