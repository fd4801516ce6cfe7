//! Conversions between elements and bytes.

#![forbid(unsafe_code)]

use crate::base::error::{Result, ensure, error};
use std::any::type_name;

/// Returns the pointer for a slice at `address`. Address 0 means an empty slice, whose pointer must not be null.
pub fn start_of<T>(address: usize) -> *mut T {
    if address == 0 { std::ptr::dangling_mut() } else { address as *mut T }
}

/// Returns the size of `len` elements, or fails if it overflows.
pub fn bytes_of<T>(len: usize) -> Result<usize> {
    let overflow = || error!(TooLarge, "{len} of {} are more than any machine has", type_name::<T>());
    len.checked_mul(size_of::<T>()).ok_or_else(overflow)
}

/// Returns the number of `T` in the bytes at `address`. Fails if they are misaligned, or are not a whole number.
pub fn element_count<T>(address: usize, bytes: usize) -> Result<usize> {
    let (name, size, alignment) = (type_name::<T>(), size_of::<T>(), align_of::<T>());
    if bytes == 0 {
        return Ok(0);
    }
    ensure!(
        bytes.is_multiple_of(size),
        InvalidArgument,
        "{bytes} bytes are not a whole number of {name}, whose size is {size}"
    );
    ensure!(
        address.is_multiple_of(alignment),
        InvalidArgument,
        "{address:#x} is not aligned to the {alignment} bytes that {name} needs"
    );
    Ok(bytes / size)
}
