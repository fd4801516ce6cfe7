//! Between the C structs and numbers, and the library's own types.

use super::flags::{self, ALWAYS, BACKINGS, FALLBACKS, Flags, KINDS};
use super::guard::Extensible;
use super::*;
use crate::base::error::{Result, ensure};
use crate::base::stats::Stats;
use crate::pool::{Config, Keep, Request, SlotOptions};
use crate::process::query::{Export, Info};
use crate::process::{builtin, registrations};
use crate::region::{Listener, MemorySpec, Progress, Watcher};
use std::ffi::{CStr, c_void};
use std::ops::Range;
use std::os::fd::IntoRawFd;
use std::sync::Arc;
use std::time::Duration;

macro_rules! extensible {
    ($($name:ident: $first_size:literal,)*) => {$(
        // SAFETY: it holds only integers and nullable pointers, and the layout test shows that it has no padding.
        unsafe impl Extensible for $name {
            const NAME: &'static str = stringify!($name);
            const FIRST_SIZE: usize = $first_size;
        }

        /// What `PINNED_INIT` gives in C.
        impl Default for $name {
            fn default() -> Self {
                // SAFETY: any bytes make a valid one.
                Self { struct_size: size_of::<Self>(), ..unsafe { std::mem::zeroed() } }
            }
        }
    )*};
}

extensible! {
    pinned_pool_config_t: 128,
    pinned_alloc_options_t: 72,
    pinned_register_options_t: 56,
    pinned_export_t: 40,
    pinned_acquire_options_t: 32,
    pinned_info_t: 80,
    pinned_stats_t: 176,
    pinned_copier_config_t: 32,
    pinned_copier_stats_t: 112,
    pinned_device_buffer_t: 32,
}

/// The recipe of a struct that has the fields which choose memory.
macro_rules! spec {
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

/// Zero in a field means that it is not set.
pub fn set(value: usize) -> Option<usize> {
    (value != 0).then_some(value)
}

/// # Safety
/// `progress` can be called with `data` for as long as the result is used.
unsafe fn progress(threads: u32, progress: pinned_progress_callback_t, data: *mut c_void) -> Progress {
    let data = data as usize;
    let listener = progress.map(|progress| -> Listener {
        // SAFETY: passed on to the caller.
        Arc::new(move |done, total| unsafe { progress(done as u64, total as u64, data as *mut c_void) } == 0)
    });
    Progress::new(set(threads as usize), listener)
}

impl pinned_alloc_options_t {
    /// # Safety
    /// The callback can be called.
    pub(super) unsafe fn allocate(&self, size: usize) -> Result<usize> {
        let flags = Flags::for_allocation(self.flags)?;
        // SAFETY: passed on to the caller.
        let progress = unsafe { progress(self.threads, self.progress, self.progress_data) };
        builtin::allocate(flags.request(size, self.alignment), spec!(self, flags), set(self.block_size), progress)
    }
}

impl pinned_register_options_t {
    /// # Safety
    /// The callback can be called.
    pub(super) unsafe fn translate(&self, import: bool) -> Result<registrations::Options> {
        let (more, work) = if import { (PINNED_INHERIT, "an import") } else { (0, "a registration") };
        let flags = Flags::new(self.flags, PINNED_READ_ONLY | FALLBACKS | more, work)?;
        let (gpu, numa) = (flags::gpu(self.gpu_kind, self.gpu)?, flags::numa(self.numa_kind, self.numa_node)?);
        Ok(registrations::Options {
            read_only: flags.has(PINNED_READ_ONLY),
            spec: MemorySpec { gpu, numa, ..flags.spec() },
            block_size: set(self.block_size),
            // SAFETY: passed on to the caller.
            progress: unsafe { progress(self.threads, self.progress, self.progress_data) },
        })
    }
}

impl pinned_acquire_options_t {
    pub(super) fn translate(&self, size: usize) -> Result<Request> {
        ensure!(self.reserved == 0, InvalidArgument, "reserved is {}; it must be 0", self.reserved);
        let request = Flags::new(self.flags, PINNED_ZERO, "an acquire")?.request(size, self.alignment);
        Ok(Request { timeout: Duration::from_micros(self.timeout_us), ..request })
    }
}

impl pinned_pool_config_t {
    /// # Safety
    /// `name` is NULL or a C string, and the callbacks can be called.
    pub(super) unsafe fn translate(&self) -> Result<(Config, Progress, Option<Watcher>)> {
        let flags = Flags::new(self.flags, KINDS | PINNED_TRANSPORT | PINNED_NO_OVERSIZE, "a pool")?;
        ensure!(
            self.region_callback.is_none() || flags.has(PINNED_TRANSPORT),
            InvalidArgument,
            "region_callback is set, but a block of this pool may span regions; add PINNED_TRANSPORT to flags"
        );
        let slots = SlotOptions {
            block_size: set(self.block_size),
            initial_blocks: set(self.initial_blocks),
            max_blocks: set(self.max_blocks),
            no_oversize: flags.has(PINNED_NO_OVERSIZE),
        };
        let config = Config {
            // SAFETY: passed on to the caller.
            name: (!self.name.is_null()).then(|| unsafe { CStr::from_ptr(self.name) }.to_string_lossy().into()),
            spec: spec!(self, flags),
            initial_bytes: self.initial_bytes,
            max_bytes: set(self.max_bytes),
            keep: set(self.keep_bytes).map_or(Keep::Everything, Keep::Bytes),
            slots: slots.slots()?,
            ..Config::default()
        };
        let data = self.region_data as usize;
        let watcher = self.region_callback.map(|callback| -> Watcher {
            Arc::new(move |added, range| {
                let event = if added { PINNED_REGION_ADDED } else { PINNED_REGION_REMOVED };
                // SAFETY: passed on to the caller, and the descriptor outlasts the call.
                unsafe { callback(event, &descriptor(range), data as *mut c_void) == 0 }
            })
        });
        // SAFETY: passed on to the caller.
        Ok((config, unsafe { progress(self.threads, self.progress, self.progress_data) }, watcher))
    }
}

pub fn descriptor(range: Range<usize>) -> pinned_descriptor_t {
    let (address, length) = (range.start, range.len());
    pinned_descriptor_t { address, length, device_id: 0, memory_type: PINNED_MEMORY_DRAM, reserved: 0 }
}

pub fn export(Export { file, offset, len, block_size }: Export) -> pinned_export_t {
    let struct_size = size_of::<pinned_export_t>();
    pinned_export_t { struct_size, offset, size: len, block_size, fd: file.into_raw_fd(), reserved: 0 }
}

/// For a query of `address`.
pub fn info(info: Info, address: usize) -> Result<pinned_info_t> {
    let region = &info.region;
    let chunk = region.chunks.around(address);
    let flags = [
        (region.backing.needs_cuda(), ALWAYS),
        (region.write_combined, PINNED_WRITE_COMBINED),
        (region.read_only, PINNED_READ_ONLY),
    ];
    Ok(pinned_info_t {
        struct_size: size_of::<pinned_info_t>(),
        base: info.range.start as *mut c_void,
        size: info.range.len(),
        device_ptr: info.device_address()?.unwrap_or(0) as *mut c_void,
        region_base: chunk.start as *mut c_void,
        region_size: chunk.len(),
        flags: flags.iter().filter(|(holds, _)| *holds).map(|(_, flag)| flag).sum(),
        backing: BACKINGS.iter().find(|(_, backing)| *backing == region.backing).map_or(0, |&(number, _)| number),
        numa_node: info.numa_node().unwrap_or(-1),
        huge_page_percent: (100 * region.pages.huge_bytes / region.range.len()) as u32,
        page_size: region.pages.size,
        kind: if info.is_block { PINNED_KIND_BLOCK } else { PINNED_KIND_REGISTRATION },
        reserved: 0,
    })
}

macro_rules! declare_conversion {
    ($($field:ident: $type:ty, $merge:ident $(, $default:ident)?;)*) => {
        pub fn stats(stats: Stats) -> pinned_stats_t {
            pinned_stats_t { struct_size: size_of::<pinned_stats_t>(), $($field: stats.$field as u64,)* }
        }
    };
}
crate::base::stats::with_stats_fields!(declare_conversion);
