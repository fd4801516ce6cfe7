//! Copies blocks by the driver's calls, where the kernel cannot. The ranges were checked when the layout was created.

use super::ids::CheckedPairs;
use super::placement::Placement;
use super::shape::{Plane, Shape};
use crate::base::error::Result;
use crate::copy::counters::Counters;
use crate::copy::pinned::copy_by_driver;
use crate::copy::route::Route;
use crate::driver::{Direction, EnteredStream, StridedTransfer, Transfer};
use std::ops::Range;

/// A call to the driver takes about as long as this many entries of its batch call.
const ENTRIES_PER_CALL: usize = 4;
/// Bounds the list of one batch call, and with it the time before the first copy starts.
const MAX_BATCH: usize = 4096;

/// The driver's calls for one call on a layout.
pub struct DriverCopies<'a> {
    placement: &'a Placement,
    stream: &'a EnteredStream,
    counters: &'a Counters,
    direction: Direction,
    has_batch_call: bool,
    /// The transfers that are not queued yet.
    batch: Vec<Transfer>,
}

impl<'a> DriverCopies<'a> {
    pub fn new(
        placement: &'a Placement,
        stream: &'a EnteredStream,
        capturing: bool,
        counters: &'a Counters,
        direction: Direction,
    ) -> Self {
        let has_batch_call = !capturing && stream.can_copy_batch();
        Self { placement, stream, counters, direction, has_batch_call, batch: Vec::new() }
    }

    /// Queues the copy of the `selected` planes of each pair. All the ids were in host memory.
    ///
    /// # Safety
    /// The layout's memory is kept until the stream is past the copy.
    pub unsafe fn run(mut self, shape: &Shape, selected: Range<usize>, pairs: &CheckedPairs) -> Result<()> {
        let has_bytes = |plane: &&Plane| plane.size > 0;
        let planes: Vec<_> = shape.planes()[selected.clone()].iter().filter(has_bytes).collect();
        let first = shape.planes()[..selected.start].iter().filter(has_bytes).count();
        let allocations = &self.placement.allocations[first..first + planes.len()];
        // SAFETY: the ids are in range, and the rest is passed on to the caller.
        unsafe {
            match pitches(&planes, allocations) {
                Some(pitches) if self.prefers_2d(&planes, pairs) => self.copy_by_pair(&planes, pitches, pairs),
                _ => self.copy_by_plane(&planes, pairs),
            }?;
            self.flush()
        }
    }

    /// Whether a 2D copy for each pair takes less time than the runs of each plane. The planes have the same strides.
    fn prefers_2d(&self, planes: &[&Plane], pairs: &CheckedPairs) -> bool {
        let entries = planes.len() * runs(planes[0], pairs, self.direction).count();
        pairs.copied * if self.has_batch_call { ENTRIES_PER_CALL } else { 1 } < entries
    }

    /// # Safety
    /// As for [`Self::run`].
    unsafe fn copy_by_pair(&mut self, planes: &[&Plane], pitches: [usize; 2], pairs: &CheckedPairs) -> Result<()> {
        let [host_pitch, device_pitch] = pitches;
        for pair in pairs.iter() {
            let row = planes[0].transfer(pair, self.direction);
            let rows = StridedTransfer { row, rows: planes.len(), device_pitch, host_pitch };
            if self.next_boundary(row.host) < row.host + rows.host_extent() {
                // SAFETY: passed on to the caller.
                (0..rows.rows).try_for_each(|index| unsafe { self.add(rows.row(index)) })?;
            } else {
                // SAFETY: each end lies in one allocation, and the rest is passed on to the caller.
                unsafe { self.stream.copy_strided(rows) }?;
                self.counters.add_bytes(Route::Direct, rows.bytes());
            }
        }
        Ok(())
    }

    /// # Safety
    /// As for [`Self::run`].
    unsafe fn copy_by_plane(&mut self, planes: &[&Plane], pairs: &CheckedPairs) -> Result<()> {
        let direction = self.direction;
        // SAFETY: passed on to the caller.
        planes.iter().flat_map(|plane| runs(plane, pairs, direction)).try_for_each(|run| unsafe { self.add(run) })
    }

    /// Returns the first address above `host` at which another allocation begins.
    fn next_boundary(&self, host: usize) -> usize {
        let boundaries = &self.placement.host_boundaries;
        boundaries.get(boundaries.partition_point(|&boundary| boundary <= host)).copied().unwrap_or(usize::MAX)
    }

    /// Adds a transfer to the batch, in one part for each allocation on the host.
    ///
    /// # Safety
    /// As for [`Self::run`].
    unsafe fn add(&mut self, mut rest: Transfer) -> Result<()> {
        while rest.len > 0 {
            let len = rest.len.min(self.next_boundary(rest.host) - rest.host);
            self.batch.push(rest.part(0, len));
            rest = rest.part(len, rest.len - len);
        }
        // SAFETY: passed on to the caller.
        if self.batch.len() >= MAX_BATCH { unsafe { self.flush() } } else { Ok(()) }
    }

    /// # Safety
    /// As for [`Self::run`].
    unsafe fn flush(&mut self) -> Result<()> {
        let route = if self.has_batch_call && self.batch.len() > 1 { Route::Batched } else { Route::Direct };
        // SAFETY: the host ranges are pinned, and the rest is passed on to the caller.
        unsafe { copy_by_driver(self.stream, &self.batch, route, self.counters) }?;
        self.batch.clear();
        Ok(())
    }
}

/// Returns the copies of one plane. Pairs that continue each other at both ends make one copy.
fn runs(plane: &Plane, pairs: &CheckedPairs, direction: Direction) -> impl Iterator<Item = Transfer> {
    let mut transfers = pairs.iter().map(move |pair| plane.transfer(pair, direction)).peekable();
    std::iter::from_fn(move || {
        let mut run = transfers.next()?;
        while let Some(next) = transfers.next_if(|next| run.is_followed_by(next)) {
            run.len += next.len;
        }
        Some(run)
    })
}

/// Returns the distances between the planes on the host and on the GPU, if one 2D copy can move all planes of a pair.
fn pitches(planes: &[&Plane], allocations: &[[usize; 2]]) -> Option<[usize; 2]> {
    let [first, second, ..] = planes else { return None };
    let pitches = [second.host.checked_sub(first.host)?, second.device.checked_sub(first.device)?];
    let follows = |before: &Plane, it: &Plane| {
        (it.host, it.device) == (before.host + pitches[0], before.device + pitches[1])
            && (it.host_stride, it.device_stride, it.size) == (first.host_stride, first.device_stride, first.size)
    };
    let is_regular = planes.windows(2).all(|pair| follows(pair[0], pair[1]))
        && pitches.iter().all(|&pitch| pitch >= first.size)
        && allocations.iter().all(|&both| both == allocations[0]);
    is_regular.then_some(pitches)
}
