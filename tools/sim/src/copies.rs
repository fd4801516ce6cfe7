//! The copies between the host and a GPU. A suffix of `_ptds` or `_ptsz` makes NULL mean the per-thread stream.

use crate::codes::*;
use crate::contexts::walks_host_page_tables;
use crate::host::Kind;
use crate::streams::{PER_THREAD, submit, synchronize, wait_for_stream};
use crate::work::Work;
use crate::world::{Handle, Locked, Result, World, require};

/// One end of a [`Copy2d`].
#[repr(C)]
pub struct Copy2dEnd {
    origin: [usize; 2],
    memory_type: i32,
    host: usize,
    device: usize,
    array: usize,
    pitch: usize,
}

/// `CUDA_MEMCPY2D`.
#[repr(C)]
pub struct Copy2d {
    from: Copy2dEnd,
    to: Copy2dEnd,
    width: usize,
    height: usize,
}

/// The stream of a copy, and whether its call is a synchronous one.
#[derive(Clone, Copy)]
struct Order {
    stream: Handle,
    blocking: bool,
}

/// `height` rows of `width` bytes. Each end is an address and a pitch.
struct Rows {
    host: (usize, usize),
    device: (usize, usize),
    width: usize,
    height: usize,
    is_upload: bool,
}

impl Rows {
    fn one(host: usize, device: usize, len: usize, is_upload: bool) -> Self {
        Self { host: (host, 0), device: (device, 0), width: len, height: 1, is_upload }
    }
}

/// An upload of more pageable memory than this waits for its stream.
const STAGING: usize = 2 << 20;
const LEGACY_BLOCKING: Order = Order { stream: 0, blocking: true };
const PER_THREAD_BLOCKING: Order = Order { stream: PER_THREAD, blocking: true };

fn on(stream: Handle) -> Order {
    Order { stream, blocking: false }
}

fn per_thread(stream: Handle) -> Order {
    on(if stream == 0 { PER_THREAD } else { stream })
}

impl World {
    /// Whether `len` bytes at `address` are known to the driver. A copy may run on only from one mapped piece to the
    /// next.
    fn is_pinned(&mut self, stream: Handle, address: usize, len: usize) -> Result<bool> {
        let stream = self.stream(stream)?;
        let device = self.context(self.streams[&stream].context)?.device;
        let mut reached = address;
        while reached < address + len {
            let Some((start, piece)) = self.memory_at(reached) else {
                return require(reached == address, INVALID_VALUE).map(|()| false);
            };
            let whole = reached == address && start + piece.len >= address + len;
            require((whole || piece.context == 0) && piece.devices >> device & 1 == 1, INVALID_VALUE)?;
            reached = start + piece.len;
        }
        Ok(true)
    }

    fn check_device_range(&self, address: usize, len: usize) -> Result {
        let fits = |(start, found): (usize, crate::host::Allocation)| {
            found.is_on_device() && address + len <= start + found.len
        };
        require(self.memory_at(address).is_some_and(fits), INVALID_VALUE)
    }
}

impl Work {
    /// A copy that reads its source at once.
    unsafe fn staged(to: usize, from: usize, len: usize) -> Self {
        Self::Staged { to, bytes: std::slice::from_raw_parts(from as *const u8, len).into() }
    }
}

/// Whether the driver reads the source of an upload in the order of the stream, and not during the call.
fn uploads_in_order(world: &mut World, from: usize, len: usize, stream: Handle) -> Result<bool> {
    Ok(world.is_pinned(stream, from, len)? || walks_host_page_tables())
}

/// Checks the destination of a download, and returns whether the call waits for the stream.
fn download_waits(world: &mut World, to: usize, len: usize, stream: Handle) -> Result<bool> {
    require(!world.memory_at(to).is_some_and(|(_, it)| it.is_read_only()), INVALID_VALUE)?;
    let id = world.stream(stream)?;
    let pinned = world.is_pinned(stream, to, len)? || walks_host_page_tables();
    let managed = world.memory_at(to).is_some_and(|(_, it)| it.kind == Kind::Managed);
    Ok(!pinned || (managed && world.streams[&id].capture.is_none()))
}

unsafe fn copy(mut world: Locked, rows: Rows, Order { stream, blocking }: Order) -> Result {
    let Rows { host, device, width, height, is_upload } = rows;
    let extent = |pitch: usize| (height - 1) * pitch + width;
    world.current()?;
    world.check_device_range(device.0, extent(device.1))?;
    let reads_at_once = is_upload && !uploads_in_order(&mut world, host.0, extent(host.1), stream)?;
    let waits = !is_upload && download_waits(&mut world, host.0, extent(host.1), stream)?;
    let id = world.stream(stream)?;
    if reads_at_once && (blocking || width * height > STAGING) && world.streams[&id].capture.is_none() {
        world = wait_for_stream(world, stream)?;
    }
    let row = |index: usize| {
        let (host, device) = (host.0 + index * host.1, device.0 + index * device.1);
        let (to, from) = if is_upload { (device, host) } else { (host, device) };
        if reads_at_once { Work::staged(to, from, width) } else { Work::Copy { to, from, len: width } }
    };
    let world = submit(world, stream, Work::Rows((0..height).map(row).collect()))?;
    if waits || blocking { synchronize(world, stream) } else { Ok(()) }
}

unsafe fn copy_2d(world: Locked, &Copy2d { ref from, ref to, width, height }: &Copy2d, order: Order) -> Result {
    const HOST: i32 = 1;
    const DEVICE: i32 = 2;
    const UNIFIED: i32 = 4;
    let first_row = |end: &Copy2dEnd| {
        let base = if end.memory_type == HOST { end.host } else { end.device };
        (base + end.origin[1] * end.pitch + end.origin[0], end.pitch)
    };
    let is_upload = world.check_device_range(first_row(to).0, 1).is_ok() && to.memory_type != HOST;
    let (host, device) = if is_upload { (from, to) } else { (to, from) };
    require(matches!((host.memory_type, device.memory_type), (HOST | UNIFIED, DEVICE | UNIFIED)), INVALID_VALUE)?;
    require(height > 0 && [host, device].iter().all(|end| end.pitch >= end.origin[0] + width), INVALID_VALUE)?;
    copy(world, Rows { host: first_row(host), device: first_row(device), width, height, is_upload }, order)
}

/// The arrays of a batch call. Only one set of attributes is simulated. Every form refuses the NULL stream.
#[cfg(feature = "modern")]
unsafe fn copy_batch(
    mut world: Locked,
    [to, from, sizes, firsts]: [*const usize; 4],
    [count, attribute_count]: [usize; 2],
    source_order: *const i32,
    stream: Handle,
) -> Result {
    const DURING_THE_CALL: i32 = 2;
    let has_attributes = (attribute_count, *firsts) == (1, 0) && (1..=3).contains(&*source_order);
    require(stream > 1 && count > 0 && has_attributes, INVALID_VALUE)?;
    let (id, mut work, mut waits) = (world.stream(stream)?, Vec::new(), false);
    require(world.streams[&id].capture.is_none(), STREAM_CAPTURE_UNSUPPORTED)?;
    for (to, from, len) in (0..count).map(|i| (*to.add(i), *from.add(i), *sizes.add(i))) {
        let (Some(to), Some(from)) = (world.host_address(to), world.host_address(from)) else {
            let context = world.streams[&id].context;
            world.contexts.entry(context).and_modify(|context| context.faulted = true);
            crate::world::notify();
            return Ok(());
        };
        let is_upload = world.check_device_range(to, len).is_ok();
        let (device, host) = if is_upload { (to, from) } else { (from, to) };
        world.check_device_range(device, len)?;
        let in_order = uploads_in_order(&mut world, host, len, stream)?;
        waits |= !in_order && !is_upload && *source_order == DURING_THE_CALL;
        work.push(if in_order || !is_upload { Work::Copy { to, from, len } } else { Work::staged(to, from, len) });
    }
    let world = work.into_iter().try_fold(world, |world, work| submit(world, stream, work))?;
    if waits { synchronize(world, stream) } else { Ok(()) }
}

/// Exports the four forms of a copy: the synchronous and the asynchronous one, each for both default streams.
macro_rules! forms {
    ($([$blocking:ident $ptds:ident $($queued:ident $ptsz:ident)?]$arguments:tt $body:expr;)*) => {$(
        forms!(@blocking $blocking $ptds $arguments $body);
        $(forms!(@queued $queued $ptsz $arguments $body);)?
    )*};
    (@blocking $legacy:ident $per_thread:ident ($($argument:ident: $type:ty),*) $body:expr) => {
        driver_calls! {
            fn $legacy(world $(, $argument: $type)*) { $body(world, $($argument,)* LEGACY_BLOCKING) }
            fn $per_thread(world $(, $argument: $type)*) { $body(world, $($argument,)* PER_THREAD_BLOCKING) }
        }
    };
    (@queued $legacy:ident $per_thread:ident ($($argument:ident: $type:ty),*) $body:expr) => {
        driver_calls! {
            fn $legacy(world $(, $argument: $type)*, stream: Handle) { $body(world, $($argument,)* on(stream)) }
            fn $per_thread(world $(, $argument: $type)*, stream: Handle) { $body(world, $($argument,)* per_thread(stream)) }
        }
    };
}

forms! {
    [cuMemcpyHtoD_v2 cuMemcpyHtoD_v2_ptds cuMemcpyHtoDAsync_v2 cuMemcpyHtoDAsync_v2_ptsz]
        (to: usize, from: usize, len: usize) upload;
    [cuMemcpyDtoH_v2 cuMemcpyDtoH_v2_ptds cuMemcpyDtoHAsync_v2 cuMemcpyDtoHAsync_v2_ptsz]
        (to: usize, from: usize, len: usize) download;
    [cuMemcpy cuMemcpy_ptds cuMemcpyAsync cuMemcpyAsync_ptsz](to: usize, from: usize, len: usize) copy_either_way;
    [cuMemcpy2D_v2 cuMemcpy2D_v2_ptds cuMemcpy2DAsync_v2 cuMemcpy2DAsync_v2_ptsz](copy: &Copy2d) copy_2d;
    [cuMemcpy2DUnaligned_v2 cuMemcpy2DUnaligned_v2_ptds](copy: &Copy2d) copy_2d;
}

unsafe fn upload(world: Locked, to: usize, from: usize, len: usize, order: Order) -> Result {
    copy(world, Rows::one(from, to, len, true), order)
}

unsafe fn download(world: Locked, to: usize, from: usize, len: usize, order: Order) -> Result {
    copy(world, Rows::one(to, from, len, false), order)
}

unsafe fn copy_either_way(world: Locked, to: usize, from: usize, len: usize, order: Order) -> Result {
    let call = if world.check_device_range(to, 1).is_ok() { upload } else { download };
    call(world, to, from, len, order)
}

#[cfg(feature = "modern")]
macro_rules! batch_forms {
    ($($name:ident($($failed:ident)?);)*) => {
        driver_calls! {$(
            fn $name(
                world, to: *const usize, from: *const usize, sizes: *const usize, count: usize, attributes: *const i32,
                firsts: *const usize, attribute_count: usize, $($failed: Option<&mut usize>,)? stream: Handle
            ) {
                $($failed.into_iter().for_each(|index| *index = usize::MAX);)?
                copy_batch(world, [to, from, sizes, firsts], [count, attribute_count], attributes, stream)
            }
        )*}
    };
}

#[cfg(feature = "modern")]
batch_forms! {
    cuMemcpyBatchAsync(failed);
    cuMemcpyBatchAsync_ptsz(failed);
    cuMemcpyBatchAsync_v2();
    cuMemcpyBatchAsync_v2_ptsz();
}
