//! The structs. Each starts with its size, has no hidden padding, and grows only at its end.

use std::ffi::{c_char, c_void};

/// What a [`pinned_pool_t`] is.
pub struct pinned_pool {
    _opaque: (),
}

/// A pool of pinned blocks. It is always handled by pointer.
pub type pinned_pool_t = pinned_pool;

/// A range of memory as a transport names it. Its fields are those of a NIXL descriptor. It is an array element, so it
/// has no `struct_size`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct pinned_descriptor_t {
    pub address: usize,
    pub length: usize,
    /// 0, as for all host memory.
    pub device_id: u64,
    /// `PINNED_MEMORY_DRAM`.
    pub memory_type: u32,
    /// 0 in this release.
    pub reserved: u32,
}

/// Is told how many of `total_bytes` are done: 0 first, then more every few milliseconds, and `total_bytes` last. It
/// runs on the calling thread. To cancel, return anything but 0: the call then undoes all its work, which WAITS for
/// running kernels, and fails with `PINNED_ERR_CANCELLED`.
pub type pinned_progress_callback_t =
    Option<unsafe extern "C" fn(done_bytes: u64, total_bytes: u64, user_data: *mut c_void) -> i32>;

/// Is told a `PINNED_REGION_*` event, on the thread that caused it. Each region that was added is removed once. To
/// refuse a new region, return anything but 0: the call that needed it then fails with `PINNED_ERR_CANCELLED`. It may
/// call the library, but cannot make its own pool grow.
pub type pinned_region_callback_t =
    Option<unsafe extern "C" fn(event: u32, region: *const pinned_descriptor_t, user_data: *mut c_void) -> i32>;

/// How to make a pool. Start from `PINNED_INIT(pinned_pool_config_t)`.
#[repr(C)]
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct pinned_pool_config_t {
    pub struct_size: usize,
    /// Pinned at creation, as by `pinned_pool_reserve`. Default: nothing.
    pub initial_bytes: usize,
    /// The most that the pool ever holds. Only its whole pages count. Registered and host-alloc regions never merge, so
    /// a pool of them can be full of idle memory that a larger block cannot use until a trim. With
    /// `PINNED_DEVICE_MAP`, an acquire gives that back itself. Default: no limit of its own.
    pub max_bytes: usize,
    /// Idle memory beyond this is given back, as IDLE MEMORY above says. Each thread's cache may hold a quarter as much
    /// again, up to 16 MiB, and memory goes in regions, or mapped pieces of 2 to 32 MiB, that have to be wholly idle.
    /// Default: keep everything; `PINNED_KEEP_NONE` keeps nothing.
    pub keep_bytes: usize,
    /// Makes a fixed-slot pool, in which any request up to this many bytes takes one slot. A larger one is served once,
    /// outside the slots, and counts toward `max_bytes` only. Default: a pool of mixed sizes.
    pub block_size: usize,
    /// Slots pinned at creation, as one region that is registered in chunks of whole slots. Default: none.
    pub initial_blocks: usize,
    /// The most slots that are out at once. Default: no limit.
    pub max_blocks: usize,
    /// For messages. It is copied. Default: none.
    pub name: *const c_char,
    /// Any of `PINNED_DEVICE_MAP`, `PINNED_WRITE_COMBINED`, `PINNED_ALLOW_PAGEABLE`, `PINNED_PAGEABLE_AT_LIMIT`,
    /// `PINNED_REQUIRE_CUDA`, `PINNED_NO_OVERSIZE`, `PINNED_SHAREABLE`, `PINNED_INHERIT` and `PINNED_TRANSPORT`.
    pub flags: u32,
    /// A `PINNED_BACKING_*` value. Default: registered with `PINNED_DEVICE_MAP`, for initial slots, and for later ones
    /// unless `keep_bytes` is set. Else mapped, whose quirks `pinned_pool_create` lists.
    pub backing: u32,
    /// A `PINNED_GPU_*` value: whose context pins the memory. Every GPU can use it. Default: the current GPU.
    pub gpu_kind: u32,
    /// The ordinal, for `PINNED_GPU_ORDINAL`.
    pub gpu: i32,
    /// A `PINNED_NUMA_*` value. Default: near the GPU.
    pub numa_kind: u32,
    /// The node, for `PINNED_NUMA_NODE`.
    pub numa_node: i32,
    /// A `PINNED_HUGE_PAGES_*` value. Default: prefer them.
    pub huge_pages: u32,
    /// The most threads that bring pages in. They never pass what the affinity mask and the CPU quota allow, or 32.
    /// Default: that many, but three quarters of the CPUs while chunks are registered.
    pub threads: u32,
    /// Follows the pinning of the initial memory. Default: none.
    pub progress: pinned_progress_callback_t,
    /// Passed to `progress`.
    pub progress_data: *mut c_void,
    /// Follows the regions of a pool with `PINNED_TRANSPORT`, the initial ones too. Default: none.
    pub region_callback: pinned_region_callback_t,
    /// Passed to `region_callback`. Keep it alive until the last region is removed, which is in
    /// `pinned_pool_destroy`. Under blocks that are then out, quarantined or in a graph, it is in a later
    /// `pinned_trim`.
    pub region_data: *mut c_void,
}

/// Options of `pinned_alloc_with`. Start from `PINNED_INIT(pinned_alloc_options_t)`.
#[repr(C)]
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct pinned_alloc_options_t {
    pub struct_size: usize,
    /// A power of two, up to 1 GiB. Default, and least: 256 bytes, or 4096 for a block of 4 KiB and more.
    pub alignment: usize,
    /// The unit in which the caller copies: each multiple of this many bytes from the start can be copied in one call.
    /// Above 64 MiB the memory is then registered in chunks, which is twice as fast, and holds other threads' launches
    /// up for milliseconds at a time. At most the size. Default: one copy can span the whole block.
    pub block_size: usize,
    /// As for `pinned_alloc`.
    pub flags: u32,
    /// A `PINNED_BACKING_*` value. Default: registered, or host-alloc where kernels would find registered memory at
    /// another address, as on WSL2.
    pub backing: u32,
    /// A `PINNED_GPU_*` value: whose context pins the memory. Every GPU can use it. Default: the current GPU.
    pub gpu_kind: u32,
    /// The ordinal, for `PINNED_GPU_ORDINAL`.
    pub gpu: i32,
    /// A `PINNED_NUMA_*` value. Default: near the GPU.
    pub numa_kind: u32,
    /// The node, for `PINNED_NUMA_NODE`.
    pub numa_node: i32,
    /// A `PINNED_HUGE_PAGES_*` value. Default: prefer them.
    pub huge_pages: u32,
    /// The most threads that bring pages in. They never pass what the affinity mask and the CPU quota allow, or 32.
    /// Default: that many, but three quarters of the CPUs while chunks are registered.
    pub threads: u32,
    /// Follows the pinning. Default: none.
    pub progress: pinned_progress_callback_t,
    /// Passed to `progress`.
    pub progress_data: *mut c_void,
}

/// Options of `pinned_register_with` and `pinned_import`. Start from `PINNED_INIT(pinned_register_options_t)`.
#[repr(C)]
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct pinned_register_options_t {
    pub struct_size: usize,
    /// As in `pinned_alloc_options_t`.
    pub block_size: usize,
    /// As for `pinned_register`. An import also takes `PINNED_INHERIT`.
    pub flags: u32,
    /// A `PINNED_GPU_*` value: whose context pins the memory. Every GPU can use it. Default: the current GPU.
    pub gpu_kind: u32,
    /// The ordinal, for `PINNED_GPU_ORDINAL`.
    pub gpu: i32,
    /// A `PINNED_NUMA_*` value: on whose CPUs the pages that are not in memory yet are first touched. The others stay
    /// where they are. Default: near the GPU.
    pub numa_kind: u32,
    /// The node, for `PINNED_NUMA_NODE`.
    pub numa_node: i32,
    /// The most threads that bring pages in. They never pass what the affinity mask and the CPU quota allow, or 32.
    /// Default: that many, but three quarters of the CPUs while chunks are registered.
    pub threads: u32,
    /// Follows the pinning. Default: none.
    pub progress: pinned_progress_callback_t,
    /// Passed to `progress`.
    pub progress_data: *mut c_void,
}

/// What another process needs to map a block. Start from `PINNED_INIT(pinned_export_t)`.
#[repr(C)]
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct pinned_export_t {
    pub struct_size: usize,
    /// Where the block starts in the file.
    pub offset: usize,
    /// The bytes of the file: all of the region that the block lies in.
    pub size: usize,
    /// The `block_size` with which an import can copy each block of the region in one call.
    pub block_size: usize,
    /// A new descriptor with `FD_CLOEXEC`, which the caller closes.
    pub fd: i32,
    /// 0 in this release.
    pub reserved: u32,
}

/// Options of `pinned_pool_acquire_with`. Start from `PINNED_INIT(pinned_acquire_options_t)`.
#[repr(C)]
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct pinned_acquire_options_t {
    pub struct_size: usize,
    /// A power of two, up to 1 GiB. Default, and least: 256 bytes, or 4096 for a block of 4 KiB and more.
    pub alignment: usize,
    /// How many microseconds to wait at the pool's limit, or `PINNED_WAIT_FOREVER`. Default: do not wait.
    pub timeout_us: u64,
    /// `PINNED_ZERO`, or 0.
    pub flags: u32,
    /// Must be 0.
    pub reserved: u32,
}

/// What `pinned_query` tells of a block or a registration. Start from `PINNED_INIT(pinned_info_t)`.
#[repr(C)]
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct pinned_info_t {
    pub struct_size: usize,
    /// Its start.
    pub base: *mut c_void,
    /// The bytes that were asked for, or a slot's `block_size`.
    pub size: usize,
    /// The address of `base` for kernels, or NULL if CUDA has not pinned it.
    pub device_ptr: *mut c_void,
    /// The start of the range around the queried address that one copy may span. It holds the whole block, unless that
    /// was given a `block_size`.
    pub region_base: *mut c_void,
    /// The bytes of that range.
    pub region_size: usize,
    /// Which of `PINNED_PORTABLE`, `PINNED_DEVICE_MAP`, `PINNED_WRITE_COMBINED` and `PINNED_READ_ONLY` hold.
    pub flags: u32,
    /// What it is now, never `PINNED_BACKING_AUTO`. It is `PINNED_BACKING_PAGEABLE` if any part is not pinned.
    pub backing: u32,
    /// The NUMA node of its first page, or -1 if the system does not tell.
    pub numa_node: i32,
    /// The share of its region that is on huge pages, rounded down. 0 where `page_size` is.
    pub huge_page_percent: u32,
    /// The smallest pages of its region, leaving out ends that are too short for a huge one. It is 0 if the system does
    /// not tell: for mapped and host-alloc memory, and before Linux 6.7 for a registration.
    pub page_size: usize,
    /// A `PINNED_KIND_*` value, which tells the call that ends it.
    pub kind: u32,
    /// 0 in this release.
    pub reserved: u32,
}

/// Statistics of a pool or of the process. Start from `PINNED_INIT(pinned_stats_t)`.
#[repr(C)]
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct pinned_stats_t {
    pub struct_size: usize,
    /// All the memory held. It is the sum of the next four.
    pub held_bytes: u64,
    /// In blocks that callers have.
    pub in_use_bytes: u64,
    /// Idle, in any thread's cache or in a heap.
    pub cached_bytes: u64,
    /// Released, but the GPU may still use it.
    pub pending_bytes: u64,
    /// Released, but not reused because a use by the GPU cannot be followed. `pinned_pool_invalidate` recovers it.
    pub quarantined_bytes: u64,
    /// The highest `held_bytes`.
    pub peak_held_bytes: u64,
    /// The highest `in_use_bytes`. Exact for one thread on one pool; else it may include what other caches held then.
    pub peak_in_use_bytes: u64,
    /// For a pool, its `max_bytes`, or 0. For the process, the limit that was set, or else the most that it could hold
    /// and register now.
    pub limit_bytes: u64,
    /// What callers asked for, of `in_use_bytes`. The rest is rounding.
    pub requested_bytes: u64,
    /// The caller's own memory in `pinned_register`. It is not part of `held_bytes`, and is 0 for a pool.
    pub registered_bytes: u64,
    /// Of `held_bytes` and `registered_bytes`, what is not pinned at all.
    pub pageable_bytes: u64,
    /// Of `pending_bytes`, what waits for a CUDA graph to be destroyed.
    pub graph_bytes: u64,
    /// The largest block to be had without growing.
    pub largest_free_bytes: u64,
    /// Blocks that callers have.
    pub in_use_blocks: u64,
    /// Separate free ranges; in a fixed-slot pool, the slots to be had without growing.
    pub free_blocks: u64,
    /// Requests served from memory already held. This and the following only rise.
    pub hits: u64,
    /// Requests for which the pool grew.
    pub misses: u64,
    /// Well-formed requests that failed.
    pub failures: u64,
    /// Requests that waited at a limit.
    pub waits: u64,
    /// The bytes of all requests served.
    pub served_bytes: u64,
    /// Nanoseconds spent getting, pinning and returning memory.
    pub driver_ns: u64,
}
