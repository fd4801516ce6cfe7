//! The part of `pinned.h` that this module uses.

use crate::exit;
use crate::functions::functions;
use pyo3::exceptions::PyImportError;
use pyo3::prelude::*;
use std::ffi::{CStr, c_char, c_void};
use std::path::PathBuf;
use std::sync::OnceLock;

pub const OK: i32 = 0;
pub const ERR_TIMEOUT: i32 = 4;
pub const PAGEABLE_AT_LIMIT: u32 = 16384;
pub const DROP_CACHE: u32 = 32768;

/// `pinned_copy_t`.
#[repr(C)]
pub struct Copy {
    pub dst: usize,
    pub src: usize,
    pub size: usize,
}

/// `pinned_blocks_t`.
#[repr(C)]
pub struct Blocks {
    pub struct_size: usize,
    pub host_ids: usize,
    pub device_ids: usize,
    pub count: usize,
    pub id_size: usize,
    pub first_plane: usize,
    pub plane_count: usize,
}

/// `pinned_file_copy_t`.
#[repr(C)]
pub struct FileCopy {
    pub memory: usize,
    pub size: usize,
    pub offset: u64,
    pub fd: i32,
    pub reserved: u32,
}

/// `pinned_file_options_t`.
#[repr(C)]
pub struct FileOptions {
    pub struct_size: usize,
    pub progress: unsafe extern "C" fn(u64, u64, *mut c_void) -> i32,
    pub progress_data: *mut c_void,
    pub flags: u32,
    pub reserved: u32,
}

/// `pinned_descriptor_t`.
#[repr(C)]
#[derive(Default)]
pub struct Descriptor {
    pub address: usize,
    length: usize,
    device_id: u64,
    memory_type: u32,
    reserved: u32,
}

functions! {
    struct Library {
        pinned_last_error() -> *const c_char;
        pinned_last_cuda_error() -> i32;
        pinned_alloc(size: usize, flags: u32, out: &mut usize) -> i32;
        pinned_pool_acquire(pool: usize, size: usize, out: &mut usize) -> i32;
        pinned_free(block: usize) -> i32;
        pinned_free_many_after(blocks: *const usize, count: usize, stream: usize) -> i32;
        pinned_record_use(block: usize, stream: usize) -> i32;
        pinned_wait(block: usize, timeout_us: u64) -> i32;
        pinned_describe(address: usize, out: &mut Descriptor) -> i32;
        pinned_upload(copier: usize, dst: usize, src: usize, size: usize, stream: usize) -> i32;
        pinned_download(copier: usize, dst: usize, src: usize, size: usize, stream: usize) -> i32;
        pinned_copy_2d(
            copier: usize, dst: usize, dst_pitch: usize, src: usize, src_pitch: usize, width: usize, height: usize,
            stream: usize
        ) -> i32;
        pinned_copy_batch(copier: usize, copies: *const Copy, count: usize, stream: usize) -> i32;
        pinned_upload_blocks(layout: usize, blocks: &Blocks, stream: usize) -> i32;
        pinned_download_blocks(layout: usize, blocks: &Blocks, stream: usize) -> i32;
        pinned_read_files(
            copier: usize, copies: *const FileCopy, count: usize, options: &FileOptions, stream: usize
        ) -> i32;
        pinned_write_files(
            copier: usize, copies: *const FileCopy, count: usize, options: &FileOptions, stream: usize
        ) -> i32;
    }
}

static LIBRARY: OnceLock<Library> = OnceLock::new();
static MAKE_ERROR: OnceLock<Py<PyAny>> = OnceLock::new();

/// Opens the library. `make_error(status, message, cuda_error)` returns the exception for a failure.
#[pyfunction]
pub fn bind(path: PathBuf, make_error: Py<PyAny>) -> PyResult<()> {
    // SAFETY: pinned.h declares these functions so, and the package gives the path of its own library.
    let library = unsafe { Library::open(&path) }.map_err(|error| PyImportError::new_err(error.to_string()))?;
    MAKE_ERROR.get_or_init(|| make_error);
    LIBRARY.get_or_init(|| library);
    Ok(())
}

pub fn get() -> &'static Library {
    LIBRARY.get().expect("the package calls bind first")
}

/// A failed call. It is read at once, since the thread's next failure replaces the message.
pub struct Failure {
    status: i32,
    message: String,
    cuda_error: i32,
}

pub fn check(status: i32) -> Result<(), Failure> {
    if status == OK {
        return Ok(());
    }
    // SAFETY: neither call has a precondition, and the string is valid until this thread's next failure.
    let (message, cuda_error) =
        unsafe { (CStr::from_ptr((get().pinned_last_error)()), (get().pinned_last_cuda_error)()) };
    Err(Failure { status, message: message.to_string_lossy().into_owned(), cuda_error })
}

impl Failure {
    pub fn of_driver(action: &str, cuda_error: i32) -> Self {
        const ERR_CUDA: i32 = 14;
        Self { status: ERR_CUDA, message: format!("cannot {action}: CUDA error {cuda_error}"), cuda_error }
    }
}

impl From<Failure> for PyErr {
    fn from(failure: Failure) -> Self {
        Python::attach(|py| {
            let make_error = MAKE_ERROR.get().expect("the package calls bind first").bind(py);
            match exit::guarded(|| make_error.call1((failure.status, failure.message, failure.cuda_error))) {
                Ok(error) => PyErr::from_value(error),
                Err(error) => error,
            }
        })
    }
}
