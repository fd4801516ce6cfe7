//! A pool's statistics and layout. Both flush the caches first, so that the free sizes are those an acquire would find.

#![forbid(unsafe_code)]

use super::arena::Arena;
use super::instance::Pool;
use super::layout::{Kind, Layout, Part, State};
use super::shared::Shared;
use super::shrink::flush_and_collect;
use super::state::PoolState;
use crate::base::stats::Stats;
use crate::block::{self, Origin, Owner};
use crate::fence::Totals;

/// An exact snapshot. Its cost does not depend on the number of blocks or free ranges.
pub fn stats(pool: &Pool) -> Stats {
    let mut state = pool.lock();
    flush_and_collect(pool, &mut state);
    add_up(&pool.shared, &state, state.pending.totals())
}

/// What [`stats`] counts, part by part. The lock is held only to copy, and the sorting comes after.
pub fn layout(pool: &Pool) -> Layout {
    let mut state = pool.lock();
    flush_and_collect(pool, &mut state);
    // The state of a use can change under the lock, so one reading serves both the list and the sums.
    let (mut pending, mut released) = (Totals::default(), Vec::new());
    for (block, uses) in state.pending.states() {
        pending.add(block.len(), uses);
        released.push((block.base(), State::from(uses)));
    }
    released.extend(state.held_back.blocks().map(|block| (block.base(), State::Withheld)));
    let mut layout = Layout {
        address: std::ptr::from_ref(pool).addr(),
        name: pool.config().name.clone(),
        kind: match pool.config().slots {
            Some(slots) => Kind::Slots(slots.size, (slots.max != usize::MAX).then_some(slots.max)),
            None => Kind::Mixed,
        },
        status: state.status,
        stats: add_up(&pool.shared, &state, pending),
        regions: Vec::new(),
        parts: Vec::with_capacity(state.arenas.carved().blocks),
    };
    for (role, arena) in state.arenas.iter() {
        layout.regions.extend(arena.regions().map(|region| (region.info().clone(), role)));
        list_parts(arena, Owner::new(pool), &mut layout.parts);
    }
    drop(state);
    layout.finish(released)
}

fn list_parts(arena: &Arena, owner: Owner, parts: &mut Vec<Part>) {
    let heap = arena.heap();
    parts.extend(heap.free_extents(1).map(|extent| Part { range: heap.range(extent), state: State::Free }));
    parts.extend(arena.claimed().map(|range| Part { range, state: State::Withheld }));
    for extent in heap.maybe_taken() {
        let range = heap.range(extent);
        if let Some(requested) = block::carved_at(range.start, Origin { owner, arena: arena.id(), extent }) {
            parts.push(Part { range, state: State::InUse(requested) });
        }
    }
}

fn add_up(shared: &Shared, state: &PoolState, pending: Totals) -> Stats {
    let (held_back, heap, carved) = (&state.held_back, state.arenas.main().heap(), state.arenas.carved());
    let free_blocks = match shared.config.slots {
        None => heap.free_extent_count(),
        Some(slots) => heap.free_slots().min(slots.max - carved.slots) + held_back.blocks().len(),
    };
    let held_bytes = shared.held.level();
    let mut stats = Stats {
        held_bytes,
        in_use_bytes: carved.bytes - held_back.bytes() - pending.pending_bytes - pending.quarantined_bytes,
        cached_bytes: held_bytes - carved.bytes + held_back.bytes(),
        pending_bytes: pending.pending_bytes,
        quarantined_bytes: pending.quarantined_bytes,
        graph_bytes: pending.graph_bytes,
        limit_bytes: shared.config.max_bytes.unwrap_or(0),
        pageable_bytes: state.arenas.sum(Arena::pageable_bytes),
        largest_free_bytes: heap.largest_free(),
        in_use_blocks: carved.blocks - held_back.blocks().len() - pending.count,
        free_blocks,
        ..state.counts
    };
    stats.set_peaks(&shared.held, &shared.in_use);
    stats
}
