//! Typed copies of blocks by number.

use super::block::Block;
use super::buffer::Buffer;
use super::copier::Copier;
use super::device::{DeviceBuffer, DeviceSource, DeviceTarget};
use super::entry::{give_back, on_stream};
use super::refused::Refused;
use super::span::{Runs, Span};
use super::storage::Writable;
use crate::base::error::{Result, ensure, error};
use crate::copy::layout::{self, IdArray, IdSize, Pairs, Shape};
use crate::driver::Direction;
use bytemuck::Pod;
use cudarc::driver::{CudaStream, SyncOnDrop};
use std::fmt;
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::sync::Arc;

/// A cache of blocks on the host and on a GPU, which is checked once and then copied by block number.
///
/// It owns the memory of both ends. As with a [`Copier`], a copy never waits for the GPU, and the CPU's access to the
/// host buffer waits for the copies. It works after its copier is dropped. A drop waits only if the copier is gone.
///
/// ```no_run
/// use pinned::{Blocks, Buffer, Copier, DeviceBuffer, Geometry, Layout, Plane};
///
/// let stream = pinned::cudarc::driver::CudaContext::new(0)?.new_stream()?;
/// // A host block holds 2 layers of 64 elements, and the GPU has an array for each layer.
/// let host = Buffer::<u16>::zeroed(100 * 2 * 64)?;
/// let layers = vec![DeviceBuffer::zeroed(10 * 64, &stream)?, DeviceBuffer::zeroed(10 * 64, &stream)?];
/// let planes = [0, 1].map(|layer| Plane {
///     host_offset: layer * 64,
///     host_stride: 2 * 64,
///     device: layer,
///     device_offset: 0,
///     device_stride: 64,
///     len: 64,
/// });
/// let geometry = Geometry::new(&planes, 100, 10);
/// let mut cache = Layout::new(&Copier::new()?, host, layers, geometry, &stream)?;
/// cache.upload(Blocks::new(&[17, 42][..], &[3, 0][..]), &stream)?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Layout<T, D = DeviceBuffer<T>, S: Writable = Block> {
    /// It is dropped first, since a registration cannot be unpinned under it.
    checked: Checked,
    host: Buffer<T, S>,
    device: Vec<D>,
}

/// The layout, and the arrays that it was checked for.
struct Checked {
    layout: ManuallyDrop<layout::Layout>,
    host: Span,
    device: Vec<Span>,
}

/// One array at each end of a [`Layout`], such as a layer's keys. Block `i` is `len` elements at the offset plus `i`
/// strides. All are counted in elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Plane {
    /// Where its first block starts in the host buffer.
    pub host_offset: usize,
    /// The distance between its blocks on the host.
    pub host_stride: usize,
    /// The index of its array among those on the GPU.
    pub device: usize,
    /// Where its first block starts in that array.
    pub device_offset: usize,
    /// The distance between its blocks on the GPU.
    pub device_stride: usize,
    /// The length of a block.
    pub len: usize,
}

/// The planes of a [`Layout`], and how many blocks each has.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Geometry<'a> {
    /// At least one.
    pub planes: &'a [Plane],
    /// The number of blocks on the host.
    pub host_blocks: usize,
    /// The number of blocks on the GPU.
    pub device_blocks: usize,
}

impl<'a> Geometry<'a> {
    /// Each of `planes` has `host_blocks` blocks on the host, and `device_blocks` on the GPU.
    pub const fn new(planes: &'a [Plane], host_blocks: usize, device_blocks: usize) -> Self {
        Self { planes, host_blocks, device_blocks }
    }
}

/// The type of a block's number: `i32` or `i64`. A negative one skips its pair.
#[expect(private_bounds, reason = "it seals the trait")]
pub trait BlockId: Sealed {}

trait Sealed: Pod {
    const SIZE: IdSize;
}

impl BlockId for i32 {}
impl Sealed for i32 {
    const SIZE: IdSize = IdSize::Four;
}

impl BlockId for i64 {}
impl Sealed for i64 {
    const SIZE: IdSize = IdSize::Eight;
}

/// The numbers of the blocks at one end.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub enum Ids<'a, I> {
    /// They are checked and consumed before the call returns. One that is out of range refuses the whole call.
    Host(&'a [I]),
    /// They are read when the stream gets there. A pair with one that is out of range moves nothing, and
    /// [`Copier::stats`] counts that id.
    Device(&'a dyn DeviceSource<I>),
}

/// The pairs of blocks that one call copies. They are not ordered among themselves, so no destination should occur
/// twice.
#[derive(Clone, Debug)]
#[must_use]
pub struct Blocks<'a, I> {
    ids: [Ids<'a, I>; 2],
    planes: Option<Range<usize>>,
}

impl<T: Pod, D: DeviceTarget<T>, S: Writable + 'static> Layout<T, D, S> {
    /// Checks that every block lies in its array, that the host buffer is pinned, and that the other arrays are on the
    /// copier's GPU. Waits for running kernels. cudarc orders `stream` after the earlier uses of its arrays.
    #[expect(clippy::type_complexity, reason = "a refusal returns the memory of both ends")]
    pub fn new(
        copier: &Copier,
        host: Buffer<T, S>,
        mut device: Vec<D>,
        geometry: Geometry,
        stream: &CudaStream,
    ) -> Result<Self, Refused<(Buffer<T, S>, Vec<D>)>> {
        let checked = on_stream(stream, |_, _| {
            let (host, device) = (host.span(), device.iter_mut().map(|array| array.write_on(stream).0).collect());
            Checked::new::<T>(Arc::clone(&copier.0), host, device, geometry)
        });
        match checked {
            Ok(checked) => Ok(Self { checked, host, device }),
            Err(error) => Err(Refused { error, value: (host, device) }),
        }
    }

    /// Queues copies from the host to the GPU, as `pinned_upload_blocks` does. It never waits for the GPU.
    pub fn upload<I: BlockId>(&mut self, blocks: Blocks<I>, stream: &CudaStream) -> Result<()> {
        self.copy(blocks, Direction::Up, stream)
    }

    /// Like [`Self::upload`], from the GPU to the host.
    pub fn download<I: BlockId>(&mut self, blocks: Blocks<I>, stream: &CudaStream) -> Result<()> {
        self.host.tracker_mut().note_write();
        self.copy(blocks, Direction::Down, stream)
    }

    fn copy<I: BlockId>(&mut self, blocks: Blocks<I>, direction: Direction, stream: &CudaStream) -> Result<()> {
        let Self { checked, host, device } = self;
        on_stream(stream, |context, ours| {
            let (spans, _device_guards): (Vec<_>, Vec<_>) = device.iter_mut().map(|it| it.write_on(stream)).unzip();
            ensure!(
                host.span() == checked.host && spans == checked.device,
                InvalidArgument,
                "an array of the layout was replaced; put it back, or create another layout"
            );
            let [(host_ids, count, _host_ids_guard), (device_ids, device_count, _device_ids_guard)] =
                blocks.ids.map(|ids| ids.read_on(stream));
            ensure!(count == device_count, InvalidArgument, "there are {count} host ids and {device_count} device ids");
            let (first_plane, plane_count) = match blocks.planes {
                Some(planes) => {
                    ensure!(planes.start <= planes.end, InvalidArgument, "{planes:?} is not a range of planes");
                    (planes.start, Some(planes.len()))
                }
                None => (0, None),
            };
            let _host_guard = host.tracker().before_copier_copy(stream, context, direction, false)?;
            let pairs = Pairs { ids: [host_ids, device_ids], id_size: I::SIZE, count };
            // SAFETY: the arrays are those that were checked, and are borrowed mutably. Their owners, and those of the
            // ids, record the use. The CPU's access to the host buffer waits for it.
            unsafe { checked.layout.copy(pairs, first_plane, plane_count, direction, ours) }
        })
    }

    /// Returns the host buffer.
    pub fn host(&self) -> &Buffer<T, S> {
        &self.host
    }

    /// Returns the host buffer for writing. While another buffer is in its place, copies are refused.
    pub fn host_mut(&mut self) -> &mut Buffer<T, S> {
        &mut self.host
    }

    /// Returns the arrays on the GPU.
    pub fn device(&self) -> &[D] {
        &self.device
    }

    /// Returns the arrays on the GPU for writing. While another array is in the place of one, copies are refused.
    pub fn device_mut(&mut self) -> &mut [D] {
        &mut self.device
    }

    /// Drops the layout, and returns its memory. Copies that are still queued stay recorded as uses of that.
    pub fn into_parts(self) -> (Buffer<T, S>, Vec<D>) {
        (self.host, self.device)
    }
}

impl Checked {
    fn new<T>(copier: Arc<crate::copy::Copier>, host: Span, device: Vec<Span>, geometry: Geometry) -> Result<Self> {
        let Geometry { planes, host_blocks, device_blocks } = geometry;
        let in_bytes = |plane: &Plane| -> Result<_> {
            let Some(&array) = device.get(plane.device) else {
                return Err(error!(
                    InvalidArgument,
                    "device is {}, but there are {} arrays",
                    plane.device,
                    device.len()
                ));
            };
            let locate = |side, array: Span, start, stride, count| {
                array.locate::<T>(Runs { start, stride, len: plane.len, count }).map_err(|end| {
                    error!(
                        InvalidArgument,
                        "{side}: its last block ends at element {end}, but the array has {}", array.len
                    )
                })
            };
            let (host, host_stride) = locate("host", host, plane.host_offset, plane.host_stride, host_blocks)?;
            let (device, device_stride) =
                locate("device", array, plane.device_offset, plane.device_stride, device_blocks)?;
            Ok(layout::Plane { host, host_stride, device, device_stride, size: plane.len * size_of::<T>() })
        };
        let checked = |(index, plane)| in_bytes(plane).map_err(|error| error.during(format_args!("planes[{index}]")));
        let planes = planes.iter().enumerate().map(checked).collect::<Result<_>>()?;
        let layout = layout::Layout::new(copier, Shape::new(planes, host_blocks, device_blocks)?)?;
        Ok(Self { layout: ManuallyDrop::new(layout), host, device })
    }
}

impl Drop for Checked {
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        give_back(|| unsafe { ManuallyDrop::take(&mut self.layout) }.destroy());
    }
}

impl<T, D, S: Writable> fmt::Debug for Layout<T, D, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Layout").field("host", &self.host).finish_non_exhaustive()
    }
}

impl<'a, I: BlockId> Blocks<'a, I> {
    /// Pairs host block `host_ids[i]` with GPU block `device_ids[i]`, in all planes. Both must have the same length.
    pub fn new(host_ids: impl Into<Ids<'a, I>>, device_ids: impl Into<Ids<'a, I>>) -> Self {
        Self { ids: [host_ids.into(), device_ids.into()], planes: None }
    }

    /// Copies only these planes.
    pub fn planes(self, planes: Range<usize>) -> Self {
        Self { planes: Some(planes), ..self }
    }
}

impl<'a, I> Ids<'a, I> {
    /// Returns the array, its length, and a guard to drop once the copy is queued.
    fn read_on(self, stream: &'a CudaStream) -> (IdArray, usize, SyncOnDrop<'a>) {
        match self {
            Self::Host(ids) => (IdArray::Slice(ids.as_ptr() as usize), ids.len(), SyncOnDrop::Sync(None)),
            Self::Device(ids) => {
                let (Span { address, len }, guard) = ids.read_on(stream);
                (IdArray::Anywhere(address), len, guard)
            }
        }
    }
}

impl<'a, I> From<&'a [I]> for Ids<'a, I> {
    fn from(ids: &'a [I]) -> Self {
        Self::Host(ids)
    }
}

impl<I: fmt::Debug> fmt::Debug for Ids<'_, I> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Host(ids) => f.debug_tuple("Host").field(ids).finish(),
            Self::Device(ids) => write!(f, "Device({} ids)", ids.count()),
        }
    }
}
