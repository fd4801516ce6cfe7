//! Reads a DLPack capsule without consuming it, so that the capsule stays the owner of the memory.

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

/// `DLTensor`, with which a `DLManagedTensor` starts.
#[repr(C)]
struct Tensor {
    data: usize,
    device_type: i32,
    device_id: i32,
    ndim: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: usize,
}

/// `DLManagedTensorVersioned`.
#[repr(C)]
struct Versioned {
    major: u32,
    minor: u32,
    manager: usize,
    deleter: usize,
    flags: u64,
    tensor: Tensor,
}

/// Writing to a copy would not change the array.
const READ_ONLY_OR_COPIED: u64 = 3;

/// The address, the shape, the strides in elements if there are any, the type's code, bits and lanes, and whether the
/// memory must not be written.
type Description = (usize, Vec<i64>, Option<Vec<i64>>, (u8, u8, u16), bool);

#[pyfunction]
pub fn read_dlpack(capsule: &Bound<'_, PyCapsule>) -> PyResult<Description> {
    const VERSIONED: &std::ffi::CStr = c"dltensor_versioned";
    let (tensor, flags) = if capsule.is_valid_checked(Some(VERSIONED)) {
        let managed = capsule.pointer_checked(Some(VERSIONED))?;
        // SAFETY: every version of the struct starts with its major version.
        let major = unsafe { managed.cast::<u32>().read() };
        if major != 1 {
            return Err(PyTypeError::new_err(format!("the array has version {major} of DLPack, and 1 is needed")));
        }
        // SAFETY: a capsule of this name and version holds this struct for as long as it lives.
        let managed = unsafe { managed.cast::<Versioned>().as_ref() };
        (&managed.tensor, managed.flags)
    } else {
        // SAFETY: likewise.
        (unsafe { capsule.pointer_checked(Some(c"dltensor"))?.cast::<Tensor>().as_ref() }, 0)
    };
    // SAFETY: `shape`, and `strides` unless it is NULL, have `ndim` elements.
    let read = |values: *const i64| (0..tensor.ndim).map(|index| unsafe { *values.offset(index as isize) }).collect();
    Ok((
        tensor.data + tensor.byte_offset,
        read(tensor.shape),
        (!tensor.strides.is_null()).then(|| read(tensor.strides)),
        (tensor.code, tensor.bits, tensor.lanes),
        flags & READ_ONLY_OR_COPIED != 0,
    ))
}
