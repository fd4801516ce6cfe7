//! Calls on device buffers, for programs that have no device allocator of their own.

use super::copier::{on_stream, pinned_copier_t};
use super::extensible::{self, impl_extensible};
use super::flags::nonzero;
use super::guard;
use super::stats::pinned_stats_t;
use super::status::pinned_status_t;
use super::streams::{pinned_stream_t, wrap_stream};
use crate::device::{self, Buffer};
use crate::driver::Direction;
use std::ffi::c_void;

/// A buffer on a GPU. Initialise it with `PINNED_INIT(pinned_device_buffer_t)`.
#[repr(C)]
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct pinned_device_buffer_t {
    pub struct_size: usize,
    /// Its device address, aligned to 256 bytes, or NULL if it is empty.
    pub ptr: *mut c_void,
    /// The size that was requested.
    pub size: usize,
    /// The ordinal of the GPU that owns it.
    pub gpu: i32,
    /// 0 in this release.
    pub reserved: u32,
}

impl_extensible!(pinned_device_buffer_t, 32);

impl pinned_device_buffer_t {
    fn new(Buffer { range, gpu }: Buffer) -> Self {
        Self { ptr: range.start as *mut c_void, size: range.len(), gpu, ..Self::default() }
    }
}

/// Allocates `size` bytes in the primary context of the GPU with this ordinal. The caller owns the buffer until a
/// `pinned_device_free*` or a device reset. The smallest idle buffer of up to twice the size is reused; otherwise a new
/// one is allocated. On failure `out` is unchanged.
///
/// WAITS for running kernels only to free idle buffers: under the limits of `pinned_device_set_limits`, or when the GPU
/// is out of memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinned_device_alloc(
    gpu: i32,
    size: usize,
    out: *mut pinned_device_buffer_t,
) -> pinned_status_t {
    // SAFETY: `out` is NULL or as large as it says.
    guard::call(|| unsafe { extensible::write(out, || device::allocate(gpu, size).map(pinned_device_buffer_t::new)) })
}

/// Releases a device buffer, or NULL. It is reused after its recorded uses, which include every copy by a copier. The
/// caller must ensure that any other use has ended. Never waits for the GPU.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinned_device_free(ptr: *mut c_void) -> pinned_status_t {
    guard::give_back(|| if ptr.is_null() { Ok(()) } else { device::free(ptr as usize, None) })
}

/// Like `pinned_free_after`, for a device buffer. Never waits for the GPU.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinned_device_free_after(ptr: *mut c_void, stream: pinned_stream_t) -> pinned_status_t {
    guard::give_back(|| {
        if ptr.is_null() {
            return Ok(());
        }
        // SAFETY: the caller's stream is live.
        device::free(ptr as usize, unsafe { wrap_stream(stream) }?)
    })
}

/// Like `pinned_record_use`, for the device buffer that `ptr` points into, or NULL. Never waits for the GPU.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinned_device_record_use(ptr: *const c_void, stream: pinned_stream_t) -> pinned_status_t {
    guard::call(|| {
        if ptr.is_null() {
            return Ok(());
        }
        // SAFETY: the caller's stream is live.
        device::record_use(ptr as usize, unsafe { wrap_stream(stream) }?)
    })
}

/// Describes the device buffer that `ptr` points into. Never waits for the GPU.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinned_device_query(ptr: *const c_void, out: *mut pinned_device_buffer_t) -> pinned_status_t {
    // SAFETY: `out` is NULL or as large as it says.
    guard::call(|| unsafe { extensible::write(out, || device::query(ptr as usize).map(pinned_device_buffer_t::new)) })
}

/// Like `pinned_upload`, into the device buffer at `ptr`, starting at `offset`. A range that passes its end is refused.
///
/// WAITS as `pinned_upload` does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinned_device_write(
    copier: *mut pinned_copier_t,
    ptr: *mut c_void,
    offset: usize,
    src: *const c_void,
    size: usize,
    stream: pinned_stream_t,
) -> pinned_status_t {
    let to = || device::address_in(ptr as usize, offset, size);
    // SAFETY: the handles are NULL or live, and the caller leaves both ranges to the copy.
    unsafe { on_stream(copier, stream, |copier, stream| copier.copy(to()?, src as usize, size, Direction::Up, stream)) }
}

/// Like `pinned_download`, from the device buffer at `ptr`, starting at `offset`. A range that passes its end is
/// refused.
///
/// WAITS as `pinned_download` does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinned_device_read(
    copier: *mut pinned_copier_t,
    dst: *mut c_void,
    ptr: *const c_void,
    offset: usize,
    size: usize,
    stream: pinned_stream_t,
) -> pinned_status_t {
    let from = || device::address_in(ptr as usize, offset, size);
    // SAFETY: the handles are NULL or live, and the caller leaves both ranges to the copy.
    unsafe {
        on_stream(copier, stream, |copier, stream| copier.copy(dst as usize, from()?, size, Direction::Down, stream))
    }
}

/// Limits the bytes that a GPU's device buffers hold, and those that stay idle. 0 means no limit, which is the default,
/// and `PINNED_KEEP_NONE` keeps nothing. Enforcing them in a free would make it wait, so both are enforced when a new
/// buffer has to be allocated. At `max_bytes` that allocation fails with `PINNED_ERR_EXHAUSTED`. Never waits for the
/// GPU.
#[unsafe(no_mangle)]
pub extern "C" fn pinned_device_set_limits(gpu: i32, max_bytes: usize, keep_bytes: usize) -> pinned_status_t {
    guard::call(|| device::set_limits(gpu, nonzero(max_bytes), nonzero(keep_bytes)))
}

/// Like `pinned_trim`, for a GPU's device buffers. `pinned_trim` does not free those.
///
/// WAITS for running kernels, if memory is freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinned_device_trim(gpu: i32, keep_bytes: usize, released: *mut usize) -> pinned_status_t {
    // SAFETY: `released` is NULL or writable.
    unsafe { guard::trim(released, || device::trim(gpu, keep_bytes)) }
}

/// Fills `out` for a GPU's device buffers, as for a pool. `pinned_stats` does not count them. Never waits for the GPU.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinned_device_stats(gpu: i32, out: *mut pinned_stats_t) -> pinned_status_t {
    // SAFETY: `out` is NULL or as large as it says.
    guard::call(|| unsafe { extensible::write(out, || device::stats(gpu).map(pinned_stats_t::new)) })
}
