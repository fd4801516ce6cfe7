//! The choice of a route for each segment, and of the sizes of staged pieces. Nothing here has a side effect.

use super::segment::{PageableSegment, Segment};
use crate::base::units::{KIB, MIB};
use crate::driver::{Direction, Transfer};

/// The longest segments that the kernel takes, with and without the driver's batch call as the alternative.
///
/// The kernel reaches 92% of the link at any size. A copy engine reaches all of it, but idles for half a microsecond
/// between the copies of a batch call, and for three between separate calls.
const MAX_GATHERED_WITH_BATCH_CALL: usize = 256 * KIB;
const MAX_GATHERED_WITHOUT_BATCH_CALL: usize = MIB;
/// Fewer segments than this do not pay for a launch.
const MIN_GATHERED_SEGMENTS: usize = 8;
/// Up to these sizes, the driver copies pageable memory as fast as one thread stages it.
const MAX_UNSTAGED_UPLOAD: usize = MIB;
const MAX_UNSTAGED_DOWNLOAD: usize = 16 * KIB;
/// A copy of up to this size is over before even a spinning worker has helped.
pub const MAX_WITHOUT_WORKERS: usize = 256 * KIB;
/// From this many pageable rows or ranges on, packing them beats a driver call for each.
const MIN_PACKED_ROWS: usize = 4;
/// A worker is woken for every so many bytes of a staged copy.
const BYTES_PER_WORKER: usize = 32 * KIB;
/// A copy of up to this size is over before a sleeping worker has woken.
const MAX_WITHOUT_WAKING: usize = MIB;
/// On busy CPUs, the caller alone finishes a copy of up to this size before workers get their time slices.
const MAX_ALONE_ON_BUSY_CPUS: usize = 16 * MIB;
const MIN_PIECE: usize = 128 * KIB;

/// How a segment's bytes are moved.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// Pinned memory, in a driver call of its own.
    Direct,
    /// Pinned memory, in the driver's batch call.
    Batched,
    /// Pinned memory, by the gather kernel.
    Gathered,
    /// Pageable memory or a file, through staging.
    Staged,
    /// Pageable memory, by the driver.
    Pageable,
}

impl Route {
    pub const COUNT: usize = Self::Pageable as usize + 1;
}

/// What the choice depends on, apart from the segments.
#[derive(Clone, Copy, Default)]
pub struct Conditions {
    pub has_kernel: bool,
    pub has_batch_call: bool,
}

/// Chooses the routes of a list of pinned segments.
pub struct Router {
    conditions: Conditions,
    /// The longest segment that the kernel takes, or 0 if it takes none.
    max_gathered: usize,
    gathered_segments: usize,
    gathered_bytes: usize,
    pinned_segments: usize,
}

impl Router {
    #[inline]
    pub fn new(conditions: Conditions, pinned: &[Segment]) -> Self {
        let mut max_gathered = match conditions {
            Conditions { has_kernel: false, .. } => 0,
            Conditions { has_batch_call: true, .. } => MAX_GATHERED_WITH_BATCH_CALL,
            Conditions { has_batch_call: false, .. } => MAX_GATHERED_WITHOUT_BATCH_CALL,
        };
        let (mut gathered_segments, mut gathered_bytes) = (0, 0);
        for transfer in pinned.iter().filter_map(Segment::for_kernel) {
            if transfer.len <= max_gathered {
                gathered_segments += 1;
                gathered_bytes += transfer.len;
            }
        }
        if gathered_segments < MIN_GATHERED_SEGMENTS {
            (max_gathered, gathered_segments, gathered_bytes) = (0, 0, 0);
        }
        Self { conditions, max_gathered, gathered_segments, gathered_bytes, pinned_segments: pinned.len() }
    }

    #[inline]
    pub fn route(&self, segment: &Segment) -> Route {
        match self.gathered(segment) {
            Some(_) => Route::Gathered,
            None => self.driver_route(self.pinned_segments - self.gathered_segments),
        }
    }

    /// Returns the kernel's transfer for a segment whose route is [`Route::Gathered`].
    #[inline]
    pub fn gathered(&self, segment: &Segment) -> Option<Transfer> {
        segment.for_kernel().filter(|transfer| transfer.len <= self.max_gathered)
    }

    /// Returns the route of `count` pinned segments that are left to the driver.
    pub fn driver_route(&self, count: usize) -> Route {
        if self.conditions.has_batch_call && count > 1 { Route::Batched } else { Route::Direct }
    }

    pub fn gathered_segments(&self) -> usize {
        self.gathered_segments
    }

    pub fn gathered_bytes(&self) -> usize {
        self.gathered_bytes
    }
}

/// Returns the route of all the pageable segments of one direction. With `is_async`, the driver may still be copying
/// pageable memory after its call has returned.
#[inline]
pub fn pageable_route(segments: &[PageableSegment], is_async: bool, has_workers: bool) -> Route {
    let max_unstaged_upload = if has_workers { MAX_WITHOUT_WORKERS } else { MAX_UNSTAGED_UPLOAD };
    let (mut rows, mut bytes) = (0, 0);
    for PageableSegment { transfer, gpu } in segments {
        let max_unstaged = if gpu.direction == Direction::Up { max_unstaged_upload } else { MAX_UNSTAGED_DOWNLOAD };
        (rows, bytes) = (rows + transfer.rows, bytes + transfer.bytes());
        if is_async || rows >= MIN_PACKED_ROWS || bytes > max_unstaged {
            return Route::Staged;
        }
    }
    Route::Pageable
}

/// The state of the workers, as far as it decides whether they are worth using.
pub struct WorkerLoad {
    /// Whether another copy has only just been made, so that more are likely to follow.
    pub in_burst: bool,
    /// Whether a worker would have to wait for a CPU.
    pub cpus_are_busy: bool,
}

/// Returns how many workers it pays to use for `len` bytes of memory. It calls `load` only if that matters.
pub fn workers_for(len: usize, load: impl FnOnce() -> WorkerLoad) -> usize {
    if len <= MAX_WITHOUT_WORKERS {
        return 0;
    }
    let WorkerLoad { in_burst, cpus_are_busy } = load();
    let come_too_late = (len <= MAX_WITHOUT_WAKING && !in_burst) || (len <= MAX_ALONE_ON_BUSY_CPUS && cpus_are_busy);
    if come_too_late { 0 } else { len / BYTES_PER_WORKER - 1 }
}

/// How a staged copy is divided.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PieceSizes {
    /// The bytes in one staging buffer, if the call's share of the staging allows.
    piece: usize,
    /// The bytes of memory that one thread takes at a time.
    pub part: usize,
}

impl PieceSizes {
    /// Small pieces start the GPU early, and large ones spare it the 3 us that each piece costs.
    pub fn for_memory(len: usize, staging_len: usize, workers: usize) -> Self {
        // Several threads fill a short piece sooner than the caller can queue it.
        let least = if workers > 0 { 2 * MIN_PIECE } else { MIN_PIECE };
        let piece = 1 << (len / 8).clamp(least, 4 * MIB).min(staging_len / 8).ilog2();
        let part = if workers > 0 { (piece / 8).clamp(BYTES_PER_WORKER, 256 * KIB) } else { piece.min(256 * KIB) };
        Self { piece, part }
    }

    /// A system call is slower than a copy, so the GPU has no need of an early start.
    pub fn for_files(len: usize, staging_len: usize) -> Self {
        Self::for_memory(len.saturating_mul(8), staging_len, 0)
    }

    /// Returns the size of a piece, such that two fit in `share` bytes: one for the CPU, and one for the GPU.
    pub fn piece_within(&self, share: usize) -> usize {
        self.piece.min(1 << (share / 2).max(MIN_PIECE).ilog2())
    }
}

#[cfg(test)]
mod tests {
    use super::super::validator::GpuEnd;
    use super::Route::*;
    use super::*;
    use std::num::NonZeroUsize;

    const MODERN: Conditions = Conditions { has_kernel: true, has_batch_call: true };

    fn pinned(count: usize, len: usize, kernel_address: usize) -> Vec<Segment> {
        let transfer = Transfer::new(1, 1, len, Direction::Up);
        vec![Segment { transfer, kernel_address: NonZeroUsize::new(kernel_address) }; count]
    }

    fn pageable(count: usize, len: usize, direction: Direction) -> Vec<PageableSegment> {
        let gpu = GpuEnd { direction, allocation: 1, kernel_reaches: true };
        vec![PageableSegment::new(Transfer::new(1, 1, len, direction).into(), gpu); count]
    }

    /// Returns the routes of `segments`, without repetitions.
    fn routes(conditions: Conditions, segments: &[Segment]) -> Vec<Route> {
        let router = Router::new(conditions, segments);
        let mut routes: Vec<_> = segments.iter().map(|segment| router.route(segment)).collect();
        assert_eq!(routes.iter().filter(|&&route| route == Gathered).count(), router.gathered_segments());
        routes.dedup();
        routes
    }

    #[test]
    fn the_kernel_takes_eight_or_more_short_segments_that_it_can_reach() {
        assert_eq!(routes(MODERN, &pinned(8, 256 * KIB, 1)), [Gathered]);
        assert_eq!(routes(MODERN, &pinned(7, 256 * KIB, 1)), [Batched]);
        assert_eq!(routes(MODERN, &pinned(8, 256 * KIB + 1, 1)), [Batched]);
        assert_eq!(routes(MODERN, &pinned(8, 1, 0)), [Batched]);
        assert_eq!(routes(Conditions { has_kernel: false, ..MODERN }, &pinned(8, 1, 1)), [Batched]);
    }

    #[test]
    fn without_the_batch_call_the_kernel_takes_longer_segments() {
        let conditions = Conditions { has_batch_call: false, ..MODERN };
        assert_eq!(routes(conditions, &[pinned(8, MIB, 1), pinned(2, MIB + 1, 1)].concat()), [Gathered, Direct]);
    }

    #[test]
    fn the_batch_call_needs_two_segments_that_are_not_gathered() {
        assert_eq!(routes(MODERN, &[pinned(8, 1, 1), pinned(1, MIB, 1)].concat()), [Gathered, Direct]);
        assert_eq!(routes(MODERN, &[pinned(8, 1, 1), pinned(2, MIB, 1)].concat()), [Gathered, Batched]);
    }

    #[test]
    fn a_few_short_pageable_segments_are_left_to_a_driver_that_copies_them_at_once() {
        for (direction, longest) in [(Direction::Up, 256 * KIB), (Direction::Down, 16 * KIB)] {
            let route = |count, len| pageable_route(&pageable(count, len, direction), false, true);
            assert_eq!([route(1, longest), route(3, 1)], [Pageable; 2]);
            assert_eq!([route(1, longest + 1), route(2, longest), route(4, 1)], [Staged; 3]);
            assert_eq!(pageable_route(&pageable(1, 1, direction), true, true), Staged);
        }
        let without_workers = |len| pageable_route(&pageable(1, len, Direction::Up), false, false);
        assert_eq!([MIB, MIB + 1].map(without_workers), [Pageable, Staged]);
    }

    #[test]
    fn pieces_grow_with_the_copy_and_leave_room_for_eight() {
        let piece = |len, staging_len| PieceSizes::for_memory(len, staging_len, 15).piece;
        assert_eq!([1, 12 * MIB, 1024 * MIB].map(|len| piece(len, 64 * MIB)), [256 * KIB, MIB, 4 * MIB]);
        assert_eq!(piece(1024 * MIB, 3 * MIB), 256 * KIB);
    }

    #[test]
    fn pieces_shrink_with_the_share_of_the_staging() {
        let sizes = PieceSizes::for_memory(1024 * MIB, 64 * MIB, 15);
        assert_eq!([32 * MIB, 3 * MIB, 1].map(|share| sizes.piece_within(share)), [4 * MIB, MIB, 128 * KIB]);
    }

    #[test]
    fn a_short_copy_uses_workers_only_in_a_burst_on_idle_cpus() {
        let workers = |in_burst, cpus_are_busy| {
            [256 * KIB, 512 * KIB, 4 * MIB, 32 * MIB]
                .map(|len| workers_for(len, || WorkerLoad { in_burst, cpus_are_busy }))
        };
        assert_eq!(workers(false, false), [0, 0, 127, 1023]);
        assert_eq!(workers(true, false), [0, 15, 127, 1023]);
        assert_eq!(workers(true, true), [0, 0, 0, 1023]);
    }
}
