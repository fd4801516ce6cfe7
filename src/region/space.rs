//! Reserved addresses that are filled piece by piece.

use super::budget::Charge;
use super::chunks::{Chunks, Pinning, Pins};
use super::source::still_listed;
use super::{Backing, Pinned, Region, Source, locked, mapped};
use crate::base::error::{Kind, Result};
use crate::base::units::MIB;
use crate::driver::vmm::Reservation;
use crate::os::touch::{Demand, Ground, Touch};
use crate::os::{self, mapping::Mapping, numa};
use std::ops::Range;
use std::sync::Arc;

/// Only whole pieces can be given back, and small ones cost twice as much to map. A growth is cut into about this many.
const PIECES: usize = 8;
const LARGEST_PIECE: usize = 32 * MIB;

#[derive(Clone)]
pub struct Space(Addresses);

#[derive(Clone)]
enum Addresses {
    Driver(Arc<Reservation>),
    System(Arc<Mapping>),
}

impl Space {
    pub fn range(&self) -> Range<usize> {
        match &self.0 {
            Addresses::Driver(reservation) => reservation.range(),
            Addresses::System(mapping) => mapping.range(),
        }
    }
}

impl Source {
    /// Reserves `wanted` addresses, or as few as `needed` where they are scarce.
    pub fn reserve(&self, needed: usize, wanted: usize, alignment: usize) -> Result<Space> {
        let len = wanted.max(needed).next_multiple_of(self.granule);
        let addresses = match self.driver {
            Some(driver) => {
                Reservation::new(driver, len, alignment.max(self.granule)).map(Arc::new).map(Addresses::Driver)
            }
            None => Mapping::reserve(len, alignment).map(Arc::new).map(Addresses::System),
        };
        match addresses {
            Err(error) if error.kind() == Kind::OutOfMemory && wanted > needed => {
                self.reserve(needed, wanted / 8, alignment)
            }
            other => other.map(Space),
        }
    }

    /// Puts memory behind `range`, an empty part of `space`: all of it, or none.
    pub fn fill(&self, space: &Space, range: Range<usize>) -> Result<Vec<Region>> {
        // A piece that an earlier failure left mapped may be in the way.
        crate::base::deferred::retry(false);
        let mut charge = self.charge(range.len())?;
        let piece = (range.len() / PIECES).clamp(os::HUGE_PAGE, LARGEST_PIECE);
        let piece = piece.next_multiple_of(self.granule.max(os::HUGE_PAGE));
        let parts = range.clone().step_by(piece).map(|start| start..range.end.min(start + piece));
        let list = |pinned, charge: &mut Charge| Region::new(pinned, charge).map_err(|_| still_listed());
        match &space.0 {
            Addresses::Driver(reservation) => {
                let map = |part: Range<usize>| {
                    let region = list(self.map(reservation, part.clone())?, &mut charge)?;
                    self.progress.advance(part.len()).map(|()| region)
                };
                parts.map(map).collect()
            }
            Addresses::System(reservation) => {
                let mut pieces = parts.map(|part| locked::commit(reservation, part)).collect::<Result<Vec<_>>>()?;
                // SAFETY: the pages were just committed, and nobody has seen them.
                unsafe { self.touch(&mut pieces, &range, &mut charge) }?;
                if self.backing == Backing::OsLocked {
                    self.lock(&mut pieces, &range)?;
                }
                pieces.into_iter().map(|pinned| list(pinned, &mut charge)).collect()
            }
        }
    }

    /// The driver has to be told a node, and takes from no other. So where any will do, the others are tried in turn.
    fn map(&self, reservation: &Arc<Reservation>, part: Range<usize>) -> Result<Pinned> {
        let site = self.site()?;
        let first = site.map_or(numa::nodes()[0], |site| site.node);
        let mut others = numa::nodes().iter().filter(|&&node| node != first && !site.is_some_and(|site| site.strict));
        mapped::pin(reservation, part.clone(), first).or_else(|error| {
            let elsewhere = |&node| mapped::pin(reservation, part.clone(), node).ok();
            (error.kind() == Kind::OutOfMemory).then(|| others.find_map(elsewhere)).flatten().ok_or(error)
        })
    }

    /// # Safety
    /// `pieces` make up `range`, which is writable, holds nothing, and is used by nobody else.
    unsafe fn touch(&self, pieces: &mut [Pinned], range: &Range<usize>, charge: &mut Charge) -> Result<()> {
        let (first_touch, progress, chunks) = (self.bind(range, false)?, &self.progress, &Chunks::whole(range.clone()));
        let (ground, demand, threads) = (Ground::Private, Demand::Prefer, progress.threads);
        let touch = Touch { range: range.clone(), ground, demand, first_touch, threads };
        let pinning = Pinning { chunks, touch, context: None, read_only: false, progress, charge };
        // SAFETY: passed on to the caller, and nothing is registered.
        let touched = unsafe { pinning.run(&mut Pins::default()) }?;
        let node = first_touch.map_or(Ok(None), |first| first.outcome(range))?;
        for Pinned { info, .. } in pieces {
            (info.pages, info.numa_node) = (touched.pages(&info.range), node);
        }
        Ok(())
    }
}
