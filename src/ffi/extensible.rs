//! Structs that start with `struct_size`, so that a program and a library of different releases can exchange them.

use crate::base::error::{Result, ensure};

/// A larger `struct_size` is taken to be uninitialised.
const MAX_STRUCT_SIZE: usize = 1 << 16;

/// A struct that starts with its size.
///
/// # Safety
/// It is `repr(C)`, has no padding, starts with a `usize`, and every bit pattern is a valid value.
pub unsafe trait Extensible: Copy {
    const NAME: &'static str;
    /// Its size in the first release, which never changes.
    const FIRST_SIZE: usize;
}

/// Implements [`Extensible`] and `Default` for a struct, given its size in the first release.
macro_rules! impl_extensible {
    ($name:ident, $first_size:literal) => {
        // SAFETY: it holds only integers and nullable pointers, and `tests/header.rs` checks that it has no padding.
        unsafe impl $crate::ffi::extensible::Extensible for $name {
            const NAME: &'static str = stringify!($name);
            const FIRST_SIZE: usize = $first_size;
        }

        /// The equivalent of `PINNED_INIT` in C.
        impl Default for $name {
            fn default() -> Self {
                // SAFETY: every bit pattern is a valid value.
                Self { struct_size: size_of::<Self>(), ..unsafe { std::mem::zeroed() } }
            }
        }
    };
}
pub(super) use impl_extensible;

/// Returns the caller's `struct_size`, if it is plausible.
///
/// # Safety
/// `pointer` points to a struct's `struct_size`.
unsafe fn declared_size<T: Extensible>(pointer: *const T) -> Result<usize> {
    // SAFETY: passed on to the caller.
    let size = unsafe { pointer.cast::<usize>().read() };
    let name = T::NAME;
    ensure!(
        (T::FIRST_SIZE..=MAX_STRUCT_SIZE).contains(&size),
        InvalidArgument,
        "struct_size is {size}, but a {name} has {} bytes; initialise it with PINNED_INIT({name})",
        size_of::<T>()
    );
    Ok(size)
}

/// Reads an input struct of any release. NULL, and fields that the caller does not know, read as zero.
///
/// # Safety
/// `input` is NULL, or readable for as many bytes as it declares.
pub unsafe fn read<T: Extensible>(input: *const T) -> Result<T> {
    // SAFETY: every bit pattern is a valid `T`.
    let mut value: T = unsafe { std::mem::zeroed() };
    if !input.is_null() {
        // SAFETY: passed on to the caller.
        let bytes = unsafe { std::slice::from_raw_parts(input.cast::<u8>(), declared_size(input)?) };
        let (known, unknown) = bytes.split_at(bytes.len().min(size_of::<T>()));
        ensure!(
            unknown.iter().all(|&byte| byte == 0),
            InvalidArgument,
            "the {} sets a field beyond the {} bytes that pinned {} knows; link a newer release",
            T::NAME,
            known.len(),
            env!("CARGO_PKG_VERSION")
        );
        // SAFETY: `known` is no longer than a `T`, and every bit pattern is a valid value.
        unsafe { known.as_ptr().copy_to_nonoverlapping((&raw mut value).cast(), known.len()) };
    }
    Ok(value)
}

/// Fills as much of an output struct as both sides know, and stores that size in its `struct_size`.
///
/// # Safety
/// `out` is NULL, or writable for as many bytes as it declares.
pub unsafe fn write<T: Extensible>(out: *mut T, make: impl FnOnce() -> Result<T>) -> Result<()> {
    ensure!(!out.is_null(), InvalidArgument, "out is NULL; pass the address of a {} to fill", T::NAME);
    // SAFETY: passed on to the caller.
    let size = unsafe { declared_size(out) }?.min(size_of::<T>());
    let value = make()?;
    // SAFETY: both structs have `size` bytes, and start with a `usize`.
    unsafe {
        (&raw const value).cast::<u8>().copy_to_nonoverlapping(out.cast(), size);
        out.cast::<usize>().write(size);
    }
    Ok(())
}
