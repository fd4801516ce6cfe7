//! What kind of pool it is, and what that means for a request.

#![forbid(unsafe_code)]

use super::request::{Fit, MAX_SIZE, Request};
use crate::base::error::{Error, Kind, Result, ensure};
use crate::base::units::{Bytes, MIB, round_down};
use crate::heap::class;
use crate::os;
use crate::region::MemorySpec;
use crate::region::chunks::CHUNK;

/// The most that one thread's cache holds, unless two slots are more.
const THREAD_CACHE_BYTES: usize = 16 * MIB;
/// Above this length a class spans more than a cached block may exceed a request by.
const LONGEST_FILLED: usize = 2 * MIB;

/// How much idle memory a pool keeps without being trimmed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Keep {
    #[default]
    Everything,
    Bytes(usize),
    /// This much, or as much as is in use.
    InUseOr(usize),
}

/// The slots of a fixed-slot pool.
#[derive(Clone, Copy, Debug)]
pub struct Slots {
    pub size: usize,
    pub initial: usize,
    pub max: usize,
    /// The bytes that the checking mode adds to each.
    pub guard: usize,
    /// Whether larger requests are served too.
    pub oversize: bool,
}

/// The slot settings as a caller gives them, before they are checked.
#[derive(Clone, Copy, Debug, Default)]
pub struct SlotOptions {
    pub block_size: Option<usize>,
    pub initial_blocks: Option<usize>,
    pub max_blocks: Option<usize>,
    pub no_oversize: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Config {
    pub name: Option<String>,
    pub spec: MemorySpec,
    pub initial_bytes: usize,
    pub max_bytes: Option<usize>,
    pub keep: Keep,
    /// The idle memory that a thread of the pool's own provides. With 0 there is no thread.
    pub spare_bytes: usize,
    /// `None` is a pool of mixed sizes.
    pub slots: Option<Slots>,
    /// The checking mode.
    pub check: bool,
}

impl Slots {
    #[inline]
    pub fn len(&self) -> usize {
        class::block_len(self.size + self.guard)
    }
}

impl SlotOptions {
    /// `None` is a pool of mixed sizes.
    pub fn slots(self) -> Result<Option<Slots>> {
        let Self { block_size, initial_blocks, max_blocks, no_oversize } = self;
        if block_size.is_none() && initial_blocks.is_none() && max_blocks.is_none() && !no_oversize {
            return Ok(None);
        }
        let (size, initial, max) =
            (block_size.unwrap_or(0), initial_blocks.unwrap_or(0), max_blocks.unwrap_or(usize::MAX));
        ensure!(
            size != 0,
            InvalidArgument,
            "block_size is 0, but initial_blocks, max_blocks and PINNED_NO_OVERSIZE need slots of some size; set it"
        );
        ensure!(max != 0, InvalidArgument, "max_blocks is 0; leave it out for no limit");
        Ok(Some(Slots { size, initial, max, guard: 0, oversize: !no_oversize }))
    }
}

impl Config {
    pub fn check(&self) -> Result<()> {
        self.spec.check()?;
        ensure!(
            !self.spec.transport || self.keep == Keep::Everything,
            InvalidArgument,
            "a pool with PINNED_TRANSPORT shrinks only on a trim; leave keep_bytes at 0"
        );
        let (limit, page) = (self.limit(), os::page_size());
        ensure!(
            limit > 0,
            InvalidArgument,
            "max_bytes is less than one page; memory is pinned in units of {page} bytes"
        );
        let mut wanted = vec![("initial_bytes", self.initial_bytes)];
        if let Some(slots) = self.slots {
            let Slots { size, initial, max, .. } = slots;
            ensure!(initial <= max, InvalidArgument, "initial_blocks is {initial}, above max_blocks of {max}");
            let len = if size <= MAX_SIZE { slots.len() } else { size };
            wanted.extend([("block_size", len), ("initial_blocks times block_size", len.saturating_mul(initial))]);
        }
        for (what, bytes) in wanted {
            ensure!(
                bytes <= MAX_SIZE,
                InvalidArgument,
                "{what} is more than any machine has; check how it was computed"
            );
            // `initial_bytes` may equal a `max_bytes` that is not whole pages.
            let room = if what == "initial_bytes" { self.max_bytes.unwrap_or(limit) } else { limit };
            ensure!(bytes <= room, InvalidArgument, "{what} needs {bytes} bytes, and max_bytes leaves room for {room}");
        }
        ensure!(
            self.spare_bytes <= MAX_SIZE
                && self.spare_bytes.min(limit).min(self.all_slots_bytes()) <= os::headroom::installed(),
            InvalidArgument,
            "spare_bytes is {}, which is more than this machine has; check how it was computed",
            Bytes(self.spare_bytes)
        );
        Ok(())
    }

    /// Refuses a `max_bytes` that is too small once memory comes in huge pages.
    pub fn check_page_size(&self, page: usize) -> Result<()> {
        let least = self.initial().max(self.growth_unit()).next_multiple_of(page);
        ensure!(
            page == os::page_size() || least <= self.limit(),
            InvalidArgument,
            "in huge pages of {} the pool needs {least} bytes at least; raise max_bytes",
            Bytes(page)
        );
        Ok(())
    }

    pub fn with_checks(self, check: bool) -> Self {
        let config = Self { check, ..self };
        Self { slots: config.slots.map(|slots| Slots { guard: config.guard(), ..slots }), ..config }
    }

    /// The bytes added to each block to catch overruns. What fits in `max_bytes` must still fit when it is checked.
    fn guard(&self) -> usize {
        if self.check && self.max_bytes.is_none() { self.round_size(class::UNIT) } else { 0 }
    }

    /// Whether an acquire that would otherwise fail may wait for running kernels, to give back idle regions. A spare
    /// could otherwise fill the limit with regions that are too short for a request.
    pub fn acquire_may_unpin(&self) -> bool {
        (self.spec.device_map || self.spare_bytes > 0) && !self.spec.transport
    }

    /// Whether calls other than a trim may unpin its idle regions. A region counts toward `max_bytes` until it is
    /// unpinned, so an acquire that may not wait for that would fail meanwhile.
    pub fn unpins_without_trim(&self) -> bool {
        self.acquire_may_unpin() || (self.max_bytes.is_none() && !self.spec.transport)
    }

    /// Whether a request of `size` bytes failed with `error` because of a limit.
    pub fn is_limit_error(&self, error: &Error, size: usize) -> bool {
        match error.kind() {
            Kind::Exhausted | Kind::OutOfMemory => true,
            Kind::TooLarge => self.slots.is_none_or(|slots| slots.oversize || size <= slots.size),
            _ => false,
        }
    }

    /// The most that the pool may hold: `max_bytes` in whole pages.
    pub fn limit(&self) -> usize {
        round_down(self.max_bytes.unwrap_or(usize::MAX).min(2 * MAX_SIZE), os::page_size())
    }

    /// The most that all of its slots take.
    pub fn all_slots_bytes(&self) -> usize {
        self.slots.map_or(usize::MAX, |slots| slots.max.saturating_mul(slots.len()))
    }

    /// What it grows by at least: a slot, or a byte.
    pub fn growth_unit(&self) -> usize {
        self.slots.map_or(1, |slots| slots.len())
    }

    /// The least that the spare thread adds at a time, where the limits allow it.
    pub fn least_spare_step(&self) -> usize {
        (self.spare_bytes / 4).clamp(os::HUGE_PAGE, CHUNK).max(self.growth_unit())
    }

    pub fn initial(&self) -> usize {
        self.slots.map_or(0, |slots| slots.initial * slots.len()).max(self.initial_bytes)
    }

    /// The longest block that is cached.
    pub fn largest_cached(&self) -> usize {
        self.slots.map_or(class::LARGEST, |slots| slots.len())
    }

    /// The most that one thread's cache may hold.
    pub fn thread_cache_bytes(&self) -> usize {
        let most = THREAD_CACHE_BYTES.max(2 * self.largest_cached());
        match self.keep {
            _ if self.check => 0,
            Keep::Everything => most,
            Keep::Bytes(bytes) | Keep::InUseOr(bytes) => most.min(bytes / 4),
        }
    }

    /// Whether a thread may cache one such block beyond [`Self::thread_cache_bytes`]. That could exceed any
    /// `keep_bytes`.
    pub fn is_long(&self, fit: &Fit) -> bool {
        fit.len > self.largest_cached()
            && fit.alignment == class::alignment(fit.len)
            && !fit.oversize
            && self.keep == Keep::Everything
    }

    /// What a cached block must hold to serve `size`, if one can.
    #[inline(always)]
    pub fn cached_size(&self, size: usize) -> Option<usize> {
        let (largest, needed) = match self.slots {
            Some(slots) => (slots.size, slots.size),
            None => (class::LARGEST, self.round_size(size)),
        };
        (size.wrapping_sub(1) < largest).then_some(needed)
    }

    /// What a caller that asks for `size` bytes may use. That is all of a slot.
    pub fn usable_size(&self, size: usize) -> usize {
        self.slots.map_or(size, |slots| slots.size.max(size))
    }

    /// The wait queue of a request for `size` bytes. Without `max_bytes`, slots and oversize blocks take nothing from
    /// each other, so oversize requests have a second queue.
    pub fn wait_queue(&self, size: usize) -> usize {
        usize::from(self.slots.is_some_and(|slots| size > slots.size) && self.max_bytes.is_none())
    }

    /// Rounds up a size in a pool of mixed sizes. A texture has to start at a multiple of 512 bytes, as all of
    /// `cudaHostAlloc`'s blocks do, so `PINNED_DEVICE_MAP` blocks are cut in that unit.
    #[inline(always)]
    pub fn round_size(&self, size: usize) -> usize {
        let mask = if self.spec.device_map { 2 * class::UNIT - 1 } else { 0 };
        size.wrapping_add(mask) & !mask
    }

    /// Whether a block of `len` bytes is cut to its class's longest length, so that once cached it serves the whole
    /// class. A pool with `spare_bytes` prefers that to the memory, unless its blocks have to fit in `max_bytes`.
    #[inline]
    fn fills_its_class(&self, len: usize) -> bool {
        self.spare_bytes > 0 && self.slots.is_none() && self.max_bytes.is_none() && !self.check && len <= LONGEST_FILLED
    }

    /// The block for a checked request of at least one byte.
    pub fn fit(&self, request: &Request) -> Result<Fit> {
        let cached = self.cached_size(request.size);
        let mut len = class::block_len(cached.unwrap_or(request.size) + self.guard());
        if self.fills_its_class(len) {
            len = class::longest_len(len);
        }
        let natural = class::alignment(len);
        let oversize = self.slots.is_some() && cached.is_none();
        if oversize && let Some(slots) = self.slots {
            let size = slots.size;
            ensure!(
                slots.oversize,
                TooLarge,
                "its slots hold {size} bytes; raise block_size or drop PINNED_NO_OVERSIZE"
            );
        }
        let limit = self.limit();
        ensure!(len <= limit, TooLarge, "the block takes {len} bytes, and max_bytes leaves room for {limit}; raise it");
        let cacheable = cached.is_some() && !self.check && request.alignment <= natural;
        Ok(Fit { len, alignment: request.alignment.max(natural), oversize, cacheable })
    }
}
