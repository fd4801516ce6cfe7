//! Ranges of addresses that a copy can treat alike, and a cache of them.

use crate::base::error::Result;
use std::collections::BTreeMap;
use std::ops::Range;

/// The cache keeps this many spans in a sorted array, which is faster to search than a tree but slower to insert into.
const ARRAY_LEN: usize = 128;

/// Memory that the driver knows, with the same attributes throughout.
#[derive(Clone)]
pub struct Span {
    pub range: Range<usize>,
    /// The start of the driver's allocation around it. One driver call cannot copy across two.
    pub allocation: usize,
    pub kind: SpanKind,
    pub owner: SpanOwner,
    pub read_only: bool,
    /// The address of `range.start` in a kernel of the stream's context, if such a kernel is sure to reach it.
    pub kernel_address: Option<usize>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SpanKind {
    /// It can only be the host end of a copy.
    Pinned,
    /// It can be either end.
    Managed,
    /// It can only be the GPU end.
    Gpu,
}

/// The part of this library that a span belongs to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SpanOwner {
    /// A region, which is divided into blocks.
    Region,
    /// The registration that starts at this address.
    Registration(usize),
    /// The device buffer that starts at this address.
    DeviceBuffer(usize),
    Foreign,
}

/// Disjoint spans, by address.
#[derive(Default)]
pub struct SpanCache {
    array: Vec<Span>,
    /// The index of the span that the last search of the array found.
    recent: usize,
    /// The spans that came after the array was full, by their ends.
    tree: BTreeMap<usize, Span>,
}

impl Span {
    /// Returns writable memory that no kernel is known to reach.
    pub fn new(range: Range<usize>, kind: SpanKind, owner: SpanOwner) -> Self {
        Self { allocation: range.start, range, kind, owner, read_only: false, kernel_address: None }
    }
}

impl SpanCache {
    /// Returns the span around `address`. If none is cached, `query` looks for it.
    #[inline(always)]
    pub fn get(&mut self, address: usize, query: impl FnOnce() -> Result<Option<Span>>) -> Result<Option<&Span>> {
        if self.array.get(self.recent).is_some_and(|span| span.range.contains(&address)) {
            return Ok(Some(&self.array[self.recent]));
        }
        let index = self.array.partition_point(|span| span.range.end <= address);
        if self.array.get(index).is_some_and(|span| span.range.start <= address) {
            self.recent = index;
            return Ok(Some(&self.array[index]));
        }
        self.get_outside_array(address, index, query)
    }

    #[cold]
    fn get_outside_array(
        &mut self,
        address: usize,
        index: usize,
        query: impl FnOnce() -> Result<Option<Span>>,
    ) -> Result<Option<&Span>> {
        if let Some((&end, span)) = self.tree.range(address + 1..).next()
            && span.range.start <= address
        {
            return Ok(self.tree.get(&end));
        }
        let Some(span) = query()? else { return Ok(None) };
        if self.array.len() < ARRAY_LEN {
            self.array.insert(index, span);
            return Ok(Some(&self.array[index]));
        }
        Ok(Some(self.tree.entry(span.range.end).or_insert(span)))
    }

    pub fn iter(&self) -> impl Iterator<Item = &Span> {
        self.array.iter().chain(self.tree.values())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_span_is_queried_once_and_gaps_are_not_cached() {
        const SPANS: usize = 10 * ARRAY_LEN;
        let (mut cache, mut random, mut found) = (SpanCache::default(), fastrand::Rng::with_seed(2), 0);
        for _ in 0..40 * SPANS {
            // Each ten addresses are a span of eight and a gap of two.
            let address = random.usize(..10 * SPANS);
            let start = address - address % 10;
            let expected = (address < start + 8).then_some(start..start + 8);
            let span = cache.get(address, || {
                found += usize::from(expected.is_some());
                Ok(expected.clone().map(|range| Span::new(range, SpanKind::Gpu, SpanOwner::Foreign)))
            });
            assert_eq!(span.unwrap().map(|span| span.range.clone()), expected);
        }
        assert_eq!((found, cache.iter().count(), cache.array.len()), (SPANS, SPANS, ARRAY_LEN));
    }
}
