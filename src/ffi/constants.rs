//! Flags and enumerations. A number is never reused.

/// Flag: every context may use the memory. It always holds for memory that CUDA pins.
pub const PINNED_PORTABLE: u32 = 1;
/// Flag: kernels may use the memory, at `device_ptr`. It always holds for memory that CUDA pins.
pub const PINNED_DEVICE_MAP: u32 = 2;
/// Flag, for allocation and pools: write-combined memory, which the CPU reads very slowly.
pub const PINNED_WRITE_COMBINED: u32 = 4;
/// Flag, for registration: the GPU only reads. A read-only mapping needs it, as does a shared mapping of a disk file.
pub const PINNED_READ_ONLY: u32 = 8;
/// Flag, for allocation and acquiring: the block is zeroed. Without it the contents are unspecified.
pub const PINNED_ZERO: u32 = 16;
/// Flag, for allocation, registration and pools: if pinning fails, give pageable memory instead of an error.
pub const PINNED_ALLOW_PAGEABLE: u32 = 32;
/// Flag, for allocation, registration and pools: with no GPU, fail instead of giving OS-locked or pageable memory.
pub const PINNED_REQUIRE_CUDA: u32 = 64;
/// Flag, for fixed-slot pools: refuse a request above `block_size` instead of serving it outside the slots.
pub const PINNED_NO_OVERSIZE: u32 = 128;

/// Backing: the best one for the purpose and the machine. No backing shares a bit with a flag.
pub const PINNED_BACKING_AUTO: u32 = 0;
/// Backing: made by `cuMemCreate` in one growing range. Getting and returning it stalls no other thread.
pub const PINNED_BACKING_MAPPED: u32 = 0x1000000;
/// Backing: huge pages given to `cuMemHostRegister`. The fastest to get; returning it waits for running kernels.
pub const PINNED_BACKING_REGISTERED: u32 = 0x2000000;
/// Backing: from `cuMemHostAlloc`. The only one that can be write-combined; returning it waits for running kernels.
pub const PINNED_BACKING_HOST_ALLOC: u32 = 0x3000000;
/// Backing: locked with `mlock`, and unknown to CUDA. The default with no GPU.
pub const PINNED_BACKING_OS_LOCKED: u32 = 0x4000000;
/// Backing: not pinned at all. With no GPU, the default for memory past `RLIMIT_MEMLOCK`.
pub const PINNED_BACKING_PAGEABLE: u32 = 0x5000000;

/// GPU kind: the caller's current GPU, else one that the process already uses, else the first. `gpu` must be 0.
pub const PINNED_GPU_CURRENT: u32 = 0;
/// GPU kind: the GPU whose CUDA ordinal is in `gpu`.
pub const PINNED_GPU_ORDINAL: u32 = 1;

/// For `keep_bytes`: keep no idle memory.
pub const PINNED_KEEP_NONE: usize = 1;

/// For `timeout_us`: no deadline.
pub const PINNED_WAIT_FOREVER: u64 = u64::MAX;

/// Log level: memory is not what was hoped for or could not be given back, or `PINNED_CHECK` found a fault.
pub const PINNED_LOG_WARNING: u32 = 1;
/// Log level: a pool grew or shrank.
pub const PINNED_LOG_INFO: u32 = 2;
