//! What owns a buffer's memory: a block, or a registration of the program's own memory.

use super::block::Block;
use super::entry::{abort_unless_faulted, call, give_back};
use crate::base::error::Result;
use crate::process::registrations::{self, Options};
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;

/// What owns a [`Buffer`](crate::Buffer)'s memory: a [`Block`], or a registration.
#[expect(private_bounds, reason = "it seals the trait")]
pub trait Storage: Sealed {}

/// A [`Storage`] whose memory may be written.
pub trait Writable: Storage {}

pub(super) trait Sealed {
    const WRITABLE: bool = true;
    /// Whether the memory can stay valid for as long as a graph needs it.
    const OUTLIVES_GRAPHS: bool = true;
}

impl Storage for Block {}
impl Writable for Block {}
impl Sealed for Block {}

/// A registered range, which is unpinned on drop.
pub(super) struct Registration {
    /// 0 if nothing is pinned.
    address: usize,
}

impl Registration {
    /// # Safety
    /// The elements stay valid until they are unpinned.
    pub unsafe fn new<T>(elements: NonNull<[T]>, options: Options) -> Result<Self> {
        let (start, size) = (elements.cast::<T>().as_ptr() as usize, elements.len() * size_of::<T>());
        // It is constructed inside the call, so that a log callback that panics does not leak the registration.
        call(|| {
            // SAFETY: passed on to the caller.
            unsafe { registrations::register(start, size, options) }?;
            Ok(Self { address: if size == 0 { 0 } else { start } })
        })
    }

    pub fn address(&self) -> usize {
        self.address
    }

    fn unpin(&mut self) -> Result<()> {
        call(|| {
            registrations::unregister(self.address)?;
            self.address = 0;
            Ok(())
        })
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        give_back(|| self.unpin());
    }
}

/// The storage of a buffer from [`Registrar::register`](crate::Registrar::register). If the memory cannot be unpinned
/// on drop, its owner is leaked.
pub struct Owned<O> {
    registration: Registration,
    /// A leaked box. It is not accessed while the elements are borrowed from it, which is until they are unpinned.
    owner: NonNull<O>,
    /// Tells the drop checker that an `O` is dropped.
    _owns: PhantomData<O>,
}

// SAFETY: it owns the `O`.
unsafe impl<O: Send> Send for Owned<O> {}
// SAFETY: a shared reference allows no access to the `O`, and the elements are plain data.
unsafe impl<O: Sync> Sync for Owned<O> {}

impl<O> Storage for Owned<O> {}
impl<O> Writable for Owned<O> {}
impl<O> Sealed for Owned<O> {}

impl<O> Owned<O> {
    /// # Safety
    /// `owner` is a leaked box that nothing else owns.
    pub(super) unsafe fn new(registration: Registration, owner: NonNull<O>) -> Self {
        Self { registration, owner, _owns: PhantomData }
    }

    pub(super) fn unpin(&mut self) -> Result<()> {
        self.registration.unpin()
    }

    /// # Safety
    /// [`Self::unpin`] has succeeded, and nothing borrows the elements.
    pub(super) unsafe fn into_owner(self) -> O {
        // SAFETY: the owner is a leaked box, and `self` is not dropped.
        *unsafe { Box::from_raw(ManuallyDrop::new(self).owner.as_ptr()) }
    }
}

impl<O> Drop for Owned<O> {
    fn drop(&mut self) {
        give_back(|| self.unpin().map_err(|error| error.during("its owner is leaked")));
        if std::mem::take(&mut self.registration.address) == 0 {
            // SAFETY: the owner is from a box, and nothing uses its elements any more.
            drop(unsafe { Box::from_raw(self.owner.as_ptr()) });
        }
    }
}

/// The storage of a buffer from [`Registrar::register_read_only`](crate::Registrar::register_read_only).
pub struct ReadOnly<O>(pub(super) Owned<O>);

impl<O> Storage for ReadOnly<O> {}
impl<O> Sealed for ReadOnly<O> {
    const WRITABLE: bool = false;
}

/// The storage of a buffer in [`Registrar::scoped`](crate::Registrar::scoped). A graph cannot capture a copy of it.
///
/// It cannot leave its closure, not even in exchange for another:
///
/// ```compile_fail,E0521
/// let registrar = pinned::Registrar::new();
/// registrar.scoped(&mut [0u8; 8], |outer| registrar.scoped(&mut [1u8; 8], |inner| std::mem::swap(outer, inner)));
/// ```
pub struct Borrowed<'scope>(Registration, PhantomData<fn(&'scope ()) -> &'scope ()>);

impl Storage for Borrowed<'_> {}
impl Writable for Borrowed<'_> {}
impl Sealed for Borrowed<'_> {
    const OUTLIVES_GRAPHS: bool = false;
}

impl Borrowed<'_> {
    pub(super) fn new(registration: Registration) -> Self {
        Self(registration, PhantomData)
    }
}

impl Drop for Borrowed<'_> {
    fn drop(&mut self) {
        // If the range stayed pinned and its addresses were reused, the GPU would see the old pages. So a failure is
        // retried once, and then aborts.
        give_back(|| self.0.unpin().or_else(|_| self.0.unpin()).inspect_err(abort_unless_faulted));
        self.0.address = 0;
    }
}
