//! A pool's arenas, and the blocks that are carved from them.

#![forbid(unsafe_code)]

use super::arena::{Arena, Hole};
use super::config::{Config, Slots};
use super::policy::shrink::Quota;
use super::request::Fit;
use crate::block::{ArenaId, Block, BlockShape, Origin, Owner, RecordPool};
use crate::cache::CacheTable;
use crate::heap::{Extent, Heap};
use crate::region::Region;

const MAIN: usize = 0;
const OVERSIZE: usize = 1;
const FIRST_RETIRED: usize = 2;

/// What an arena serves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Main,
    /// Blocks that are larger than the pool's slots.
    Oversize,
    /// Nothing more: it is from before an invalidate or a destroy, and shrinks as its blocks come back.
    Retired,
}

/// The blocks that are cut from the heaps, whether live, cached or pending.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Carved {
    pub bytes: usize,
    pub blocks: usize,
    pub slots: usize,
}

pub struct Arenas {
    /// The main arena, the oversize one, and then the retired ones.
    all: Vec<Arena>,
    next_id: ArenaId,
    carved: Carved,
    records: RecordPool,
    owner: Owner,
    slots: Option<Slots>,
    largest_cached: usize,
    /// The unit of a region.
    page: usize,
}

impl Arenas {
    pub fn new(config: &Config, page: usize, owner: Owner) -> Self {
        let mut arenas = Self {
            all: Vec::new(),
            next_id: 0,
            carved: Carved::default(),
            records: RecordPool::new(),
            owner,
            slots: config.slots,
            largest_cached: config.largest_cached(),
            page,
        };
        arenas.retire_all();
        arenas
    }

    /// Retires the present arenas, and starts empty ones.
    pub fn retire_all(&mut self) {
        let main = self.slots.map_or_else(Heap::default, |slots| Heap::with_slots(slots.len()));
        self.all.splice(..0, [Arena::new(self.next_id, main), Arena::new(self.next_id + 1, Heap::default())]);
        self.next_id += 2;
    }

    #[inline]
    pub fn main(&self) -> &Arena {
        &self.all[MAIN]
    }

    /// The arena that serves oversize blocks, or the main one.
    pub fn serving(&self, oversize: bool) -> &Arena {
        &self.all[usize::from(oversize)]
    }

    #[inline]
    pub fn serving_mut(&mut self, oversize: bool) -> &mut Arena {
        &mut self.all[usize::from(oversize)]
    }

    /// All but the main one. They keep no idle regions.
    #[inline]
    pub fn secondary(&self) -> &[Arena] {
        &self.all[OVERSIZE..]
    }

    pub fn retired(&self) -> &[Arena] {
        &self.all[FIRST_RETIRED..]
    }

    pub fn iter(&self) -> impl Iterator<Item = (Role, &Arena)> {
        [Role::Main, Role::Oversize].into_iter().chain(std::iter::repeat(Role::Retired)).zip(&self.all)
    }

    /// An arena stays while it holds a region, and all of them stay during a resize.
    #[inline]
    pub fn get(&mut self, id: ArenaId) -> &mut Arena {
        self.all.iter_mut().find(|arena| arena.id() == id).expect("the arena is still there")
    }

    pub fn sum(&self, count: impl Fn(&Arena) -> usize) -> usize {
        self.all.iter().map(count).sum()
    }

    #[inline]
    pub fn carved(&self) -> Carved {
        self.carved
    }

    /// Whether the block would be a slot, and all slots are carved.
    #[inline]
    pub fn is_out_of_slots(&self, fit: &Fit) -> bool {
        !fit.oversize && self.slots.is_some_and(|slots| self.carved.slots >= slots.max)
    }

    /// Carves a block from a region that is kept for such blocks.
    #[inline]
    pub fn carve(&mut self, fit: &Fit, caches: &CacheTable) -> Option<Block> {
        if self.is_out_of_slots(fit) {
            return None;
        }
        let index = usize::from(fit.oversize);
        let extent = self.all[index].take(fit.len, fit.alignment, fit.longest_own_region(self.page))?;
        Some(self.create_block(index, extent, fit, caches))
    }

    /// Carves a block from a region that is kept for other blocks, which is better than failing. A slot may use what an
    /// oversize block left behind, so that `max_bytes` never costs a slot for good.
    pub fn carve_anywhere(&mut self, fit: &Fit, caches: &CacheTable) -> Option<Block> {
        if fit.oversize || self.is_out_of_slots(fit) {
            return None;
        }
        for index in [OVERSIZE, MAIN] {
            if let Some(extent) = self.all[index].take_anywhere(fit.len, fit.alignment) {
                return Some(self.create_block(index, extent, fit, caches));
            }
        }
        None
    }

    #[inline]
    fn create_block(&mut self, index: usize, extent: Extent, fit: &Fit, caches: &CacheTable) -> Block {
        let slot_size = if fit.oversize { None } else { self.slots.map(|slots| slots.size) };
        self.carved.bytes += fit.len;
        self.carved.blocks += 1;
        self.carved.slots += usize::from(slot_size.is_some());
        let arena = &self.all[index];
        let origin = Origin { owner: self.owner, arena: arena.id(), extent };
        let shape =
            BlockShape { range: arena.heap().range(extent), cacheable: fit.len <= self.largest_cached, slot_size };
        let with_own_record = caches.with_local(|cache| {
            cache.records().refill_from(&mut self.records);
            cache.records().create(origin, &shape)
        });
        with_own_record.unwrap_or_else(|| self.records.create(origin, &shape))
    }

    /// Returns a block to its heap, where it merges with its free neighbours.
    #[inline]
    pub fn coalesce(&mut self, block: Block) {
        self.carved.bytes -= block.len();
        self.carved.blocks -= 1;
        self.carved.slots -= usize::from(block.is_slot());
        let Origin { arena, extent, .. } = block.origin();
        self.records.retire(block);
        self.get(arena).free(extent);
    }

    pub fn take_records(&mut self, unused: &mut RecordPool) {
        self.records.append(unused);
    }

    /// Detaches `quota` of the main arena, and every idle region of the others.
    #[inline]
    pub fn detach_excess(&mut self, quota: Quota, waits: bool) -> Vec<(Hole, Region)> {
        let mut detached = Vec::new();
        for (index, arena) in self.all.iter_mut().enumerate() {
            let quota = if index == MAIN { quota } else { Quota::ALL };
            if quota.wanted > 0 && arena.may_have_idle_regions(waits) {
                detached.extend(arena.detach(quota, waits));
            }
        }
        detached
    }

    /// Detaches at least `bytes` of idle regions, if there are so many. The main arena's go last.
    pub fn detach(&mut self, mut bytes: usize, waits: bool) -> Vec<(Hole, Region)> {
        let mut detached = Vec::new();
        for arena in self.all.iter_mut().rev() {
            if bytes == 0 {
                break;
            }
            for (hole, region) in arena.detach(Quota::at_least(bytes), waits) {
                bytes = bytes.saturating_sub(region.range().len());
                detached.push((hole, region));
            }
        }
        detached
    }

    /// Notes that a device reset has unpinned the retired region at `start`.
    pub fn mark_unpinned(&mut self, start: usize) {
        for arena in &mut self.all[FIRST_RETIRED..] {
            arena.mark_unpinned(start);
        }
    }

    /// Takes out the retired arenas that hold nothing. Dropping one frees its addresses.
    pub fn take_empty_retired(&mut self) -> Vec<Arena> {
        self.all.extract_if(FIRST_RETIRED.., |arena| arena.held() == 0).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::units::{KIB, MIB};
    use crate::pool::arena::tests::pageable_region;
    use crate::pool::config::SlotOptions;
    use crate::pool::request::Request;
    use crate::region::Serves;

    fn with_a_mebibyte(config: &Config, oversize: bool) -> (Arenas, Fit, CacheTable) {
        let mut arenas = Arenas::new(config, 4 * KIB, Owner::DEDICATED);
        arenas.serving_mut(oversize).add(pageable_region(MIB, Serves::AnyBlock));
        (arenas, config.fit(&Request { size: 4 * KIB, ..Request::default() }).unwrap(), CacheTable::new())
    }

    #[test]
    fn a_slot_borrows_oversize_memory_only_on_request_and_within_the_number_of_slots() {
        let options = SlotOptions { block_size: Some(4 * KIB), max_blocks: Some(1), ..SlotOptions::default() };
        let config = Config { slots: options.slots().unwrap(), ..Config::default() };
        let (mut arenas, fit, caches) = with_a_mebibyte(&config, true);
        assert!(arenas.carve(&fit, &caches).is_none());
        let slot = arenas.carve_anywhere(&fit, &caches).unwrap();
        assert_eq!(arenas.carved(), Carved { bytes: 4 * KIB, blocks: 1, slots: 1 });
        assert!(arenas.carve_anywhere(&fit, &caches).is_none());
        arenas.coalesce(slot);
        assert_eq!(arenas.carved(), Carved::default());
    }

    #[test]
    fn a_retired_arena_serves_nothing_and_goes_when_its_last_block_is_back() {
        let (mut arenas, fit, caches) = with_a_mebibyte(&Config::default(), false);
        let block = arenas.carve(&fit, &caches).unwrap();
        arenas.retire_all();
        assert!(arenas.carve_anywhere(&fit, &caches).is_none());
        assert!(arenas.detach_excess(Quota::at_least(0), false).is_empty());
        arenas.coalesce(block);
        let (hole, _) = arenas.detach_excess(Quota::at_least(0), false).pop().unwrap();
        arenas.get(hole.arena()).forget(hole);
        assert_eq!((arenas.take_empty_retired().len(), arenas.retired().len()), (2, 0));
    }
}
