//! Plans a pool's next growth: the backing, and how much of it.

use super::mixed::Mixed;
use super::snapshot::{Ahead, Demand, Policy, Snapshot};
use crate::base::units::{GIB, MIB, round_down};
use crate::heap::{self, Need};
use crate::pool::config::Config;
use crate::region::chunks::{CHUNK, blocks_in_whole_pages};
use crate::region::{Backing, Shape};

/// Free blocks merge only within one reservation of addresses, so a pool reserves this many times what it needs.
const SPACE_FACTOR: usize = 32;
/// Above this many addresses, it reserves only twice what it needs.
const LARGE_SPACE: usize = 64 * GIB;
/// Under `ulimit -v`, the same holds above this fraction of the limit.
const ADDRESS_LIMIT_DIVISOR: usize = 64;
/// The steps of a reserve in regions. The largest takes about 45 ms to pin.
const FIRST_RESERVE_STEP: usize = 128 * MIB;
const LARGEST_RESERVE_STEP: usize = GIB;
/// The steps of a reserve in place. They are made of pieces anyway, so more steps cost little.
const IN_PLACE_STEP: usize = 128 * MIB;

#[derive(Clone, Copy)]
pub enum Growth {
    /// Reserves at least this many addresses, to grow into next.
    Addresses(usize),
    /// Puts memory behind reserved addresses.
    InPlace(heap::Plan),
    Region(RegionPlan),
}

#[derive(Clone, Copy)]
pub struct RegionPlan {
    pub backing: Backing,
    pub shape: Shape,
    /// The region without its slack, for when memory is short.
    pub shorter: Option<Shape>,
    /// Whether `shorter` is only for after `shape` has failed.
    pub all_or_nothing: bool,
}

/// When registered memory stands in for memory that grows in place.
#[derive(Clone, Copy, PartialEq, Eq)]
enum StandIn {
    Always,
    /// Only where a whole granule would exceed the limit.
    ForTheRemainder,
    /// The request waits for mapped memory instead, since a registered region cannot merge and is slow to give back.
    Never,
}

/// The next step toward the demand, if there is room for one.
pub fn plan(pool: &Snapshot) -> Option<Growth> {
    let Snapshot { memory, demand, room, .. } = *pool;
    if !memory.grows_in_place {
        return plan_region(pool, memory.backing);
    }
    let stand_in = stand_in(pool);
    if stand_in == StandIn::Always {
        return plan_region(pool, Backing::Registered);
    }
    let step = policy(pool).step(pool, true)?.min(room);
    let (need, follows) = match demand {
        Demand::Block(fit) => (Need { len: fit.len, alignment: fit.alignment, at_least: step }, None),
        Demand::Ahead(ahead) => (Need { len: 0, alignment: demand.alignment(), at_least: ahead.bytes }, ahead.follows),
    };
    match pool.heap.plan(need, memory.granule, follows) {
        Some(plan) if plan.len <= room => Some(Growth::InPlace(plan)),
        _ if demand.len().next_multiple_of(memory.granule) <= room => {
            Some(Growth::Addresses(demand.len().max(memory.first_step)))
        }
        _ if stand_in == StandIn::ForTheRemainder => plan_region(pool, Backing::Registered),
        _ => None,
    }
}

/// A separate region of `backing` for the demand, if there is room for one.
pub fn plan_region(pool: &Snapshot, mut backing: Backing) -> Option<Growth> {
    let (policy, memory) = (policy(pool), pool.memory);
    if backing == Backing::Registered && memory.free_to_choose && !can_register(pool) {
        backing = Backing::HostAlloc;
    }
    let room = round_down(pool.room, memory.page);
    let needed = Shape::len_for_block(backing, pool.demand.len(), pool.demand.alignment());
    let len = needed.max(policy.step(pool, false)?.min(room)).next_multiple_of(memory.page);
    if len > room {
        return None;
    }
    let shortest = needed.max(round_down(memory.first_step, pool.demand.len())).next_multiple_of(memory.page);
    Some(Growth::Region(RegionPlan {
        backing,
        shape: shape(pool, len),
        shorter: (shortest < len).then(|| shape(pool, shortest)),
        all_or_nothing: policy.is_all_or_nothing(pool),
    }))
}

/// The first step of `whole`, which is the plan of a reserve that has added `done` bytes so far. Steps start short, so
/// that the first blocks are soon there, and grow, since each has a fixed cost.
pub fn reserve_step(pool: &Snapshot, whole: Growth, done: usize) -> Growth {
    let (config, Demand::Ahead(ahead)) = (pool.config, pool.demand) else { return whole };
    match (whole, config.slots) {
        (Growth::InPlace(mut plan), _) => {
            plan.len = plan.len.min(IN_PLACE_STEP.next_multiple_of(pool.memory.granule));
            Growth::InPlace(plan)
        }
        // Regions never merge, so only slots can be divided among several. Each region that is shared costs a
        // descriptor, or an exchange with every peer.
        (Growth::Region(plan), Some(slots)) if !config.spec.shareable && !config.spec.transport => {
            let whole_pages = slots.len().saturating_mul(blocks_in_whole_pages(slots.len(), pool.memory.page));
            let bytes = round_down((3 * done).clamp(FIRST_RESERVE_STEP, LARGEST_RESERVE_STEP), whole_pages);
            let demand = Demand::Ahead(Ahead { bytes: bytes.max(whole_pages).min(ahead.bytes), ..ahead });
            plan_region(&Snapshot { demand, ..*pool }, plan.backing).unwrap_or(whole)
        }
        _ => whole,
    }
}

/// How much the spare thread adds next, where the demand is what the pool lacks. It adds about `allowed` bytes at most.
pub fn spare_step(pool: &Snapshot, allowed: usize) -> usize {
    let Snapshot { config, memory, .. } = *pool;
    let wanted = pool.demand.len().min(CHUNK).max(config.least_spare_step()).max(memory.least_step).min(allowed);
    let mut step = wanted.next_multiple_of(pool.heap.slot_len().max(1));
    let mut most = spare_room(config, pool.held, pool.room, memory.page);
    if config.slots.is_none() && most >= memory.granule {
        (step, most) = (step.next_multiple_of(memory.granule), round_down(most, memory.granule));
    }
    step.min(most)
}

/// The most that the spare thread may add to a main arena of `held` bytes, where `max_bytes` leaves `room`.
#[inline]
pub fn spare_room(config: &Config, held: usize, room: usize, page: usize) -> usize {
    round_down(round_down(room, page).min(config.all_slots_bytes().saturating_sub(held)), config.growth_unit())
}

/// The most that the demand takes from the limit.
pub fn cost(pool: &Snapshot) -> usize {
    let Snapshot { memory, demand, .. } = *pool;
    let whole_granules = memory.backing == Backing::Mapped && stand_in(pool) == StandIn::Never;
    let unit = if whole_granules { memory.granule } else { memory.page };
    Shape::len_for_block(memory.backing, demand.len(), demand.alignment()).next_multiple_of(unit)
}

/// How many addresses to reserve for a pool that will then hold `total` bytes, and `limit` at most.
pub fn address_space(total: usize, limit: usize, address_limit: usize) -> usize {
    let most = LARGE_SPACE.min(address_limit / ADDRESS_LIMIT_DIVISOR);
    (SPACE_FACTOR * total).min(most).max(2 * total).min(4 * limit)
}

fn policy<'a>(pool: &Snapshot<'a>) -> &'a dyn Policy {
    match &pool.config.slots {
        Some(slots) => slots,
        None => &Mixed,
    }
}

fn stand_in(pool: &Snapshot) -> StandIn {
    let granule = pool.memory.granule;
    let mappable = (granule..=round_down(pool.config.limit(), granule)).contains(&pool.demand.len());
    if !pool.memory.may_register() || !can_register(pool) {
        StandIn::Never
    } else if policy(pool).prefers_registered(pool) {
        StandIn::Always
    } else if matches!(pool.demand, Demand::Ahead(_)) || !mappable {
        StandIn::ForTheRemainder
    } else {
        StandIn::Never
    }
}

fn can_register(pool: &Snapshot) -> bool {
    longest_copy(pool, pool.demand.len()) <= pool.memory.largest_registration
}

/// What one copy has to span in a region of `len` bytes.
fn longest_copy(pool: &Snapshot, len: usize) -> usize {
    match (policy(pool).uniform_block(pool), pool.demand) {
        (Some(block), _) => block,
        (None, Demand::Ahead(_)) => len.min(pool.memory.largest_registration),
        (None, Demand::Block(_)) => len,
    }
}

fn shape(pool: &Snapshot, len: usize) -> Shape {
    // Forked children can read mapped memory, so they must be able to read what the library chooses in its place.
    // That is slower to pin, so bulk memory stays private.
    let stands_in = pool.memory.free_to_choose && !policy(pool).is_bulk(pool);
    Shape {
        len,
        registered_len: None,
        alignment: pool.demand.alignment(),
        block_size: longest_copy(pool, len),
        serves: policy(pool).serves(pool, len),
        inherit: pool.config.spec.inherit || stands_in,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::units::{KIB, MIB};
    use crate::heap::Heap;
    use crate::pool::config::{Config, Keep, SlotOptions};
    use crate::pool::policy::snapshot::Memory;
    use crate::pool::request::Request;
    use crate::region::MemorySpec;

    const MAPPED: Memory = Memory {
        backing: Backing::Mapped,
        grows_in_place: true,
        granule: 2 * MIB,
        page: 4 * KIB,
        free_to_choose: true,
        mapped_by_variable: false,
        largest_registration: 2 * GIB,
        first_step: 2 * MIB,
        least_step: 2 * MIB,
    };
    const REGISTERED: Memory = Memory { backing: Backing::Registered, grows_in_place: false, ..MAPPED };

    /// Plans for a request of `size` bytes to an empty pool that has reserved a GiB of addresses.
    fn first_growth(config: &Config, memory: Memory, size: usize, slots_carved: usize) -> Option<Growth> {
        let mut heap = Heap::default();
        let span = heap.add_span(0..GIB);
        heap.vacate(span);
        let demand = Demand::Block(config.fit(&Request { size, ..Request::default() }).unwrap());
        let (room, held, held_for_demand, previous_block) = (config.limit(), 0, 0, 0);
        plan(&Snapshot {
            config,
            memory,
            demand,
            heap: &heap,
            room,
            held,
            held_for_demand,
            slots_carved,
            previous_block,
        })
    }

    fn region(growth: Option<Growth>) -> Option<(Backing, usize)> {
        match growth? {
            Growth::Region(plan) => Some((plan.backing, plan.shape.len)),
            _ => None,
        }
    }

    fn slots(max_blocks: usize) -> Config {
        let options = SlotOptions { block_size: Some(64 * KIB), max_blocks: Some(max_blocks), ..Default::default() };
        Config { slots: options.slots().unwrap(), ..Config::default() }
    }

    #[test]
    fn mapped_memory_grows_in_place_and_reserves_addresses_when_they_run_out() {
        let grow = |size| first_growth(&Config::default(), MAPPED, size, 0);
        assert!(matches!(grow(3 * MIB), Some(Growth::InPlace(plan)) if plan.len == 4 * MIB));
        assert!(matches!(grow(2 * GIB), Some(Growth::Addresses(len)) if len == 2 * GIB));
    }

    #[test]
    fn a_small_limit_that_is_not_whole_granules_is_one_registered_region() {
        for device_map in [false, true] {
            let spec = MemorySpec { device_map, ..MemorySpec::default() };
            let config = Config { spec, max_bytes: Some(3 * MIB), ..Config::default() };
            assert_eq!(region(first_growth(&config, MAPPED, 1, 0)), Some((Backing::Registered, 3 * MIB)));
        }
    }

    #[test]
    fn a_block_that_is_too_long_to_register_is_host_alloc_memory() {
        let growth = first_growth(&Config::default(), REGISTERED, 3 * GIB, 0);
        assert_eq!(region(growth), Some((Backing::HostAlloc, 3 * GIB)));
    }

    #[test]
    fn slots_are_registered_up_to_their_number_unless_they_have_to_go_back() {
        assert_eq!(region(first_growth(&slots(10), MAPPED, 1, 7)), Some((Backing::Registered, 3 * 64 * KIB)));
        assert!(first_growth(&slots(10), MAPPED, 1, 10).is_none());
        let shrinking = Config { keep: Keep::Bytes(MIB), ..slots(100) };
        assert!(matches!(first_growth(&shrinking, MAPPED, 1, 0), Some(Growth::InPlace(_))));
    }

    #[test]
    fn addresses_are_in_proportion_to_use() {
        assert_eq!(address_space(2 * MIB, 1 << 47, usize::MAX), 64 * MIB);
        assert_eq!(address_space(40 * GIB, 1 << 47, usize::MAX), 80 * GIB);
        assert_eq!(address_space(2 * MIB, 1 << 47, GIB), 16 * MIB);
    }
}
