/*
 * pinned: allocates, registers and pools CUDA page-locked host memory.
 * SPDX-License-Identifier: MIT OR Apache-2.0
 *
 * LINKING    find_package(pinned), then pinned::pinned or pinned::static; or `pkg-config pinned`. No CUDA header or
 *            library is needed: the driver is loaded at first use. With no GPU, memory is locked by the OS instead.
 *
 * ERRORS     On failure an out pointer is NULL, nothing else has changed, and pinned_last_error() returns the cause.
 *            But a release consumes a valid block even if it fails, and the calls that can fail halfway, such as a
 *            trim or a copy, say what they leave.
 *
 * STRUCTS    Initialise each with PINNED_INIT(type). Zero in a field, or a NULL input struct, means the default.
 *            Structs grow only at their end: a program built against any release works with every later one. A newer
 *            program works too, provided that the fields which this release lacks are zero. An output struct's
 *            struct_size is set to the number of bytes that were filled.
 *
 * BLOCKS     Sizes are in bytes. Size 0 succeeds and returns NULL, and releasing NULL, recording its use
 *            or waiting for it succeeds. Blocks are aligned to 256 bytes, and from 4 KiB up to 4096, so direct I/O works.
 *            Those of pinned_alloc, and of a PINNED_DEVICE_MAP pool of mixed sizes, are aligned to 512, as textures need.
 *            One copy can span a whole block, unless the caller asked for chunks with a block_size.
 *
 * THREADS    Every function is thread-safe, except that destroying a handle must not race with calls on it. Any thread
 *            may release what another acquired. The thread's CUDA context and capture mode are left as they were.
 *
 * RELEASING                                                  the block is reused                       the caller waits
 *            pinned_free, pinned_pool_release                after its recorded uses; any other use    no
 *                                                            must already have ended
 *            pinned_free_after, pinned_pool_release_after    after those, and after what is queued     no
 *                                                            on this stream
 *            pinned_free_sync: THE DROP-IN FOR cudaFreeHost  after all work on every GPU in use        yes
 *
 * WAITING    Only calls marked WAITS ever wait for the GPU. pinned_free does so only for a dedicated region. Every call
 *            is safe while any thread captures a graph, but one that names a stream must not race with the start of
 *            that stream's capture. On a GPU that walks the host's page tables, such as Grace, a wait for every GPU
 *            invalidates the captures that are open.
 *
 * IDLE       Unpinning registered or host-alloc memory waits for running kernels, so no release to a pool does it. Such
 * MEMORY     memory, beyond what its pool keeps, is freed by the next call that WAITS for running kernels anyway,
 *            whichever pool that call is for. But a pool that has max_bytes and lacks PINNED_DEVICE_MAP frees it only
 *            in a trim. Mapped memory is freed at the release.
 *
 * CONTEXTS   Destroying a context, or resetting a device, must not race with calls to this library while uses on its
 *            streams are uncollected. To collect them, synchronize and call pinned_stats. Nor may it race with a call
 *            that WAITS for every GPU, or with a thread's first use of a stream. After a reset, call pinned_invalidate.
 *
 * FORK       In a child forked after first use, calls fail with PINNED_ERR_FORKED, but releases succeed and do nothing.
 *
 * VERSIONS   Later releases may add statuses, flags and other constants, including values of outputs and callbacks,
 *            and may give a reserved field a meaning. They may reword messages, and tune what the library chooses by
 *            itself: the default backing, the sizes of caches and staging, thresholds, and numbers of threads.
 */

#ifndef PINNED_H
#define PINNED_H

/* Generated from src/ffi by `make header`. Do not edit. */

#include <stddef.h>
#include <stdint.h>

#define PINNED_VERSION_MAJOR 0
#define PINNED_VERSION_MINOR 2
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
 * with this flag also behaves like `cudaHostAlloc`'s memory in every CUDA call: see `pinned_pool_create`.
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
 * Flag, for allocation and acquiring: the block, or all of a slot, is zeroed. Without it the contents are unspecified.
 */
#define PINNED_ZERO 16

/**
 * Flag, for allocation, registration and pools: if the driver or the OS refuses to pin, return pageable memory instead
 * of an error. Limits still apply, and count that memory. To exceed them, see `PINNED_PAGEABLE_AT_LIMIT`.
 */
#define PINNED_ALLOW_PAGEABLE 32

/**
 * Flag, for allocation, registration and pools: with no GPU, fail instead of returning OS-locked or pageable memory.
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
 * Flag, for allocation, pools and imports: forked children can read the memory. The flag is needed only for dedicated
 * regions, the initial memory of a fixed-slot pool, and memory whose options or flags ask for it to be registered. As
 * with `cudaHostAlloc`, the memory is shared with the child: `fork` copies nothing, and each sees the other's writes.
 */
#define PINNED_INHERIT 512

/**
 * Flag, for pools: the pool feeds a transport such as NIXL. It is made of registered regions that never merge, so each
 * block lies within one region. Only a trim, an invalidate or a destroy removes a region.
 */
#define PINNED_TRANSPORT 1024

/**
 * Flag, for copiers: never launch a kernel, so that copies take no multiprocessor from other work.
 */
#define PINNED_NO_KERNEL 2048

/**
 * Flag, for copiers: the CPU always copies with `memcpy`. By default a copier times cached and streaming stores on its
 * own copies of 64 MiB and more, and uses the faster.
 */
#define PINNED_CACHED_STORES 4096

/**
 * Flag, for copiers: the CPU's stores always bypass its caches, if it has AVX.
 */
#define PINNED_STREAMING_STORES 8192

/**
 * Flag, for allocation and pools: implies `PINNED_ALLOW_PAGEABLE`. In addition, if a limit would refuse the request
 * after any timeout, return pageable memory that no limit counts. It must still fit in the machine and the cgroup.
 * Kernels and memsets cannot use such a block, whatever the other flags say. It is released like any other, and counts
 * in `pinned_stats` but not in its pool's statistics. It cannot be combined with `PINNED_SHAREABLE` or
 * `PINNED_TRANSPORT`.
 */
#define PINNED_PAGEABLE_AT_LIMIT 16384

/**
 * Flag, for reading and writing files: drop each file from the page cache, from its first entry to its last. That
 * includes up to 2 MiB on either side, and 32 MiB of read-ahead. A write then waits until the file is on the disk.
 */
#define PINNED_DROP_CACHE 32768

/**
 * Flag, for allocation, registration and copiers: the thread's current context pins the memory, as in CUDA's own calls.
 * No primary context is created or retained, and the pinning ends with that context. It implies `PINNED_REQUIRE_CUDA`,
 * and cannot be combined with `PINNED_GPU_ORDINAL`.
 *
 * A block gets a dedicated region of registered memory, which is never reused. Exactly its size is pinned, so CUDA
 * reports its own range and refuses a copy past its end. A copier that is destroyed after its context waits for nothing.
 */
#define PINNED_CURRENT_CONTEXT 65536

/**
 * Backing: the best one for the purpose and the machine, or what the variable `PINNED_BACKING` names. If the driver
 * refuses it, the next one is used: mapped, then registered, then host-alloc. No backing shares a bit with a flag.
 */
#define PINNED_BACKING_AUTO 0

/**
 * Backing: allocated by `cuMemCreate` and mapped into one growing range. Allocating and freeing it stalls no other
 * thread, but some CUDA calls mishandle or refuse it: see `pinned_pool_create`.
 */
#define PINNED_BACKING_MAPPED 16777216

/**
 * Backing: huge pages pinned by `cuMemHostRegister`. The fastest to allocate; freeing it waits for running kernels.
 */
#define PINNED_BACKING_REGISTERED 33554432

/**
 * Backing: from `cuMemHostAlloc`. The only one that can be write-combined; freeing it waits for running kernels.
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
 * Huge pages: transparent ones, as far as the system provides them. Every other value needs pages that the library
 * allocates itself, so it turns `PINNED_BACKING_AUTO` into registered memory.
 */
#define PINNED_HUGE_PAGES_PREFER 0

/**
 * Huge pages: reserved ones if there are enough, else transparent ones, else `PINNED_ERR_OUT_OF_MEMORY`. With this and
 * the next two values, regions are rounded up to whole huge pages.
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
 * Kind of memory: a block, which a `pinned_free*` releases.
 */
#define PINNED_KIND_BLOCK 1

/**
 * Kind of memory: a registration or an import, which `pinned_unregister` releases.
 */
#define PINNED_KIND_REGISTRATION 2

/**
 * Region event: the region is pinned, and no block has been allocated from it yet.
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
 * Log level: the library fell back to other memory or could not free some, or `PINNED_CHECK` found a bug.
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
 * Receives the number of bytes that are done: 0 first, then more every few milliseconds, and `total_bytes` last. It
 * runs on the calling thread. To cancel, return anything but 0: the call then fails with `PINNED_ERR_CANCELLED`. One
 * that pins memory first undoes all its work, which WAITS for running kernels.
 */
typedef int32_t (*pinned_progress_callback_t)(uint64_t done_bytes, uint64_t total_bytes, void *user_data);

/**
 * Options of `pinned_alloc_with`. Initialise it with `PINNED_INIT(pinned_alloc_options_t)`.
 */
typedef struct pinned_alloc_options_t {
  size_t struct_size;
  /**
   * A power of two, up to 1 GiB. Default and minimum: 256 bytes, or 4096 for a block of 4 KiB and more.
   */
  size_t alignment;
  /**
   * The unit in which the caller copies: the memory is divided into units of this many bytes from its start, and
   * each can be copied in one call. Above 64 MiB the memory is then registered in chunks, which is twice as fast,
   * and delays other threads' launches for milliseconds at a time. It must not exceed the size. Default: one copy
   * can span the whole block.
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
   * The maximum number of threads that prefault pages. It is capped by the affinity mask, the CPU quota, and 32.
   * Default: that cap, but three quarters of the CPUs while chunks are registered.
   */
  uint32_t threads;
  /**
   * Called while the memory is pinned. Default: none.
   */
  pinned_progress_callback_t progress;
  /**
   * Passed to `progress`.
   */
  void *progress_data;
} pinned_alloc_options_t;

/**
 * Options of `pinned_register_with` and `pinned_import`. Initialise it with `PINNED_INIT(pinned_register_options_t)`.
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
   * A `PINNED_NUMA_*` value: the node whose CPUs prefault the pages that are not yet resident. Resident pages are
   * not moved. Default: near the GPU.
   */
  uint32_t numa_kind;
  /**
   * The node, for `PINNED_NUMA_NODE`.
   */
  int32_t numa_node;
  /**
   * The maximum number of threads that prefault pages. It is capped by the affinity mask, the CPU quota, and 32.
   * Default: that cap, but three quarters of the CPUs while chunks are registered.
   */
  uint32_t threads;
  /**
   * Called while the memory is pinned. Default: none.
   */
  pinned_progress_callback_t progress;
  /**
   * Passed to `progress`.
   */
  void *progress_data;
} pinned_register_options_t;

/**
 * A block or a registration, as `pinned_query` describes it. Initialise it with `PINNED_INIT(pinned_info_t)`.
 */
typedef struct pinned_info_t {
  size_t struct_size;
  /**
   * Its start address.
   */
  void *base;
  /**
   * The size that was requested, or a slot's `block_size`.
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
   * The size of that range.
   */
  size_t region_size;
  /**
   * Which of `PINNED_PORTABLE`, `PINNED_DEVICE_MAP`, `PINNED_WRITE_COMBINED` and `PINNED_READ_ONLY` hold.
   */
  uint32_t flags;
  /**
   * Its current backing, never `PINNED_BACKING_AUTO`. It is `PINNED_BACKING_PAGEABLE` if any part is not pinned.
   */
  uint32_t backing;
  /**
   * The NUMA node of its first page, or -1 if the system does not report it.
   */
  int32_t numa_node;
  /**
   * The percentage of its region that is on huge pages, rounded down. It is 0 if `page_size` is 0.
   */
  uint32_t huge_page_percent;
  /**
   * The smallest page size in its region, ignoring ends that are too short for a huge page. It is 0 if the system
   * does not report it: for mapped and host-alloc memory, and before Linux 6.7 for a registration.
   */
  size_t page_size;
  /**
   * A `PINNED_KIND_*` value, which determines the call that releases it.
   */
  uint32_t kind;
  /**
   * 0 in this release.
   */
  uint32_t reserved;
} pinned_info_t;

/**
 * A range of memory, described for a transport. Its fields are those of a NIXL descriptor. It is an array element, so
 * it has no `struct_size`.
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
 * Receives a `PINNED_REGION_*` event, on the thread that caused it. Each region that was added is removed once. To
 * refuse a new region, return anything but 0: the call that needed it then fails with `PINNED_ERR_CANCELLED`. It may
 * call the library, but cannot make its own pool grow. See `pinned_pool_acquire` for waits that would deadlock.
 */
typedef int32_t (*pinned_region_callback_t)(uint32_t event, const struct pinned_descriptor_t *region, void *user_data);

/**
 * Options of `pinned_pool_create`. Initialise it with `PINNED_INIT(pinned_pool_config_t)`.
 */
typedef struct pinned_pool_config_t {
  size_t struct_size;
  /**
   * Pinned at creation, as by `pinned_pool_reserve`. Default: nothing.
   */
  size_t initial_bytes;
  /**
   * The maximum number of bytes that the pool holds, rounded down to whole pages. Registered and host-alloc regions
   * never merge, so a pool of them can be full of idle memory that a larger block cannot use until a trim. With
   * `PINNED_DEVICE_MAP`, an acquire frees that memory itself. Default: no limit of its own.
   */
  size_t max_bytes;
  /**
   * Idle memory beyond this is freed; see IDLE MEMORY above. Each thread's cache may hold a further quarter of it,
   * up to 16 MiB. Memory is freed in whole regions, or mapped pieces of 2 to 32 MiB, which have to be entirely idle.
   * Default: keep everything; `PINNED_KEEP_NONE` keeps nothing.
   */
  size_t keep_bytes;
  /**
   * Makes a fixed-slot pool, in which any request up to this many bytes takes one slot. A larger request gets a
   * one-off block outside the slots, and counts toward `max_bytes` only. Default: a pool of mixed sizes.
   */
  size_t block_size;
  /**
   * Slots pinned at creation, as one region that is registered in chunks of whole slots. Default: none.
   */
  size_t initial_blocks;
  /**
   * The maximum number of slots in use at once. Default: no limit.
   */
  size_t max_blocks;
  /**
   * The pool's name in messages and in the dump. The string is copied. Default: none.
   */
  const char *name;
  /**
   * Any of `PINNED_DEVICE_MAP`, `PINNED_WRITE_COMBINED`, `PINNED_ALLOW_PAGEABLE`, `PINNED_PAGEABLE_AT_LIMIT`,
   * `PINNED_REQUIRE_CUDA`, `PINNED_NO_OVERSIZE`, `PINNED_SHAREABLE`, `PINNED_INHERIT` and `PINNED_TRANSPORT`.
   */
  uint32_t flags;
  /**
   * A `PINNED_BACKING_*` value. Default: registered with `PINNED_DEVICE_MAP`, for initial slots, and for later ones
   * unless `keep_bytes` is set. Otherwise mapped, whose quirks `pinned_pool_create` lists.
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
   * The maximum number of threads that prefault pages. It is capped by the affinity mask, the CPU quota, and 32.
   * Default: that cap, but three quarters of the CPUs while chunks are registered.
   */
  uint32_t threads;
  /**
   * Called while the initial memory is pinned. Default: none.
   */
  pinned_progress_callback_t progress;
  /**
   * Passed to `progress`.
   */
  void *progress_data;
  /**
   * Called when a pool with `PINNED_TRANSPORT` adds or removes a region, including the initial ones. Default: none.
   */
  pinned_region_callback_t region_callback;
  /**
   * Passed to `region_callback`. Keep it alive until the last region is removed, which happens in
   * `pinned_pool_destroy`. A region whose blocks are then still in use, quarantined or in a graph is removed in a
   * later `pinned_trim`.
   */
  void *region_data;
  /**
   * Starts a thread that keeps this many bytes idle, within `max_bytes` and `max_blocks`. An acquire then calls the
   * driver only if no idle range can hold it. The thread also collects the blocks that the GPU has finished with,
   * apart from those in a thread's cache, which that thread's next releases collect. Cached blocks do not count as
   * idle, and `keep_bytes` frees none of the spare. So that more acquires find a cached block, a block may take up
   * to 256 KiB more than requested.
   *
   * The thread starts to pin when the pool is created; `initial_bytes` makes the creation wait for that much. After
   * a trim or an invalidate it adds nothing until the next acquire, and after a shortage of memory not for a second
   * either. It runs the region and log callbacks for its own growths, and ends when the pool is closed.
   *
   * The thread may be inside the driver at any time. Before you reset a device or destroy a context, synchronize and
   * trim the pool, and do not use it until you have finished.
   *
   * An acquire or a reserve that would otherwise fail frees idle regions, and WAITS, as with `PINNED_DEVICE_MAP`. A
   * pool with `PINNED_TRANSPORT` cannot, so there a block that no region holds has to fit in what the spare leaves
   * of `max_bytes`. Default: no thread.
   */
  size_t spare_bytes;
} pinned_pool_config_t;

/**
 * A pool of pinned blocks. It is always handled by pointer.
 */
typedef struct pinned_pool pinned_pool_t;

/**
 * Options of `pinned_pool_acquire_with`. Initialise it with `PINNED_INIT(pinned_acquire_options_t)`.
 */
typedef struct pinned_acquire_options_t {
  size_t struct_size;
  /**
   * A power of two, up to 1 GiB. Default and minimum: 256 bytes, or 4096 for a block of 4 KiB and more.
   */
  size_t alignment;
  /**
   * How many microseconds to wait at the pool's limit or for another thread's growth of the pool, or
   * `PINNED_WAIT_FOREVER`. Default: do not wait at the limit.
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
 * Statistics of a pool or of the process. Initialise it with `PINNED_INIT(pinned_stats_t)`.
 */
typedef struct pinned_stats_t {
  size_t struct_size;
  /**
   * All the memory held. It is the sum of the next four.
   */
  uint64_t held_bytes;
  /**
   * In blocks that callers own.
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
   * Released, but not reused because a use by the GPU cannot be tracked. `pinned_pool_invalidate` recovers it.
   */
  uint64_t quarantined_bytes;
  /**
   * The highest `held_bytes`.
   */
  uint64_t peak_held_bytes;
  /**
   * The highest `in_use_bytes`. It is exact for one thread on one pool. Otherwise it may include what other threads'
   * caches held at the time. With `spare_bytes` it may also include 2 MiB for each thread.
   */
  uint64_t peak_in_use_bytes;
  /**
   * For a pool, its `max_bytes`, or 0. For the process, the limit that was set, or else the most that it could hold
   * and register now.
   */
  uint64_t limit_bytes;
  /**
   * The part of `in_use_bytes` that callers requested. The rest is rounding.
   */
  uint64_t requested_bytes;
  /**
   * The caller's own memory that `pinned_register` has pinned. It is not part of `held_bytes`, and is 0 for a pool.
   */
  uint64_t registered_bytes;
  /**
   * The part of `held_bytes` and `registered_bytes` that is not pinned at all.
   */
  uint64_t pageable_bytes;
  /**
   * The part of `pending_bytes` that waits for a CUDA graph, or a layout, to be destroyed.
   */
  uint64_t graph_bytes;
  /**
   * The largest block that is available without growing.
   */
  uint64_t largest_free_bytes;
  /**
   * The number of blocks that callers own.
   */
  uint64_t in_use_blocks;
  /**
   * The number of free ranges. In a fixed-slot pool, the number of slots that are available without growing.
   */
  uint64_t free_blocks;
  /**
   * Requests served from memory already held. This and the following counters never decrease.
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
   * The total size of all requests served.
   */
  uint64_t served_bytes;
  /**
   * Nanoseconds spent allocating, pinning and freeing memory.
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
 * What another process needs to map a block. Initialise it with `PINNED_INIT(pinned_export_t)`.
 */
typedef struct pinned_export_t {
  size_t struct_size;
  /**
   * Where the block starts in the file.
   */
  size_t offset;
  /**
   * The size of the file, which holds the whole region that the block lies in.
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
 * Options of `pinned_copier_create`. Initialise it with `PINNED_INIT(pinned_copier_config_t)`.
 */
typedef struct pinned_copier_config_t {
  size_t struct_size;
  /**
   * The pinned memory that pageable memory and files pass through, at least 1 MiB. One call uses at most half of it,
   * and calls that compete for it get equal shares. Default: 64 MiB.
   */
  size_t staging_bytes;
  /**
   * The number of threads that work on one copy, including the caller's, so 1 starts none. Default:
   * `PINNED_THREADS`, or else 16, or as many as the affinity mask and the CPU quota allow.
   */
  uint32_t threads;
  /**
   * `PINNED_NO_KERNEL`, `PINNED_CURRENT_CONTEXT`, and one of `PINNED_CACHED_STORES` and `PINNED_STREAMING_STORES`.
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
 * A copier's limits and use. Initialise it with `PINNED_INIT(pinned_copier_stats_t)`.
 */
typedef struct pinned_copier_stats_t {
  size_t struct_size;
  /**
   * Its staging memory, which `pinned_stats` counts as in use.
   */
  uint64_t staging_bytes;
  /**
   * The part of the staging that calls are using, or that the GPU may still use.
   */
  uint64_t staging_in_use_bytes;
  /**
   * The part of the staging that is not reused because a use by the GPU cannot be tracked. `pinned_invalidate`
   * recovers it.
   */
  uint64_t staging_quarantined_bytes;
  /**
   * The most staging that was in use at once, including parts whose copies had ended but were not yet polled.
   */
  uint64_t peak_staging_bytes;
  /**
   * Pinned bytes that were copied by one call to the driver each. This and the next six counters never decrease.
   */
  uint64_t direct_bytes;
  /**
   * Pinned bytes that were copied by the driver's batch call.
   */
  uint64_t batched_bytes;
  /**
   * Pinned bytes that were copied by a kernel. For ids in GPU memory, it includes the pairs that are skipped.
   */
  uint64_t gathered_bytes;
  /**
   * Bytes that went through staging.
   */
  uint64_t staged_bytes;
  /**
   * Bytes that were left to the driver's pageable copy: small copies, and those for which there was no staging.
   */
  uint64_t pageable_bytes;
  /**
   * Bytes that were read from files. Those for the GPU are in `staged_bytes` or `pageable_bytes` too.
   */
  uint64_t file_bytes;
  /**
   * Copies that found all the staging taken by others.
   */
  uint64_t waits;
  /**
   * The number of threads that work on one copy, including the caller's.
   */
  uint32_t threads;
  /**
   * `PINNED_NO_KERNEL` is set if the kernel is forbidden or the driver could not load it.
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
  /**
   * The ids in GPU memory that were out of range for their layout, in the copies that have run. It never decreases.
   */
  uint64_t out_of_range_ids;
  /**
   * Like `file_bytes`, for bytes that were written to files.
   */
  uint64_t written_file_bytes;
} pinned_copier_stats_t;

/**
 * One array at each end, such as a layer's keys. Block `i` is `size` bytes at the base plus `i` strides. It is an
 * array element, so it has no `struct_size`.
 *
 * Any size and alignment works, and planes may differ. Copies are fastest if all five fields of every plane are
 * multiples of 16. A plane of size 0 is ignored.
 */
typedef struct pinned_plane_t {
  /**
   * Pinned memory, from the first block to the end of the last. It may span chunks, and blocks of one pool.
   */
  void *host;
  /**
   * The distance in bytes between the starts of two blocks. With more than one block, it must be `size` at least.
   */
  size_t host_stride;
  /**
   * One allocation of the copier's GPU, or of managed memory.
   */
  void *device;
  /**
   * Like `host_stride`, on the GPU.
   */
  size_t device_stride;
  /**
   * The size of one block.
   */
  size_t size;
} pinned_plane_t;

/**
 * The argument of `pinned_layout_create`. Initialise it with `PINNED_INIT(pinned_layout_config_t)`.
 */
typedef struct pinned_layout_config_t {
  size_t struct_size;
  /**
   * The array is consumed before the call returns.
   */
  const struct pinned_plane_t *planes;
  /**
   * At least 1.
   */
  size_t plane_count;
  /**
   * The number of blocks that each plane has on the host, from 1 to 2^31.
   */
  size_t host_blocks;
  /**
   * Like `host_blocks`, on the GPU.
   */
  size_t device_blocks;
} pinned_layout_config_t;

/**
 * Where the blocks of a cache lie, on the host and on a GPU. It is always handled by pointer.
 */
typedef struct pinned_layout pinned_layout_t;

/**
 * The blocks that one call copies: host block `host_ids[i]` is paired with GPU block `device_ids[i]`. Initialise it
 * with `PINNED_INIT(pinned_blocks_t)`.
 *
 * A pair with a negative id is skipped. Each array may be in any of these:
 *
 * - Host memory, pinned or pageable. It is checked and consumed before the call returns, and one id that is out of
 *   range refuses the whole call.
 * - GPU or managed memory, aligned to `id_size`. It is read when the stream gets there, so a graph can replay with new
 *   ids. A pair with an id that is out of range moves nothing, and `pinned_copier_stats` counts that id.
 */
typedef struct pinned_blocks_t {
  size_t struct_size;
  /**
   * The numbers of the blocks on the host.
   */
  const void *host_ids;
  /**
   * The numbers of the blocks on the GPU.
   */
  const void *device_ids;
  /**
   * The number of ids in each array.
   */
  size_t count;
  /**
   * 4 for `int32_t` ids, or 8 for `int64_t`. Default: 8.
   */
  size_t id_size;
  /**
   * The first plane that is copied.
   */
  size_t first_plane;
  /**
   * The number of planes that are copied. Default: all the rest.
   */
  size_t plane_count;
} pinned_blocks_t;

/**
 * One range of a file, and its memory. It is an array element, so it has no `struct_size`.
 */
typedef struct pinned_file_copy_t {
  /**
   * GPU memory, or host memory of any kind.
   */
  void *memory;
  /**
   * An entry of size 0 is skipped.
   */
  size_t size;
  /**
   * Where the range starts in the file.
   */
  uint64_t offset;
  /**
   * The open file. The caller keeps it open until the call returns.
   */
  int32_t fd;
  /**
   * Must be 0.
   */
  uint32_t reserved;
} pinned_file_copy_t;

/**
 * Options of `pinned_read_files` and `pinned_write_files`. Initialise it with `PINNED_INIT(pinned_file_options_t)`.
 */
typedef struct pinned_file_options_t {
  size_t struct_size;
  /**
   * Called with the number of bytes that have been read or written. Cancelling undoes none of them. Default: none.
   */
  pinned_progress_callback_t progress;
  /**
   * Passed to `progress`.
   */
  void *progress_data;
  /**
   * `PINNED_DROP_CACHE`, or 0.
   */
  uint32_t flags;
  /**
   * Must be 0.
   */
  uint32_t reserved;
} pinned_file_options_t;

/**
 * A buffer on a GPU. Initialise it with `PINNED_INIT(pinned_device_buffer_t)`.
 */
typedef struct pinned_device_buffer_t {
  size_t struct_size;
  /**
   * Its device address, aligned to 256 bytes, or NULL if it is empty.
   */
  void *ptr;
  /**
   * The size that was requested.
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
 * Receives a `PINNED_LOG_*` level and one line, without a newline. The string is valid only during the call.
 */
typedef void (*pinned_log_callback_t)(uint32_t level, const char *message, void *user_data);

/**
 * Success.
 */
#define PINNED_OK 0

/**
 * A pointer is NULL, or a flag, alignment, range, struct size or `PINNED_*` variable is invalid. Also returned instead
 * of a deadlock inside a callback: see `pinned_pool_acquire`.
 */
#define PINNED_ERR_INVALID_ARGUMENT 1

/**
 * The system, the cgroup, the process's limit or the driver has no more memory.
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
 * The pointer is not in any memory that the library knows.
 */
#define PINNED_ERR_UNKNOWN_POINTER 6

/**
 * The pointer is inside a block or a registration, not at its start.
 */
#define PINNED_ERR_INNER_POINTER 7

/**
 * The block was already released. This is detected until its address is reused.
 */
#define PINNED_ERR_DOUBLE_FREE 8

/**
 * The block is from another pool.
 */
#define PINNED_ERR_WRONG_POOL 9

/**
 * The whole range is pinned already, by this library or by other code.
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
 * Reading or writing a file failed.
 */
#define PINNED_ERR_IO 16

/**
 * The pool is closed, or a callback cancelled the call.
 */
#define PINNED_ERR_CANCELLED 17

/**
 * A bug in the library.
 */
#define PINNED_ERR_INTERNAL 18

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

/**
 * Returns the name of a status, such as "PINNED_ERR_EXHAUSTED", or "unknown status". The string is static. Never
 * blocks.
 */
const char *pinned_status_name(pinned_status_t status);

/**
 * Returns a sentence about this thread's latest failure: the cause, the numbers and the remedy. It is "" before the
 * first failure, and a success does not clear it. The library owns the string, which is valid until this thread's next
 * failure. Never blocks.
 */
const char *pinned_last_error(void);

/**
 * Returns the `CUresult` that caused this thread's latest failure, or 0 if the driver did not cause it. Never blocks.
 */
int32_t pinned_last_cuda_error(void);

/**
 * Allocates `size` bytes that behave like `cudaHostAlloc`'s in every CUDA call. One copy can always span them. The
 * caller owns the block until a `pinned_free*`. Linux 6.11 cannot pin more than 2 GiB at once, so there a larger block
 * is mapped memory, with the quirks that `pinned_pool_create` lists, or is refused if `PINNED_DEVICE_MAP` is given.
 *
 * `flags` is any of `PINNED_WRITE_COMBINED`, `PINNED_ZERO`, `PINNED_ALLOW_PAGEABLE`, `PINNED_PAGEABLE_AT_LIMIT`,
 * `PINNED_REQUIRE_CUDA`, `PINNED_SHAREABLE`, `PINNED_INHERIT` and `PINNED_CURRENT_CONTEXT`. A block below 256 MiB comes
 * from the default pool, which keeps as much idle memory as is in use, or 256 MiB if that is more, plus up to 32 MiB in
 * whole regions; see IDLE MEMORY above. A larger block, or a shareable one, gets a dedicated region.
 *
 * It blocks while new memory is pinned, and so do other threads' launches, for about 30 ms a GiB. It WAITS for running
 * kernels only where it would otherwise run out of memory, to free the pools' idle regions.
 */
pinned_status_t pinned_alloc(size_t size, uint32_t flags, void **out);

/**
 * Like `pinned_alloc`, with an alignment, a backing, a placement, chunks or progress. `options` may be NULL. With a
 * `block_size`, `threads` or `progress`, a block above 64 MiB gets a dedicated region. For a smaller one they change
 * nothing, except that `progress` is called at the start and at the end.
 *
 * It blocks, and WAITS, as `pinned_alloc` does. If it fails midway, it also WAITS to undo what it has registered.
 */
pinned_status_t pinned_alloc_with(size_t size, const struct pinned_alloc_options_t *options, void **out);

/**
 * Releases any block of this library, including a pool's. It is reused after its recorded uses; the caller must ensure
 * that any other use has ended. It may be called from a stream callback, because the driver (as of version 580)
 * rejects the CUDA calls that it might make there. CUDA does not guarantee that, so do not free a dedicated region in
 * a callback: unpinning it waits.
 *
 * Never waits for the GPU, except that it WAITS for running kernels to free a dedicated region.
 */
pinned_status_t pinned_free(void *ptr);

/**
 * Pins `size` bytes of the caller's own memory, at any alignment. The caller keeps them mapped until
 * `pinned_unregister`: after an `munmap` the GPU would still see the old pages.
 *
 * `flags` is any of `PINNED_READ_ONLY`, `PINNED_ALLOW_PAGEABLE`, `PINNED_REQUIRE_CUDA` and `PINNED_CURRENT_CONTEXT`. A
 * range that is pinned already, by any code, is refused and left as it is. Ranges that share a page have to agree on
 * `PINNED_READ_ONLY`.
 *
 * It blocks, and so do other threads' launches, for about 30 ms a GiB. It WAITS for running kernels only where it
 * would otherwise run out of memory, to free the idle regions of `pinned_alloc` and `PINNED_DEVICE_MAP` pools.
 */
pinned_status_t pinned_register(const void *ptr, size_t size, uint32_t flags);

/**
 * Like `pinned_register`, with chunks, a placement or progress. `options` may be NULL. It pins all of the range or
 * none.
 *
 * It blocks, and WAITS, as `pinned_register` does, but with a `block_size` other threads' launches wait for one chunk
 * at a time. If it fails midway, it also WAITS to undo what it has registered.
 */
pinned_status_t pinned_register_with(const void *ptr, size_t size, const struct pinned_register_options_t *options);

/**
 * Unpins the range that was registered at `ptr`, and unmaps it if it is from `pinned_import`. If this fails, the range
 * is still listed and counted, and is reported as pageable if some of its chunks were unpinned. While a graph or a
 * layout that uses the range exists, it fails with `PINNED_ERR_TIMEOUT`. A failure is also logged, since a destructor
 * cannot report it.
 *
 * WAITS for its recorded uses, and for running kernels.
 */
pinned_status_t pinned_unregister(const void *ptr);

/**
 * Describes the block or registration that `ptr` points into. Never waits for the GPU.
 */
pinned_status_t pinned_query(const void *ptr, struct pinned_info_t *out);

/**
 * Lists the parts of the block or registration at `ptr` that one copy may span. `ends` receives the end offset of each
 * part, so the last entry is the total size. `*count` receives the number of parts, of which up to `capacity` are
 * written. Never waits for the GPU.
 */
pinned_status_t pinned_chunks(const void *ptr, size_t *ends, size_t capacity, size_t *count);

/**
 * Like `memset` on the CPU, but refuses to run past the end of the block or registration that `ptr` points into. It
 * uses several threads from 8 MiB. Never waits for the GPU.
 */
pinned_status_t pinned_memset(void *ptr, int value, size_t size);

/**
 * Creates a pool, which the caller owns until `pinned_pool_destroy`. `config` may be NULL.
 *
 * SET `PINNED_DEVICE_MAP` IF OTHER CODE WILL SEE THE POOL'S BLOCKS. They then behave like `cudaHostAlloc`'s in every
 * CUDA call. Without it a pool may use mapped memory, whose free ranges merge as the pool grows, and which is freed
 * without a wait. Copies and kernels can use mapped memory, but it has these quirks:
 *
 * - `cudaHostGetDevicePointer` SUCCEEDS WITH A WRONG ADDRESS. Use the block's own, or `device_ptr` of `pinned_query`.
 * - A memset fails with `cudaErrorInvalidValue` if it crosses a multiple of 2 MiB at which a piece ends.
 * - An executable graph's copy node cannot be moved between it and `cudaHostAlloc`'s memory.
 * - `cuMemGetAddressRange` returns a wrong range, and `cuPointerSetAttribute` fails. Pointer attributes name no
 *   context, and their ids and mappings are those of a piece.
 *
 * It blocks while the initial memory is pinned, and WAITS as `pinned_pool_reserve` does.
 */
pinned_status_t pinned_pool_create(const struct pinned_pool_config_t *config, pinned_pool_t **out);

/**
 * Makes every waiting and later acquire or reserve fail with `PINNED_ERR_CANCELLED`. Releases still work. Never waits
 * for the GPU.
 */
pinned_status_t pinned_pool_close(pinned_pool_t *pool);

/**
 * Destroys the handle, which may be NULL, and frees the pool's idle memory. It must not race with another call on this
 * handle. Blocks that are in use stay valid until a `pinned_free*`, and pending ones until the GPU is done. Their
 * memory is then freed; see IDLE MEMORY above.
 *
 * WAITS for running kernels, if the pool holds registered or host-alloc memory.
 */
pinned_status_t pinned_pool_destroy(pinned_pool_t *pool);

/**
 * Acquires a block of `size` bytes, which the caller owns until it is released. At the pool's limit this fails with
 * `PINNED_ERR_EXHAUSTED`, after looking in every thread's cache and collecting what the GPU has finished with. It also
 * fails while other requests are waiting.
 *
 * Inside a region or progress callback, it fails with `PINNED_ERR_INVALID_ARGUMENT` if its wait for another thread's
 * growth of the pool would deadlock, as when the callbacks of two pools acquire from each other.
 *
 * It blocks while the pool grows. It never waits for the GPU, except that it WAITS for running kernels to undo a
 * growth that fails, or is refused, after some of it was registered. A pool with `PINNED_DEVICE_MAP` or
 * `spare_bytes` also WAITS for them where it would otherwise fail, to free idle regions that are in the way.
 */
pinned_status_t pinned_pool_acquire(pinned_pool_t *pool, size_t size, void **out);

/**
 * Like `pinned_pool_acquire`, with an alignment, zeroing or a timeout. `options` may be NULL.
 *
 * With a timeout it WAITS, asleep, at the pool's limit, or at the process's limit if this pool holds enough memory to
 * serve the request. Waiters are served in order of arrival. The result is `PINNED_ERR_TIMEOUT` at the deadline, and
 * `PINNED_ERR_EXHAUSTED` before the deadline if no release could satisfy the request. The timeout also ends a wait for
 * another thread's growth of the pool, with `PINNED_ERR_TIMEOUT`. After a fault of the GPU it is `PINNED_ERR_CUDA`. A
 * growth that this call makes itself can outlast the deadline, as can freeing idle regions with `PINNED_DEVICE_MAP`.
 */
pinned_status_t pinned_pool_acquire_with(pinned_pool_t *pool,
                                         size_t size,
                                         const struct pinned_acquire_options_t *options,
                                         void **out);

/**
 * Like `pinned_free`, but also checks that the block is from this pool. Never waits for the GPU.
 */
pinned_status_t pinned_pool_release(pinned_pool_t *pool, void *ptr);

/**
 * Grows the pool until it holds `bytes`, counting what is in use. After that only a trim shrinks it below `bytes`;
 * `keep_bytes` does not. More than `max_bytes` is `PINNED_ERR_TOO_LARGE`. Up to that, it stops at the last whole page
 * or slot that fits, or for `PINNED_BACKING_MAPPED` the last 2 MiB.
 *
 * It commits the memory in steps, so other threads can acquire from the first step while the rest is pinned. There is
 * only one step where the memory has to be one region: with `PINNED_SHAREABLE` or `PINNED_TRANSPORT`, and for
 * registered or host-alloc memory in a pool of mixed sizes. After a failure it frees the steps that are still idle.
 * `pinned_pool_close` ends it after the present step with `PINNED_ERR_CANCELLED`, and the pool keeps those steps.
 *
 * Inside a callback it fails with `PINNED_ERR_INVALID_ARGUMENT` instead of deadlocking, as `pinned_pool_acquire` does.
 *
 * It blocks while the pool grows. It never waits for the GPU, except that it WAITS for running kernels to undo a
 * growth that fails, or is refused, after some of it was registered. A pool with `PINNED_DEVICE_MAP` also WAITS for
 * them where it would otherwise run out of memory, to free the pools' idle regions.
 */
pinned_status_t pinned_pool_reserve(pinned_pool_t *pool, size_t bytes);

/**
 * Like `pinned_trim`, for one pool.
 *
 * WAITS for running kernels, if registered or host-alloc memory is freed.
 */
pinned_status_t pinned_pool_trim(pinned_pool_t *pool, size_t keep_bytes, size_t *released);

/**
 * Starts a new generation, as is needed after a device reset: idle memory is freed, and later blocks come from new
 * memory. Blocks that are in use are released as usual but not pooled again. Until then they, and the regions that
 * they lie in, count toward the pool's limits. Quarantined blocks are recovered, unless a graph may still use them.
 *
 * WAITS as `pinned_pool_destroy` does, and as `pinned_free_sync` does if a use could not be recorded or the driver is
 * older than CUDA 12.
 */
pinned_status_t pinned_pool_invalidate(pinned_pool_t *pool);

/**
 * Fills `out` with an exact snapshot of the pool, including the caches of all threads. It takes a few microseconds,
 * and never waits for the GPU.
 */
pinned_status_t pinned_pool_stats(const pinned_pool_t *pool, struct pinned_stats_t *out);

/**
 * Sets the pool's two peaks to their current values. Never waits for the GPU.
 */
pinned_status_t pinned_pool_reset_peaks(pinned_pool_t *pool);

/**
 * Records that the work queued on `stream` so far uses the block or registration that `ptr` points into, so call it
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
 * graph ends only with the graph. A use that cannot be tracked fails the call at once.
 *
 * WAITS, asleep, for up to `timeout_us` microseconds, and then returns `PINNED_ERR_TIMEOUT`. 0 only polls.
 */
pinned_status_t pinned_wait(const void *ptr, uint64_t timeout_us);

/**
 * Releases any block of this library, to be reused after its recorded uses and what is queued on `stream`, as if by
 * `pinned_record_use`. A valid block is always consumed: if the call fails, the block is quarantined, so it is not
 * reused under the GPU. On a stream that is being captured, this covers the captured work only. In a stream callback,
 * where CUDA may not be called, use `pinned_free`.
 *
 * Never waits for the GPU. A dedicated region stays cached until a call that WAITS for running kernels. It is reused
 * meanwhile, unless it is shareable, has another `block_size`, or is at least twice the requested size.
 */
pinned_status_t pinned_free_after(void *ptr, pinned_stream_t stream);

/**
 * Like `pinned_free_after` for each of `count` blocks, with one event for all. The blocks may be of any pools, and
 * NULLs are skipped. Every valid block is consumed, and the status is that of the first failure. Never waits for the
 * GPU.
 */
pinned_status_t pinned_free_many_after(void *const *ptrs, size_t count, pinned_stream_t stream);

/**
 * Like `pinned_free_after`, but also checks that the block is from this pool. Never waits for the GPU.
 */
pinned_status_t pinned_pool_release_after(pinned_pool_t *pool, void *ptr, pinned_stream_t stream);

/**
 * The drop-in for `cudaFreeHost`: releases any block of this library, whatever was or was not recorded. It works when
 * the driver can pin no more. If the wait fails, the block is consumed and quarantined.
 *
 * In a stream callback, where ONNX Runtime frees its buffers, call `pinned_free` instead. CUDA may not be called
 * there, so this call would fail. The work before the callback on its stream has ended, and needs no wait.
 *
 * It leaves other threads' graph captures intact, unless it has to call `cuCtxSynchronize`: on a GPU that walks the
 * host's page tables, with a driver whose frees do not wait, or when pinned and GPU memory have both run out.
 *
 * WAITS for all work on every GPU that the process uses, and other threads' launches wait with it. That is each GPU
 * with a primary context, or with another context that the library has seen, and the default GPU if there is none.
 */
pinned_status_t pinned_free_sync(void *ptr);

/**
 * Returns a file descriptor for the region that holds the `PINNED_SHAREABLE` block that `ptr` points into. Pass it to
 * another process over a Unix socket, or by inheritance, for `pinned_import`. The file has no name. It is deleted with
 * its last descriptor and mapping, however their processes end. Never waits for the GPU.
 */
pinned_status_t pinned_export(const void *ptr, struct pinned_export_t *out);

/**
 * Maps all of the file from a `pinned_export`, and pins it as `pinned_register_with` does. `options` and `size` may be
 * NULL. The caller may then close `fd`, and owns the mapping until `pinned_unregister`. The mapping outlives the
 * exporter's block and process. Each process tracks only its own GPU's uses, so they have to agree on who writes when.
 *
 * It blocks, and WAITS, as `pinned_register_with` does.
 */
pinned_status_t pinned_import(int fd, const struct pinned_register_options_t *options, void **out, size_t *size);

/**
 * Fills `out` for the whole block or registration that `ptr` points into. Never waits for the GPU.
 */
pinned_status_t pinned_describe(const void *ptr, struct pinned_descriptor_t *out);

/**
 * Lists the pool's regions by address. `*count` receives their number, and up to `capacity` are written. With
 * `PINNED_TRANSPORT`, every block lies within one region, and the list stays valid until the pool grows or is trimmed.
 * Other pools guarantee neither. Never waits for the GPU.
 */
pinned_status_t pinned_pool_regions(const pinned_pool_t *pool,
                                    struct pinned_descriptor_t *regions,
                                    size_t capacity,
                                    size_t *count);

/**
 * Creates a copier with its threads, staging memory and kernel. The caller owns it until `pinned_copier_destroy`, and
 * any number of threads may share it. `config` may be NULL. It needs a GPU. After a device reset, create a new one.
 *
 * WAITS for running kernels, to load its own kernel.
 */
pinned_status_t pinned_copier_create(const struct pinned_copier_config_t *config, pinned_copier_t **out);

/**
 * Destroys the handle, which may be NULL. The handle is destroyed even if the call fails. It must not race with
 * another call on this handle. Graphs that captured its copies stay valid. So do its layouts, which keep its threads
 * and staging until the last of them is destroyed.
 *
 * WAITS as `pinned_free_sync` does, and therefore for its own copies.
 */
pinned_status_t pinned_copier_destroy(pinned_copier_t *copier);

/**
 * Copies `size` bytes of any host memory to the GPU, in the order of `stream`.
 *
 * Pinned memory is copied asynchronously, and must not be changed until the stream has finished the copy. For this
 * library's blocks, registrations and device buffers that use is recorded. Pageable memory is consumed before this
 * returns. A range that is partly pinned, or spans chunks, is split.
 *
 * Either end may be managed memory. At the host's end it is treated as pinned memory, but the driver may WAIT for
 * `stream`. With confidential computing, this library's blocks are managed memory.
 *
 * These are refused before anything is queued: a GPU range that is not within one allocation, and a host range that is
 * not mapped, or leaves the blocks that are in use. So is pageable memory on a stream that is being captured, with
 * `PINNED_ERR_UNSUPPORTED`. The protection of pageable memory is not checked: it faults as it would in `memcpy`. After
 * any other failure, part of the destination may have been written.
 *
 * For pinned memory it never waits for the GPU. For pageable memory it WAITS for `stream` when it runs out of staging,
 * which is once it uses half, or sooner if other calls hold the rest. If they hold all of it, it waits its turn, but
 * gives up after 5 ms in which the turn has come no nearer. For up to 1 MiB, or with no staging at all, it may wait as
 * `cudaMemcpyAsync` would.
 */
pinned_status_t pinned_upload(pinned_copier_t *copier,
                              void *device_dst,
                              const void *src,
                              size_t size,
                              pinned_stream_t stream);

/**
 * Like `pinned_upload`, but copies from the GPU to the host. Pageable memory is filled before this returns.
 *
 * For pinned memory it never waits for the GPU. For pageable memory it WAITS for `stream`.
 */
pinned_status_t pinned_download(pinned_copier_t *copier,
                                void *dst,
                                const void *device_src,
                                size_t size,
                                pinned_stream_t stream);

/**
 * Copies `height` rows of `width` bytes, whose starts are `dst_pitch` and `src_pitch` bytes apart. It is a
 * `pinned_upload` or a `pinned_download` of each row, as the pointers show. No byte between the rows is touched, and
 * the last row needs only `width` bytes. With several rows, a pitch below `width` is refused.
 *
 * For pinned memory it never waits for the GPU. For pageable memory it WAITS as `pinned_upload` and `pinned_download`
 * do.
 */
pinned_status_t pinned_copy_2d(pinned_copier_t *copier,
                               void *dst,
                               size_t dst_pitch,
                               const void *src,
                               size_t src_pitch,
                               size_t width,
                               size_t height,
                               pinned_stream_t stream);

/**
 * Reads `size` bytes from any `offset` of a file into GPU memory, in the order of `stream`. The reads are direct if
 * `fd` has `O_DIRECT`. They have ended when this returns, and do not change the file position. A short file or a
 * failed read returns `PINNED_ERR_IO`, with the offset in the message. It is refused on a stream that is being
 * captured. For many ranges, one `pinned_read_files` is much faster.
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
 * Queues many copies. Each is a `pinned_upload` or a `pinned_download`, of any size and alignment. The batch is
 * ordered on `stream`, but its copies are not ordered among themselves, so no destination may overlap another range of
 * the batch. The array is consumed before this returns. If one copy is refused, none is queued.
 *
 * Consecutive entries that are contiguous in memory are merged. Small pinned copies use a kernel, which occupies four
 * multiprocessors while it runs. The rest use the driver's batch call, or one call each. Pageable entries are packed
 * into staging, and go on from there in the same ways.
 *
 * The driver's batch call can fail another thread's `cuGraphLaunch` on the same stream, if the graph holds a user
 * object. So it is not used if any graph holds memory of this library. Do not launch on `stream`, during this call, a
 * graph with someone else's user object, or one that was captured after this call began.
 *
 * For pinned memory it never waits for the GPU. For pageable memory it WAITS as `pinned_upload` and `pinned_download`
 * do.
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
 * Creates a layout, which the caller owns until `pinned_layout_destroy`. Any number of threads may share it. Every
 * range is checked here, once, and an error names the plane. Read-only memory at one end allows only the copies that
 * read it.
 *
 * The layout keeps this library's memory under it alive. A block or device buffer that is freed is reused only after
 * the layout is destroyed and its copies have ended, and until then counts in `graph_bytes`. `pinned_unregister`
 * fails. `pinned_wait` waits for the copies that the layout has queued, to any of its planes. Other memory has to stay
 * allocated, and pinned, until the layout's last copy has ended.
 *
 * The layout also keeps the copier's resources, and so works after `pinned_copier_destroy`. After a device reset,
 * create a new one.
 *
 * WAITS for running kernels, to load its own kernel.
 */
pinned_status_t pinned_layout_create(pinned_copier_t *copier,
                                     const struct pinned_layout_config_t *config,
                                     pinned_layout_t **out);

/**
 * Destroys the handle, which may be NULL. The handle is destroyed even if the call fails. It must not race with
 * another call on this handle. Copies that are still queued, and graphs that captured some, stay valid and keep their
 * memory.
 *
 * It never waits for the GPU, unless this is the last layout of a destroyed copier. Then it WAITS as
 * `pinned_copier_destroy` does.
 */
pinned_status_t pinned_layout_destroy(pinned_layout_t *layout);

/**
 * Copies blocks from the host to the GPU, in the order of `stream`, which may be capturing. The pairs are not ordered
 * among themselves, so no destination may occur twice. Bad arguments are refused before anything is queued.
 *
 * A kernel makes the copies, and occupies four multiprocessors while it runs. It is not used with `PINNED_NO_KERNEL`,
 * on a stream of another context than the copier's, or for memory that it cannot reach, such as managed memory. Then
 * ids in host memory are served by the driver's 2D or batch copies, with the caveat of `pinned_copy_batch`, and ids in
 * GPU memory are refused with `PINNED_ERR_UNSUPPORTED`.
 *
 * It never waits for the GPU, even if all the staging is taken, except as `pinned_upload` does for managed memory.
 */
pinned_status_t pinned_upload_blocks(pinned_layout_t *layout,
                                     const struct pinned_blocks_t *blocks,
                                     pinned_stream_t stream);

/**
 * Like `pinned_upload_blocks`, but copies from the GPU to the host. It never waits for the GPU, with the same
 * exception.
 */
pinned_status_t pinned_download_blocks(pinned_layout_t *layout,
                                       const struct pinned_blocks_t *blocks,
                                       pinned_stream_t stream);

/**
 * Reads many ranges of files into memory, such as all the tensors of a checkpoint. The entries may have any order,
 * size and alignment, and may overlap in a file but not in memory. `options` may be NULL.
 *
 * When this returns, the reads have ended and host memory is filled. GPU memory, which includes managed memory, is
 * filled in the order of `stream`. The reads of a descriptor with `O_DIRECT` are direct. No file position changes.
 *
 * If one entry is refused, nothing is read, and the message names the entry. A short file or a failed read returns
 * `PINNED_ERR_IO`. After a failure midway, or a cancellation, the message also says how many bytes and leading entries
 * were done; the memory of the others may be partly written. It is refused on a stream that is being captured.
 *
 * Short ranges of GPU memory are copied as in `pinned_copy_batch`, so its rule on graph launches applies.
 *
 * WAITS for `stream` first if any entry is host memory, and otherwise as `pinned_upload` does for pageable memory.
 */
pinned_status_t pinned_read_files(pinned_copier_t *copier,
                                  const struct pinned_file_copy_t *copies,
                                  size_t count,
                                  const struct pinned_file_options_t *options,
                                  pinned_stream_t stream);

/**
 * Like `pinned_read_files`, but writes memory to files, as it is once `stream` gets there. Entries that overlap in a
 * file are refused, and so is `O_APPEND`.
 *
 * The writes have ended when this returns, but are not synced. No byte outside the entries changes, and a file grows
 * only to the end of its last entry. A full disk returns `PINNED_ERR_IO`, with the entry and the offset. Entries are
 * written in any order, so after a failure a file may have its full length and still lack some.
 *
 * A file takes one buffered write at a time, so several files are faster than one. One that is open with `O_RDWR` may
 * be written through a mapping instead, on all the threads. With `O_DIRECT`, the partial blocks at the ends of a range
 * go through the page cache, and the descriptor lacks that flag, for all threads, while one is written.
 *
 * WAITS for `stream`.
 */
pinned_status_t pinned_write_files(pinned_copier_t *copier,
                                   const struct pinned_file_copy_t *copies,
                                   size_t count,
                                   const struct pinned_file_options_t *options,
                                   pinned_stream_t stream);

/**
 * Allocates `size` bytes in the primary context of the GPU with this ordinal. The caller owns the buffer until a
 * `pinned_device_free*` or a device reset. The smallest idle buffer of up to twice the size is reused; otherwise a new
 * one is allocated. On failure `out` is unchanged.
 *
 * WAITS for running kernels only to free idle buffers: under the limits of `pinned_device_set_limits`, or when the GPU
 * is out of memory.
 */
pinned_status_t pinned_device_alloc(int32_t gpu, size_t size, struct pinned_device_buffer_t *out);

/**
 * Releases a device buffer, or NULL. It is reused after its recorded uses, which include every copy by a copier. The
 * caller must ensure that any other use has ended. Never waits for the GPU.
 */
pinned_status_t pinned_device_free(void *ptr);

/**
 * Like `pinned_free_after`, for a device buffer. Never waits for the GPU.
 */
pinned_status_t pinned_device_free_after(void *ptr, pinned_stream_t stream);

/**
 * Like `pinned_record_use`, for the device buffer that `ptr` points into, or NULL. Never waits for the GPU.
 */
pinned_status_t pinned_device_record_use(const void *ptr, pinned_stream_t stream);

/**
 * Describes the device buffer that `ptr` points into. Never waits for the GPU.
 */
pinned_status_t pinned_device_query(const void *ptr, struct pinned_device_buffer_t *out);

/**
 * Like `pinned_upload`, into the device buffer at `ptr`, starting at `offset`. A range that passes its end is refused.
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
 * Like `pinned_download`, from the device buffer at `ptr`, starting at `offset`. A range that passes its end is
 * refused.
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
 * and `PINNED_KEEP_NONE` keeps nothing. Enforcing them in a free would make it wait, so both are enforced when a new
 * buffer has to be allocated. At `max_bytes` that allocation fails with `PINNED_ERR_EXHAUSTED`. Never waits for the
 * GPU.
 */
pinned_status_t pinned_device_set_limits(int32_t gpu, size_t max_bytes, size_t keep_bytes);

/**
 * Like `pinned_trim`, for a GPU's device buffers. `pinned_trim` does not free those.
 *
 * WAITS for running kernels, if memory is freed.
 */
pinned_status_t pinned_device_trim(int32_t gpu, size_t keep_bytes, size_t *released);

/**
 * Fills `out` for a GPU's device buffers, as for a pool. `pinned_stats` does not count them. Never waits for the GPU.
 */
pinned_status_t pinned_device_stats(int32_t gpu, struct pinned_stats_t *out);

/**
 * Returns the version of the library that is loaded, to compare with the header's `PINNED_VERSION`. Never blocks.
 */
uint32_t pinned_version(void);

/**
 * Returns the library's version as text, such as "1.2.3". The string is static. Never blocks.
 */
const char *pinned_version_string(void);

/**
 * Sends the log to `callback`. With NULL, the default, it goes nowhere unless `PINNED_LOG` is set. The callback runs
 * on the thread that caused the line, just before that call returns, and may call the library. A callback that was
 * replaced may still be running on another thread, so keep its `user_data` alive. Never blocks.
 */
pinned_status_t pinned_set_log_callback(pinned_log_callback_t callback, void *user_data);

/**
 * Limits the bytes that all pools and registrations hold together, in place of `PINNED_LIMIT`. 0 restores that
 * variable's limit. Memory that is already held is not freed. With or without a limit, a request beyond what the
 * machine, a cgroup or the NUMA nodes that the process is bound to can spare is refused, unless `PINNED_HEADROOM` is
 * 0. A request that would fit but for other requests in progress is first retried for about half a second.
 *
 * Never blocks.
 */
pinned_status_t pinned_set_limit(size_t bytes);

/**
 * Like `pinned_pool_invalidate`, for every pool, including those behind `pinned_alloc`. Call it after a device reset.
 *
 * WAITS as `pinned_pool_invalidate` does.
 */
pinned_status_t pinned_invalidate(void);

/**
 * Frees idle memory until at most `keep_bytes` of it is left in all pools together. Memory is freed in whole pieces,
 * so a piece that holds a live block stays. `released` may be NULL; it receives the number of bytes freed, even if the
 * call partly fails.
 *
 * WAITS for running kernels, if registered or host-alloc memory is freed.
 */
pinned_status_t pinned_trim(size_t keep_bytes, size_t *released);

/**
 * Fills `out` for the whole process: every pool, `pinned_alloc` and the registrations. The pools are read one after
 * another, so the sum is not an atomic snapshot while other threads make calls. It takes a few microseconds for each
 * pool, and never waits for the GPU.
 */
pinned_status_t pinned_stats(struct pinned_stats_t *out);

/**
 * Writes every pool, region, block and registration, with their statistics and those of the device buffers, to a file
 * as versioned JSON. `pinnedctl report` draws it. An existing file is replaced atomically, and is unchanged if this
 * fails. Its directory has to be writable. A pipe or a device is appended to, and a name such as /dev/stderr stands
 * for its descriptor.
 *
 * Other threads' calls on a pool wait while its blocks are listed, but not while the file is written. It blocks for
 * the file, and never waits for the GPU.
 */
pinned_status_t pinned_dump(const char *path);

/**
 * Like `pinned_dump`, but writes to a descriptor from its current position. The descriptor stays open. After a failure
 * part of the dump may have been written. A closed pipe fails with `PINNED_ERR_IO`, and raises no SIGPIPE.
 *
 * It blocks until all is written, even if the descriptor is non-blocking, and never waits for the GPU.
 */
pinned_status_t pinned_dump_fd(int fd);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* PINNED_H */
