//! Between the C structs and numbers, and the library's own types.

use super::guard::Extensible;
use super::*;
use crate::error::{Error, Result, ensure, error};
use crate::pool::{Config, Keep, Request, Slots, Stats};
use crate::process::query::Info;
use crate::region::{Backing, Recipe};
use std::ffi::{CStr, c_void};
use std::time::Duration;

macro_rules! extensible {
    ($($name:ident: $first_size:literal,)*) => {$(
        // SAFETY: it holds only integers and raw pointers, and the layout test shows that it has no padding.
        unsafe impl Extensible for $name {
            const NAME: &'static str = stringify!($name);
            const FIRST_SIZE: usize = $first_size;
        }
    )*};
}

extensible! {
    pinned_pool_config_t: 80,
    pinned_alloc_options_t: 40,
    pinned_acquire_options_t: 32,
    pinned_info_t: 64,
    pinned_stats_t: 176,
}

const BACKINGS: [(u32, Backing); 5] = [
    (PINNED_BACKING_MAPPED, Backing::Mapped),
    (PINNED_BACKING_REGISTERED, Backing::Registered),
    (PINNED_BACKING_HOST_ALLOC, Backing::HostAlloc),
    (PINNED_BACKING_OS_LOCKED, Backing::OsLocked),
    (PINNED_BACKING_PAGEABLE, Backing::Pageable),
];

pub const ALWAYS: u32 = PINNED_PORTABLE | PINNED_DEVICE_MAP;
const FALLBACKS: u32 = PINNED_ALLOW_PAGEABLE | PINNED_REQUIRE_CUDA;

/// Flags that have been checked against those that a call takes.
#[derive(Clone, Copy)]
pub struct Flags(u32);

impl Flags {
    #[inline]
    fn new(flags: u32, allowed: u32, work: &str) -> Result<Self> {
        let stray = flags & !(allowed | ALWAYS);
        if stray == 0 { Ok(Self(flags)) } else { Err(stray_flags(stray, work)) }
    }

    #[inline]
    pub fn for_allocation(flags: u32) -> Result<Self> {
        Self::new(flags, PINNED_WRITE_COMBINED | PINNED_ZERO | FALLBACKS, "an allocation")
    }

    pub fn for_registration(flags: u32) -> Result<Self> {
        Self::new(flags, PINNED_READ_ONLY | FALLBACKS, "a registration")
    }

    #[inline]
    pub fn has(self, flag: u32) -> bool {
        self.0 & flag != 0
    }

    #[inline]
    pub fn request(self, size: usize, alignment: usize) -> Request {
        Request { size, alignment, zero: self.has(PINNED_ZERO), timeout: Duration::ZERO }
    }

    #[inline]
    pub fn recipe(self) -> Recipe {
        Recipe {
            write_combined: self.has(PINNED_WRITE_COMBINED),
            allow_pageable: self.has(PINNED_ALLOW_PAGEABLE),
            require_cuda: self.has(PINNED_REQUIRE_CUDA),
            ..Recipe::default()
        }
    }

    fn placed(self, backing: u32, gpu_kind: u32, gpu: i32) -> Result<Recipe> {
        let named = BACKINGS.iter().find(|(number, _)| *number == backing).map(|&(_, backing)| backing);
        ensure!(
            named.is_some() || backing == PINNED_BACKING_AUTO,
            InvalidArgument,
            "backing is {backing:#x}; it must be a PINNED_BACKING_* value"
        );
        let gpu = match (gpu_kind, gpu) {
            (PINNED_GPU_CURRENT, 0) => None,
            (PINNED_GPU_CURRENT, _) => {
                return Err(error!(InvalidArgument, "gpu is {gpu}; to name a GPU, set gpu_kind to PINNED_GPU_ORDINAL"));
            }
            (PINNED_GPU_ORDINAL, _) => Some(gpu),
            _ => return Err(error!(InvalidArgument, "gpu_kind is {gpu_kind}; it must be a PINNED_GPU_* value")),
        };
        Ok(Recipe { backing: named, gpu, ..self.recipe() })
    }
}

#[cold]
fn stray_flags(stray: u32, work: &str) -> Error {
    let names = [
        (PINNED_WRITE_COMBINED, "PINNED_WRITE_COMBINED"),
        (PINNED_READ_ONLY, "PINNED_READ_ONLY"),
        (PINNED_ZERO, "PINNED_ZERO"),
        (PINNED_ALLOW_PAGEABLE, "PINNED_ALLOW_PAGEABLE"),
        (PINNED_REQUIRE_CUDA, "PINNED_REQUIRE_CUDA"),
        (PINNED_NO_OVERSIZE, "PINNED_NO_OVERSIZE"),
    ];
    match names.iter().find(|(flag, _)| stray & flag != 0) {
        Some((_, name)) => error!(InvalidArgument, "{name} does not apply to {work}; drop it from flags"),
        None if BACKINGS.iter().any(|(backing, _)| *backing == stray) => {
            error!(InvalidArgument, "flags holds a PINNED_BACKING_* value; put it in the backing field")
        }
        None => error!(InvalidArgument, "flags holds the unknown bits {stray:#x}; drop them"),
    }
}

impl pinned_alloc_options_t {
    pub(super) fn translate(&self, size: usize) -> Result<(Request, Recipe)> {
        let (flags, block_size) = (Flags::for_allocation(self.flags)?, self.block_size);
        ensure!(
            size == 0 || block_size <= size,
            InvalidArgument,
            "block_size is {block_size}, above the size of {size}"
        );
        Ok((flags.request(size, self.alignment), flags.placed(self.backing, self.gpu_kind, self.gpu)?))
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
    /// `name` is NULL or a C string.
    pub(super) unsafe fn translate(&self) -> Result<Config> {
        let set = |value: usize| (value != 0).then_some(value);
        let flags = match self.block_size {
            0 => Flags::new(self.flags, PINNED_WRITE_COMBINED | FALLBACKS, "a pool without block_size")?,
            _ => Flags::new(self.flags, PINNED_WRITE_COMBINED | FALLBACKS | PINNED_NO_OVERSIZE, "a pool")?,
        };
        ensure!(
            self.block_size != 0 || self.initial_blocks | self.max_blocks == 0,
            InvalidArgument,
            "initial_blocks and max_blocks count slots, but block_size is 0; set it"
        );
        Ok(Config {
            // SAFETY: passed on to the caller.
            name: (!self.name.is_null()).then(|| unsafe { CStr::from_ptr(self.name) }.to_string_lossy().into()),
            recipe: flags.placed(self.backing, self.gpu_kind, self.gpu)?,
            initial_bytes: self.initial_bytes,
            max_bytes: set(self.max_bytes),
            keep: set(self.keep_bytes).map_or(Keep::Everything, Keep::Bytes),
            slots: set(self.block_size).map(|size| Slots {
                size,
                initial: self.initial_blocks,
                max: set(self.max_blocks).unwrap_or(usize::MAX),
                oversize: !flags.has(PINNED_NO_OVERSIZE),
                guard: 0,
            }),
            ..Config::default()
        })
    }
}

pub fn info(info: Info) -> Result<pinned_info_t> {
    let region = &info.region;
    let flags = [
        (region.backing.needs_cuda(), ALWAYS),
        (region.write_combined, PINNED_WRITE_COMBINED),
        (region.read_only, PINNED_READ_ONLY),
    ];
    Ok(pinned_info_t {
        struct_size: size_of::<pinned_info_t>(),
        base: info.range.start as *mut c_void,
        size: info.range.len(),
        device_ptr: region.device_address(info.range.start)?.unwrap_or(0) as *mut c_void,
        region_base: region.range.start as *mut c_void,
        region_size: region.range.len(),
        flags: flags.iter().filter(|(holds, _)| *holds).map(|(_, flag)| flag).sum(),
        backing: BACKINGS.iter().find(|(_, backing)| *backing == region.backing).map_or(0, |&(number, _)| number),
        numa_node: info.numa_node().unwrap_or(-1),
        reserved: 0,
    })
}

pub fn stats(stats: Stats) -> pinned_stats_t {
    pinned_stats_t {
        struct_size: size_of::<pinned_stats_t>(),
        held_bytes: stats.held_bytes as u64,
        in_use_bytes: stats.in_use_bytes as u64,
        cached_bytes: stats.cached_bytes as u64,
        pending_bytes: stats.pending_bytes as u64,
        quarantined_bytes: stats.quarantined_bytes as u64,
        peak_held_bytes: stats.peak_held_bytes as u64,
        peak_in_use_bytes: stats.peak_in_use_bytes as u64,
        limit_bytes: stats.limit_bytes as u64,
        requested_bytes: stats.tally.requested_bytes as u64,
        registered_bytes: stats.registered_bytes as u64,
        pageable_bytes: stats.pageable_bytes as u64,
        graph_bytes: stats.graph_bytes as u64,
        largest_free_bytes: stats.largest_free_bytes as u64,
        in_use_blocks: stats.in_use_blocks as u64,
        free_blocks: stats.free_blocks as u64,
        hits: stats.tally.hits,
        misses: stats.tally.misses,
        failures: stats.tally.failures,
        waits: stats.tally.waits,
        served_bytes: stats.tally.served_bytes,
        driver_ns: stats.tally.driver_ns,
    }
}
