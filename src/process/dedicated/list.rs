//! All the dedicated regions, and the state of each one's block. It lives under one lock, and never calls the driver
//! outside the checking mode.

#![forbid(unsafe_code)]

use super::region::{DedicatedRegion, Need};
use crate::base::options;
use crate::base::stats::{Gauge, PROCESS_HELD, PROCESS_IN_USE, Stats};
use crate::block::checks::Accessible;
use crate::block::{Block, BlockShape, Origin, Owner, RecordPool};
use crate::fence::{self, Poll, ReclaimQueue, Totals, Uses};
use crate::heap::Extent;
use crate::pool::layout::{Kind, Layout, Part, Role, State, Status};
use crate::region::RegionInfo;
use std::collections::BTreeMap;

/// How messages name the blocks' owner.
pub const NAME: &str = "the dedicated regions";
const ORIGIN: Origin = Origin { owner: Owner::DEDICATED, arena: 0, extent: Extent(0) };

/// A region whose block is live or pending.
struct Used {
    region: DedicatedRegion,
    block_len: usize,
    requested: usize,
}

pub struct DedicatedList {
    /// By the block's address.
    used: BTreeMap<usize, Used>,
    /// The regions with no block: those whose release does not wait, and those whose release does.
    idle: [Vec<DedicatedRegion>; 2],
    pending: ReclaimQueue<Block>,
    records: RecordPool,
    held: Gauge,
    in_use: Gauge,
    /// The counts of requests, and the sums that change with each call.
    stats: Stats,
}

impl DedicatedList {
    pub fn new() -> Self {
        Self {
            used: BTreeMap::new(),
            idle: [Vec::new(), Vec::new()],
            pending: ReclaimQueue::default(),
            records: RecordPool::new(),
            held: Gauge::new(Some(&PROCESS_HELD)),
            in_use: Gauge::new(Some(&PROCESS_IN_USE)),
            stats: Stats::default(),
        }
    }

    pub fn counts(&mut self) -> &mut Stats {
        &mut self.stats
    }

    /// Counts a region as held, until [`Self::forget`].
    pub fn count(&mut self, region: &DedicatedRegion) {
        self.held.raise(region.len());
        self.stats.pageable_bytes += region.pageable_bytes();
    }

    pub fn forget(&mut self, len: usize, pageable_bytes: usize) {
        self.held.lower(len);
        self.stats.pageable_bytes -= pageable_bytes;
    }

    /// Takes the shortest idle region that serves `need`.
    pub fn take_idle(&mut self, need: &Need) -> Option<DedicatedRegion> {
        self.idle.iter_mut().find_map(|list| {
            let serving = (0..list.len()).filter(|&index| list[index].serves(need));
            let shortest = serving.min_by_key(|&index| list[index].len())?;
            Some(list.swap_remove(shortest))
        })
    }

    pub fn put_idle(&mut self, region: DedicatedRegion) {
        self.idle[usize::from(region.release_waits())].push(region);
    }

    /// Takes all the idle regions. Without `may_wait`, only those whose release does not wait.
    pub fn take_all_idle(&mut self, may_wait: bool) -> Vec<DedicatedRegion> {
        self.idle[..=usize::from(may_wait)].iter_mut().flat_map(std::mem::take).collect()
    }

    pub fn idle_bytes(&self) -> usize {
        self.idle.iter().flatten().map(DedicatedRegion::len).sum()
    }

    /// Makes a live block of `block_len` bytes in a counted region, and returns its address.
    pub fn hand_out(&mut self, region: DedicatedRegion, block_len: usize, requested: usize) -> usize {
        let base = region.base();
        let shape = BlockShape { range: base..base + block_len, cacheable: false, slot_size: None };
        let mut block = self.records.create(ORIGIN, &shape);
        if let Some(mut memory) = checked(&mut block) {
            memory.set_guard(requested);
        }
        self.used.insert(base, Used { region, block_len, requested });
        self.in_use.raise(block_len);
        self.stats.count_served(requested);
        block.hand_out(requested)
    }

    /// Takes a released block. Its region is idle once its uses are known to have ended.
    pub fn put(&mut self, block: Block, uses: Uses) {
        self.in_use.lower(block.len());
        self.stats.count_released(block.requested());
        // Its region may stay for long, and a process has few descriptors.
        self.used.get_mut(&block.base()).expect("a dedicated block has a region").region.close_file();
        if uses.state() == fence::State::Done { self.reclaim(block) } else { self.pending.push_all(block, uses) }
    }

    pub fn start_poll(&mut self, streams: usize) -> Poll {
        self.pending.start_poll(streams)
    }

    pub fn finish_poll(&mut self, poll: Poll) -> Option<Poll> {
        let mut done = Vec::new();
        let next = self.pending.finish_poll(poll, |block| done.push(block));
        for block in done {
            self.reclaim(block);
        }
        next
    }

    fn reclaim(&mut self, mut block: Block) {
        if let Some(mut memory) = checked(&mut block) {
            memory.check_guard(&NAME);
        }
        let used = self.used.remove(&block.base()).expect("a dedicated block has a region");
        self.records.retire(block);
        self.put_idle(used.region);
    }

    /// Bars every present region from reuse. Returns those that a device reset could have unpinned, by their `base`.
    pub fn retire_all(&mut self) -> Vec<(usize, RegionInfo)> {
        let mut in_contexts = Vec::new();
        for region in self.used.values_mut().map(|used| &mut used.region).chain(self.idle.iter_mut().flatten()) {
            region.retire();
            let pinned = region.infos().filter(|info| info.context.is_some());
            in_contexts.extend(pinned.map(|info| (region.base(), info.clone())));
        }
        in_contexts
    }

    /// Notes that a device reset has unpinned the retired regions at `bases`, which are sorted.
    pub fn mark_unpinned(&mut self, bases: &[usize]) {
        let mut idle = self.take_all_idle(true);
        for region in self.used.values_mut().map(|used| &mut used.region).chain(&mut idle) {
            if region.is_retired() && bases.binary_search(&region.base()).is_ok() {
                self.stats.pageable_bytes -= region.pageable_bytes();
                region.mark_unpinned();
                self.stats.pageable_bytes += region.pageable_bytes();
            }
        }
        for region in idle {
            self.put_idle(region);
        }
    }

    pub fn region_count(&self) -> usize {
        self.used.len() + self.idle.iter().map(Vec::len).sum::<usize>()
    }

    pub fn stats(&self) -> Stats {
        self.add_up(self.pending.totals())
    }

    fn add_up(&self, pending: Totals) -> Stats {
        let (held_bytes, in_use_bytes) = (self.held.level(), self.in_use.level());
        let reusable = || self.idle.iter().flatten().filter(|region| !region.is_retired());
        let mut stats = Stats {
            held_bytes,
            in_use_bytes,
            cached_bytes: held_bytes - in_use_bytes - pending.pending_bytes - pending.quarantined_bytes,
            pending_bytes: pending.pending_bytes,
            quarantined_bytes: pending.quarantined_bytes,
            graph_bytes: pending.graph_bytes,
            largest_free_bytes: reusable().map(DedicatedRegion::len).max().unwrap_or(0),
            in_use_blocks: self.used.len() - pending.count,
            free_blocks: reusable().count(),
            ..self.stats
        };
        stats.set_peaks(&self.held, &self.in_use);
        stats
    }

    pub fn layout(&self) -> Layout {
        let (mut pending, mut released) = (Totals::default(), Vec::new());
        for (block, uses) in self.pending.states() {
            pending.add(block.len(), uses);
            released.push((block.base(), State::from(uses)));
        }
        let (mut regions, mut parts) = (Vec::new(), Vec::new());
        let used = self.used.values().map(|used| (&used.region, used.block_len, State::InUse(used.requested)));
        for (region, block_len, state) in used.chain(self.idle.iter().flatten().map(|region| (region, 0, State::Free)))
        {
            let range = if block_len > 0 { region.base()..region.base() + block_len } else { 0..0 };
            regions.extend(region.infos().map(|info| (info.clone(), Role::Main)));
            parts.extend(region.ranges_outside(range.clone()).map(|range| Part { range, state: State::Free }));
            parts.extend((block_len > 0).then_some(Part { range, state }));
        }
        let (address, name) = (std::ptr::from_ref(self).addr(), Some("dedicated".into()));
        let stats = self.add_up(pending);
        Layout { address, name, kind: Kind::Dedicated, status: Status::Open, stats, regions, parts }.finish(released)
    }
}

/// The block's memory, in the checking mode.
fn checked(block: &mut Block) -> Option<Accessible<'_>> {
    if options::is_checking() { Accessible::new(block) } else { None }
}
