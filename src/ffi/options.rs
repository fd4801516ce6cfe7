//! The input structs of pools, allocations and registrations, and their translation to the library's own types.

use super::callbacks::{self, pinned_progress_callback_t, pinned_region_callback_t};
use super::constants::*;
use super::extensible::impl_extensible;
use super::flags::{self, FALLBACKS, Flags, KINDS, nonzero};
use crate::base::error::{Result, ensure};
use crate::pool::{Config, Keep, Request, SlotOptions};
use crate::process::{alloc, registrations};
use crate::region::{MemorySpec, Progress, RegionCallback};
use std::ffi::{CStr, c_char, c_void};
use std::time::Duration;

/// Builds a `MemorySpec` from the fields that a pool's configuration and an allocation's options share.
macro_rules! memory_spec {
    ($options:expr, $flags:expr) => {
        MemorySpec {
            backing: flags::backing($options.backing)?,
            gpu: flags::gpu($options.gpu_kind, $options.gpu)?,
            numa: flags::numa($options.numa_kind, $options.numa_node)?,
            huge_pages: flags::huge_pages($options.huge_pages)?,
            ..$flags.spec()
        }
    };
}

/// Options of `pinned_pool_create`. Initialise it with `PINNED_INIT(pinned_pool_config_t)`.
#[repr(C)]
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct pinned_pool_config_t {
    pub struct_size: usize,
    /// Pinned at creation, as by `pinned_pool_reserve`. Default: nothing.
    pub initial_bytes: usize,
    /// The maximum number of bytes that the pool holds, rounded down to whole pages. Registered and host-alloc regions
    /// never merge, so a pool of them can be full of idle memory that a larger block cannot use until a trim. With
    /// `PINNED_DEVICE_MAP`, an acquire frees that memory itself. Default: no limit of its own.
    pub max_bytes: usize,
    /// Idle memory beyond this is freed; see IDLE MEMORY above. Each thread's cache may hold a further quarter of it,
    /// up to 16 MiB. Memory is freed in whole regions, or mapped pieces of 2 to 32 MiB, which have to be entirely idle.
    /// Default: keep everything; `PINNED_KEEP_NONE` keeps nothing.
    pub keep_bytes: usize,
    /// Makes a fixed-slot pool, in which any request up to this many bytes takes one slot. A larger request gets a
    /// one-off block outside the slots, and counts toward `max_bytes` only. Default: a pool of mixed sizes.
    pub block_size: usize,
    /// Slots pinned at creation, as one region that is registered in chunks of whole slots. Default: none.
    pub initial_blocks: usize,
    /// The maximum number of slots in use at once. Default: no limit.
    pub max_blocks: usize,
    /// The pool's name in messages and in the dump. The string is copied. Default: none.
    pub name: *const c_char,
    /// Any of `PINNED_DEVICE_MAP`, `PINNED_WRITE_COMBINED`, `PINNED_ALLOW_PAGEABLE`, `PINNED_PAGEABLE_AT_LIMIT`,
    /// `PINNED_REQUIRE_CUDA`, `PINNED_NO_OVERSIZE`, `PINNED_SHAREABLE`, `PINNED_INHERIT` and `PINNED_TRANSPORT`.
    pub flags: u32,
    /// A `PINNED_BACKING_*` value. Default: registered with `PINNED_DEVICE_MAP`, for initial slots, and for later ones
    /// unless `keep_bytes` is set. Otherwise mapped, whose quirks `pinned_pool_create` lists.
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
    /// The maximum number of threads that prefault pages. It is capped by the affinity mask, the CPU quota, and 32.
    /// Default: that cap, but three quarters of the CPUs while chunks are registered.
    pub threads: u32,
    /// Called while the initial memory is pinned. Default: none.
    pub progress: pinned_progress_callback_t,
    /// Passed to `progress`.
    pub progress_data: *mut c_void,
    /// Called when a pool with `PINNED_TRANSPORT` adds or removes a region, including the initial ones. Default: none.
    pub region_callback: pinned_region_callback_t,
    /// Passed to `region_callback`. Keep it alive until the last region is removed, which happens in
    /// `pinned_pool_destroy`. A region whose blocks are then still in use, quarantined or in a graph is removed in a
    /// later `pinned_trim`.
    pub region_data: *mut c_void,
    /// Starts a thread that keeps this many bytes idle, within `max_bytes` and `max_blocks`. An acquire then calls the
    /// driver only if no idle range can hold it. The thread also collects the blocks that the GPU has finished with,
    /// apart from those in a thread's cache, which that thread's next releases collect. Cached blocks do not count as
    /// idle, and `keep_bytes` frees none of the spare. So that more acquires find a cached block, a block may take up
    /// to 256 KiB more than requested.
    ///
    /// The thread starts to pin when the pool is created; `initial_bytes` makes the creation wait for that much. After
    /// a trim or an invalidate it adds nothing until the next acquire, and after a shortage of memory not for a second
    /// either. It runs the region and log callbacks for its own growths, and ends when the pool is closed.
    ///
    /// The thread may be inside the driver at any time. Before you reset a device or destroy a context, synchronize and
    /// trim the pool, and do not use it until you have finished.
    ///
    /// An acquire or a reserve that would otherwise fail frees idle regions, and WAITS, as with `PINNED_DEVICE_MAP`. A
    /// pool with `PINNED_TRANSPORT` cannot, so there a block that no region holds has to fit in what the spare leaves
    /// of `max_bytes`. Default: no thread.
    pub spare_bytes: usize,
}

impl_extensible!(pinned_pool_config_t, 128);

impl pinned_pool_config_t {
    /// # Safety
    /// `name` is NULL or a C string, and the callbacks are valid.
    pub(super) unsafe fn translate(&self) -> Result<(Config, Progress, Option<RegionCallback>)> {
        let flags = Flags::new(self.flags, KINDS | PINNED_TRANSPORT | PINNED_NO_OVERSIZE, "a pool")?;
        ensure!(
            self.region_callback.is_none() || flags.has(PINNED_TRANSPORT),
            InvalidArgument,
            "region_callback is set, but a block of this pool may span regions; add PINNED_TRANSPORT to flags"
        );
        let slots = SlotOptions {
            block_size: nonzero(self.block_size),
            initial_blocks: nonzero(self.initial_blocks),
            max_blocks: nonzero(self.max_blocks),
            no_oversize: flags.has(PINNED_NO_OVERSIZE),
        };
        let config = Config {
            // SAFETY: passed on to the caller.
            name: (!self.name.is_null()).then(|| unsafe { CStr::from_ptr(self.name) }.to_string_lossy().into()),
            spec: memory_spec!(self, flags),
            initial_bytes: self.initial_bytes,
            max_bytes: nonzero(self.max_bytes),
            keep: nonzero(self.keep_bytes).map_or(Keep::Everything, Keep::Bytes),
            spare_bytes: self.spare_bytes,
            slots: slots.slots()?,
            ..Config::default()
        };
        // SAFETY: passed on to the caller.
        let progress = unsafe { callbacks::progress(self.threads, self.progress, self.progress_data) };
        // SAFETY: passed on to the caller.
        let region_callback = unsafe { callbacks::region(self.region_callback, self.region_data) };
        Ok((config, progress, region_callback))
    }
}

/// Options of `pinned_alloc_with`. Initialise it with `PINNED_INIT(pinned_alloc_options_t)`.
#[repr(C)]
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct pinned_alloc_options_t {
    pub struct_size: usize,
    /// A power of two, up to 1 GiB. Default and minimum: 256 bytes, or 4096 for a block of 4 KiB and more.
    pub alignment: usize,
    /// The unit in which the caller copies: the memory is divided into units of this many bytes from its start, and
    /// each can be copied in one call. Above 64 MiB the memory is then registered in chunks, which is twice as fast,
    /// and delays other threads' launches for milliseconds at a time. It must not exceed the size. Default: one copy
    /// can span the whole block.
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
    /// The maximum number of threads that prefault pages. It is capped by the affinity mask, the CPU quota, and 32.
    /// Default: that cap, but three quarters of the CPUs while chunks are registered.
    pub threads: u32,
    /// Called while the memory is pinned. Default: none.
    pub progress: pinned_progress_callback_t,
    /// Passed to `progress`.
    pub progress_data: *mut c_void,
}

impl_extensible!(pinned_alloc_options_t, 72);

impl pinned_alloc_options_t {
    /// # Safety
    /// The callback is valid.
    pub(super) unsafe fn allocate(&self, size: usize) -> Result<usize> {
        let flags = Flags::for_allocation(self.flags)?;
        // SAFETY: passed on to the caller.
        let progress = unsafe { callbacks::progress(self.threads, self.progress, self.progress_data) };
        alloc::allocate(
            flags.request(size, self.alignment),
            memory_spec!(self, flags),
            nonzero(self.block_size),
            progress,
        )
    }
}

/// Options of `pinned_register_with` and `pinned_import`. Initialise it with `PINNED_INIT(pinned_register_options_t)`.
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
    /// A `PINNED_NUMA_*` value: the node whose CPUs prefault the pages that are not yet resident. Resident pages are
    /// not moved. Default: near the GPU.
    pub numa_kind: u32,
    /// The node, for `PINNED_NUMA_NODE`.
    pub numa_node: i32,
    /// The maximum number of threads that prefault pages. It is capped by the affinity mask, the CPU quota, and 32.
    /// Default: that cap, but three quarters of the CPUs while chunks are registered.
    pub threads: u32,
    /// Called while the memory is pinned. Default: none.
    pub progress: pinned_progress_callback_t,
    /// Passed to `progress`.
    pub progress_data: *mut c_void,
}

impl_extensible!(pinned_register_options_t, 56);

impl pinned_register_options_t {
    /// # Safety
    /// The callback is valid.
    pub(super) unsafe fn translate(&self, import: bool) -> Result<registrations::Options> {
        let (extra_flags, call) = if import { (PINNED_INHERIT, "an import") } else { (0, "a registration") };
        let flags = Flags::new(self.flags, PINNED_READ_ONLY | PINNED_CURRENT_CONTEXT | FALLBACKS | extra_flags, call)?;
        let (gpu, numa) = (flags::gpu(self.gpu_kind, self.gpu)?, flags::numa(self.numa_kind, self.numa_node)?);
        Ok(registrations::Options {
            read_only: flags.has(PINNED_READ_ONLY),
            spec: MemorySpec { gpu, numa, ..flags.spec() },
            block_size: nonzero(self.block_size),
            // SAFETY: passed on to the caller.
            progress: unsafe { callbacks::progress(self.threads, self.progress, self.progress_data) },
        })
    }
}

/// Options of `pinned_pool_acquire_with`. Initialise it with `PINNED_INIT(pinned_acquire_options_t)`.
#[repr(C)]
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct pinned_acquire_options_t {
    pub struct_size: usize,
    /// A power of two, up to 1 GiB. Default and minimum: 256 bytes, or 4096 for a block of 4 KiB and more.
    pub alignment: usize,
    /// How many microseconds to wait at the pool's limit or for another thread's growth of the pool, or
    /// `PINNED_WAIT_FOREVER`. Default: do not wait at the limit.
    pub timeout_us: u64,
    /// `PINNED_ZERO`, or 0.
    pub flags: u32,
    /// Must be 0.
    pub reserved: u32,
}

impl_extensible!(pinned_acquire_options_t, 32);

impl pinned_acquire_options_t {
    /// Whether they are valid, and ask for nothing but perhaps a timeout.
    ///
    /// # Safety
    /// `options` is NULL, or as large as it says.
    #[inline(always)]
    pub(super) unsafe fn are_plain(options: *const Self) -> bool {
        // SAFETY: the other fields are read only if the struct has them.
        unsafe {
            options.is_null()
                || (options.cast::<usize>().read() == size_of::<Self>()
                    && matches!(*options, Self { alignment: 0, flags: 0, reserved: 0, .. }))
        }
    }

    pub(super) fn translate(&self, size: usize) -> Result<Request> {
        ensure!(self.reserved == 0, InvalidArgument, "reserved is {}; it must be 0", self.reserved);
        let request = Flags::new(self.flags, PINNED_ZERO, "an acquire")?.request(size, self.alignment);
        Ok(Request { timeout: Duration::from_micros(self.timeout_us), ..request })
    }
}
