//! The lengths of regions that never merge, which are registered or host-alloc memory.
//!
//! Regions that fit their blocks exactly are useless to any longer block, so a pool of them hoards when sizes rise.
//! Large steps waste memory, and stall other threads' launches while they are registered. So steps are small, and
//! have slack only once a block has outgrown idle memory.

use crate::base::units::{MIB, round_down};
use crate::os::HUGE_PAGE;

/// Registering this much stalls other threads' launches for about 2 ms.
const LARGEST_STEP: usize = 64 * MIB;
/// A step is this fraction of what the pool holds, which bounds the memory that is added ahead of need.
const STEP_DIVISOR: usize = 16;
/// Near a limit, a step is at most this fraction of the room, so that the rest stays free for longer blocks.
const ROOM_DIVISOR: usize = 8;
/// A step is cut to whole blocks if they would leave more than this fraction of it.
const REMAINDER_DIVISOR: usize = 32;
/// Up to this length the slack for a rising size reaches the next power of two. Beyond, it is half of what was
/// outgrown.
const LARGEST_DOUBLED: usize = 256 * MIB;
/// Regions for blocks below this length serve any block. Others serve none below this fraction of their own length.
const SHORT_BLOCK: usize = 4 * MIB;
const SHORTEST_BLOCK_DIVISOR: usize = 64;

/// What the length of a step depends on.
#[derive(Clone, Copy, Debug)]
pub struct Steps {
    /// What it holds in regions that such blocks share.
    pub held: usize,
    /// What `max_bytes` leaves.
    pub room: usize,
    /// The least that is worth adding.
    pub least_step: usize,
    /// The length of the block that the pool last grew for.
    pub previous_block: usize,
    /// The longest free range that is too short for the block, if that is at least half as long.
    pub near_miss: Option<usize>,
}

impl Steps {
    /// How much to add for short blocks.
    pub fn step(&self) -> usize {
        let step = (self.held / STEP_DIVISOR).min(self.room / ROOM_DIVISOR).min(LARGEST_STEP);
        round_down(step, HUGE_PAGE).max(self.least_step)
    }

    /// The length of the region to add for a block of `block` bytes. It exceeds the room only if the block does.
    pub fn region_len(&self, block: usize) -> usize {
        let step = self.step();
        // A step is whole huge pages, which is worth a small remainder in a run of such blocks.
        let mut len = if step % block <= step / REMAINDER_DIVISOR { step } else { round_down(step, block) };
        if block > self.previous_block
            && let Some(outgrown) = self.near_miss
        {
            let roomy = if block <= LARGEST_DOUBLED { block.next_power_of_two() } else { outgrown / 2 * 3 };
            if is_affordable(roomy.saturating_sub(block), self.room) {
                len = len.max(roomy);
            }
        }
        len.min(self.room).max(block)
    }
}

/// Whether `slack` bytes beyond a block's need may be added, where a limit leaves `room`.
pub fn is_affordable(slack: usize, room: usize) -> bool {
    slack <= room / ROOM_DIVISOR
}

/// The shortest block that a region of `len` bytes serves, if it was added for a `block` that is not short itself.
pub fn shortest_block(block: usize, len: usize) -> Option<usize> {
    (block >= SHORT_BLOCK).then_some(len / SHORTEST_BLOCK_DIVISOR)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::units::{GIB, KIB};
    use crate::heap::{Extent, Heap, class};

    const EMPTY: Steps = Steps { held: 0, room: usize::MAX, least_step: HUGE_PAGE, previous_block: 0, near_miss: None };

    /// A heap that grows by the policy.
    #[derive(Default)]
    struct Model {
        heap: Heap,
        held: usize,
        previous_block: usize,
        regions: Vec<usize>,
    }

    impl Model {
        fn acquire(&mut self, size: usize) -> Extent {
            let block = class::block_len(size);
            if let Some(extent) = self.heap.take(block, class::UNIT) {
                return extent;
            }
            let near_miss = self.heap.near_miss(block);
            let len =
                Steps { held: self.held, previous_block: self.previous_block, near_miss, ..EMPTY }.region_len(block);
            let span = self.heap.add_span(self.held..self.held + len);
            self.heap.free(span);
            self.held += len;
            self.previous_block = block;
            self.regions.push(len);
            self.heap.take(block, class::UNIT).expect("the new region holds it")
        }
    }

    /// Held over peak asked, with 256 live blocks of log-uniform sizes from 4 KiB to 64 MiB that are replaced at
    /// random.
    fn churn(seed: u64) -> f64 {
        let (mut pool, mut random) = (Model::default(), fastrand::Rng::with_seed(seed));
        let (mut live, mut asked, mut peak) = (Vec::new(), 0, 0);
        for _ in 0..20_256 {
            if live.len() == 256 {
                let (extent, size) = live.swap_remove(random.usize(..256));
                pool.heap.free(extent);
                asked -= size;
            }
            let size = (12.0 + 14.0 * random.f64()).exp2() as usize;
            live.push((pool.acquire(size), size));
            asked += size;
            peak = peak.max(asked);
        }
        pool.held as f64 / peak as f64
    }

    #[test]
    fn mixed_sizes_waste_little() {
        let mut ratios: Vec<_> = (1..=20).map(churn).collect();
        ratios.sort_by(f64::total_cmp);
        assert!(ratios[10] <= 1.30 && ratios[19] <= 1.45, "{ratios:?}");
    }

    #[test]
    fn rising_sizes_hold_at_most_five_times_the_last() {
        let mut pool = Model::default();
        for size in (1..=4096).map(|mib| mib * MIB) {
            let extent = pool.acquire(size);
            pool.heap.free(extent);
            assert!(pool.held <= 5 * size, "{} for {size}", pool.held);
        }
    }

    #[test]
    fn a_run_of_one_size_wastes_little_in_few_regions() {
        for size in [64 * KIB, 768 * KIB, 5 * MIB, 33 * MIB, 130 * MIB] {
            let mut pool = Model::default();
            let shorter = pool.acquire(size / 4 * 3);
            pool.heap.free(shorter);
            let count = 8 * GIB / size;
            for _ in 0..count {
                pool.acquire(size);
            }
            assert!(pool.held <= count * size / 20 * 21, "{} for {count} of {size}", pool.held);
            assert!(pool.regions.len() <= 300, "{} regions for {size}", pool.regions.len());
        }
    }

    #[test]
    fn a_long_block_gets_slack_only_if_it_barely_outgrew_a_region() {
        let outgrown = Steps { near_miss: Some(16 * GIB), ..EMPTY };
        assert_eq!(outgrown.region_len(17 * GIB), 24 * GIB);
        assert_eq!(outgrown.region_len(31 * GIB), 31 * GIB);
        assert_eq!(Steps { room: 40 * GIB, ..outgrown }.region_len(17 * GIB), 17 * GIB);
    }

    #[test]
    fn a_first_block_gets_no_slack() {
        assert_eq!(EMPTY.region_len(256), HUGE_PAGE);
        assert_eq!(EMPTY.region_len(8 * GIB + 4 * KIB), 8 * GIB + 4 * KIB);
    }

    #[test]
    fn a_region_holds_its_block_keeps_to_the_room_and_is_quick_to_register() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut amount = |bits: f64| (8.0 + bits * random.f64()).exp2() as usize;
        for round in 0..10_000 {
            let (block, room) = (class::block_len(amount(24.0)), amount(32.0));
            let pool = Steps {
                held: amount(32.0),
                room,
                previous_block: amount(24.0),
                near_miss: (round % 2 == 0).then_some(block - 1),
                ..EMPTY
            };
            let len = pool.region_len(block);
            assert!(block <= len && len <= room.max(block), "{len} for {block} in {pool:?}");
            assert!(len <= LARGEST_STEP || len < 2 * block, "{len} for {block} in {pool:?}");
        }
    }
}
