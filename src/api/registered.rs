//! Pinning memory that the program has, where it is.

use super::entry::{abort_unless_faulted, call, give_back};
use super::memory::number;
use super::typed::Keeps;
use super::{Buffer, Refused, Storage, Writable};
use crate::base::error::{Result, ensure};
use crate::process::registrations::{self, Options};
use crate::region::MemorySpec;
use bytemuck::Pod;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;

/// Pins the program's own memory, and gives it as a [`Buffer`].
///
/// Registering blocks, and so do other threads' launches, for about 30 ms a GiB. Unpinning waits for the recorded uses
/// and for running kernels. A range that is pinned already is refused, and so is a read-only one that shares a page with
/// a writable one, or the reverse.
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
    spec: MemorySpec,
    block_size: Option<usize>,
}

/// The storage of a buffer from [`Registrar::register`]. If it cannot be unpinned on drop, its owner is leaked.
pub struct Owned<O> {
    registration: Registration,
    /// From a box. It is not touched while the elements are borrowed from it, which is until they are unpinned.
    owner: NonNull<O>,
    dropped: PhantomData<O>,
}

/// The storage of a buffer from [`Registrar::register_read_only`].
pub struct ReadOnly<O>(Owned<O>);

/// The storage of a buffer in [`Registrar::scoped`]. A graph cannot capture a copy of it.
///
/// It cannot leave its closure, not even in exchange for another:
///
/// ```compile_fail,E0521
/// let registrar = pinned::Registrar::new();
/// registrar.scoped(&mut [0u8; 8], |outer| registrar.scoped(&mut [1u8; 8], |inner| std::mem::swap(outer, inner)));
/// ```
pub struct Borrowed<'scope>(Registration, PhantomData<fn(&'scope ()) -> &'scope ()>);

/// Its address, or 0 if nothing is pinned. A drop unpins it.
struct Registration(usize);

// SAFETY: it owns the `O`.
unsafe impl<O: Send> Send for Owned<O> {}
// SAFETY: a shared one gives no access to the `O`, and the elements are plain data.
unsafe impl<O: Sync> Sync for Owned<O> {}

impl<O> Storage for Owned<O> {}
impl<O> Writable for Owned<O> {}
impl<O> Keeps for Owned<O> {}

impl<O> Storage for ReadOnly<O> {}
impl<O> Keeps for ReadOnly<O> {
    const WRITABLE: bool = false;
}

impl Storage for Borrowed<'_> {}
impl Writable for Borrowed<'_> {}
impl Keeps for Borrowed<'_> {
    const OUTLIVES_GRAPHS: bool = false;
}

impl Registrar {
    /// Pins in the thread's current GPU. With no GPU, the OS locks the memory if it can.
    pub fn new() -> Self {
        Self::default()
    }

    /// Pins in this GPU's context. Every GPU can use the memory.
    pub fn gpu(self, ordinal: usize) -> Self {
        Self { spec: MemorySpec { gpu: Some(number(ordinal)), ..self.spec }, ..self }
    }

    /// If pinning fails, leaves the memory pageable instead of failing.
    pub fn allow_pageable(self) -> Self {
        Self { spec: MemorySpec { allow_pageable: true, ..self.spec }, ..self }
    }

    /// With no GPU, fails.
    pub fn require_cuda(self) -> Self {
        Self { spec: MemorySpec { require_cuda: true, ..self.spec }, ..self }
    }

    /// Pins in chunks that end on multiples of `bytes`, which holds other threads' launches up for milliseconds at a
    /// time. A [`Copier`](crate::Copier) splits a copy at their ends, and cudarc's copy across one fails.
    pub fn block_size(self, bytes: usize) -> Self {
        Self { block_size: Some(bytes), ..self }
    }

    /// Pins the elements of a `Vec`, a box, a writable mapping or the like, and keeps that for as long as they are.
    pub fn register<T: Pod, O: AsMut<[T]> + 'static>(self, owner: O) -> Result<Buffer<T, Owned<O>>, Refused<O>> {
        // SAFETY: the elements are borrowed mutably, and their owner is kept.
        unsafe { self.keep(owner, false, |owner| owner.as_mut().into(), |owned| owned) }
    }

    /// The same for what can only be read, such as the mapping of a file of weights.
    pub fn register_read_only<T: Pod, O: AsRef<[T]> + 'static>(
        self,
        owner: O,
    ) -> Result<Buffer<T, ReadOnly<O>>, Refused<O>> {
        // SAFETY: the elements are borrowed, their owner is kept, and this storage is not writable.
        unsafe { self.keep(owner, true, |owner| (*owner).as_ref().into(), ReadOnly) }
    }

    /// Pins `slice` for the length of `work`, and waits for its copies afterwards, even after a panic.
    ///
    /// Borrowed memory cannot be quarantined. So the process aborts if neither that wait nor one for the whole GPU
    /// works, or if unpinning fails twice, unless the GPU has faulted for good.
    pub fn scoped<T: Pod, R>(
        self,
        slice: &mut [T],
        work: impl for<'scope> FnOnce(&mut Buffer<T, Borrowed<'scope>>) -> R,
    ) -> Result<R> {
        // SAFETY: the slice is borrowed mutably for the call.
        unsafe { self.lend(slice.into(), false, work) }
    }

    /// The same for a slice that can only be read.
    pub fn scoped_read_only<T: Pod, R>(
        self,
        slice: &[T],
        work: impl for<'scope> FnOnce(&Buffer<T, Borrowed<'scope>>) -> R,
    ) -> Result<R> {
        // SAFETY: the slice is borrowed for the call, and nothing writes through a shared buffer.
        unsafe { self.lend(slice.into(), true, |buffer| work(buffer)) }
    }

    /// # Safety
    /// The elements stay until they are unpinned.
    unsafe fn pin<T>(self, elements: NonNull<[T]>, read_only: bool) -> Result<Registration> {
        let (start, size) = (elements.cast::<T>().as_ptr() as usize, elements.len() * size_of::<T>());
        ensure!(self.block_size != Some(0), InvalidArgument, "block_size is 0; leave it out for one chunk");
        let options = Options { read_only, spec: self.spec, block_size: self.block_size, ..Options::default() };
        // SAFETY: passed on to the caller.
        call(|| unsafe { registrations::register(start, size, options) }.map(|()| Registration(start * size.min(1))))
    }

    /// # Safety
    /// `borrow` gives elements that it has borrowed from the owner: mutably, if `store` makes writable storage.
    unsafe fn keep<T: Pod, O: 'static, S: Storage>(
        self,
        owner: O,
        read_only: bool,
        borrow: impl FnOnce(&mut O) -> NonNull<[T]>,
        store: impl FnOnce(Owned<O>) -> S,
    ) -> Result<Buffer<T, S>, Refused<O>> {
        let mut owner = NonNull::from(Box::leak(Box::new(owner)));
        // SAFETY: the owner is ours alone, does not move, and is not touched again until the elements are unpinned.
        unsafe {
            let elements = borrow(owner.as_mut());
            let refuse = |error| Refused { error, value: *Box::from_raw(owner.as_ptr()) };
            let registration = self.pin(elements, read_only).map_err(refuse)?;
            Ok(Buffer::over(registration.0, elements.len(), store(Owned { registration, owner, dropped: PhantomData })))
        }
    }

    /// # Safety
    /// The elements are borrowed for the call: mutably, if `work` writes.
    unsafe fn lend<T: Pod, R>(
        self,
        elements: NonNull<[T]>,
        read_only: bool,
        work: impl for<'scope> FnOnce(&mut Buffer<T, Borrowed<'scope>>) -> R,
    ) -> Result<R> {
        // SAFETY: `work` cannot keep or forget the buffer, whose drop waits for its uses and comes before the unpinning.
        let mut buffer = unsafe {
            let registration = self.pin(elements, read_only)?;
            Buffer::over(registration.0, elements.len(), Borrowed(registration, PhantomData))
        };
        Ok(work(&mut buffer))
    }
}

impl Registration {
    fn unpin(&mut self) -> Result<()> {
        call(|| registrations::unregister(self.0).map(|()| self.0 = 0))
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        give_back(|| self.unpin());
    }
}

impl<T: Pod, O> Buffer<T, Owned<O>> {
    /// Unpins the memory, and gives its owner back. It waits for the recorded uses and for running kernels, and fails
    /// while a graph that uses it lives.
    pub fn into_inner(self) -> Result<O, Refused<Self>> {
        self.unpin(|owned| owned)
    }
}

impl<T: Pod, O> Buffer<T, ReadOnly<O>> {
    /// Unpins the memory, and gives its owner back. It waits and fails as it does for writable memory.
    pub fn into_inner(self) -> Result<O, Refused<Self>> {
        self.unpin(|storage| &mut storage.0)
    }
}

impl<T: Pod, S: Storage> Buffer<T, S> {
    fn unpin<O>(mut self, owned: impl Fn(&mut S) -> &mut Owned<O>) -> Result<O, Refused<Self>> {
        let unpinned = self.tracker.await_all().and_then(|()| owned(&mut self.storage).registration.unpin());
        let mut storage = ManuallyDrop::new(Refused::unless(unpinned, self)?.1.storage);
        // SAFETY: the buffer is gone, and the storage will not drop the owner.
        Ok(*unsafe { Box::from_raw(owned(&mut storage).owner.as_ptr()) })
    }
}

impl Drop for Borrowed<'_> {
    fn drop(&mut self) {
        // Once the addresses were used again, a pin that stayed would give the GPU the old pages.
        give_back(|| self.0.unpin().or_else(|_| self.0.unpin()).inspect_err(abort_unless_faulted));
        self.0.0 = 0;
    }
}

impl<O> Drop for Owned<O> {
    fn drop(&mut self) {
        give_back(|| self.registration.unpin().map_err(|error| error.during("its owner is leaked")));
        if std::mem::take(&mut self.registration.0) == 0 {
            // SAFETY: the owner is from a box, and nothing uses its elements any more.
            drop(unsafe { Box::from_raw(self.owner.as_ptr()) });
        }
    }
}
