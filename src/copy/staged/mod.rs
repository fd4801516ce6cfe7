//! Copies through staging. A [`Packer`] fills one buffer after another with a call's bytes, across its entries, and a
//! [`StagedCopy`] moves those pieces between the CPU and the GPU.

mod copy;
mod memory_packer;
mod pacer;
mod piece;

pub use copy::{Resources, StagedCopy};
pub use memory_packer::MemoryPacker;
pub use piece::{BufferNeed, GpuCopies, Packer, Piece};
