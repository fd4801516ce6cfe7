//! Calls on a copier.

use super::constants::{PINNED_CACHED_STORES, PINNED_CURRENT_CONTEXT, PINNED_NO_KERNEL, PINNED_STREAMING_STORES};
use super::extensible::{self, impl_extensible};
use super::flags::{self, Flags, nonzero};
use super::guard;
use super::status::pinned_status_t;
use super::streams::pinned_stream_t;
use crate::api::CopierStats;
use crate::base::error::{Result, ensure, error};
use crate::copy::{Config, Copier, Copy2d};
use crate::driver::{Direction, Stream};
use std::ffi::{c_int, c_void};
use std::mem::ManuallyDrop;
use std::sync::Arc;

/// The type that a [`pinned_copier_t`] names.
pub struct pinned_copier {
    _opaque: (),
}

/// Copies between the host and a GPU. It is always handled by pointer.
pub type pinned_copier_t = pinned_copier;

/// Options of `pinned_copier_create`. Initialise it with `PINNED_INIT(pinned_copier_config_t)`.
#[repr(C)]
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct pinned_copier_config_t {
    pub struct_size: usize,
    /// The pinned memory that pageable memory and files pass through, at least 1 MiB. One call uses at most half of it,
    /// and calls that compete for it get equal shares. Default: 64 MiB.
    pub staging_bytes: usize,
    /// The number of threads that work on one copy, including the caller's, so 1 starts none. Default:
    /// `PINNED_THREADS`, or else 16, or as many as the affinity mask and the CPU quota allow.
    pub threads: u32,
    /// `PINNED_NO_KERNEL`, `PINNED_CURRENT_CONTEXT`, and one of `PINNED_CACHED_STORES` and `PINNED_STREAMING_STORES`.
    pub flags: u32,
    /// A `PINNED_GPU_*` value: the GPU that the staging is near, and whose primary and green contexts have the kernel.
    /// A stream of any other context works too, without the kernel. Default: the current GPU.
    pub gpu_kind: u32,
    /// The ordinal, for `PINNED_GPU_ORDINAL`.
    pub gpu: i32,
}

impl_extensible!(pinned_copier_config_t, 32);

impl pinned_copier_config_t {
    fn translate(&self) -> Result<Config> {
        let allowed = PINNED_NO_KERNEL | PINNED_CURRENT_CONTEXT | PINNED_CACHED_STORES | PINNED_STREAMING_STORES;
        let flags = Flags::exactly(self.flags, allowed, "a copier")?;
        let (cached, streaming) = (flags.has(PINNED_CACHED_STORES), flags.has(PINNED_STREAMING_STORES));
        ensure!(!(cached && streaming), InvalidArgument, "flags names both kinds of stores; drop one");
        let (gpu, threads) = (flags::gpu(self.gpu_kind, self.gpu)?, nonzero(self.threads as usize));
        Ok(Config {
            gpu,
            current_context: flags.has(PINNED_CURRENT_CONTEXT),
            threads,
            staging_bytes: nonzero(self.staging_bytes),
            kernel: !flags.has(PINNED_NO_KERNEL),
            streaming: (cached || streaming).then_some(streaming),
        })
    }
}

/// One copy of a batch. It is an array element, so it has no `struct_size`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct pinned_copy_t {
    pub dst: *mut c_void,
    pub src: *const c_void,
    pub size: usize,
}

/// A copier's limits and use. Initialise it with `PINNED_INIT(pinned_copier_stats_t)`.
#[repr(C)]
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct pinned_copier_stats_t {
    pub struct_size: usize,
    /// Its staging memory, which `pinned_stats` counts as in use.
    pub staging_bytes: u64,
    /// The part of the staging that calls are using, or that the GPU may still use.
    pub staging_in_use_bytes: u64,
    /// The part of the staging that is not reused because a use by the GPU cannot be tracked. `pinned_invalidate`
    /// recovers it.
    pub staging_quarantined_bytes: u64,
    /// The most staging that was in use at once, including parts whose copies had ended but were not yet polled.
    pub peak_staging_bytes: u64,
    /// Pinned bytes that were copied by one call to the driver each. This and the next six counters never decrease.
    pub direct_bytes: u64,
    /// Pinned bytes that were copied by the driver's batch call.
    pub batched_bytes: u64,
    /// Pinned bytes that were copied by a kernel. For ids in GPU memory, it includes the pairs that are skipped.
    pub gathered_bytes: u64,
    /// Bytes that went through staging.
    pub staged_bytes: u64,
    /// Bytes that were left to the driver's pageable copy: small copies, and those for which there was no staging.
    pub pageable_bytes: u64,
    /// Bytes that were read from files. Those for the GPU are in `staged_bytes` or `pageable_bytes` too.
    pub file_bytes: u64,
    /// Copies that found all the staging taken by others.
    pub waits: u64,
    /// The number of threads that work on one copy, including the caller's.
    pub threads: u32,
    /// `PINNED_NO_KERNEL` is set if the kernel is forbidden or the driver could not load it.
    pub flags: u32,
    /// Its GPU's ordinal.
    pub gpu: i32,
    /// 0 in this release.
    pub reserved: u32,
    /// The ids in GPU memory that were out of range for their layout, in the copies that have run. It never decreases.
    pub out_of_range_ids: u64,
    /// Like `file_bytes`, for bytes that were written to files.
    pub written_file_bytes: u64,
}

impl_extensible!(pinned_copier_stats_t, 112);

impl pinned_copier_stats_t {
    fn new(copier: &Copier) -> Self {
        let stats = CopierStats::of(copier);
        Self {
            struct_size: size_of::<Self>(),
            staging_bytes: stats.staging_bytes as u64,
            staging_in_use_bytes: stats.staging_in_use_bytes as u64,
            staging_quarantined_bytes: stats.staging_quarantined_bytes as u64,
            peak_staging_bytes: stats.peak_staging_bytes as u64,
            direct_bytes: stats.direct_bytes,
            batched_bytes: stats.batched_bytes,
            gathered_bytes: stats.gathered_bytes,
            staged_bytes: stats.staged_bytes,
            pageable_bytes: stats.pageable_bytes,
            file_bytes: stats.file_bytes,
            waits: stats.waits,
            threads: stats.threads as u32,
            flags: if stats.has_kernel { 0 } else { PINNED_NO_KERNEL },
            gpu: stats.gpu as i32,
            reserved: 0,
            out_of_range_ids: stats.out_of_range_ids,
            written_file_bytes: stats.written_file_bytes,
        }
    }
}

/// # Safety
/// `handle` is NULL, or from `pinned_copier_create` and not destroyed.
unsafe fn open<'a>(handle: *const pinned_copier_t) -> Result<&'a Copier> {
    // SAFETY: a handle is a reference from an `Arc`.
    let copier = unsafe { handle.cast::<Copier>().as_ref() };
    copier.ok_or_else(|| error!(InvalidArgument, "copier is NULL; pass a handle from pinned_copier_create"))
}

/// Returns another reference to the copier of a handle.
///
/// # Safety
/// As for [`open`].
pub(super) unsafe fn share(handle: *const pinned_copier_t) -> Result<Arc<Copier>> {
    // SAFETY: passed on to the caller.
    unsafe { open(handle) }?;
    // SAFETY: the handle is a reference from an `Arc`, and keeps it.
    Ok(Arc::clone(&ManuallyDrop::new(unsafe { Arc::from_raw(handle.cast::<Copier>()) })))
}

/// Runs a call that queues work on a stream.
///
/// # Safety
/// As for [`open`], and the stream is live or a default stream's handle.
pub(super) unsafe fn on_stream(
    handle: *const pinned_copier_t,
    stream: pinned_stream_t,
    work: impl FnOnce(&Copier, Stream) -> Result<()>,
) -> pinned_status_t {
    guard::call(|| {
        // SAFETY: passed on to the caller.
        let copier = unsafe { open(handle) }?;
        // SAFETY: passed on to the caller.
        work(copier, unsafe { Stream::new(copier.driver(), stream.cast()) })
    })
}

/// Creates a copier with its threads, staging memory and kernel. The caller owns it until `pinned_copier_destroy`, and
/// any number of threads may share it. `config` may be NULL. It needs a GPU. After a device reset, create a new one.
///
/// WAITS for running kernels, to load its own kernel.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinned_copier_create(
    config: *const pinned_copier_config_t,
    out: *mut *mut pinned_copier_t,
) -> pinned_status_t {
    // SAFETY: `config` is NULL or as large as it says, and `out` is NULL or writable.
    unsafe {
        guard::produce(out, || {
            Ok(Arc::into_raw(Arc::new(Copier::new(extensible::read(config)?.translate()?)?)) as usize)
        })
    }
}

/// Destroys the handle, which may be NULL. The handle is destroyed even if the call fails. It must not race with
/// another call on this handle. Graphs that captured its copies stay valid. So do its layouts, which keep its threads
/// and staging until the last of them is destroyed.
///
/// WAITS as `pinned_free_sync` does, and therefore for its own copies.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinned_copier_destroy(copier: *mut pinned_copier_t) -> pinned_status_t {
    guard::give_back(|| {
        if copier.is_null() {
            return Ok(());
        }
        // SAFETY: a handle is a reference from an `Arc`, and this is its last use.
        unsafe { Arc::from_raw(copier.cast::<Copier>()) }.destroy()
    })
}

/// Copies `size` bytes of any host memory to the GPU, in the order of `stream`.
///
/// Pinned memory is copied asynchronously, and must not be changed until the stream has finished the copy. For this
/// library's blocks, registrations and device buffers that use is recorded. Pageable memory is consumed before this
/// returns. A range that is partly pinned, or spans chunks, is split.
///
/// Either end may be managed memory. At the host's end it is treated as pinned memory, but the driver may WAIT for
/// `stream`. With confidential computing, this library's blocks are managed memory.
///
/// These are refused before anything is queued: a GPU range that is not within one allocation, and a host range that is
/// not mapped, or leaves the blocks that are in use. So is pageable memory on a stream that is being captured, with
/// `PINNED_ERR_UNSUPPORTED`. The protection of pageable memory is not checked: it faults as it would in `memcpy`. After
/// any other failure, part of the destination may have been written.
///
/// For pinned memory it never waits for the GPU. For pageable memory it WAITS for `stream` when it runs out of staging,
/// which is once it uses half, or sooner if other calls hold the rest. If they hold all of it, it waits its turn, but
/// gives up after 5 ms in which the turn has come no nearer. For up to 1 MiB, or with no staging at all, it may wait as
/// `cudaMemcpyAsync` would.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinned_upload(
    copier: *mut pinned_copier_t,
    device_dst: *mut c_void,
    src: *const c_void,
    size: usize,
    stream: pinned_stream_t,
) -> pinned_status_t {
    // SAFETY: the handles are NULL or live, and the caller leaves both ranges to the copy.
    unsafe {
        on_stream(copier, stream, |copier, stream| {
            copier.copy(device_dst as usize, src as usize, size, Direction::Up, stream)
        })
    }
}

/// Like `pinned_upload`, but copies from the GPU to the host. Pageable memory is filled before this returns.
///
/// For pinned memory it never waits for the GPU. For pageable memory it WAITS for `stream`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinned_download(
    copier: *mut pinned_copier_t,
    dst: *mut c_void,
    device_src: *const c_void,
    size: usize,
    stream: pinned_stream_t,
) -> pinned_status_t {
    // SAFETY: the handles are NULL or live, and the caller leaves both ranges to the copy.
    unsafe {
        on_stream(copier, stream, |copier, stream| {
            copier.copy(dst as usize, device_src as usize, size, Direction::Down, stream)
        })
    }
}

/// Copies `height` rows of `width` bytes, whose starts are `dst_pitch` and `src_pitch` bytes apart. It is a
/// `pinned_upload` or a `pinned_download` of each row, as the pointers show. No byte between the rows is touched, and
/// the last row needs only `width` bytes. With several rows, a pitch below `width` is refused.
///
/// For pinned memory it never waits for the GPU. For pageable memory it WAITS as `pinned_upload` and `pinned_download`
/// do.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinned_copy_2d(
    copier: *mut pinned_copier_t,
    dst: *mut c_void,
    dst_pitch: usize,
    src: *const c_void,
    src_pitch: usize,
    width: usize,
    height: usize,
    stream: pinned_stream_t,
) -> pinned_status_t {
    let copy =
        Copy2d { to: dst as usize, to_pitch: dst_pitch, from: src as usize, from_pitch: src_pitch, width, height };
    // SAFETY: the handles are NULL or live, and the caller leaves the rows to the copy.
    unsafe { on_stream(copier, stream, |copier, stream| copier.copy_2d(copy, stream)) }
}

/// Reads `size` bytes from any `offset` of a file into GPU memory, in the order of `stream`. The reads are direct if
/// `fd` has `O_DIRECT`. They have ended when this returns, and do not change the file position. A short file or a
/// failed read returns `PINNED_ERR_IO`, with the offset in the message. It is refused on a stream that is being
/// captured. For many ranges, one `pinned_read_files` is much faster.
///
/// WAITS as `pinned_upload` does for pageable memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinned_upload_file(
    copier: *mut pinned_copier_t,
    device_dst: *mut c_void,
    fd: c_int,
    offset: u64,
    size: usize,
    stream: pinned_stream_t,
) -> pinned_status_t {
    // SAFETY: the handles are NULL or live, and the caller leaves the range to the copy.
    unsafe {
        on_stream(copier, stream, |copier, stream| copier.upload_file(device_dst as usize, fd, offset, size, stream))
    }
}

/// Queues many copies. Each is a `pinned_upload` or a `pinned_download`, of any size and alignment. The batch is
/// ordered on `stream`, but its copies are not ordered among themselves, so no destination may overlap another range of
/// the batch. The array is consumed before this returns. If one copy is refused, none is queued.
///
/// Consecutive entries that are contiguous in memory are merged. Small pinned copies use a kernel, which occupies four
/// multiprocessors while it runs. The rest use the driver's batch call, or one call each. Pageable entries are packed
/// into staging, and go on from there in the same ways.
///
/// The driver's batch call can fail another thread's `cuGraphLaunch` on the same stream, if the graph holds a user
/// object. So it is not used if any graph holds memory of this library. Do not launch on `stream`, during this call, a
/// graph with someone else's user object, or one that was captured after this call began.
///
/// For pinned memory it never waits for the GPU. For pageable memory it WAITS as `pinned_upload` and `pinned_download`
/// do.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinned_copy_batch(
    copier: *mut pinned_copier_t,
    copies: *const pinned_copy_t,
    count: usize,
    stream: pinned_stream_t,
) -> pinned_status_t {
    // SAFETY: the handles are NULL or live, the array has `count` entries, and the caller leaves their ranges to the
    // copy.
    unsafe {
        on_stream(copier, stream, |copier, stream| {
            guard::check_array("copies", copies, count)?;
            let copy = |index| {
                let pinned_copy_t { dst, src, size } = copies.add(index).read();
                [dst as usize, src as usize, size]
            };
            copier.copy_batch(count, copy, stream)
        })
    }
}

/// Fills `out` with the copier's limits and use. Never waits for the GPU.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinned_copier_stats(
    copier: *const pinned_copier_t,
    out: *mut pinned_copier_stats_t,
) -> pinned_status_t {
    // SAFETY: `copier` is NULL or a live handle, and `out` is NULL or as large as it says.
    guard::call(|| unsafe { extensible::write(out, || Ok(pinned_copier_stats_t::new(open(copier)?))) })
}
