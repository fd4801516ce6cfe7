//! Reserved addresses that are filled piece by piece, so that free blocks can merge across regions.

use super::backing::allocation::Allocation;
use super::backing::request::Request;
use super::backing::{mapped, os_locked, pageable};
use super::budget::Charge;
use super::chunks;
use super::region::{self, Region};
use crate::base::backing::Backing;
use crate::base::error::Result;
use crate::base::units::MIB;
use crate::driver::{Driver, Reservation};
use crate::os::{HUGE_PAGE, mapping::Mapping};
use std::ops::Range;
use std::sync::Arc;

/// A fill is split into about this many pieces. Only whole pieces can be released, but small ones cost twice as much to
/// map.
const PIECES: usize = 8;
const LARGEST_PIECE: usize = 32 * MIB;

/// The addresses stay reserved until every clone, and every region in them, is dropped.
#[derive(Clone)]
pub struct Space {
    addresses: Addresses,
    granule: usize,
}

#[derive(Clone)]
enum Addresses {
    /// For mapped memory.
    Driver(Arc<Reservation>),
    /// For OS-locked and pageable memory.
    System(Arc<Mapping>),
}

impl Space {
    /// Reserves `len` addresses from `driver`, or from the OS if there is none. `len` is a multiple of `granule`.
    pub(super) fn reserve(
        driver: Option<&'static Driver>,
        len: usize,
        alignment: usize,
        granule: usize,
    ) -> Result<Self> {
        let addresses = match driver {
            Some(driver) => Addresses::Driver(Arc::new(Reservation::new(driver, len, alignment.max(granule))?)),
            None => Addresses::System(Arc::new(Mapping::reserve(len, alignment)?)),
        };
        Ok(Self { addresses, granule })
    }

    pub fn range(&self) -> Range<usize> {
        match &self.addresses {
            Addresses::Driver(reservation) => reservation.range(),
            Addresses::System(mapping) => mapping.range(),
        }
    }

    /// Allocates all of `range`, an empty part of the space, or none of it. Returns one region for each piece.
    pub(super) fn fill(
        &self,
        request: &Request,
        backing: Backing,
        range: Range<usize>,
        mut charge: Charge,
    ) -> Result<Vec<Region>> {
        let piece_len = (range.len() / PIECES).clamp(HUGE_PAGE, LARGEST_PIECE);
        let piece_len = piece_len.next_multiple_of(self.granule.max(HUGE_PAGE));
        let mut regions = Vec::new();
        match &self.addresses {
            Addresses::Driver(reservation) => {
                for piece in chunks::split(range, piece_len) {
                    let len = piece.len();
                    regions.push(into_region(mapped::allocate(request, reservation, piece)?, &mut charge)?);
                    request.progress.advance(len)?;
                }
            }
            Addresses::System(reservation) => {
                let mut pieces = pageable::allocate_pieces(request, reservation, &range, piece_len, &mut charge)?;
                if backing == Backing::OsLocked {
                    os_locked::lock(request.spec, &mut pieces)?;
                }
                for piece in pieces {
                    regions.push(into_region(piece, &mut charge)?);
                }
            }
        }
        Ok(regions)
    }
}

fn into_region(piece: Allocation, charge: &mut Charge) -> Result<Region> {
    Region::new(piece, charge).map_err(|_| region::address_collision())
}
