//! Calls on a layout.

use super::copier::{self, pinned_copier_t};
use super::extensible::{self, impl_extensible};
use super::flags::nonzero;
use super::guard;
use super::status::pinned_status_t;
use super::streams::pinned_stream_t;
use crate::base::bookkeeping;
use crate::base::error::{Result, ensure, error};
use crate::copy::layout::{IdArray, IdSize, Layout, Pairs, Plane, Shape};
use crate::driver::{Direction, Stream};
use std::ffi::c_void;

/// The memory that a layout's lists take for each plane, at their peak.
const BYTES_PER_PLANE: usize = 512;

/// The type that a [`pinned_layout_t`] names.
pub struct pinned_layout {
    _opaque: (),
}

/// Where the blocks of a cache lie, on the host and on a GPU. It is always handled by pointer.
pub type pinned_layout_t = pinned_layout;

/// One array at each end, such as a layer's keys. Block `i` is `size` bytes at the base plus `i` strides. It is an
/// array element, so it has no `struct_size`.
///
/// Any size and alignment works, and planes may differ. Copies are fastest if all five fields of every plane are
/// multiples of 16. A plane of size 0 is ignored.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct pinned_plane_t {
    /// Pinned memory, from the first block to the end of the last. It may span chunks, and blocks of one pool.
    pub host: *mut c_void,
    /// The distance in bytes between the starts of two blocks. With more than one block, it must be `size` at least.
    pub host_stride: usize,
    /// One allocation of the copier's GPU, or of managed memory.
    pub device: *mut c_void,
    /// Like `host_stride`, on the GPU.
    pub device_stride: usize,
    /// The size of one block.
    pub size: usize,
}

/// The argument of `pinned_layout_create`. Initialise it with `PINNED_INIT(pinned_layout_config_t)`.
#[repr(C)]
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct pinned_layout_config_t {
    pub struct_size: usize,
    /// The array is consumed before the call returns.
    pub planes: *const pinned_plane_t,
    /// At least 1.
    pub plane_count: usize,
    /// The number of blocks that each plane has on the host, from 1 to 2^31.
    pub host_blocks: usize,
    /// Like `host_blocks`, on the GPU.
    pub device_blocks: usize,
}

impl_extensible!(pinned_layout_config_t, 40);

impl pinned_layout_config_t {
    /// # Safety
    /// `planes` is NULL, or has `plane_count` entries.
    unsafe fn translate(&self) -> Result<Shape> {
        let count = self.plane_count;
        ensure!(!self.planes.is_null() || count == 0, InvalidArgument, "planes is NULL, but plane_count is {count}");
        ensure!(count <= u32::MAX as usize, InvalidArgument, "plane_count is {count}; check how it was computed");
        bookkeeping::check_list(count, BYTES_PER_PLANE)?;
        let plane = |index| {
            // SAFETY: passed on to the caller.
            let pinned_plane_t { host, host_stride, device, device_stride, size } = unsafe { *self.planes.add(index) };
            Plane { host: host as usize, host_stride, device: device as usize, device_stride, size }
        };
        Shape::new((0..count).map(plane).collect(), self.host_blocks, self.device_blocks)
    }
}

/// The blocks that one call copies: host block `host_ids[i]` is paired with GPU block `device_ids[i]`. Initialise it
/// with `PINNED_INIT(pinned_blocks_t)`.
///
/// A pair with a negative id is skipped. Each array may be in any of these:
///
/// - Host memory, pinned or pageable. It is checked and consumed before the call returns, and one id that is out of
///   range refuses the whole call.
/// - GPU or managed memory, aligned to `id_size`. It is read when the stream gets there, so a graph can replay with new
///   ids. A pair with an id that is out of range moves nothing, and `pinned_copier_stats` counts that id.
#[repr(C)]
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct pinned_blocks_t {
    pub struct_size: usize,
    /// The numbers of the blocks on the host.
    pub host_ids: *const c_void,
    /// The numbers of the blocks on the GPU.
    pub device_ids: *const c_void,
    /// The number of ids in each array.
    pub count: usize,
    /// 4 for `int32_t` ids, or 8 for `int64_t`. Default: 8.
    pub id_size: usize,
    /// The first plane that is copied.
    pub first_plane: usize,
    /// The number of planes that are copied. Default: all the rest.
    pub plane_count: usize,
}

impl_extensible!(pinned_blocks_t, 56);

impl pinned_blocks_t {
    fn pairs(&self) -> Result<Pairs> {
        let id_size = match self.id_size {
            4 => IdSize::Four,
            0 | 8 => IdSize::Eight,
            other => return Err(error!(InvalidArgument, "id_size is {other}; it must be 4 or 8")),
        };
        let ids = [self.host_ids, self.device_ids].map(|array| IdArray::Anywhere(array as usize));
        Ok(Pairs { ids, id_size, count: self.count })
    }
}

/// Creates a layout, which the caller owns until `pinned_layout_destroy`. Any number of threads may share it. Every
/// range is checked here, once, and an error names the plane. Read-only memory at one end allows only the copies that
/// read it.
///
/// The layout keeps this library's memory under it alive. A block or device buffer that is freed is reused only after
/// the layout is destroyed and its copies have ended, and until then counts in `graph_bytes`. `pinned_unregister`
/// fails. `pinned_wait` waits for the copies that the layout has queued, to any of its planes. Other memory has to stay
/// allocated, and pinned, until the layout's last copy has ended.
///
/// The layout also keeps the copier's resources, and so works after `pinned_copier_destroy`. After a device reset,
/// create a new one.
///
/// WAITS for running kernels, to load its own kernel.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinned_layout_create(
    copier: *mut pinned_copier_t,
    config: *const pinned_layout_config_t,
    out: *mut *mut pinned_layout_t,
) -> pinned_status_t {
    // SAFETY: `copier` is NULL or live, `config` is NULL or as large as it says, and `out` is NULL or writable.
    unsafe {
        guard::produce(out, || {
            let copier = copier::share(copier)?;
            ensure!(!config.is_null(), InvalidArgument, "config is NULL; a layout needs its planes");
            let layout = extensible::read(config)?.translate().and_then(|shape| Layout::new(copier, shape));
            Ok(Box::into_raw(Box::new(layout.map_err(|error| error.during("cannot create a layout"))?)) as usize)
        })
    }
}

/// Destroys the handle, which may be NULL. The handle is destroyed even if the call fails. It must not race with
/// another call on this handle. Copies that are still queued, and graphs that captured some, stay valid and keep their
/// memory.
///
/// It never waits for the GPU, unless this is the last layout of a destroyed copier. Then it WAITS as
/// `pinned_copier_destroy` does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinned_layout_destroy(layout: *mut pinned_layout_t) -> pinned_status_t {
    guard::give_back(|| {
        if layout.is_null() {
            return Ok(());
        }
        // SAFETY: a handle is a boxed `Layout`, and this is its last use.
        unsafe { Box::from_raw(layout.cast::<Layout>()) }.destroy()
    })
}

/// Copies blocks from the host to the GPU, in the order of `stream`, which may be capturing. The pairs are not ordered
/// among themselves, so no destination may occur twice. Bad arguments are refused before anything is queued.
///
/// A kernel makes the copies, and occupies four multiprocessors while it runs. It is not used with `PINNED_NO_KERNEL`,
/// on a stream of another context than the copier's, or for memory that it cannot reach, such as managed memory. Then
/// ids in host memory are served by the driver's 2D or batch copies, with the caveat of `pinned_copy_batch`, and ids in
/// GPU memory are refused with `PINNED_ERR_UNSUPPORTED`.
///
/// It never waits for the GPU, even if all the staging is taken, except as `pinned_upload` does for managed memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinned_upload_blocks(
    layout: *mut pinned_layout_t,
    blocks: *const pinned_blocks_t,
    stream: pinned_stream_t,
) -> pinned_status_t {
    // SAFETY: passed on to the caller.
    unsafe { copy(layout, blocks, Direction::Up, stream) }
}

/// Like `pinned_upload_blocks`, but copies from the GPU to the host. It never waits for the GPU, with the same
/// exception.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinned_download_blocks(
    layout: *mut pinned_layout_t,
    blocks: *const pinned_blocks_t,
    stream: pinned_stream_t,
) -> pinned_status_t {
    // SAFETY: passed on to the caller.
    unsafe { copy(layout, blocks, Direction::Down, stream) }
}

/// # Safety
/// The handles are NULL or live, `blocks` is NULL or as large as it says, and the caller leaves the blocks to the copy.
unsafe fn copy(
    layout: *mut pinned_layout_t,
    blocks: *const pinned_blocks_t,
    direction: Direction,
    stream: pinned_stream_t,
) -> pinned_status_t {
    // SAFETY: a handle is a boxed `Layout`, and the rest is passed on to the caller.
    guard::call(|| unsafe {
        let Some(layout) = layout.cast::<Layout>().as_ref() else {
            return Err(error!(InvalidArgument, "layout is NULL; pass a handle from pinned_layout_create"));
        };
        ensure!(!blocks.is_null(), InvalidArgument, "blocks is NULL; pass the address of a pinned_blocks_t");
        let (blocks, stream) = (extensible::read(blocks)?, Stream::new(layout.driver(), stream.cast()));
        layout.copy(blocks.pairs()?, blocks.first_plane, nonzero(blocks.plane_count), direction, stream)
    })
}
