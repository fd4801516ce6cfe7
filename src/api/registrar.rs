//! Pins the program's own memory in place.

use super::buffer::Buffer;
use super::memory::to_ordinal;
use super::refused::Refused;
use super::storage::{Borrowed, Owned, ReadOnly, Registration, Storage};
use crate::base::error::{Result, ensure};
use crate::process::registrations::Options;
use crate::region::MemorySpec;
use bytemuck::Pod;
use std::ptr::NonNull;

/// Pins the program's own memory, and wraps it in a [`Buffer`].
///
/// Registering blocks, and so do other threads' launches, for about 30 ms a GiB. Unpinning waits for the recorded uses
/// and for running kernels. A range that is pinned already is refused, and so is a read-only one that shares a page
/// with a writable one, or the reverse.
///
/// ```
/// use pinned::Registrar;
///
/// let mut weights = Registrar::new().register(vec![0.5f32; 4096])?;
/// weights.as_mut_slice()?[0] = 1.0;
/// let mut weights: Vec<f32> = weights.into_inner()?;
///
/// let len = Registrar::new().scoped(&mut weights[..1024], |buffer| buffer.len())?;
/// assert_eq!((len, weights[0]), (1024, 1.0));
/// # Ok::<(), pinned::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct Registrar {
    pub(super) spec: MemorySpec,
    block_size: Option<usize>,
}

impl Registrar {
    /// Pins in the context of the thread's current GPU. With no GPU, the OS locks the memory if it can.
    pub fn new() -> Self {
        Self::default()
    }

    /// Pins in this GPU's context. Every GPU can use the memory.
    pub fn gpu(self, ordinal: usize) -> Self {
        Self { spec: MemorySpec { gpu: Some(to_ordinal(ordinal)), ..self.spec }, ..self }
    }

    /// If pinning fails, leaves the memory pageable instead of failing.
    pub fn allow_pageable(self) -> Self {
        Self { spec: MemorySpec { allow_pageable: true, ..self.spec }, ..self }
    }

    /// With no GPU, fails instead of locking the memory through the OS.
    pub fn require_cuda(self) -> Self {
        Self { spec: MemorySpec { require_cuda: true, ..self.spec }, ..self }
    }

    /// Pins in chunks that end on multiples of `bytes`, which delays other threads' launches for milliseconds at a
    /// time. A [`Copier`](crate::Copier) splits a copy at chunk boundaries, but a cudarc copy that crosses one fails.
    pub fn block_size(self, bytes: usize) -> Self {
        Self { block_size: Some(bytes), ..self }
    }

    /// Pins the elements of a `Vec`, a box, a writable mapping or the like, and keeps `owner` for as long as they are
    /// pinned.
    pub fn register<T: Pod, O: AsMut<[T]> + 'static>(self, owner: O) -> Result<Buffer<T, Owned<O>>, Refused<O>> {
        // SAFETY: the elements are borrowed mutably, and their owner is kept.
        unsafe { self.register_owned(owner, false, |owner| owner.as_mut().into(), |owned| owned) }
    }

    /// Like [`Self::register`], for read-only memory, such as the mapping of a file of weights.
    pub fn register_read_only<T: Pod, O: AsRef<[T]> + 'static>(
        self,
        owner: O,
    ) -> Result<Buffer<T, ReadOnly<O>>, Refused<O>> {
        // SAFETY: the elements are borrowed, their owner is kept, and this storage is not writable.
        unsafe { self.register_owned(owner, true, |owner| (*owner).as_ref().into(), ReadOnly) }
    }

    /// Pins `slice` while `work` runs, and waits for its copies afterwards, even after a panic.
    ///
    /// Borrowed memory cannot be quarantined. So the process aborts if both that wait and a wait for the whole GPU
    /// fail, or if unpinning fails twice, unless the GPU has faulted permanently.
    pub fn scoped<T: Pod, R>(
        self,
        slice: &mut [T],
        work: impl for<'scope> FnOnce(&mut Buffer<T, Borrowed<'scope>>) -> R,
    ) -> Result<R> {
        // SAFETY: the slice is borrowed mutably for the call.
        unsafe { self.register_borrowed(slice.into(), false, work) }
    }

    /// Like [`Self::scoped`], for a read-only slice.
    pub fn scoped_read_only<T: Pod, R>(
        self,
        slice: &[T],
        work: impl for<'scope> FnOnce(&Buffer<T, Borrowed<'scope>>) -> R,
    ) -> Result<R> {
        // SAFETY: the slice is borrowed for the call, and nothing writes through a shared buffer.
        unsafe { self.register_borrowed(slice.into(), true, |buffer| work(buffer)) }
    }

    /// # Safety
    /// The elements stay valid until they are unpinned.
    unsafe fn pin<T>(self, elements: NonNull<[T]>, read_only: bool) -> Result<Registration> {
        ensure!(self.block_size != Some(0), InvalidArgument, "block_size is 0; leave it out for one chunk");
        let options = Options { read_only, spec: self.spec, block_size: self.block_size, ..Options::default() };
        // SAFETY: passed on to the caller.
        unsafe { Registration::new(elements, options) }
    }

    /// # Safety
    /// `borrow` returns elements that it has borrowed from the owner: mutably, if `store` makes writable storage.
    unsafe fn register_owned<T: Pod, O: 'static, S: Storage>(
        self,
        owner: O,
        read_only: bool,
        borrow: impl FnOnce(&mut O) -> NonNull<[T]>,
        store: impl FnOnce(Owned<O>) -> S,
    ) -> Result<Buffer<T, S>, Refused<O>> {
        let mut owner = NonNull::from(Box::leak(Box::new(owner)));
        // SAFETY: nothing else has the owner, and it is not accessed again until the elements are unpinned.
        let elements = borrow(unsafe { owner.as_mut() });
        // SAFETY: the owner does not move, and the storage keeps it alive.
        let registration = match unsafe { self.pin(elements, read_only) } {
            Ok(registration) => registration,
            // SAFETY: the owner is a leaked box, and nothing uses its elements.
            Err(error) => return Err(Refused { error, value: *unsafe { Box::from_raw(owner.as_ptr()) } }),
        };
        let address = registration.address();
        // SAFETY: the owner is a leaked box, and the registered elements are borrowed from it.
        Ok(unsafe { Buffer::from_parts(address, elements.len(), store(Owned::new(registration, owner))) })
    }

    /// # Safety
    /// The elements are borrowed for the call: mutably, if `work` writes.
    unsafe fn register_borrowed<T: Pod, R>(
        self,
        elements: NonNull<[T]>,
        read_only: bool,
        work: impl for<'scope> FnOnce(&mut Buffer<T, Borrowed<'scope>>) -> R,
    ) -> Result<R> {
        // SAFETY: the elements are borrowed for the call, and `Borrowed` unpins them before it returns.
        let registration = unsafe { self.pin(elements, read_only) }?;
        // SAFETY: `work` cannot keep or forget the buffer. Its drop waits for its uses, and then unpins it.
        let mut buffer =
            unsafe { Buffer::from_parts(registration.address(), elements.len(), Borrowed::new(registration)) };
        Ok(work(&mut buffer))
    }
}
