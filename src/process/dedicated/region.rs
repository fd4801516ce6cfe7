//! The memory of one dedicated block.

#![forbid(unsafe_code)]

use crate::base::error::{Error, Result};
use crate::driver;
use crate::heap::class;
use crate::pool;
use crate::region::budget::Charge;
use crate::region::{self, Backing, MemorySpec, Region, RegionInfo, Serves, Shape, Source};
use std::ops::Range;

/// What a dedicated region is made for.
#[derive(Clone, Copy)]
pub struct Need {
    pub spec: MemorySpec,
    /// The length of the block.
    pub len: usize,
    /// The length that is registered, if that has to be exact.
    pub registered_len: Option<usize>,
    pub alignment: usize,
    /// Only each multiple of this from the block's start has to be copied in one call.
    pub block_size: Option<usize>,
}

impl Need {
    /// Another process may still map a shareable region after its block is freed, and the next request may come from
    /// another context.
    pub fn allows_reuse(&self) -> bool {
        !self.spec.shareable && !self.spec.current_context
    }
}

pub struct DedicatedRegion {
    /// In order of address. Only mapped memory has more than one.
    pieces: Vec<Region>,
    /// Where its block starts.
    base: usize,
    /// `None` once it may not be reused.
    made_for: Option<Need>,
}

impl DedicatedRegion {
    /// Pins the best backing that the driver accepts.
    pub fn pin(mut source: Source, need: Need) -> Result<Self> {
        let can_register = need.block_size.unwrap_or(need.len) <= driver::largest_registration().bytes;
        // Registered memory is the fastest to get, and one block has nothing to merge with.
        let mut backing = if source.may_register() && can_register { Backing::Registered } else { source.backing() };
        let pieces = loop {
            if backing == Backing::Registered && !can_register && source.is_free_to_choose() {
                backing = Backing::HostAlloc;
            }
            let error = match pin_as(&source, backing, need) {
                Ok(pieces) => break pieces,
                Err(error) => error,
            };
            if let Some(next) = source.step_down(backing, &error) {
                backing = next;
            } else if source.may_page(&error) {
                let pieces = pin_as(&source, Backing::Pageable, need)?;
                region::note_pageable(&error);
                break pieces;
            } else {
                return Err(error);
            }
        };
        let base = class::align_up(pieces[0].range().start, need.alignment);
        pool::prepare_for_blocks(&(base..base + need.len))?;
        Ok(Self { pieces, base, made_for: need.allows_reuse().then_some(need) })
    }

    pub fn base(&self) -> usize {
        self.base
    }

    pub fn infos(&self) -> impl Iterator<Item = &RegionInfo> {
        self.pieces.iter().map(Region::info)
    }

    pub fn len(&self) -> usize {
        self.infos().map(|info| info.range.len()).sum()
    }

    pub fn backing(&self) -> Backing {
        self.pieces[0].info().backing
    }

    pub fn pageable_bytes(&self) -> usize {
        if self.backing() == Backing::Pageable { self.len() } else { 0 }
    }

    pub fn release_waits(&self) -> bool {
        self.pieces[0].release_waits()
    }

    /// The parts of it that lie outside `block`.
    pub fn ranges_outside(&self, block: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        let beside = move |info: &RegionInfo| {
            [info.range.start..info.range.end.min(block.start), info.range.start.max(block.end)..info.range.end]
        };
        self.infos().flat_map(beside).filter(|range| !range.is_empty())
    }

    /// Whether it can be reused for `need`. It has to be less than twice as long.
    pub fn serves(&self, need: &Need) -> bool {
        self.made_for.is_some_and(|made| {
            (made.spec, made.block_size) == (need.spec, need.block_size)
                && (need.len..2 * need.len).contains(&made.len)
                && self.base.is_multiple_of(need.alignment)
        })
    }

    /// Closes the descriptor of a shareable region whose block was released.
    pub fn close_file(&mut self) {
        self.pieces[0].close_file();
    }

    pub fn retire(&mut self) {
        self.made_for = None;
    }

    pub fn is_retired(&self) -> bool {
        self.made_for.is_none()
    }

    /// Notes that a device reset has unpinned it.
    pub fn mark_unpinned(&mut self) {
        for piece in self.pieces.iter_mut().filter(|piece| piece.info().context.is_some()) {
            piece.mark_unpinned();
        }
    }

    /// Gives the memory back to the system. The caller drops the charges once its statistics show that.
    pub fn release(self) -> (Vec<Charge>, Option<Unreleased>) {
        let (mut charges, mut kept, mut failure) = (Vec::new(), Vec::new(), None);
        for piece in self.pieces {
            match piece.release() {
                Ok(charge) => charges.push(charge),
                Err(unreleased) => {
                    let (piece, error) = *unreleased;
                    kept.extend(piece);
                    failure.get_or_insert(error);
                }
            }
        }
        // What is left is listed under an address that no other region can get meanwhile.
        let base = kept.first().map(|piece| piece.range().start);
        let rest = base.map(|base| Self { pieces: kept, base, made_for: None });
        (charges, failure.map(|error| Unreleased { rest, error }))
    }
}

/// Why some of a region could not be given back.
pub struct Unreleased {
    /// What a later trim can try again, unless that has become deferred clean-up.
    pub rest: Option<DedicatedRegion>,
    pub error: Error,
}

fn pin_as(source: &Source, backing: Backing, need: Need) -> Result<Vec<Region>> {
    let Need { len, registered_len, alignment, block_size, spec } = need;
    if backing == Backing::Mapped {
        let space = source.reserve(len, len, alignment)?;
        return source.fill(&space, space.range());
    }
    let len = Shape::len_for_block(backing, len, alignment).next_multiple_of(source.page());
    let block_size = block_size.unwrap_or(len);
    let shape = Shape { len, registered_len, alignment, block_size, serves: Serves::OneBlock, inherit: spec.inherit };
    Ok(vec![source.region(backing, shape)?])
}
