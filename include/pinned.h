/*
 * pinned: allocates, registers and pools CUDA page-locked host memory.
 * SPDX-License-Identifier: MIT OR Apache-2.0
 *
 * LINKING    find_package(pinned), then pinned::pinned or pinned::static; or `pkg-config pinned`. No CUDA header or
 *            library is needed: the driver is loaded at first use. With no GPU, memory is locked by the OS instead.
 *
 * ERRORS     On failure an out pointer is NULL, nothing else has changed, and pinned_last_error() tells why.
 *            But a release consumes a valid block even if it fails, and the calls that can fail halfway, such as a
 *            trim or a copy, say what they leave.
 *
 * STRUCTS    Start each from PINNED_INIT(type). Zero in a field, or a NULL input struct, means the default. Structs
 *            grow only at their end: a program built against any release works with every later one. A newer program
 *            works too while the fields that this release lacks are zero. An output struct's struct_size is set to the
 *            bytes that were filled.
 *
 * BLOCKS     Sizes are in bytes. Size 0 succeeds and gives NULL, and releasing NULL, recording its use
 *            or waiting for it succeeds. Blocks are aligned to 256 bytes, and from 4 KiB up to 4096, so direct I/O works.
 *            Those of pinned_alloc, and of a PINNED_DEVICE_MAP pool of mixed sizes, are aligned to 512, as textures need.
 *            One copy can span a whole block, unless the caller asked for chunks with a block_size.
 *
 * THREADS    Every function is thread-safe, except that destroying a handle must not race with calls on it. Any thread
 *            may release what another acquired. The thread's CUDA context and capture mode are left as they were.
 *
 * RELEASING                                                  the block is reused                       the caller waits
 *            pinned_free, pinned_pool_release                after its recorded uses; for any other    no
 *                                                            use we take the caller's word
 *            pinned_free_after, pinned_pool_release_after    after those, and after what is queued     no
 *                                                            on this stream
 *            pinned_free_sync: THE DROP-IN FOR cudaFreeHost  after all work on every GPU in use        yes
 *
 * WAITING    Only calls marked WAITS ever wait for the GPU; pinned_free is one, for a dedicated region alone. Every call
 *            is safe while any thread captures a graph, but one that names a stream must not race with the start of
 *            that stream's capture. On a GPU that walks the host's page tables, such as Grace, a wait for every GPU ruins
 *            the captures that are open.
 *
 * IDLE       Unpinning registered or host-alloc memory waits for running kernels, so a release never does it. What a
 * MEMORY     pool holds of it beyond what it keeps goes back in the next call that WAITS for running kernels anyway,
 *            whichever pool that call is for. But a pool that has max_bytes and lacks PINNED_DEVICE_MAP gives it back only
 *            in a trim. Mapped memory goes back at the release.
 *
 * CONTEXTS   Destroying a context, or resetting a device, must not race with our calls while uses on its streams are
 *            uncollected. To collect them, synchronize and call pinned_stats. Nor may it race with a call that WAITS
 *            for every GPU, or with a thread's first use of a stream. After a reset, call pinned_invalidate.
 *
 * FORK       In a child forked after first use, calls fail with PINNED_ERR_FORKED, but releases succeed and do nothing.
 *
 * VERSIONS   Later releases may add statuses, flags and other constants, also to what an output or a callback is given,
 *            and may give a reserved field a meaning. They may reword messages, and tune what the library chooses by
 *            itself: the default backing, the sizes of caches and staging, thresholds, and numbers of threads.
 */

#ifndef PINNED_H
#define PINNED_H

/* Generated from src/ffi by `make header`. Do not edit. */

#include <stddef.h>
#include <stdint.h>

#define PINNED_VERSION_MAJOR 0
#define PINNED_VERSION_MINOR 1
#define PINNED_VERSION_PATCH 0
/** The header's version as one number: 1.2.3 is 1002003. */
#define PINNED_VERSION (PINNED_VERSION_MAJOR * 1000000 + PINNED_VERSION_MINOR * 1000 + PINNED_VERSION_PATCH)

/** Initialises a struct to its size and all defaults: pinned_stats_t stats = PINNED_INIT(pinned_stats_t); */
#ifdef __cplusplus
extern "C++" template <class Struct> constexpr Struct pinned_initial_value() {
  Struct value{};
  value.struct_size = sizeof(Struct);
  return value;
}
#define PINNED_INIT(type) (::pinned_initial_value<type>())
#else
#define PINNED_INIT(type) {.struct_size = sizeof(type)}
#endif

/**
 * Flag: every context may use the memory. It always holds for memory that CUDA pins.
 */
#define PINNED_PORTABLE 1

/**
 * Flag: kernels may use the memory, at `device_ptr`. That always holds for memory that CUDA pins. A pool that is made
 * with this flag also answers every CUDA call as `cudaHostAlloc`'s memory does: see `pinned_pool_create`.
 */
#define PINNED_DEVICE_MAP 2

/**
 * Flag, for allocation and pools: write-combined memory, which the CPU reads very slowly.
 */
#define PINNED_WRITE_COMBINED 4

/**
 * Flag, for registration: the GPU only reads. A read-only mapping needs it, as does a shared mapping of a disk file.
 */
#define PINNED_READ_ONLY 8

/**
 * Flag, for allocation and acquiring: the block is zeroed. Without it the contents are unspecified.
 */
#define PINNED_ZERO 16

/**
 * Flag, for allocation, registration and pools: if the driver or the OS refuses to pin, give pageable memory instead of
 * an error. Limits still hold, and count that memory. To go past them, see `PINNED_PAGEABLE_AT_LIMIT`.
 */
#define PINNED_ALLOW_PAGEABLE 32

/**
 * Flag, for allocation, registration and pools: with no GPU, fail instead of giving OS-locked or pageable memory.
 */
#define PINNED_REQUIRE_CUDA 64

/**
 * Flag, for fixed-slot pools: refuse a request above `block_size` instead of serving it outside the slots.
 */
#define PINNED_NO_OVERSIZE 128

/**
 * Flag, for allocation and pools: other processes can map the memory. See `pinned_export`.
 */
#define PINNED_SHAREABLE 256

/**
 * Flag, for allocation, pools and imports: forked children can read the memory. They can without it too, except
 * for dedicated regions, the initial memory of a fixed-slot pool, and memory that is registered because the request
 * says so. As with `cudaHostAlloc`, the memory is shared with the child: `fork` copies nothing, and each sees the
 * other's writes.
 */
#define PINNED_INHERIT 512

/**
 * Flag, for pools: the pool feeds a transport such as NIXL. It is made of registered regions that never merge, so each
 * block lies in one, and only a trim, an invalidate or a destroy takes one away.
 */
#define PINNED_TRANSPORT 1024

/**
 * Flag, for copiers: never launch a kernel, so that copies take no multiprocessor from other work.
 */
#define PINNED_NO_KERNEL 2048

/**
 * Flag, for copiers: the CPU always copies with `memcpy`. By default a copier times this and the next on its own
 * copies of 64 MiB and more, and takes the faster.
 */
#define PINNED_CACHED_STORES 4096

/**
 * Flag, for copiers: the CPU's stores always bypass its caches, if it has AVX.
 */
#define PINNED_STREAMING_STORES 8192

/**
 * Flag, for allocation and pools: `PINNED_ALLOW_PAGEABLE`, and where a limit would refuse the request, after any
 * timeout, give pageable memory that no limit counts. It must still fit in the machine and the cgroup. Kernels and
 * memsets cannot use such a block, whatever the other flags say. It is released like any other, and shows in
 * `pinned_stats` but not in its pool's. Not with `PINNED_SHAREABLE` or `PINNED_TRANSPORT`.
 */
#define PINNED_PAGEABLE_AT_LIMIT 16384

/**
 * Backing: the best one for the purpose and the machine, or what the variable `PINNED_BACKING` names. If the driver
 * refuses it, the next one stands in: mapped, then registered, then host-alloc. No backing shares a bit with a flag.
 */
#define PINNED_BACKING_AUTO 0

/**
 * Backing: made by `cuMemCreate` in one growing range. Getting and returning it stalls no other thread, but
 * some CUDA calls mistake or refuse it: see `pinned_pool_create`.
 */
#define PINNED_BACKING_MAPPED 16777216

/**
 * Backing: huge pages given to `cuMemHostRegister`. The fastest to get; returning it waits for running kernels.
 */
#define PINNED_BACKING_REGISTERED 33554432

/**
 * Backing: from `cuMemHostAlloc`. The only one that can be write-combined; returning it waits for running kernels.
 */
#define PINNED_BACKING_HOST_ALLOC 50331648

/**
 * Backing: locked with `mlock`, and unknown to CUDA. The default with no GPU.
 */
#define PINNED_BACKING_OS_LOCKED 67108864

/**
 * Backing: not pinned at all. With no GPU, the default for memory past `RLIMIT_MEMLOCK`.
 */
#define PINNED_BACKING_PAGEABLE 83886080

/**
 * GPU kind: the caller's current GPU, else one that the process already uses, else the first. `gpu` must be 0.
 */
#define PINNED_GPU_CURRENT 0

/**
 * GPU kind: the GPU whose CUDA ordinal is in `gpu`.
 */
#define PINNED_GPU_ORDINAL 1

/**
 * NUMA kind: the node nearest to the GPU, or another when that is full. `numa_node` must be 0.
 */
#define PINNED_NUMA_NEAR_GPU 0

/**
 * NUMA kind: the node in `numa_node`, and no other.
 */
#define PINNED_NUMA_NODE 1

/**
 * NUMA kind: wherever the system, or a policy such as numactl's, puts it. `numa_node` must be 0.
 */
#define PINNED_NUMA_ANYWHERE 2

/**
 * Huge pages: transparent ones, as far as the system gives them. Every other value needs memory whose pages the driver
 * does not make, so it turns `PINNED_BACKING_AUTO` into registered memory.
 */
#define PINNED_HUGE_PAGES_PREFER 0

/**
 * Huge pages: reserved ones if there are enough, else transparent ones, else `PINNED_ERR_OUT_OF_MEMORY`. As with the
 * next two, regions are rounded up to whole huge pages.
 */
#define PINNED_HUGE_PAGES_REQUIRE 1

/**
 * Huge pages: transparent ones, or `PINNED_ERR_OUT_OF_MEMORY`.
 */
#define PINNED_HUGE_PAGES_REQUIRE_TRANSPARENT 2

/**
 * Huge pages: those of the default size that `vm.nr_hugepages` reserves, or `PINNED_ERR_OUT_OF_MEMORY`.
 */
#define PINNED_HUGE_PAGES_REQUIRE_RESERVED 3

/**
 * Huge pages: none.
 */
#define PINNED_HUGE_PAGES_OFF 4

/**
 * Kind of memory: a block, for a `pinned_free*`.
 */
#define PINNED_KIND_BLOCK 1

/**
 * Kind of memory: a registration or an import, for `pinned_unregister`.
 */
#define PINNED_KIND_REGISTRATION 2

/**
 * Region event: the region is pinned, and no block has been cut from it yet.
 */
#define PINNED_REGION_ADDED 1

/**
 * Region event: the region is idle, and is about to be unpinned.
 */
#define PINNED_REGION_REMOVED 2

/**
 * Memory type: host memory. It has the value of NIXL's `DRAM_SEG`.
 */
#define PINNED_MEMORY_DRAM 0

/**
 * For `keep_bytes`: keep no idle memory.
 */
#define PINNED_KEEP_NONE 1

/**
 * For `timeout_us`: no deadline.
 */
#define PINNED_WAIT_FOREVER UINT64_MAX

/**
 * Log level: memory is not what was hoped for or could not be given back, or `PINNED_CHECK` found a fault.
 */
#define PINNED_LOG_WARNING 1

/**
 * Log level: a pool grew or shrank.
 */
#define PINNED_LOG_INFO 2

/**
 * `PINNED_OK` or a `PINNED_ERR_*` value. Later releases may add more.
 */
typedef int32_t pinned_status_t;

/**
 * Is told how many of `total_bytes` are done: 0 first, then more every few milliseconds, and `total_bytes` last. It
 * runs on the calling thread. To cancel, return anything but 0: the call then undoes all its work, which WAITS for
 * running kernels, and fails with `PINNED_ERR_CANCELLED`.
 */
typedef int32_t (*pinned_progress_callback_t)(uint64_t done_bytes, uint64_t total_bytes, void *user_data);

/**
 * Options of `pinned_alloc_with`. Start from `PINNED_INIT(pinned_alloc_options_t)`.
 */
typedef struct pinned_alloc_options_t {
  size_t struct_size;
  /**
   * A power of two, up to 1 GiB. Default, and least: 256 bytes, or 4096 for a block of 4 KiB and more.
   */
  size_t alignment;
  /**
   * The unit in which the caller copies: each multiple of this many bytes from the start can be copied in one call.
   * Above 64 MiB the memory is then registered in chunks, which is twice as fast, and holds other threads' launches
   * up for milliseconds at a time. At most the size. Default: one copy can span the whole block.
   */
  size_t block_size;
  /**
   * As for `pinned_alloc`.
   */
  uint32_t flags;
  /**
   * A `PINNED_BACKING_*` value. Default: registered, or host-alloc where kernels would find registered memory at
   * another address, as on WSL2.
   */
  uint32_t backing;
  /**
   * A `PINNED_GPU_*` value: whose context pins the memory. Every GPU can use it. Default: the current GPU.
   */
  uint32_t gpu_kind;
  /**
   * The ordinal, for `PINNED_GPU_ORDINAL`.
   */
  int32_t gpu;
  /**
   * A `PINNED_NUMA_*` value. Default: near the GPU.
   */
  uint32_t numa_kind;
  /**
   * The node, for `PINNED_NUMA_NODE`.
   */
  int32_t numa_node;
  /**
   * A `PINNED_HUGE_PAGES_*` value. Default: prefer them.
   */
  uint32_t huge_pages;
  /**
   * The most threads that bring pages in. They never pass what the affinity mask and the CPU quota allow, or 32.
   * Default: that many, but three quarters of the CPUs while chunks are registered.
   */
  uint32_t threads;
  /**
   * Follows the pinning. Default: none.
   */
  pinned_progress_callback_t progress;
  /**
   * Passed to `progress`.
   */
  void *progress_data;
} pinned_alloc_options_t;

/**
 * Options of `pinned_register_with` and `pinned_import`. Start from `PINNED_INIT(pinned_register_options_t)`.
 */
typedef struct pinned_register_options_t {
  size_t struct_size;
  /**
   * As in `pinned_alloc_options_t`.
   */
  size_t block_size;
  /**
   * As for `pinned_register`. An import also takes `PINNED_INHERIT`.
   */
  uint32_t flags;
  /**
   * A `PINNED_GPU_*` value: whose context pins the memory. Every GPU can use it. Default: the current GPU.
   */
  uint32_t gpu_kind;
  /**
   * The ordinal, for `PINNED_GPU_ORDINAL`.
   */
  int32_t gpu;
  /**
   * A `PINNED_NUMA_*` value: on whose CPUs the pages that are not in memory yet are first touched. The others stay
   * where they are. Default: near the GPU.
   */
  uint32_t numa_kind;
  /**
   * The node, for `PINNED_NUMA_NODE`.
   */
  int32_t numa_node;
  /**
   * The most threads that bring pages in. They never pass what the affinity mask and the CPU quota allow, or 32.
   * Default: that many, but three quarters of the CPUs while chunks are registered.
   */
  uint32_t threads;
  /**
   * Follows the pinning. Default: none.
   */
  pinned_progress_callback_t progress;
  /**
   * Passed to `progress`.
   */
  void *progress_data;
} pinned_register_options_t;

/**
 * What `pinned_query` tells of a block or a registration. Start from `PINNED_INIT(pinned_info_t)`.
 */
typedef struct pinned_info_t {
  size_t struct_size;
  /**
   * Its start.
   */
  void *base;
  /**
   * The bytes that were asked for, or a slot's `block_size`.
   */
  size_t size;
  /**
   * The address of `base` for kernels, or NULL if CUDA has not pinned it.
   */
  void *device_ptr;
  /**
   * The start of the range around the queried address that one copy may span. It holds the whole block, unless that
   * was given a `block_size`.
   */
  void *region_base;
  /**
   * The bytes of that range.
   */
  size_t region_size;
  /**
   * Which of `PINNED_PORTABLE`, `PINNED_DEVICE_MAP`, `PINNED_WRITE_COMBINED` and `PINNED_READ_ONLY` hold.
   */
  uint32_t flags;
  /**
   * What it is now, never `PINNED_BACKING_AUTO`. It is `PINNED_BACKING_PAGEABLE` if any part is not pinned.
   */
  uint32_t backing;
  /**
   * The NUMA node of its first page, or -1 if the system does not tell.
   */
  int32_t numa_node;
  /**
   * The share of its region that is on huge pages, rounded down. 0 where `page_size` is.
   */
  uint32_t huge_page_percent;
  /**
   * The smallest pages of its region, leaving out ends that are too short for a huge one. It is 0 if the system does
   * not tell: for mapped and host-alloc memory, and before Linux 6.7 for a registration.
   */
  size_t page_size;
  /**
   * A `PINNED_KIND_*` value, which tells the call that ends it.
   */
  uint32_t kind;
  /**
   * 0 in this release.
   */
  uint32_t reserved;
} pinned_info_t;

/**
 * A range of memory as a transport names it. Its fields are those of a NIXL descriptor. It is an array element, so it
 * has no `struct_size`.
 */
typedef struct pinned_descriptor_t {
  size_t address;
  size_t length;
  /**
   * 0, as for all host memory.
   */
  uint64_t device_id;
  /**
   * `PINNED_MEMORY_DRAM`.
   */
  uint32_t memory_type;
  /**
   * 0 in this release.
   */
  uint32_t reserved;
} pinned_descriptor_t;

/**
 * Is told a `PINNED_REGION_*` event, on the thread that caused it. Each region that was added is removed once. To
 * refuse a new region, return anything but 0: the call that needed it then fails with `PINNED_ERR_CANCELLED`. It may
 * call the library, but cannot make its own pool grow.
 */
typedef int32_t (*pinned_region_callback_t)(uint32_t event, const struct pinned_descriptor_t *region, void *user_data);

/**
 * How to make a pool. Start from `PINNED_INIT(pinned_pool_config_t)`.
 */
typedef struct pinned_pool_config_t {
  size_t struct_size;
  /**
   * Pinned at creation, as by `pinned_pool_reserve`. Default: nothing.
   */
  size_t initial_bytes;
  /**
   * The most that the pool ever holds. Only its whole pages count. Registered and host-alloc regions never merge, so
   * a pool of them can be full of idle memory that a larger block cannot use until a trim. With
   * `PINNED_DEVICE_MAP`, an acquire gives that back itself. Default: no limit of its own.
   */
  size_t max_bytes;
  /**
   * Idle memory beyond this is given back, as IDLE MEMORY above says. Each thread's cache may hold a quarter as much
   * again, up to 16 MiB, and memory goes in regions, or mapped pieces of 2 to 32 MiB, that have to be wholly idle.
   * Default: keep everything; `PINNED_KEEP_NONE` keeps nothing.
   */
  size_t keep_bytes;
  /**
   * Makes a fixed-slot pool, in which any request up to this many bytes takes one slot. A larger one is served once,
   * outside the slots, and counts toward `max_bytes` only. Default: a pool of mixed sizes.
   */
  size_t block_size;
  /**
   * Slots pinned at creation, as one region that is registered in chunks of whole slots. Default: none.
   */
  size_t initial_blocks;
  /**
   * The most slots that are out at once. Default: no limit.
   */
  size_t max_blocks;
  /**
   * For messages. It is copied. Default: none.
   */
  const char *name;
  /**
   * Any of `PINNED_DEVICE_MAP`, `PINNED_WRITE_COMBINED`, `PINNED_ALLOW_PAGEABLE`, `PINNED_PAGEABLE_AT_LIMIT`,
   * `PINNED_REQUIRE_CUDA`, `PINNED_NO_OVERSIZE`, `PINNED_SHAREABLE`, `PINNED_INHERIT` and `PINNED_TRANSPORT`.
   */
  uint32_t flags;
  /**
   * A `PINNED_BACKING_*` value. Default: registered with `PINNED_DEVICE_MAP`, for initial slots, and for later ones
   * unless `keep_bytes` is set. Else mapped, whose quirks `pinned_pool_create` lists.
   */
  uint32_t backing;
  /**
   * A `PINNED_GPU_*` value: whose context pins the memory. Every GPU can use it. Default: the current GPU.
   */
  uint32_t gpu_kind;
  /**
   * The ordinal, for `PINNED_GPU_ORDINAL`.
   */
  int32_t gpu;
  /**
   * A `PINNED_NUMA_*` value. Default: near the GPU.
   */
  uint32_t numa_kind;
  /**
   * The node, for `PINNED_NUMA_NODE`.
   */
  int32_t numa_node;
  /**
   * A `PINNED_HUGE_PAGES_*` value. Default: prefer them.
   */
  uint32_t huge_pages;
  /**
   * The most threads that bring pages in. They never pass what the affinity mask and the CPU quota allow, or 32.
   * Default: that many, but three quarters of the CPUs while chunks are registered.
   */
  uint32_t threads;
  /**
   * Follows the pinning of the initial memory. Default: none.
   */
  pinned_progress_callback_t progress;
  /**
   * Passed to `progress`.
   */
  void *progress_data;
  /**
   * Follows the regions of a pool with `PINNED_TRANSPORT`, the initial ones too. Default: none.
   */
  pinned_region_callback_t region_callback;
  /**
   * Passed to `region_callback`. Keep it alive until the last region is removed, which is in
   * `pinned_pool_destroy`. Under blocks that are then out, quarantined or in a graph, it is in a later
   * `pinned_trim`.
   */
  void *region_data;
} pinned_pool_config_t;

/**
 * A pool of pinned blocks. It is always handled by pointer.
 */
typedef struct pinned_pool pinned_pool_t;

/**
 * Options of `pinned_pool_acquire_with`. Start from `PINNED_INIT(pinned_acquire_options_t)`.
 */
typedef struct pinned_acquire_options_t {
  size_t struct_size;
  /**
   * A power of two, up to 1 GiB. Default, and least: 256 bytes, or 4096 for a block of 4 KiB and more.
   */
  size_t alignment;
  /**
   * How many microseconds to wait at the pool's limit, or `PINNED_WAIT_FOREVER`. Default: do not wait.
   */
  uint64_t timeout_us;
  /**
   * `PINNED_ZERO`, or 0.
   */
  uint32_t flags;
  /**
   * Must be 0.
   */
  uint32_t reserved;
} pinned_acquire_options_t;

/**
 * Statistics of a pool or of the process. Start from `PINNED_INIT(pinned_stats_t)`.
 */
typedef struct pinned_stats_t {
  size_t struct_size;
  /**
   * All the memory held. It is the sum of the next four.
   */
  uint64_t held_bytes;
  /**
   * In blocks that callers have.
   */
  uint64_t in_use_bytes;
  /**
   * Idle, in any thread's cache or in a heap.
   */
  uint64_t cached_bytes;
  /**
   * Released, but the GPU may still use it.
   */
  uint64_t pending_bytes;
  /**
   * Released, but not reused because a use by the GPU cannot be followed. `pinned_pool_invalidate` recovers it.
   */
  uint64_t quarantined_bytes;
  /**
   * The highest `held_bytes`.
   */
  uint64_t peak_held_bytes;
  /**
   * The highest `in_use_bytes`. Exact for one thread on one pool; else it may include what other caches held then.
   */
  uint64_t peak_in_use_bytes;
  /**
   * For a pool, its `max_bytes`, or 0. For the process, the limit that was set, or else the most that it could hold
   * and register now.
   */
  uint64_t limit_bytes;
  /**
   * What callers asked for, of `in_use_bytes`. The rest is rounding.
   */
  uint64_t requested_bytes;
  /**
   * The caller's own memory in `pinned_register`. It is not part of `held_bytes`, and is 0 for a pool.
   */
  uint64_t registered_bytes;
  /**
   * Of `held_bytes` and `registered_bytes`, what is not pinned at all.
   */
  uint64_t pageable_bytes;
  /**
   * Of `pending_bytes`, what waits for a CUDA graph to be destroyed.
   */
  uint64_t graph_bytes;
  /**
   * The largest block to be had without growing.
   */
  uint64_t largest_free_bytes;
  /**
   * Blocks that callers have.
   */
  uint64_t in_use_blocks;
  /**
   * Separate free ranges; in a fixed-slot pool, the slots to be had without growing.
   */
  uint64_t free_blocks;
  /**
   * Requests served from memory already held. This and the following only rise.
   */
  uint64_t hits;
  /**
   * Requests for which the pool grew.
   */
  uint64_t misses;
  /**
   * Well-formed requests that failed.
   */
  uint64_t failures;
  /**
   * Requests that waited at a limit.
   */
  uint64_t waits;
  /**
   * The bytes of all requests served.
   */
  uint64_t served_bytes;
  /**
   * Nanoseconds spent getting, pinning and returning memory.
   */
  uint64_t driver_ns;
} pinned_stats_t;

/**
 * A `cudaStream_t` or `CUstream`, with no cast. NULL is the legacy default stream, which does not cover non-blocking
 * streams; a program built with a per-thread default stream passes `cudaStreamPerThread` for that. Both need a current
 * context. With no GPU a stream is ignored.
 */
typedef struct CUstream_st *pinned_stream_t;

/**
 * What another process needs to map a block. Start from `PINNED_INIT(pinned_export_t)`.
 */
typedef struct pinned_export_t {
  size_t struct_size;
  /**
   * Where the block starts in the file.
   */
  size_t offset;
  /**
   * The bytes of the file: all of the region that the block lies in.
   */
  size_t size;
  /**
   * The `block_size` with which an import can copy each block of the region in one call.
   */
  size_t block_size;
  /**
   * A new descriptor with `FD_CLOEXEC`, which the caller closes.
   */
  int32_t fd;
  /**
   * 0 in this release.
   */
  uint32_t reserved;
} pinned_export_t;

/**
 * How to make a copier. Start from `PINNED_INIT(pinned_copier_config_t)`.
 */
typedef struct pinned_copier_config_t {
  size_t struct_size;
  /**
   * The pinned memory that pageable memory and files pass through: 1 MiB at least. One call takes half of it at
   * most. Default: 64 MiB.
   */
  size_t staging_bytes;
  /**
   * The threads that work on one copy, the caller's among them, so 1 starts none. Default: 16, or as many as the
   * affinity mask and the CPU quota allow.
   */
  uint32_t threads;
  /**
   * `PINNED_NO_KERNEL`, and one of `PINNED_CACHED_STORES` and `PINNED_STREAMING_STORES`.
   */
  uint32_t flags;
  /**
   * A `PINNED_GPU_*` value: the GPU that the staging is near, and whose primary and green contexts have the kernel.
   * A stream of any other context works too, without the kernel. Default: the current GPU.
   */
  uint32_t gpu_kind;
  /**
   * The ordinal, for `PINNED_GPU_ORDINAL`.
   */
  int32_t gpu;
} pinned_copier_config_t;

/**
 * Copies between the host and a GPU. It is always handled by pointer.
 */
typedef struct pinned_copier pinned_copier_t;

/**
 * One copy of a batch. It is an array element, so it has no `struct_size`.
 */
typedef struct pinned_copy_t {
  void *dst;
  const void *src;
  size_t size;
} pinned_copy_t;

/**
 * A copier's limits and use. Start from `PINNED_INIT(pinned_copier_stats_t)`.
 */
typedef struct pinned_copier_stats_t {
  size_t struct_size;
  /**
   * Its staging memory, which `pinned_stats` counts as in use.
   */
  uint64_t staging_bytes;
  /**
   * Of that, what calls have, or the GPU may still use.
   */
  uint64_t staging_in_use_bytes;
  /**
   * Of that, what is not reused because a use by the GPU cannot be followed. `pinned_invalidate` recovers it.
   */
  uint64_t staging_quarantined_bytes;
  /**
   * The most that was taken at once, counting what the GPU had finished with but was not yet asked about.
   */
  uint64_t peak_staging_bytes;
  /**
   * Pinned bytes that were copied by one call to the driver each. This and the next six only rise.
   */
  uint64_t direct_bytes;
  /**
   * Pinned bytes that were copied by the driver's batch call.
   */
  uint64_t batched_bytes;
  /**
   * Pinned bytes that were copied by the kernel.
   */
  uint64_t gathered_bytes;
  /**
   * Bytes that went through staging.
   */
  uint64_t staged_bytes;
  /**
   * Bytes that were left to the driver's pageable copy: small ones, and those for which there was no staging.
   */
  uint64_t pageable_bytes;
  /**
   * Of the last two, the bytes of files.
   */
  uint64_t file_bytes;
  /**
   * Copies that found all the staging taken by others.
   */
  uint64_t waits;
  /**
   * The threads that work on one copy, the caller's among them.
   */
  uint32_t threads;
  /**
   * It has `PINNED_NO_KERNEL` if the kernel is forbidden or the driver could not load it.
   */
  uint32_t flags;
  /**
   * Its GPU's ordinal.
   */
  int32_t gpu;
  /**
   * 0 in this release.
   */
  uint32_t reserved;
} pinned_copier_stats_t;

/**
 * A buffer on a GPU. Start from `PINNED_INIT(pinned_device_buffer_t)`.
 */
typedef struct pinned_device_buffer_t {
  size_t struct_size;
  /**
   * Its device address, aligned to 256 bytes, or NULL if it is empty.
   */
  void *ptr;
  /**
   * The bytes that were asked for.
   */
  size_t size;
  /**
   * The ordinal of the GPU that owns it.
   */
  int32_t gpu;
  /**
   * 0 in this release.
   */
  uint32_t reserved;
} pinned_device_buffer_t;

/**
 * Receives a `PINNED_LOG_*` level and one line, without a newline, that lasts for the call.
 */
typedef void (*pinned_log_callback_t)(uint32_t level, const char *message, void *user_data);

/**
 * Success.
 */
#define PINNED_OK 0

/**
 * A NULL, flag, alignment, range, struct size or `PINNED_*` variable that cannot be right.
 */
#define PINNED_ERR_INVALID_ARGUMENT 1

/**
 * The system, the cgroup, the process's budget or the driver has no more.
 */
#define PINNED_ERR_OUT_OF_MEMORY 2

/**
 * The pool is at its limit now.
 */
#define PINNED_ERR_EXHAUSTED 3

/**
 * The deadline passed.
 */
#define PINNED_ERR_TIMEOUT 4

/**
 * This pool could never serve that size.
 */
#define PINNED_ERR_TOO_LARGE 5

/**
 * The pointer is not one of ours.
 */
#define PINNED_ERR_UNKNOWN_POINTER 6

/**
 * The pointer is inside a block or a registration, not at its start.
 */
#define PINNED_ERR_INNER_POINTER 7

/**
 * The block was already released. This is caught until its address is handed out again.
 */
#define PINNED_ERR_DOUBLE_FREE 8

/**
 * The block is from another pool.
 */
#define PINNED_ERR_WRONG_POOL 9

/**
 * The whole range is pinned already, by us or by anyone.
 */
#define PINNED_ERR_ALREADY_PINNED 10

/**
 * Part of the range is pinned already.
 */
#define PINNED_ERR_OVERLAP 11

/**
 * The call needs CUDA, and there is no usable driver or GPU.
 */
#define PINNED_ERR_NO_DRIVER 12

/**
 * This driver or GPU cannot do it.
 */
#define PINNED_ERR_UNSUPPORTED 13

/**
 * The driver failed. `pinned_last_cuda_error` has its code.
 */
#define PINNED_ERR_CUDA 14

/**
 * The call was made in a child that was forked after first use.
 */
#define PINNED_ERR_FORKED 15

/**
 * A file failed.
 */
#define PINNED_ERR_IO 16

/**
 * The pool is closed, or a callback said stop.
 */
#define PINNED_ERR_CANCELLED 17

/**
 * A bug of ours.
 */
#define PINNED_ERR_INTERNAL 18

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

/**
 * The name of a status, such as "PINNED_ERR_EXHAUSTED", or "unknown status". The string is static. Never blocks.
 */
const char *pinned_status_name(pinned_status_t status);

/**
 * One sentence about this thread's latest failure: the cause, the numbers and the remedy. It is "" before the first,
 * and a success does not clear it. The string is ours, and lasts until this thread's next failure. Never blocks.
 */
const char *pinned_last_error(void);

/**
 * The `CUresult` behind this thread's latest failure, or 0 if the driver had no part in it. Never blocks.
 */
int32_t pinned_last_cuda_error(void);

/**
 * Allocates `size` bytes, which one copy can always span, and which answer every CUDA call as `cudaHostAlloc`'s do. The
 * caller owns the block until a `pinned_free*`. Linux 6.11 cannot pin more than 2 GiB at once, so there a larger block
 * is mapped memory, with the quirks that `pinned_pool_create` lists, or is refused if `PINNED_DEVICE_MAP` is given.
 *
 * `flags` is any of `PINNED_WRITE_COMBINED`, `PINNED_ZERO`, `PINNED_ALLOW_PAGEABLE`, `PINNED_PAGEABLE_AT_LIMIT`,
 * `PINNED_REQUIRE_CUDA`, `PINNED_SHAREABLE` and `PINNED_INHERIT`. A block below 256 MiB comes from the default pool,
 * which keeps idle the larger of 256 MiB and what is in use, and up to 32 MiB more in whole regions; see IDLE MEMORY
 * above. A larger one, or a shareable one, gets a dedicated region.
 *
 * It blocks while new memory is pinned, and so do other threads' launches, for about 30 ms a GiB. It WAITS for running
 * kernels only where it would otherwise run out of memory, to give back the pools' idle regions.
 */
pinned_status_t pinned_alloc(size_t size, uint32_t flags, void **out);

/**
 * `pinned_alloc` with an alignment, a backing, a placement, chunks or progress. `options` may be NULL. With a
 * `block_size`, `threads` or `progress`, a block above 64 MiB gets a dedicated region. For a smaller one they change
 * nothing, except that progress is told of the start and the end.
 *
 * It blocks, and WAITS, as `pinned_alloc` does. If it fails midway, it also WAITS to undo what it has registered.
 */
pinned_status_t pinned_alloc_with(size_t size, const struct pinned_alloc_options_t *options, void **out);

/**
 * Releases any block of ours, a pool's too. It is reused after its recorded uses; the caller vouches for any
 * others. It may be called from a stream callback, since the driver refuses the calls that it might make there, as
 * version 580 does. CUDA does not promise that, so keep a dedicated region, whose unpinning waits, out of one.
 *
 * Never waits for the GPU, except that it WAITS for running kernels to give back a dedicated region.
 */
pinned_status_t pinned_free(void *ptr);

/**
 * Pins `size` bytes of the caller's own memory, at any alignment. The caller keeps them mapped until
 * `pinned_unregister`: after an `munmap` the GPU would still see the old pages.
 *
 * `flags` is any of `PINNED_READ_ONLY`, `PINNED_ALLOW_PAGEABLE` and `PINNED_REQUIRE_CUDA`. A range that is pinned
 * already, by anyone, is refused and left as it is. Ranges that share a page have to agree on `PINNED_READ_ONLY`.
 *
 * It blocks, and so do other threads' launches, for about 30 ms a GiB. It WAITS for running kernels only where it
 * would otherwise run out of memory, to give back the idle regions of `pinned_alloc` and `PINNED_DEVICE_MAP` pools.
 */
pinned_status_t pinned_register(const void *ptr, size_t size, uint32_t flags);

/**
 * `pinned_register` with chunks, a placement or progress. `options` may be NULL. It pins all of the range or none.
 *
 * It blocks, and WAITS, as `pinned_register` does, but with a `block_size` other threads' launches wait for one chunk
 * at a time. If it fails midway, it also WAITS to undo what it has registered.
 */
pinned_status_t pinned_register_with(const void *ptr, size_t size, const struct pinned_register_options_t *options);

/**
 * Unpins the range that was registered at `ptr`, and unmaps it if it is from `pinned_import`. If this fails, the range
 * is still listed and counted, and reads as pageable if some of its chunks were unpinned. While a graph that uses the
 * range exists, it fails with `PINNED_ERR_TIMEOUT`. A failure is also logged, since a destructor cannot report it.
 *
 * WAITS for its recorded uses, and for running kernels.
 */
pinned_status_t pinned_unregister(const void *ptr);

/**
 * Describes the block or registration that `ptr` points into. Never waits for the GPU.
 */
pinned_status_t pinned_query(const void *ptr, struct pinned_info_t *out);

/**
 * Lists the parts of the block or registration at `ptr` that one copy may span. `ends` gets the offset from its start
 * at which each ends, so the last is its size. `*count` gets their number, and up to `capacity` are written. Never
 * waits for the GPU.
 */
pinned_status_t pinned_chunks(const void *ptr, size_t *ends, size_t capacity, size_t *count);

/**
 * `memset` on the CPU that refuses to run past the end of the block or registration that `ptr` points into. It uses
 * several threads from 32 MiB. Never waits for the GPU.
 */
pinned_status_t pinned_memset(void *ptr, int value, size_t size);

/**
 * Makes a pool, which the caller owns until `pinned_pool_destroy`. `config` may be NULL.
 *
 * GIVE `PINNED_DEVICE_MAP` TO A POOL WHOSE BLOCKS OTHER CODE WILL SEE. They then answer every CUDA call as
 * `cudaHostAlloc`'s do. Without it a pool may be of mapped memory, which merges across growth and goes back without a
 * wait. Copies and kernels can use that, but it has these quirks:
 *
 * - `cudaHostGetDevicePointer` SUCCEEDS WITH A WRONG ADDRESS. Use the block's own, or `device_ptr` of `pinned_query`.
 * - A memset fails with `cudaErrorInvalidValue` if it crosses a multiple of 2 MiB at which a piece ends.
 * - An executable graph's copy node cannot be moved between it and `cudaHostAlloc`'s memory.
 * - `cuMemGetAddressRange` gives a wrong range, and `cuPointerSetAttribute` fails. Pointer attributes name no context,
 *   and their ids and mappings are those of a piece.
 *
 * It blocks while the initial memory is pinned, and WAITS as `pinned_pool_reserve` does.
 */
pinned_status_t pinned_pool_create(const struct pinned_pool_config_t *config, pinned_pool_t **out);

/**
 * Makes every waiting and later acquire fail with `PINNED_ERR_CANCELLED`. Releases still work. Never waits for the
 * GPU.
 */
pinned_status_t pinned_pool_close(pinned_pool_t *pool);

/**
 * Ends the handle, which may be NULL, and gives back the pool's idle memory. It must not race with another call on
 * this handle. Blocks that are still out stay valid until a `pinned_free*`, and pending ones until the GPU is done;
 * the memory under them then goes back as IDLE MEMORY above says.
 *
 * WAITS for running kernels, if the pool holds registered or host-alloc memory.
 */
pinned_status_t pinned_pool_destroy(pinned_pool_t *pool);

/**
 * Takes a block of `size` bytes, which the caller owns until it is released. At the pool's limit this fails with
 * `PINNED_ERR_EXHAUSTED`, after looking in every thread's cache and collecting what the GPU has finished with. It
 * also fails while other requests are waiting.
 *
 * It blocks while the pool grows. It never waits for the GPU, except that it WAITS for running kernels to undo a
 * growth that fails, or is refused, after some of it was registered. A pool with `PINNED_DEVICE_MAP` also WAITS for
 * them where it would otherwise fail, to give back idle regions that are in the way.
 */
pinned_status_t pinned_pool_acquire(pinned_pool_t *pool, size_t size, void **out);

/**
 * `pinned_pool_acquire` with an alignment, zeroing or a timeout. `options` may be NULL.
 *
 * With a timeout it WAITS, asleep, at the pool's limit, or at the process's if this pool holds enough to serve it.
 * Waiters are served in order of arrival. The result is `PINNED_ERR_TIMEOUT` at the deadline, and
 * `PINNED_ERR_EXHAUSTED` without waiting for it if no release could help. After a fault of the GPU it is
 * `PINNED_ERR_CUDA`. In a pool with `PINNED_DEVICE_MAP`, giving back idle regions can outlast the deadline.
 */
pinned_status_t pinned_pool_acquire_with(pinned_pool_t *pool,
                                         size_t size,
                                         const struct pinned_acquire_options_t *options,
                                         void **out);

/**
 * `pinned_free` that also checks that the block is from this pool. Never waits for the GPU.
 */
pinned_status_t pinned_pool_release(pinned_pool_t *pool, void *ptr);

/**
 * Grows the pool until it holds `bytes`, counting what is in use. `keep_bytes` does not take it below that again; a
 * trim does. It stops at the last whole page or slot within `max_bytes`, or for `PINNED_BACKING_MAPPED` the last 2 MiB.
 *
 * It blocks while the pool grows. It never waits for the GPU, except that it WAITS for running kernels to undo a
 * growth that fails, or is refused, after some of it was registered. A pool with `PINNED_DEVICE_MAP` also WAITS for
 * them where it would otherwise run out of memory, to give back the pools' idle regions.
 */
pinned_status_t pinned_pool_reserve(pinned_pool_t *pool, size_t bytes);

/**
 * `pinned_trim` for one pool.
 *
 * WAITS for running kernels, if registered or host-alloc memory is given back.
 */
pinned_status_t pinned_pool_trim(pinned_pool_t *pool, size_t keep_bytes, size_t *released);

/**
 * Starts a new generation, as is needed after a device reset: idle memory is given back, and later blocks come from
 * new memory. Blocks that are still out are released as usual but not pooled again. Until then they, and the regions
 * that they lie in, count toward the pool's limits. Quarantined blocks come back, unless a graph may still use them.
 *
 * WAITS as `pinned_pool_destroy` does, and as `pinned_free_sync` does if a use could not be recorded or the driver is
 * older than CUDA 12.
 */
pinned_status_t pinned_pool_invalidate(pinned_pool_t *pool);

/**
 * Fills `out` with an exact snapshot of the pool, the caches of all threads included. It takes some microseconds, and
 * never waits for the GPU.
 */
pinned_status_t pinned_pool_stats(const pinned_pool_t *pool, struct pinned_stats_t *out);

/**
 * Sets the pool's two peaks to their present values. Never waits for the GPU.
 */
pinned_status_t pinned_pool_reset_peaks(pinned_pool_t *pool);

/**
 * Notes that the work queued on `stream` so far uses the block or registration that `ptr` points into, so call it
 * after enqueuing. The block is not reused, or the range unpinned, before that work ends. The stream may then be
 * destroyed. This orders nothing between streams.
 *
 * While `stream` is being captured, the use lasts as long as the graph and its executables. It then covers the
 * captured work only: record earlier work before the capture begins.
 *
 * If the use cannot be recorded, the call fails and the block is marked for quarantine. Never waits for the GPU.
 */
pinned_status_t pinned_record_use(const void *ptr, pinned_stream_t stream);

/**
 * Succeeds once the uses recorded so far, of the block or registration that `ptr` points into, have ended. A use in a
 * graph ends only with the graph. A use that cannot be followed fails the call at once.
 *
 * WAITS, asleep, for up to `timeout_us` microseconds, and then gives `PINNED_ERR_TIMEOUT`. 0 only polls.
 */
pinned_status_t pinned_wait(const void *ptr, uint64_t timeout_us);

/**
 * Releases any block of ours, to be reused after its recorded uses and what is queued on `stream`, as if by
 * `pinned_record_use`. A valid block is always consumed: if this fails for one, it is in quarantine, and the caller is
 * safe. On a stream that is being captured, this covers the captured work only. In a stream callback, where CUDA may
 * not be called, use `pinned_free`.
 *
 * Never waits for the GPU. A dedicated region stays cached until a call that WAITS for running kernels. It is reused
 * meanwhile, unless it is shareable, or was made for another `block_size` or over twice the size.
 */
pinned_status_t pinned_free_after(void *ptr, pinned_stream_t stream);

/**
 * `pinned_free_after` that also checks that the block is from this pool. Never waits for the GPU.
 */
pinned_status_t pinned_pool_release_after(pinned_pool_t *pool, void *ptr, pinned_stream_t stream);

/**
 * The drop-in for `cudaFreeHost`: releases any block of ours, whatever was or was not recorded. It works when the
 * driver can pin no more. If the wait fails, the block is consumed and quarantined.
 *
 * In a stream callback, where ONNX Runtime frees its buffers, call `pinned_free` instead. CUDA may not be called
 * there, so this call would fail. The work before the callback on its stream has ended, and needs no wait.
 *
 * It leaves other threads' graph captures intact, unless it has to call `cuCtxSynchronize`: on a GPU that walks the
 * host's page tables, with a driver whose frees do not wait, or when pinned and GPU memory have both run out.
 *
 * WAITS for all work on every GPU that the process uses, and other threads' launches wait with it. That is each GPU
 * with a primary context, or with another context that we have seen, and the default GPU if there is none.
 */
pinned_status_t pinned_free_sync(void *ptr);

/**
 * Gives a descriptor of the region under the `PINNED_SHAREABLE` block that `ptr` points into. Pass it to another
 * process over a Unix socket, or by inheritance, for `pinned_import`. The file has no name, and goes when the last
 * descriptor and mapping of it do, however their processes end. Never waits for the GPU.
 */
pinned_status_t pinned_export(const void *ptr, struct pinned_export_t *out);

/**
 * Maps all of the file from a `pinned_export`, and pins it as `pinned_register_with` does. `options` and `size` may be
 * NULL. The caller may then close `fd`, and owns the mapping until `pinned_unregister`. It outlasts the exporter's
 * block and process. Each process follows only its own GPU's uses, so they have to agree on who writes when.
 *
 * It blocks, and WAITS, as `pinned_register_with` does.
 */
pinned_status_t pinned_import(int fd, const struct pinned_register_options_t *options, void **out, size_t *size);

/**
 * Fills `out` for the whole block or registration that `ptr` points into. Never waits for the GPU.
 */
pinned_status_t pinned_describe(const void *ptr, struct pinned_descriptor_t *out);

/**
 * Lists the pool's regions by address. `*count` gets their number, and up to `capacity` are written. Only with
 * `PINNED_TRANSPORT` does every block lie in one of them, and the list stay true until the pool grows or is trimmed.
 * Never waits for the GPU.
 */
pinned_status_t pinned_pool_regions(const pinned_pool_t *pool,
                                    struct pinned_descriptor_t *regions,
                                    size_t capacity,
                                    size_t *count);

/**
 * Makes a copier with its threads, staging memory and kernel. The caller owns it until `pinned_copier_destroy`, and
 * any number of threads may share it. `config` may be NULL. It needs a GPU. After a device reset, make a new one.
 *
 * WAITS for running kernels, to load its own.
 */
pinned_status_t pinned_copier_create(const struct pinned_copier_config_t *config, pinned_copier_t **out);

/**
 * Ends the handle, which may be NULL, even if it fails. It must not race with another call on this handle. Graphs that
 * captured its copies stay valid.
 *
 * WAITS as `pinned_free_sync` does, and so for its copies.
 */
pinned_status_t pinned_copier_destroy(pinned_copier_t *copier);

/**
 * Copies `size` bytes of any host memory to the GPU, in the order of `stream`.
 *
 * Pinned memory is copied asynchronously, and belongs to the copy until the stream is past it. For our own blocks,
 * registrations and device buffers that use is recorded. Pageable memory is consumed before this returns. A range that
 * is partly pinned, or spans chunks, is split.
 *
 * Either end may be managed memory. At the host's end it is treated as pinned memory, but the driver may WAIT for
 * `stream`. With confidential computing, our own blocks are managed memory.
 *
 * Bad arguments are refused before anything is queued, and so is pageable memory on a stream that is being captured,
 * with `PINNED_ERR_UNSUPPORTED`. After any other failure, part of the destination may have been written.
 *
 * For pinned memory it never waits for the GPU. For pageable memory it WAITS for `stream` when it can get no more
 * staging: at half of it, or sooner if others hold the rest. Up to 1 MiB, or with no staging at all, it waits as
 * `cudaMemcpyAsync` would.
 */
pinned_status_t pinned_upload(pinned_copier_t *copier,
                              void *device_dst,
                              const void *src,
                              size_t size,
                              pinned_stream_t stream);

/**
 * `pinned_upload` the other way. Pageable memory is filled before this returns.
 *
 * For pinned memory it never waits for the GPU. For pageable memory it WAITS for `stream`.
 */
pinned_status_t pinned_download(pinned_copier_t *copier,
                                void *dst,
                                const void *device_src,
                                size_t size,
                                pinned_stream_t stream);

/**
 * Reads `size` bytes from any `offset` of a file into GPU memory, in the order of `stream`. The reads are direct if
 * `fd` has `O_DIRECT`, have ended when this returns, and leave its position as it is. A short file or a failed read
 * gives `PINNED_ERR_IO`, and the message has the offset. It is refused on a stream that is being captured.
 *
 * WAITS as `pinned_upload` does for pageable memory.
 */
pinned_status_t pinned_upload_file(pinned_copier_t *copier,
                                   void *device_dst,
                                   int fd,
                                   uint64_t offset,
                                   size_t size,
                                   pinned_stream_t stream);

/**
 * Makes many copies, each of them an upload or a download of any size and alignment, as those calls would. They come
 * in the order of `stream`, but in no order among themselves, so no destination may overlap another range of the
 * batch. The array is consumed before this returns. If one copy is refused, none is queued.
 *
 * Neighbours in the array that are neighbours in memory are merged. Small pinned copies go by a kernel, which takes
 * four multiprocessors while it runs, and the rest by the driver's batch call or one by one.
 *
 * The driver's batch call can fail another thread's `cuGraphLaunch` on the same stream, if the graph holds a user
 * object. So it is not used if any graph holds memory of ours. Do not launch on `stream`, during this call, a graph
 * with someone else's user object, or one that was captured after this call began.
 *
 * For pinned memory it never waits for the GPU. For pageable memory it WAITS as those calls do.
 */
pinned_status_t pinned_copy_batch(pinned_copier_t *copier,
                                  const struct pinned_copy_t *copies,
                                  size_t count,
                                  pinned_stream_t stream);

/**
 * Fills `out` with the copier's limits and use. Never waits for the GPU.
 */
pinned_status_t pinned_copier_stats(const pinned_copier_t *copier, struct pinned_copier_stats_t *out);

/**
 * Allocates `size` bytes in the primary context of the GPU with this ordinal. The caller owns the buffer until a
 * `pinned_device_free*` or a device reset. It is the closest idle one of up to twice the size, or else a new one. On
 * failure `out` is as it was.
 *
 * WAITS for running kernels only to give idle buffers back: under the limits of `pinned_device_set_limits`, or when
 * the GPU is out of memory.
 */
pinned_status_t pinned_device_alloc(int32_t gpu, size_t size, struct pinned_device_buffer_t *out);

/**
 * Releases a device buffer, or NULL. It is reused after its recorded uses, which include every copy by a copier; the
 * caller vouches for any others. Never waits for the GPU.
 */
pinned_status_t pinned_device_free(void *ptr);

/**
 * `pinned_free_after` for a device buffer. Never waits for the GPU.
 */
pinned_status_t pinned_device_free_after(void *ptr, pinned_stream_t stream);

/**
 * `pinned_record_use` for the device buffer that `ptr` points into, or NULL. Never waits for the GPU.
 */
pinned_status_t pinned_device_record_use(const void *ptr, pinned_stream_t stream);

/**
 * Describes the device buffer that `ptr` points into. Never waits for the GPU.
 */
pinned_status_t pinned_device_query(const void *ptr, struct pinned_device_buffer_t *out);

/**
 * `pinned_upload` into the device buffer at `ptr`, from `offset` on. A range that passes its end is refused.
 *
 * WAITS as `pinned_upload` does.
 */
pinned_status_t pinned_device_write(pinned_copier_t *copier,
                                    void *ptr,
                                    size_t offset,
                                    const void *src,
                                    size_t size,
                                    pinned_stream_t stream);

/**
 * `pinned_download` from the device buffer at `ptr`, from `offset` on. A range that passes its end is refused.
 *
 * WAITS as `pinned_download` does.
 */
pinned_status_t pinned_device_read(pinned_copier_t *copier,
                                   void *dst,
                                   const void *ptr,
                                   size_t offset,
                                   size_t size,
                                   pinned_stream_t stream);

/**
 * Limits the bytes that a GPU's device buffers hold, and those that stay idle. 0 means no limit, which is the default,
 * and `PINNED_KEEP_NONE` keeps nothing. Giving memory back would make a free wait, so both act when a new buffer has
 * to be made. At `max_bytes` that fails with `PINNED_ERR_EXHAUSTED`. Never waits for the GPU.
 */
pinned_status_t pinned_device_set_limits(int32_t gpu, size_t max_bytes, size_t keep_bytes);

/**
 * `pinned_trim` for a GPU's device buffers, which that call leaves alone.
 *
 * WAITS for running kernels, if memory is given back.
 */
pinned_status_t pinned_device_trim(int32_t gpu, size_t keep_bytes, size_t *released);

/**
 * Fills `out` for a GPU's device buffers, as for a pool. They are no part of `pinned_stats`. Never waits for the GPU.
 */
pinned_status_t pinned_device_stats(int32_t gpu, struct pinned_stats_t *out);

/**
 * The version of the library that is loaded, to compare with the header's `PINNED_VERSION`. Never blocks.
 */
uint32_t pinned_version(void);

/**
 * The same as text, such as "1.2.3". The string is static. Never blocks.
 */
const char *pinned_version_string(void);

/**
 * Sends the log to `callback`. With NULL, the default, it goes nowhere unless `PINNED_LOG` is set. The callback runs on
 * the thread that caused the line, just before that call returns, and may call the library. One that was replaced may
 * still be running on another thread, so keep its `user_data` alive. Never blocks.
 */
pinned_status_t pinned_set_log_callback(pinned_log_callback_t callback, void *user_data);

/**
 * Limits the bytes that all pools and registrations hold together, in place of `PINNED_LIMIT`. 0 goes back to that
 * variable. What is held already stays. With or without a limit, a request beyond what the machine, a cgroup or the
 * NUMA nodes that the process is bound to can spare is refused, unless `PINNED_HEADROOM` is 0. A request that only
 * other requests are in the way of first tries again for about half a second.
 *
 * Never blocks.
 */
pinned_status_t pinned_set_limit(size_t bytes);

/**
 * `pinned_pool_invalidate` for every pool, those behind `pinned_alloc` too. Call it after a device reset.
 *
 * WAITS as `pinned_pool_invalidate` does.
 */
pinned_status_t pinned_invalidate(void);

/**
 * Gives idle memory back to the system until at most `keep_bytes` of it is left in all pools together. Memory goes in
 * whole pieces, so one that a live block lies in stays. `released` may be NULL; it gets the bytes given back, even if
 * others failed.
 *
 * WAITS for running kernels, if registered or host-alloc memory is given back.
 */
pinned_status_t pinned_trim(size_t keep_bytes, size_t *released);

/**
 * Fills `out` for the whole process: every pool, `pinned_alloc` and the registrations. The pools are read one after
 * another, so under other threads' calls the sum is not of one moment. It takes some microseconds for each pool, and
 * never waits for the GPU.
 */
pinned_status_t pinned_stats(struct pinned_stats_t *out);

/**
 * Writes every pool, region, block and registration, with their statistics and those of the device buffers, to a file
 * as versioned JSON. `pinnedctl report` draws it. A file that is there is replaced in one step, or stays as it was if
 * this fails, so its folder has to be writable. A pipe or a device is appended to, and a name such as /dev/stderr
 * stands for its descriptor.
 *
 * Other threads' calls on a pool wait while its blocks are listed, but not while the file is written. It blocks for
 * the file, and never waits for the GPU.
 */
pinned_status_t pinned_dump(const char *path);

/**
 * `pinned_dump` to a descriptor, from its position on. It stays open. After a failure part of the dump may have been
 * written. A closed pipe gives `PINNED_ERR_IO`, and no SIGPIPE.
 *
 * It blocks until all is written, even if the descriptor is non-blocking, and never waits for the GPU.
 */
pinned_status_t pinned_dump_fd(int fd);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* PINNED_H */
