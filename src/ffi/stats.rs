//! The statistics as a C struct.

use super::extensible::impl_extensible;
use crate::base::stats::{Stats, with_stats_fields};
use std::mem::offset_of;

/// Statistics of a pool or of the process. Initialise it with `PINNED_INIT(pinned_stats_t)`.
#[repr(C)]
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct pinned_stats_t {
    pub struct_size: usize,
    /// All the memory held. It is the sum of the next four.
    pub held_bytes: u64,
    /// In blocks that callers own.
    pub in_use_bytes: u64,
    /// Idle, in any thread's cache or in a heap.
    pub cached_bytes: u64,
    /// Released, but the GPU may still use it.
    pub pending_bytes: u64,
    /// Released, but not reused because a use by the GPU cannot be tracked. `pinned_pool_invalidate` recovers it.
    pub quarantined_bytes: u64,
    /// The highest `held_bytes`.
    pub peak_held_bytes: u64,
    /// The highest `in_use_bytes`. It is exact for one thread on one pool. Otherwise it may include what other threads'
    /// caches held at the time. With `spare_bytes` it may also include 2 MiB for each thread.
    pub peak_in_use_bytes: u64,
    /// For a pool, its `max_bytes`, or 0. For the process, the limit that was set, or else the most that it could hold
    /// and register now.
    pub limit_bytes: u64,
    /// The part of `in_use_bytes` that callers requested. The rest is rounding.
    pub requested_bytes: u64,
    /// The caller's own memory that `pinned_register` has pinned. It is not part of `held_bytes`, and is 0 for a pool.
    pub registered_bytes: u64,
    /// The part of `held_bytes` and `registered_bytes` that is not pinned at all.
    pub pageable_bytes: u64,
    /// The part of `pending_bytes` that waits for a CUDA graph, or a layout, to be destroyed.
    pub graph_bytes: u64,
    /// The largest block that is available without growing.
    pub largest_free_bytes: u64,
    /// The number of blocks that callers own.
    pub in_use_blocks: u64,
    /// The number of free ranges. In a fixed-slot pool, the number of slots that are available without growing.
    pub free_blocks: u64,
    /// Requests served from memory already held. This and the following counters never decrease.
    pub hits: u64,
    /// Requests for which the pool grew.
    pub misses: u64,
    /// Well-formed requests that failed.
    pub failures: u64,
    /// Requests that waited at a limit.
    pub waits: u64,
    /// The total size of all requests served.
    pub served_bytes: u64,
    /// Nanoseconds spent allocating, pinning and freeing memory.
    pub driver_ns: u64,
}

impl_extensible!(pinned_stats_t, 176);

/// The struct expression fails to compile if either list has a field that the other lacks.
macro_rules! declare_conversion {
    ($($field:ident: $type:ty, $merge:ident $(, $default:ident)?;)*) => {
        impl pinned_stats_t {
            pub(super) fn new(stats: Stats) -> Self {
                Self { struct_size: size_of::<Self>(), $($field: stats.$field as u64,)* }
            }
        }

        const _: () = {
            let mut offset = size_of::<usize>();
            $(
                assert!(offset_of!(pinned_stats_t, $field) == offset, "the statistics are in a different order");
                offset += size_of::<u64>();
            )*
            assert!(size_of::<pinned_stats_t>() == offset);
        };
    };
}
with_stats_fields!(declare_conversion);
