//! Flags and enumerations. A number is never reused.

/// Flag: every context may use the memory. It always holds for memory that CUDA pins.
pub const PINNED_PORTABLE: u32 = 1;
/// Flag: kernels may use the memory, at `device_ptr`. That always holds for memory that CUDA pins. A pool that is made
/// with this flag also behaves like `cudaHostAlloc`'s memory in every CUDA call: see `pinned_pool_create`.
pub const PINNED_DEVICE_MAP: u32 = 2;
/// Flag, for allocation and pools: write-combined memory, which the CPU reads very slowly.
pub const PINNED_WRITE_COMBINED: u32 = 4;
/// Flag, for registration: the GPU only reads. A read-only mapping needs it, as does a shared mapping of a disk file.
pub const PINNED_READ_ONLY: u32 = 8;
/// Flag, for allocation and acquiring: the block, or all of a slot, is zeroed. Without it the contents are unspecified.
pub const PINNED_ZERO: u32 = 16;
/// Flag, for allocation, registration and pools: if the driver or the OS refuses to pin, return pageable memory instead
/// of an error. Limits still apply, and count that memory. To exceed them, see `PINNED_PAGEABLE_AT_LIMIT`.
pub const PINNED_ALLOW_PAGEABLE: u32 = 32;
/// Flag, for allocation, registration and pools: with no GPU, fail instead of returning OS-locked or pageable memory.
pub const PINNED_REQUIRE_CUDA: u32 = 64;
/// Flag, for fixed-slot pools: refuse a request above `block_size` instead of serving it outside the slots.
pub const PINNED_NO_OVERSIZE: u32 = 128;
/// Flag, for allocation and pools: other processes can map the memory. See `pinned_export`.
pub const PINNED_SHAREABLE: u32 = 256;
/// Flag, for allocation, pools and imports: forked children can read the memory. The flag is needed only for dedicated
/// regions, the initial memory of a fixed-slot pool, and memory whose options or flags ask for it to be registered. As
/// with `cudaHostAlloc`, the memory is shared with the child: `fork` copies nothing, and each sees the other's writes.
pub const PINNED_INHERIT: u32 = 512;
/// Flag, for pools: the pool feeds a transport such as NIXL. It is made of registered regions that never merge, so each
/// block lies within one region. Only a trim, an invalidate or a destroy removes a region.
pub const PINNED_TRANSPORT: u32 = 1024;
/// Flag, for copiers: never launch a kernel, so that copies take no multiprocessor from other work.
pub const PINNED_NO_KERNEL: u32 = 2048;
/// Flag, for copiers: the CPU always copies with `memcpy`. By default a copier times cached and streaming stores on its
/// own copies of 64 MiB and more, and uses the faster.
pub const PINNED_CACHED_STORES: u32 = 4096;
/// Flag, for copiers: the CPU's stores always bypass its caches, if it has AVX.
pub const PINNED_STREAMING_STORES: u32 = 8192;
/// Flag, for allocation and pools: implies `PINNED_ALLOW_PAGEABLE`. In addition, if a limit would refuse the request
/// after any timeout, return pageable memory that no limit counts. It must still fit in the machine and the cgroup.
/// Kernels and memsets cannot use such a block, whatever the other flags say. It is released like any other, and counts
/// in `pinned_stats` but not in its pool's statistics. It cannot be combined with `PINNED_SHAREABLE` or
/// `PINNED_TRANSPORT`.
pub const PINNED_PAGEABLE_AT_LIMIT: u32 = 16384;
/// Flag, for reading and writing files: drop each file from the page cache, from its first entry to its last. That
/// includes up to 2 MiB on either side, and 32 MiB of read-ahead. A write then waits until the file is on the disk.
pub const PINNED_DROP_CACHE: u32 = 32768;
/// Flag, for allocation, registration and copiers: the thread's current context pins the memory, as in CUDA's own calls.
/// No primary context is created or retained, and the pinning ends with that context. It implies `PINNED_REQUIRE_CUDA`,
/// and cannot be combined with `PINNED_GPU_ORDINAL`.
///
/// A block gets a dedicated region of registered memory, which is never reused. Exactly its size is pinned, so CUDA
/// reports its own range and refuses a copy past its end. A copier that is destroyed after its context waits for nothing.
pub const PINNED_CURRENT_CONTEXT: u32 = 65536;

/// Backing: the best one for the purpose and the machine, or what the variable `PINNED_BACKING` names. If the driver
/// refuses it, the next one is used: mapped, then registered, then host-alloc. No backing shares a bit with a flag.
pub const PINNED_BACKING_AUTO: u32 = 0;
/// Backing: allocated by `cuMemCreate` and mapped into one growing range. Allocating and freeing it stalls no other
/// thread, but some CUDA calls mishandle or refuse it: see `pinned_pool_create`.
pub const PINNED_BACKING_MAPPED: u32 = 0x1000000;
/// Backing: huge pages pinned by `cuMemHostRegister`. The fastest to allocate; freeing it waits for running kernels.
pub const PINNED_BACKING_REGISTERED: u32 = 0x2000000;
/// Backing: from `cuMemHostAlloc`. The only one that can be write-combined; freeing it waits for running kernels.
pub const PINNED_BACKING_HOST_ALLOC: u32 = 0x3000000;
/// Backing: locked with `mlock`, and unknown to CUDA. The default with no GPU.
pub const PINNED_BACKING_OS_LOCKED: u32 = 0x4000000;
/// Backing: not pinned at all. With no GPU, the default for memory past `RLIMIT_MEMLOCK`.
pub const PINNED_BACKING_PAGEABLE: u32 = 0x5000000;

/// GPU kind: the caller's current GPU, else one that the process already uses, else the first. `gpu` must be 0.
pub const PINNED_GPU_CURRENT: u32 = 0;
/// GPU kind: the GPU whose CUDA ordinal is in `gpu`.
pub const PINNED_GPU_ORDINAL: u32 = 1;

/// NUMA kind: the node nearest to the GPU, or another when that is full. `numa_node` must be 0.
pub const PINNED_NUMA_NEAR_GPU: u32 = 0;
/// NUMA kind: the node in `numa_node`, and no other.
pub const PINNED_NUMA_NODE: u32 = 1;
/// NUMA kind: wherever the system, or a policy such as numactl's, puts it. `numa_node` must be 0.
pub const PINNED_NUMA_ANYWHERE: u32 = 2;

/// Huge pages: transparent ones, as far as the system provides them. Every other value needs pages that the library
/// allocates itself, so it turns `PINNED_BACKING_AUTO` into registered memory.
pub const PINNED_HUGE_PAGES_PREFER: u32 = 0;
/// Huge pages: reserved ones if there are enough, else transparent ones, else `PINNED_ERR_OUT_OF_MEMORY`. With this and
/// the next two values, regions are rounded up to whole huge pages.
pub const PINNED_HUGE_PAGES_REQUIRE: u32 = 1;
/// Huge pages: transparent ones, or `PINNED_ERR_OUT_OF_MEMORY`.
pub const PINNED_HUGE_PAGES_REQUIRE_TRANSPARENT: u32 = 2;
/// Huge pages: those of the default size that `vm.nr_hugepages` reserves, or `PINNED_ERR_OUT_OF_MEMORY`.
pub const PINNED_HUGE_PAGES_REQUIRE_RESERVED: u32 = 3;
/// Huge pages: none.
pub const PINNED_HUGE_PAGES_OFF: u32 = 4;

/// Kind of memory: a block, which a `pinned_free*` releases.
pub const PINNED_KIND_BLOCK: u32 = 1;
/// Kind of memory: a registration or an import, which `pinned_unregister` releases.
pub const PINNED_KIND_REGISTRATION: u32 = 2;

/// Region event: the region is pinned, and no block has been allocated from it yet.
pub const PINNED_REGION_ADDED: u32 = 1;
/// Region event: the region is idle, and is about to be unpinned.
pub const PINNED_REGION_REMOVED: u32 = 2;

/// Memory type: host memory. It has the value of NIXL's `DRAM_SEG`.
pub const PINNED_MEMORY_DRAM: u32 = 0;

/// For `keep_bytes`: keep no idle memory.
pub const PINNED_KEEP_NONE: usize = 1;

/// For `timeout_us`: no deadline.
pub const PINNED_WAIT_FOREVER: u64 = u64::MAX;

/// Log level: the library fell back to other memory or could not free some, or `PINNED_CHECK` found a bug.
pub const PINNED_LOG_WARNING: u32 = 1;
/// Log level: a pool grew or shrank.
pub const PINNED_LOG_INFO: u32 = 2;
