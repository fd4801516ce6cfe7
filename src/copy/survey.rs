//! Checks a call's copies before anything is queued, and cuts them into legs that each go one way.

use super::copier::Call;
use crate::base::error::{Result, ensure, error};
use crate::base::units::MIB;
use crate::device;
use crate::driver::copy::{Direction, Move};
use crate::driver::pointer::Known;
use crate::driver::stream::Stream;
use crate::fence::Fence;
use crate::os::inspect;
use crate::pool::block;
use crate::process::query::{self, Territory};
use crate::process::streams::Owner;
use std::num::NonZeroUsize;
use std::ops::Range;

/// Inside pageable memory, the driver is asked this often whether the program has pinned a part itself.
const PROBE: usize = MIB;

/// A copy whose host range is all in one pinned region, or in one allocation of managed memory.
pub struct Leg {
    pub copy: Move,
    /// Where a kernel finds the host range, if it can reach both ends.
    pub for_kernels: Option<NonZeroUsize>,
}

struct Place {
    known: Known,
    /// Whether it is memory of a pool, in which a copy has to keep to blocks that are out.
    pooled: bool,
}

/// The GPU's end of a copy that is in order.
#[derive(Clone, Copy)]
pub struct DeviceEnd {
    direction: Direction,
    allocation: usize,
    /// Whether a kernel can reach it all.
    reachable: bool,
}

pub struct Survey<'a> {
    call: &'a Call<'a>,
    /// What the driver has told during this call, by address.
    places: Vec<Place>,
    /// Where the last copy had its GPU's end, and what holds for any other there. Most copies of a batch follow it.
    track: Option<(Range<usize>, DeviceEnd)>,
    /// The block that was looked up last.
    block: Range<usize>,
    owners: Vec<Owner>,
    buffers: Vec<usize>,
    /// Those of the last leg, at the GPU's end and at the host's.
    allocations: (usize, usize),
    pub pinned: Vec<Leg>,
    pub pageable: Vec<Move>,
}

impl<'a> Survey<'a> {
    pub fn new(call: &'a Call, copies: usize) -> Self {
        let copies = copies.min(1 << 16);
        let (places, block, buffers, allocations, pageable) = Default::default();
        // This only saves time, so a failure is left to the caller's check of the lists.
        let (mut owners, mut pinned) = (Vec::new(), Vec::new());
        let _ = owners.try_reserve_exact(copies).and_then(|()| pinned.try_reserve_exact(copies));
        Self { call, places, track: None, block, owners, buffers, allocations, pinned, pageable }
    }

    /// Adds a copy of at least one byte. Without a direction, its ends tell.
    #[inline(always)]
    pub fn add(&mut self, to: usize, from: usize, len: usize, direction: Option<Direction>) -> Result<()> {
        check_range(to, len)?;
        check_range(from, len)?;
        let follows = |(range, end): &&(Range<usize>, DeviceEnd)| {
            let start = Move::new(to, from, len, end.direction).device;
            direction.is_none() && range.start <= start && start + len <= range.end
        };
        let end = match self.track.as_ref().filter(follows) {
            Some(&(_, end)) => end,
            None => self.leave_track(to, from, len, direction)?,
        };
        let mut rest @ Move { host, .. } = Move::new(to, from, len, end.direction);
        while rest.len > 0 {
            // A copy that has left a block goes on in another of the same pool, or it has overrun.
            if rest.host != host && rest.host == self.block.end {
                ensure!(
                    block::are_out_of_one_pool(self.block.start, rest.host),
                    InvalidArgument,
                    "{len} bytes from {host:#x} run past the block, which ends after {}",
                    rest.host - host
                );
            }
            let done = self.add_leg(rest, end)?;
            rest = rest.part(done, rest.len - done);
        }
        Ok(())
    }

    /// Finds and checks the GPU's end of a copy.
    #[inline(never)]
    fn leave_track(&mut self, to: usize, from: usize, len: usize, direction: Option<Direction>) -> Result<DeviceEnd> {
        let direction = match direction {
            Some(direction) => direction,
            None => self.direction_of(to, from)?,
        };
        self.device_end(Move::new(to, from, len, direction).device, len, direction)
    }

    /// Managed memory is the GPU's end of a copy, unless the other end has to be.
    fn direction_of(&mut self, to: usize, from: usize) -> Result<Direction> {
        let is_managed = self.place(to)?.is_some_and(|place| place.known.device.is_some() && place.known.managed);
        let is_upload = if is_managed { !self.is_only_the_gpus(from)? } else { self.is_only_the_gpus(to)? };
        Ok(if is_upload { Direction::Up } else { Direction::Down })
    }

    /// Whether `address` is GPU memory that cannot be the host's end of a copy.
    fn is_only_the_gpus(&mut self, address: usize) -> Result<bool> {
        match self.place(address)? {
            Some(place) => Ok(!place.known.suits_the_host()),
            None => self.is_the_graphs(address),
        }
    }

    /// Starts the two cache misses of finding a block, for copies that come soon and later. They are taken to go the
    /// way that the last one went, and only matter if the copies keep changing blocks.
    #[inline(always)]
    pub fn foresee(&self, soon: [usize; 3], later: [usize; 3]) {
        if let Some(last) = self.pinned.last().filter(|_| self.owners.len() > 1) {
            let host = usize::from(last.copy.direction == Direction::Up);
            block::foresee(soon[host], later[host]);
        }
    }

    /// Checks a range of GPU memory.
    #[inline]
    pub fn device_end(&mut self, start: usize, len: usize, direction: Direction) -> Result<DeviceEnd> {
        if self.is_the_graphs(start)? {
            return Ok(DeviceEnd { direction, allocation: start, reachable: false });
        }
        let (mut reached, mut allocation, mut reachable) = (start, None, true);
        while reached < start + len {
            let known = self.place(reached)?.map(|place| &place.known);
            let Some(known) = known.filter(|it| it.device.is_some() && allocation.is_none_or(|at| at == it.allocation))
            else {
                return Err(match reached - start {
                    0 => error!(InvalidArgument, "{start:#x} is not GPU memory, and one end of a copy has to be"),
                    left => error!(
                        InvalidArgument,
                        "{len} bytes from {start:#x} run past its GPU memory, which ends after {left}"
                    ),
                });
            };
            ensure!(!known.read_only || direction == Direction::Down, InvalidArgument, "{reached:#x} is read-only");
            let (range, managed) = (known.range.clone(), known.managed);
            let here = DeviceEnd {
                direction,
                allocation: known.allocation,
                reachable: known.for_kernels == Some(range.start),
            };
            (reached, allocation, reachable) = (range.end, Some(here.allocation), reachable && here.reachable);
            // In a capture, the other end may be GPU memory that is not there yet. Managed memory may be the
            // host's end of the next copy.
            self.track = (!self.call.capturing && !managed).then_some((range, here));
        }
        Ok(DeviceEnd { direction, allocation: allocation.unwrap_or(0), reachable })
    }

    /// Whether `address` may be GPU memory that the graph being captured allocates, which is not there until it runs.
    #[inline]
    fn is_the_graphs(&mut self, address: usize) -> Result<bool> {
        Ok(self.call.capturing && self.place(address)?.is_none() && !inspect::is_readable(&(address..address + 1)))
    }

    /// Adds as much of `rest` as can go one way, and gives its length.
    #[inline(always)]
    fn add_leg(&mut self, rest: Move, DeviceEnd { allocation, reachable, .. }: DeviceEnd) -> Result<usize> {
        let start = rest.host;
        let Some(Place { known, pooled }) = self.place(start)? else {
            return self.add_pageable(rest, allocation);
        };
        ensure!(
            known.suits_the_host(),
            InvalidArgument,
            "{start:#x} is GPU memory, and one end of a copy has to be the host's"
        );
        ensure!(
            !known.read_only || rest.direction == Direction::Up,
            InvalidArgument,
            "{start:#x} is registered as read-only, so the GPU cannot write to it"
        );
        let for_kernels = known
            .for_kernels
            .filter(|_| reachable)
            .and_then(|base| NonZeroUsize::new(base + (start - known.range.start)));
        let (allocations, mut end) = ((allocation, known.allocation), known.range.end);
        if *pooled {
            end = end.min(self.enter_block(start)?);
        }
        let leg = Leg { copy: rest.part(0, rest.len.min(end - start)), for_kernels };
        let len = leg.copy.len;
        match self.pinned.last_mut() {
            Some(last) if last.runs_into(&leg) && self.allocations == allocations => last.copy.len += len,
            _ => self.pinned.push(leg),
        }
        self.allocations = allocations;
        Ok(len)
    }

    /// Notes the block of a pool that `address` has to lie in, and gives its end.
    #[inline(always)]
    fn enter_block(&mut self, address: usize) -> Result<usize> {
        if !self.block.contains(&address) {
            let found = block::around(address).ok_or_else(|| query::unknown(address))?;
            self.block = found.with_padding();
            self.owners.push(Owner::Block(found));
        }
        Ok(self.block.end)
    }

    /// [`Self::add_leg`] for a range that starts in pageable memory. Our own ranges are known to the byte.
    #[inline(never)]
    fn add_pageable(&mut self, rest: Move, allocation: usize) -> Result<usize> {
        let (start, (territory, territory_end)) = (rest.host, query::territory(rest.host));
        let mut end = territory_end.min(start + rest.len);
        if matches!(territory, Territory::Pool) {
            end = end.min(self.enter_block(start)?);
        } else if self.call.copier.driver.host_range(start)?.is_some() {
            return Err(query::unknown(start));
        }
        for probe in (start + PROBE..end).step_by(PROBE).chain([end - 1]) {
            if let Some(known) = self.call.queue.locate(probe)? {
                end = known.range.start.max(start + 1);
                break;
            }
        }
        ensure!(
            inspect::is_mapped(&(start..end)),
            InvalidArgument,
            "part of the host range from {start:#x} is not mapped; check the pointer and the size"
        );
        let (copy, allocations) = (rest.part(0, end - start), (allocation, 0));
        match self.pageable.last_mut() {
            Some(last) if last.runs_into(&copy) && self.allocations == allocations => last.len += copy.len,
            _ => self.pageable.push(copy),
        }
        self.allocations = allocations;
        Ok(copy.len)
    }

    #[inline(always)]
    fn place(&mut self, address: usize) -> Result<Option<&Place>> {
        let index = self.places.partition_point(|place| place.known.range.end <= address);
        let known = self.places.get(index).is_some_and(|place| place.known.range.start <= address);
        Ok((known || self.learn(address, index)?).then(|| &self.places[index]))
    }

    /// Asks the driver, and notes what of ours lies there.
    #[cold]
    fn learn(&mut self, address: usize, index: usize) -> Result<bool> {
        let Some(mut known) = self.call.queue.locate(address)? else { return Ok(false) };
        // With confidential computing our own blocks are managed memory. They are host memory all the same.
        if known.managed && matches!(query::territory(address).0, Territory::Pool) {
            known.device = None;
        }
        let mut pooled = false;
        match known.device {
            Some(_) => {
                if let Some(buffer) = device::around(address)? {
                    known.range.end = buffer.range.end;
                    self.buffers.push(buffer.range.start);
                }
            }
            None => match query::territory(address).0 {
                Territory::Pool => pooled = true,
                Territory::Registration(start) => self.owners.push(Owner::Registration(start)),
                Territory::Foreign => {}
            },
        }
        self.places.insert(index, Place { known, pooled });
        Ok(true)
    }

    /// Records the work that was queued as a use of everything of ours that it touches.
    pub fn record_uses(self) -> Result<()> {
        record_uses(self.call.queue.stream, &self.owners, &self.buffers)
    }
}

/// Records what is queued on `stream` as a use of host memory of ours, and of device buffers.
pub fn record_uses(stream: Stream, owners: &[Owner], buffers: &[usize]) -> Result<()> {
    let ours = !owners.is_empty() || !buffers.is_empty();
    let Some(fence) = ours.then(|| Fence::record(stream)).flatten() else { return Ok(()) };
    owners.iter().for_each(|owner| _ = owner.add_use(&fence));
    buffers.iter().for_each(|&buffer| _ = device::add_use(buffer, &fence));
    let work = "its use cannot be recorded, so its blocks are marked for quarantine";
    fence.refusal().map_or(Ok(()), |error| Err(error.during(work)))
}

impl Leg {
    fn runs_into(&self, next: &Self) -> bool {
        self.copy.runs_into(&next.copy)
            && self.for_kernels.map(|base| base.saturating_add(self.copy.len)) == next.for_kernels
    }
}

#[inline(always)]
pub fn check_range(start: usize, len: usize) -> Result<()> {
    ensure!(start != 0, InvalidArgument, "a pointer is NULL");
    ensure!(
        start.checked_add(len).is_some_and(|end| end < isize::MAX as usize),
        InvalidArgument,
        "{len} bytes from {start:#x} run past the end of memory"
    );
    Ok(())
}
