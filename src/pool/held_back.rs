//! The checking mode's freed blocks. They are poisoned and kept from reuse for a while, to catch writes after free.

#![forbid(unsafe_code)]

use crate::base::units::MIB;
use crate::block::{Block, checks::Accessible};
use std::collections::VecDeque;
use std::fmt::Display;

/// A block is held back until this many blocks, or bytes, have been freed after it, or the pool needs it.
const MAX_BLOCKS: usize = 1024;
const MAX_BYTES: usize = 64 * MIB;

#[derive(Default)]
pub struct HeldBack {
    blocks: VecDeque<Block>,
    bytes: usize,
}

impl HeldBack {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn blocks(&self) -> impl ExactSizeIterator<Item = &Block> {
        self.blocks.iter()
    }

    pub fn is_full(&self) -> bool {
        self.blocks.len() >= MAX_BLOCKS || self.bytes > MAX_BYTES
    }

    /// Adds a poisoned block.
    pub fn push(&mut self, block: Block) {
        self.bytes += block.len();
        self.blocks.push_back(block);
    }

    /// Takes the oldest block, and reports a write to it.
    pub fn pop(&mut self, pool: &dyn Display) -> Option<Block> {
        let mut block = self.blocks.pop_front()?;
        self.bytes -= block.len();
        if let Some(mut memory) = Accessible::new(&mut block) {
            memory.check_poison(pool);
        }
        Some(block)
    }

    /// Reports writes to any of the blocks. It makes no CUDA call.
    pub fn check_at_exit(&mut self, pool: &dyn Display) {
        for mut memory in self.blocks.iter_mut().filter_map(Accessible::at_exit) {
            memory.check_poison(pool);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::block::testing::block;

    #[test]
    fn it_is_full_by_count_or_by_bytes() {
        for (len, count) in [(256, MAX_BLOCKS), (8 * MIB, 9)] {
            let mut held = HeldBack::default();
            while !held.is_full() {
                held.push(block(len));
            }
            assert_eq!((held.blocks().len(), held.bytes()), (count, count * len));
        }
    }
}
