//! How a copy plan learns what is at an address. A lookup only reports facts: the rules are the plan's.

use super::span::{Span, SpanCache, SpanKind, SpanOwner};
use crate::base::error::{Result, ensure};
use crate::base::units::MIB;
use crate::device;
use crate::driver::{Driver, EnteredStream};
use crate::fence::{Fence, State};
use crate::os::inspect;
use crate::region::address_map::{self, Occupant};
use std::ops::Range;

/// The distance between the addresses of a pageable range that are checked for memory that the program has pinned.
const PROBE_STRIDE: usize = MIB;

pub trait Lookup {
    /// Returns the span around `address`, or `None` for pageable memory and for no memory at all.
    fn span(&mut self, address: usize) -> Result<Option<&Span>>;

    /// As [`Self::span`], for an address that the caller says is on the GPU.
    fn gpu_span(&mut self, address: usize) -> Result<Option<&Span>> {
        self.span(address)
    }

    /// Whether `address`, which is in no span, is reserved by the driver with no memory behind it.
    fn is_reserved(&self, address: usize) -> Result<bool>;

    /// Returns where the pageable memory at the start of `range` ends, or the range's own end.
    fn pageable_end(&self, range: Range<usize>) -> Result<usize>;

    fn is_mapped(&self, range: Range<usize>) -> bool {
        inspect::is_mapped(&range)
    }

    /// Whether the stream is known to have finished all that was queued before this call.
    fn is_stream_idle(&mut self) -> bool {
        false
    }

    /// Returns every span that has been looked up, once each.
    fn spans(&self) -> impl Iterator<Item = &Span>;
}

/// Asks the driver about both ends of every copy, and remembers the answers for the length of one call.
pub struct FullLookup<'a> {
    driver: &'static Driver,
    stream: &'a EnteredStream,
    cache: SpanCache,
    earlier_work: Option<Fence>,
}

/// Looks up one copy with one short query of the driver, no context and no allocation. A [`FullLookup`] would add a
/// tenth to the time of a small copy.
///
/// It consults this library's own maps, and assumes the best about the rest: that the GPU end is GPU memory, and
/// that nothing is read-only. So its plan may only be run as a single driver call, in which the driver checks those
/// addresses. If the plan or that call fails, only a full lookup can say why.
pub struct QuickLookup {
    driver: &'static Driver,
    host: Option<Span>,
    gpu: Option<Span>,
}

impl<'a> FullLookup<'a> {
    pub fn new(driver: &'static Driver, stream: &'a EnteredStream) -> Self {
        Self { driver, stream, cache: SpanCache::default(), earlier_work: None }
    }
}

impl Lookup for FullLookup<'_> {
    #[inline(always)]
    fn span(&mut self, address: usize) -> Result<Option<&Span>> {
        let stream = self.stream;
        self.cache.get(address, move || query_span(stream, address))
    }

    fn is_reserved(&self, address: usize) -> Result<bool> {
        Ok(self.driver.host_range(address)?.is_some())
    }

    /// The driver cannot list what is pinned, so this probes. It misses a pinned part that lies between two probes.
    fn pageable_end(&self, Range { start, end }: Range<usize>) -> Result<usize> {
        for probe in (start + PROBE_STRIDE..end).step_by(PROBE_STRIDE).chain([end - 1]) {
            if let Some(pinned) = self.stream.locate(probe)? {
                return Ok(pinned.range.start.max(start + 1));
            }
        }
        Ok(end)
    }

    fn is_stream_idle(&mut self) -> bool {
        if self.earlier_work.is_none() {
            self.earlier_work = Fence::record(self.stream.stream);
        }
        self.earlier_work.as_ref().is_some_and(|fence| fence.poll() && fence.state() == State::Done)
    }

    fn spans(&self) -> impl Iterator<Item = &Span> {
        self.cache.iter()
    }
}

/// Asks the driver about `address`, and then this library's own maps.
fn query_span(stream: &EnteredStream, address: usize) -> Result<Option<Span>> {
    let Some(attributes) = stream.locate(address)? else { return Ok(None) };
    let mut span = Span {
        range: attributes.range,
        allocation: attributes.allocation,
        kind: SpanKind::Gpu,
        owner: SpanOwner::Foreign,
        read_only: attributes.read_only,
        kernel_address: attributes.for_kernels,
    };
    // With confidential computing our own regions are managed memory. They are host memory all the same.
    if attributes.device.is_none() || (attributes.managed && host_owner(address) == SpanOwner::Region) {
        span.kind = SpanKind::Pinned;
        span.owner = host_owner(address);
    } else if attributes.managed {
        span.kind = SpanKind::Managed;
    } else if let Some(buffer) = device::around(address)? {
        span.range.end = buffer.range.end;
        span.owner = SpanOwner::DeviceBuffer(buffer.range.start);
    }
    Ok(Some(span))
}

fn host_owner(address: usize) -> SpanOwner {
    match address_map::lookup(address).0 {
        Occupant::Region => SpanOwner::Region,
        Occupant::Registration(start) => SpanOwner::Registration(start),
        Occupant::Foreign => SpanOwner::Foreign,
    }
}

impl QuickLookup {
    pub fn new(driver: &'static Driver) -> Self {
        Self { driver, host: None, gpu: None }
    }
}

impl Lookup for QuickLookup {
    #[inline]
    fn span(&mut self, address: usize) -> Result<Option<&Span>> {
        let Some(range) = self.driver.host_range(address)? else { return Ok(None) };
        ensure!(self.host.is_none() && range.contains(&address), Unsupported, "the host end needs a full lookup");
        Ok(Some(self.host.insert(Span::new(range, SpanKind::Pinned, host_owner(address)))))
    }

    #[inline]
    fn gpu_span(&mut self, address: usize) -> Result<Option<&Span>> {
        ensure!(self.gpu.is_none(), Unsupported, "the GPU end needs a full lookup");
        if host_owner(address) != SpanOwner::Foreign {
            return Ok(None);
        }
        let (range, owner) = match device::around(address)? {
            Some(buffer) => (buffer.range.clone(), SpanOwner::DeviceBuffer(buffer.range.start)),
            None => (address..usize::MAX, SpanOwner::Foreign),
        };
        Ok(Some(self.gpu.insert(Span::new(range, SpanKind::Gpu, owner))))
    }

    /// [`Self::span`] has already failed for such an address.
    fn is_reserved(&self, _: usize) -> Result<bool> {
        Ok(false)
    }

    fn pageable_end(&self, range: Range<usize>) -> Result<usize> {
        Ok(range.end)
    }

    fn spans(&self) -> impl Iterator<Item = &Span> {
        self.host.iter().chain(&self.gpu)
    }
}
