//! Idle blocks by size class. Each bin is a stack, so the newest block is reused first.

#![forbid(unsafe_code)]

use crate::base::units::KIB;
use crate::block::Block;
use crate::heap::class;

/// A cached block serves a request that it exceeds by less than this.
const MOST_WASTE: usize = 256 * KIB;
/// How many classes above a request's own [`Bins::take_or_longer`] searches.
const LONGER_CLASSES: usize = 2;

#[inline(always)]
fn serves(block: &Block, size: usize) -> bool {
    block.len().wrapping_sub(size) < MOST_WASTE
}

pub struct Bins {
    bins: [Vec<Block>; class::COUNT],
    bytes: usize,
    max_bytes: usize,
    max_per_bin: usize,
}

impl Bins {
    pub fn new(max_bytes: usize, max_per_bin: usize) -> Self {
        Self { bins: [const { Vec::new() }; class::COUNT], bytes: 0, max_bytes, max_per_bin }
    }

    #[inline(always)]
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    #[inline(always)]
    pub fn max_bytes(&self) -> usize {
        self.max_bytes
    }

    /// Takes the newest block of `size`'s class, if it serves that size.
    #[inline(always)]
    pub fn take(&mut self, size: usize) -> Option<Block> {
        self.take_if(class::of(size), |block| serves(block, size))
    }

    /// The same, but it also looks in the next classes. Their blocks are as well aligned.
    pub fn take_or_longer(&mut self, size: usize) -> Option<Block> {
        let mut classes = (class::of(size)..class::COUNT).take(1 + LONGER_CLASSES);
        classes.find_map(|class| self.take_if(class, |block| serves(block, size)))
    }

    /// Passes to `evict` the newest blocks of `size`'s class, until one serves that size.
    pub fn evict_misfits(&mut self, size: usize, mut evict: impl FnMut(Block)) {
        while let Some(misfit) = self.take_if(class::of(size), |block| !serves(block, size)) {
            evict(misfit);
        }
    }

    #[inline(always)]
    fn take_if(&mut self, class: usize, wanted: impl FnOnce(&mut Block) -> bool) -> Option<Block> {
        let block = self.bins[class].pop_if(wanted)?;
        self.bytes -= block.len();
        Some(block)
    }

    /// Returns whether the limits allow another block of `len` bytes. If so, its bin now has the capacity.
    #[inline(never)]
    pub fn reserve(&mut self, len: usize) -> bool {
        let bin = &mut self.bins[class::of(len)];
        let allowed = bin.len() < self.max_per_bin && self.bytes + len <= self.max_bytes;
        if allowed && bin.len() == bin.capacity() {
            bin.reserve_exact((3 * bin.len()).max(8).min(self.max_per_bin - bin.len()));
        }
        allowed
    }

    /// Adds a cacheable block if that needs no allocation, or returns it. A bin's capacity never exceeds its limit.
    #[inline(always)]
    pub fn put_within_capacity(&mut self, block: Block) -> Result<(), Block> {
        let Some(class) = block.class() else { return Err(block) };
        let (bin, bytes) = (&mut self.bins[class], self.bytes + block.len());
        if bin.len() == bin.capacity() || bytes > self.max_bytes {
            return Err(block);
        }
        bin.push(block);
        self.bytes = bytes;
        Ok(())
    }

    /// Adds a block, or returns it if the limits do not allow it.
    #[inline(always)]
    pub fn put(&mut self, block: Block) -> Result<(), Block> {
        match self.put_within_capacity(block) {
            Err(block) if self.reserve(block.len()) => self.put_within_capacity(block),
            outcome => outcome,
        }
    }

    /// Adds a cacheable block. If bytes are the limit, blocks of higher classes make way, the longest first, since each
    /// takes the room of several others. They go to `evict`, and so does the block if it still does not fit.
    #[inline]
    pub fn put_evicting_longer(&mut self, block: Block, mut evict: impl FnMut(Block)) {
        let Err(block) = self.put(block) else { return };
        for class in (class::of(block.len()) + 1..class::COUNT).rev() {
            while self.bytes + block.len() > self.max_bytes
                && let Some(longer) = self.take_if(class, |_| true)
            {
                evict(longer);
            }
        }
        self.put(block).unwrap_or_else(evict);
    }

    /// Makes room for `len` bytes. It evicts the older half of that bin, or of every bin if bytes are the limit.
    pub fn evict_older_half(&mut self, len: usize, mut evict: impl FnMut(Block)) {
        let own = class::of(len);
        let full = if self.bytes + len > self.max_bytes { 0..class::COUNT } else { own..own + 1 };
        for bin in self.bins[full].iter_mut().filter(|bin| !bin.is_empty()) {
            for block in bin.drain(..bin.len().div_ceil(2)) {
                self.bytes -= block.len();
                evict(block);
            }
        }
    }

    /// Moves blocks that serve `len` here, up to half of each limit, and returns one that serves it.
    pub fn refill_and_take(&mut self, len: usize, from: &mut Self) -> Option<Block> {
        for _ in 0..(self.max_bytes / 2 / len).min(self.max_per_bin / 2) {
            let Some(block) = from.take(len) else { break };
            if let Err(block) = self.put(block) {
                return Some(block);
            }
        }
        self.take(len)
    }

    pub fn evict_all(&mut self, evict: impl FnMut(Block)) {
        if std::mem::take(&mut self.bytes) > 0 {
            self.bins.iter_mut().flat_map(|bin| bin.drain(..)).for_each(evict);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::units::MIB;
    use crate::block::testing::block;

    #[test]
    fn a_block_serves_its_class_only_if_it_is_long_enough_and_wastes_little() {
        let mut bins = Bins::new(64 * MIB, 8);
        assert!(bins.put(block(5 * MIB)).is_ok());
        assert!(bins.take(4 * MIB + 4 * KIB).is_none() && bins.take(5 * MIB + 4 * KIB).is_none());
        assert_eq!(bins.take(5 * MIB - 4 * KIB).map(|block| block.len()), Some(5 * MIB));
        assert_eq!(bins.bytes(), 0);
    }

    #[test]
    fn a_block_of_the_next_two_classes_serves_only_on_request() {
        let mut bins = Bins::new(64 * MIB, 8);
        assert!(bins.put(block(96 * KIB)).is_ok());
        assert!(bins.take(64 * KIB).is_none() && bins.take_or_longer(56 * KIB).is_none());
        assert_eq!(bins.take_or_longer(64 * KIB).map(|block| block.len()), Some(96 * KIB));
    }

    #[test]
    fn long_blocks_make_way_for_a_short_one_but_not_the_reverse() {
        let (mut bins, mut evicted) = (Bins::new(MIB, 8), Vec::new());
        for len in [256, 768, 4, 1024] {
            bins.put_evicting_longer(block(len * KIB), |block| evicted.push(block.len() / KIB));
        }
        assert_eq!((evicted, bins.bytes()), (vec![768, 1024], 260 * KIB));
    }

    #[test]
    fn both_limits_hold_and_the_older_half_is_evicted() {
        let mut bins = Bins::new(MIB, 4);
        let bases: Vec<_> = (0..4).map(|_| block(KIB)).map(|block| (block.base(), bins.put(block).is_ok())).collect();
        assert!(bases.iter().all(|(_, cached)| *cached));
        assert!(bins.put(block(KIB)).is_err() && bins.put(block(MIB)).is_err());
        let mut evicted = Vec::new();
        bins.evict_older_half(KIB, |block| evicted.push(block.base()));
        assert_eq!((evicted, bins.bytes()), (vec![bases[0].0, bases[1].0], 2 * KIB));
    }
}
