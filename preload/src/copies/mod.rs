//! Copies between pageable memory and a GPU. Each form of call is read into a [`Transfer`](transfer::Transfer).

mod batch;
mod rows;
mod transfer;

pub use batch::{Batch, BatchAttributes, batch};
pub use rows::{Copy2d, rows};
pub use transfer::{Direction, Order, linear};
