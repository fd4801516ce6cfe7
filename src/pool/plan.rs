//! Deciding what memory a pool adds, and how much.

use super::central::{Locked, MAIN, OVERSIZE};
use super::config::{DEDICATED, Fit, Keep};
use super::policy::{self, Snapshot};
use crate::base::options;
use crate::base::units::{MIB, round_down};
use crate::heap::{Need, Plan, class};
use crate::region::chunks::largest_registration;
use crate::region::{Backing, Serves, Shape};

/// A pool up to this size is registered in one piece, if it has to be usable in full and mapped memory will not do.
const SMALL_POOL: usize = 32 * MIB;

/// Why the pool grows.
#[derive(Clone, Copy)]
pub enum Order {
    Block(Fit),
    /// By this many bytes, ahead of need.
    Reserve(usize),
}

/// How it grows next.
#[derive(Clone, Copy)]
pub enum Growth {
    Addresses,
    InPlace(Plan),
    Region(Backing, usize),
}

/// Where registered memory stands in for memory that grows in place.
#[derive(Clone, Copy, PartialEq, Eq)]
enum StandIn {
    /// It is faster to get in bulk, and comes in pages where granules would not add up to `max_bytes`.
    Always,
    /// Only where whole granules would pass the limit.
    ForTheRest,
    /// It can neither merge nor be traded, so a block that mapped memory could serve later is not given it.
    Never,
}

impl Order {
    pub fn len(self) -> usize {
        match self {
            Self::Block(fit) => fit.len,
            Self::Reserve(bytes) => bytes,
        }
    }

    pub fn alignment(self) -> usize {
        match self {
            Self::Block(fit) => fit.alignment,
            Self::Reserve(_) => class::UNIT,
        }
    }

    /// The driver aligns its own allocations to a page at best, so they need room to align the block in.
    fn padded_len(self, backing: Backing) -> usize {
        self.len() + if backing == Backing::HostAlloc { self.alignment().saturating_sub(class::IO_UNIT) } else { 0 }
    }

    pub fn place(self) -> usize {
        if matches!(self, Self::Block(Fit { oversize: true, .. })) { OVERSIZE } else { MAIN }
    }
}

impl Locked<'_> {
    pub fn room(&self) -> usize {
        self.pool.config.limit() - self.pool.held.level()
    }

    /// The next step toward `order` that adds no more than `room`, if there is one.
    pub fn plan(&self, order: Order, room: usize) -> Option<Growth> {
        let source = &self.source;
        if !source.grows_in_place() {
            return self.plan_region(order, source.backing, room);
        }
        let stand_in = self.stand_in(order);
        if stand_in == StandIn::Always {
            return self.plan_region(order, Backing::Registered, room);
        }
        let worthwhile = self.worthwhile(order, true)?.min(room);
        let at_least = if let Order::Reserve(bytes) = order { bytes } else { worthwhile };
        let len = if let Order::Block(fit) = order { fit.len } else { 0 };
        let need = Need { len, alignment: order.alignment(), at_least };
        match self.stocks[order.place()].heap().plan(need, source.granule) {
            Some(plan) if plan.len <= room => Some(Growth::InPlace(plan)),
            _ if order.len().next_multiple_of(source.granule) <= room => Some(Growth::Addresses),
            // What is left below the limit is no whole granule.
            _ if stand_in == StandIn::ForTheRest => self.plan_region(order, Backing::Registered, room),
            _ => None,
        }
    }

    /// A region for `order` that is no longer than `room`, if there is one.
    pub fn plan_region(&self, order: Order, backing: Backing, room: usize) -> Option<Growth> {
        let too_long = backing == Backing::Registered && self.source.is_free_to_choose() && !self.can_register(order);
        let backing = if too_long { Backing::HostAlloc } else { backing };
        let room = round_down(room, self.source.page);
        let wanted = self.worthwhile(order, false)?.max(self.in_whole_slots(order)).min(room);
        let len = order.padded_len(backing).max(wanted).next_multiple_of(self.source.page);
        (len <= room).then_some(Growth::Region(backing, len))
    }

    /// The shortest region of `backing` that is worth adding for `order`.
    pub fn shortest_region(&self, order: Order, backing: Backing) -> usize {
        let step = round_down(self.source.step(0), order.len());
        order.padded_len(backing).max(step).next_multiple_of(self.source.page)
    }

    /// What a region of `len` bytes for `order` is like.
    pub fn shape(&self, order: Order, len: usize) -> Shape {
        let config = &self.pool.config;
        let block_size = match (config.slots, config.tailored.and_then(|tailored| tailored.block_size), order) {
            (Some(slots), ..) if order.place() == MAIN => slots.len(),
            (_, Some(block_size), _) => block_size,
            (.., Order::Reserve(_)) => len.min(largest_registration().0),
            _ => len,
        };
        // Children can read mapped memory, so they can read what we choose in its place. That is slower to pin, so
        // the regions that are registered for speed stay private.
        let chosen_by_us = self.source.is_free_to_choose() && !config.dedicated && !self.is_initial_slots(order);
        Shape {
            len,
            alignment: order.alignment(),
            block_size,
            one_block: config.tailored.is_some(),
            serves: self.serves(order, len),
            inherit: config.spec.inherit || chosen_by_us,
        }
    }

    /// Which blocks a region of `len` bytes for `order` is kept for.
    fn serves(&self, order: Order, len: usize) -> Serves {
        let config = &self.pool.config;
        let Order::Block(fit) = order else { return Serves::AnyBlock };
        let is_own = len <= fit.longest_own_region(self.source.page);
        if config.dedicated && is_own {
            Serves::OneBlock
        } else if !config.spec.device_map || config.slots.is_some() || self.is_one_region(order) {
            Serves::AnyBlock
        } else if fit.len >= DEDICATED && is_own {
            Serves::OneBlock
        } else {
            policy::shortest_block(fit.len, len).map_or(Serves::AnyBlock, Serves::BlocksFrom)
        }
    }

    fn is_initial_slots(&self, order: Order) -> bool {
        self.pool.config.slots.is_some() && matches!(order, Order::Reserve(_)) && self.main().held() == 0
    }

    /// Whether what one copy has to span fits in one registration.
    fn can_register(&self, order: Order) -> bool {
        self.shape(order, order.len()).block_size <= largest_registration().0
    }

    /// The one rule for choosing between registered and mapped memory. The rest of this file decides sizes.
    fn stand_in(&self, order: Order) -> StandIn {
        let (config, granule) = (&self.pool.config, self.source.granule);
        let (limit, reserving) = (config.limit(), matches!(order, Order::Reserve(_)));
        let preferred = match config.slots {
            _ if config.dedicated => true,
            None => limit <= SMALL_POOL && !limit.is_multiple_of(granule),
            Some(_) if order.place() == OVERSIZE => false,
            Some(_) if self.is_initial_slots(order) => true,
            // Slots never need to merge, and without `keep_bytes` no release has to give them back.
            Some(_) if config.keep == Keep::Everything && !options::names_backing(Backing::Mapped) => true,
            Some(slots) => self.slots_leave_less_than(2 * granule) && !slots.len().is_multiple_of(granule),
        };
        let mappable = (granule..=round_down(limit, granule)).contains(&order.len());
        match self.source.may_register() && self.can_register(order) {
            true if preferred => StandIn::Always,
            true if reserving || !mappable => StandIn::ForTheRest,
            _ => StandIn::Never,
        }
    }

    /// Whether all the slots that the pool may have would leave less than `bytes` of its `max_bytes`.
    fn slots_leave_less_than(&self, bytes: usize) -> bool {
        let config = &self.pool.config;
        let all_slots = config.max_bytes.and(config.slots).map(|it| it.max.saturating_mul(it.len()));
        all_slots.is_some_and(|all| config.limit() < all.saturating_add(bytes))
    }

    /// For an oversize region that stays until a trim, a length of which slots can later use all, if they may have to.
    fn in_whole_slots(&self, order: Order) -> usize {
        let tight = order.place() == OVERSIZE && self.slots_leave_less_than(order.len());
        self.pool.config.slots.filter(|_| tight).map_or(0, |slots| order.len().next_multiple_of(slots.len()))
    }

    /// How much is worth adding for `order`, `in_place` or as a region, or `None` if all slots exist.
    fn worthwhile(&self, order: Order, in_place: bool) -> Option<usize> {
        let config = &self.pool.config;
        let fit = match order {
            _ if config.dedicated => return Some(0),
            _ if self.is_one_region(order) => return Some(config.limit()),
            Order::Block(fit) if !fit.oversize => fit,
            _ => return Some(0),
        };
        let main = self.main();
        let snapshot = Snapshot {
            held: main.held_for(fit.len),
            room: self.room(),
            least_step: self.source.step(main.held()),
            previous_block: self.previous_block,
            near_miss: if in_place { None } else { main.heap().near_miss(fit.len) },
        };
        let step = if in_place { snapshot.least_step } else { snapshot.step() };
        match config.slots {
            Some(slots) => {
                let unmade = slots.max - self.carved.slots;
                (unmade > 0).then(|| (step / fit.len).min(unmade) * fit.len)
            }
            None if in_place => Some(step),
            None => Some(snapshot.region_len(fit.len)),
        }
    }

    /// Whether this is a small pool of mixed sizes that gets all of its `max_bytes` at once.
    pub fn is_one_region(&self, order: Order) -> bool {
        let config = &self.pool.config;
        let for_other_code = config.acquire_may_unpin() && !self.source.grows_in_place();
        config.slots.is_none()
            && config.limit() <= SMALL_POOL
            && (for_other_code || self.stand_in(order) == StandIn::Always)
    }

    /// The bytes that `order` takes from the limit at most.
    pub fn cost(&self, order: Order) -> usize {
        let source = &self.source;
        let whole_granules = source.backing == Backing::Mapped && self.stand_in(order) == StandIn::Never;
        order.padded_len(source.backing).next_multiple_of(if whole_granules { source.granule } else { source.page })
    }

    pub fn could_never_hold(&self, fit: &Fit) -> bool {
        self.cost(Order::Block(*fit)) > self.pool.config.limit()
    }
}
