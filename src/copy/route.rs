//! The choice of a route for each segment, and of the sizes of staged pieces. Nothing here has a side effect.

use super::segment::{HostEnd, Segment};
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
/// Up to these sizes, the driver copies pageable memory as fast as one thread stages it, and more threads would not
/// wake in time.
const MAX_UNSTAGED_UPLOAD: usize = MIB;
const MAX_UNSTAGED_DOWNLOAD: usize = 16 * KIB;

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
    /// Whether the driver may still be copying pageable memory after its call has returned.
    pub pageable_is_async: bool,
}

/// Chooses the routes of one plan.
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
        match segment.host {
            HostEnd::Pinned { .. } if self.gathered(segment).is_some() => Route::Gathered,
            HostEnd::Pinned { .. } => self.driver_route(self.pinned_segments - self.gathered_segments),
            HostEnd::Pageable => {
                let is_upload = segment.transfer.direction == Direction::Up;
                let max_unstaged = if is_upload { MAX_UNSTAGED_UPLOAD } else { MAX_UNSTAGED_DOWNLOAD };
                let stages = self.conditions.pageable_is_async || segment.transfer.len > max_unstaged;
                if stages { Route::Staged } else { Route::Pageable }
            }
            HostEnd::File(_) => Route::Staged,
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

/// How a staged segment is divided.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PieceSizes {
    /// The bytes in one staging buffer, which the GPU copies in one call.
    pub piece: usize,
    /// The bytes of a piece that one thread takes at a time.
    pub part: usize,
    /// A staging buffer's address and size are multiples of this. It divides `piece`.
    pub alignment: usize,
    /// Whether it pays to wake the workers.
    pub parallel: bool,
}

impl PieceSizes {
    /// Small pieces start the GPU early, and large ones spare it the 3 us that each piece costs.
    pub fn for_memory(len: usize, staging_len: usize) -> Self {
        let piece = 1 << (len / 8).clamp(128 * KIB, 4 * MIB).min(staging_len / 8).ilog2();
        Self { piece, part: (piece / 2).min(256 * KIB), alignment: 1, parallel: len > MIB }
    }

    /// A disk is fastest with long reads, and the page cache with many threads. `alignment` is 1 for a buffered file.
    pub fn for_file(len: usize, staging_len: usize, alignment: usize) -> Self {
        let piece = Self::for_memory(len.saturating_mul(8), staging_len).piece.max(alignment);
        let part = if alignment > 1 { piece } else { piece.min(MIB) };
        Self { piece, part, alignment, parallel: len > MIB }
    }
}

#[cfg(test)]
mod tests {
    use super::Route::*;
    use super::*;
    use std::num::NonZeroUsize;

    const MODERN: Conditions = Conditions { has_kernel: true, has_batch_call: true, pageable_is_async: false };

    fn segment(direction: Direction, len: usize, host: HostEnd) -> Segment {
        Segment { transfer: Transfer { direction, device: 1, host: 1, len }, host }
    }

    fn pinned(count: usize, len: usize, kernel_address: usize) -> Vec<Segment<'static>> {
        vec![segment(Direction::Up, len, HostEnd::Pinned { kernel_address: NonZeroUsize::new(kernel_address) }); count]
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
    fn short_pageable_segments_are_left_to_a_driver_that_copies_them_at_once() {
        for (direction, longest) in [(Direction::Up, MIB), (Direction::Down, 16 * KIB)] {
            let route =
                |conditions, len| Router::new(conditions, &[]).route(&segment(direction, len, HostEnd::Pageable));
            assert_eq!((route(MODERN, longest), route(MODERN, longest + 1)), (Pageable, Staged));
            assert_eq!(route(Conditions { pageable_is_async: true, ..MODERN }, 1), Staged);
        }
    }

    #[test]
    fn pieces_grow_with_the_copy_and_leave_room_for_eight() {
        let piece = |len, staging_len| PieceSizes::for_memory(len, staging_len).piece;
        assert_eq!([1, 12 * MIB, 1024 * MIB].map(|len| piece(len, 64 * MIB)), [128 * KIB, MIB, 4 * MIB]);
        assert_eq!(piece(1024 * MIB, 3 * MIB), 256 * KIB);
    }

    #[test]
    fn a_direct_file_is_read_in_whole_aligned_pieces() {
        let sizes = |alignment| PieceSizes::for_file(4 * MIB, 64 * MIB, alignment);
        assert_eq!([1, 4 * KIB, 8 * MIB].map(|alignment| sizes(alignment).part), [MIB, 4 * MIB, 8 * MIB]);
        assert_eq!(sizes(8 * MIB).piece, 8 * MIB);
    }
}
