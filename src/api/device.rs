//! Typed buffers on a GPU, and views of them.

use super::elements::bytes_of;
use super::entry::{give_back, on_stream, record_or_lose, refuse_capture};
use super::span::Span;
use crate::base::error::Result;
use crate::device;
use bytemuck::Pod;
use cudarc::driver::{CudaSlice, CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut, SyncOnDrop};
use std::marker::PhantomData;
use std::ops::RangeBounds;

/// Elements on a GPU, from a cache that all of the process shares.
///
/// A drop never waits. The memory is reused after the recorded uses, which include every copy by a
/// [`Copier`](crate::Copier), whose example shows one. As in CUDA, the program has to order uses on different streams
/// itself, including the initial zeroing. cudarc's own copies take only its own slices.
#[derive(Debug)]
pub struct DeviceBuffer<T> {
    span: Span,
    gpu: usize,
    element: PhantomData<T>,
}

/// A read-only view of part of a [`DeviceBuffer`].
#[derive(Clone, Copy, Debug)]
pub struct DeviceView<'a, T> {
    span: Span,
    element: PhantomData<&'a [T]>,
}

/// A mutable view of part of a [`DeviceBuffer`].
#[derive(Debug)]
pub struct DeviceViewMut<'a, T> {
    span: Span,
    element: PhantomData<&'a mut [T]>,
}

/// What a [`Copier`](crate::Copier) can read on a GPU: our buffers and views, and cudarc's.
#[expect(private_bounds, reason = "it seals the trait")]
pub trait DeviceSource<T>: Read<T> {}

/// What a [`Copier`](crate::Copier) can write on a GPU: our buffers and mutable views, and cudarc's.
#[expect(private_bounds, reason = "it seals the trait")]
pub trait DeviceTarget<T>: Write<T> {}

pub(super) trait Read<T> {
    fn count(&self) -> usize;
    /// The guard is dropped once the copy is queued.
    fn read_on<'a>(&'a self, stream: &'a CudaStream) -> (Span, SyncOnDrop<'a>);
}

pub(super) trait Write<T> {
    fn write_on<'a>(&'a mut self, stream: &'a CudaStream) -> (Span, SyncOnDrop<'a>);
}

impl<T: Pod> DeviceBuffer<T> {
    /// Allocates `len` elements on the stream's GPU, zeroed in the order of the stream. `T` may need up to 256 bytes of
    /// alignment.
    ///
    /// It is refused on a stream that is being captured. It waits for running kernels only to free idle buffers: at a
    /// limit, or when the GPU is out of memory.
    pub fn zeroed(len: usize, stream: &CudaStream) -> Result<Self> {
        const { assert!(align_of::<T>() <= 256, "device buffers are aligned to 256 bytes") };
        let (bytes, owner) = (bytes_of::<T>(len)?, stream.context());
        on_stream(stream, |_, stream| {
            refuse_capture(stream, "make it before the capture")?;
            let address = device::allocate(owner.cu_device(), bytes)?.range.start;
            let buffer = Self { span: Span { address, len }, gpu: owner.ordinal(), element: PhantomData };
            if bytes > 0 {
                // SAFETY: the range is new, and the use is recorded.
                unsafe { stream.zero(address, bytes) }?;
                device::record_use(address, Some(stream))?;
            }
            Ok(buffer)
        })
    }

    /// Returns the ordinal of its GPU.
    pub fn gpu(&self) -> usize {
        self.gpu
    }

    /// Records that the work queued on `stream` so far uses it, such as a kernel that was given its address.
    pub fn record_use(&self, stream: &CudaStream) -> Result<()> {
        let address = self.span.address;
        let record = |stream| device::record_use(address, Some(stream));
        if address == 0 { Ok(()) } else { record_or_lose(stream, record, |lost| _ = device::add_use(address, lost)) }
    }
}

impl<T> Drop for DeviceBuffer<T> {
    fn drop(&mut self) {
        give_back(|| if self.span.address == 0 { Ok(()) } else { device::free(self.span.address, None) });
    }
}

impl<'a, T: Pod> DeviceView<'a, T> {
    /// Reinterprets the bytes as elements of `U`. Fails unless they are aligned for `U`, and are a whole number of
    /// elements.
    pub fn cast<U: Pod>(self) -> Result<DeviceView<'a, U>> {
        Ok(DeviceView { span: self.span.cast::<T, U>()?, element: PhantomData })
    }
}

impl<'a, T: Pod> DeviceViewMut<'a, T> {
    /// As [`DeviceView::cast`].
    pub fn cast<U: Pod>(self) -> Result<DeviceViewMut<'a, U>> {
        Ok(DeviceViewMut { span: self.span.cast::<T, U>()?, element: PhantomData })
    }

    /// Divides it into the elements before `middle` and the rest, so that one call can fill several parts of a buffer.
    /// Fails if `middle` is past the end.
    pub fn split_at(self, middle: usize) -> Result<(Self, Self)> {
        let view = |span| Self { span, element: PhantomData };
        Ok((view(self.span.part::<T>(..middle)?), view(self.span.part::<T>(middle..)?)))
    }
}

macro_rules! readable {
    ($(<$($life:lifetime)?> $name:ty => $view:lifetime),*) => {$(
        impl<$($life,)? T: Pod> $name {
            /// Returns the number of elements.
            pub fn len(&self) -> usize {
                self.span.len
            }

            /// Returns whether it has no elements.
            pub fn is_empty(&self) -> bool {
                self.span.len == 0
            }

            /// Returns its device address, for kernels.
            pub fn device_ptr(&self) -> u64 {
                self.span.address as u64
            }

            /// Returns a view of a range of its elements. Fails if the range is out of bounds.
            pub fn view(&self, range: impl RangeBounds<usize>) -> Result<DeviceView<$view, T>> {
                Ok(DeviceView { span: self.span.part::<T>(range)?, element: PhantomData })
            }
        }

        impl<$($life,)? T: Pod> DeviceSource<T> for $name {}
        impl<$($life,)? T: Pod> Read<T> for $name {
            fn count(&self) -> usize {
                self.span.len
            }

            fn read_on<'a>(&'a self, _: &'a CudaStream) -> (Span, SyncOnDrop<'a>) {
                (self.span, SyncOnDrop::Sync(None))
            }
        }
    )*};
}

macro_rules! writable {
    ($($name:ty),*) => {$(
        impl<T: Pod> $name {
            /// Returns a mutable view of a range of its elements. Fails if the range is out of bounds.
            pub fn view_mut(&mut self, range: impl RangeBounds<usize>) -> Result<DeviceViewMut<'_, T>> {
                Ok(DeviceViewMut { span: self.span.part::<T>(range)?, element: PhantomData })
            }
        }

        impl<T: Pod> DeviceTarget<T> for $name {}
        impl<T: Pod> Write<T> for $name {
            fn write_on<'a>(&'a mut self, stream: &'a CudaStream) -> (Span, SyncOnDrop<'a>) {
                self.read_on(stream)
            }
        }
    )*};
}

macro_rules! of_cudarc {
    (readable: $($readable:ty),*; writable: $($writable:ty),*) => {
        $(
            impl<T: Pod> DeviceSource<T> for $readable {}
            impl<T: Pod> Read<T> for $readable {
                fn count(&self) -> usize {
                    self.len()
                }

                fn read_on<'a>(&'a self, stream: &'a CudaStream) -> (Span, SyncOnDrop<'a>) {
                    let (address, guard) = self.device_ptr(stream);
                    (Span { address: address as usize, len: self.len() }, guard)
                }
            }
        )*
        $(
            impl<T: Pod> DeviceTarget<T> for $writable {}
            impl<T: Pod> Write<T> for $writable {
                fn write_on<'a>(&'a mut self, stream: &'a CudaStream) -> (Span, SyncOnDrop<'a>) {
                    let (len, (address, guard)) = (self.len(), self.device_ptr_mut(stream));
                    (Span { address: address as usize, len }, guard)
                }
            }
        )*
    };
}

readable!(<> DeviceBuffer<T> => '_, <'whole> DeviceView<'whole, T> => 'whole, <> DeviceViewMut<'_, T> => '_);
writable!(DeviceBuffer<T>, DeviceViewMut<'_, T>);
of_cudarc!(readable: CudaSlice<T>, CudaView<'_, T>, CudaViewMut<'_, T>; writable: CudaSlice<T>, CudaViewMut<'_, T>);
