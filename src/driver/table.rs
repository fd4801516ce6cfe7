//! The entry points of `libcuda.so.1`.
//!
//! They return plain integers: cudarc's `CUresult` is a closed enum, which a newer driver's codes would break. For the
//! same reason the structs and constants that differ between CUDA versions are declared in this folder.

use super::failure::code;
use crate::base::error::{Error, Kind, Result, error};
use cudarc::driver::sys::{CUcontext, CUdevice, CUdeviceptr, CUevent, CUgraph, CUstream};
use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};
use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::mem::ManuallyDrop;

/// A GPU's ordinal, which the driver also accepts as its handle.
pub type Device = i32;

/// `CUdevice_attribute`. A driver that predates one fails with `CUDA_ERROR_INVALID_VALUE`.
#[derive(Clone, Copy)]
pub enum DeviceAttribute {
    CanUseHostPointerForRegisteredMemory = 91,
    UsesHostPageTables = 100,
    VirtualMemorySupported = 102,
    HostNumaId = 134,
    HostNumaVirtualMemorySupported = 141,
}

/// `CUmemLocation`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Location {
    kind: c_int,
    id: c_int,
}

impl Location {
    pub const UNSPECIFIED: Self = Self { kind: 0, id: 0 };

    pub fn device(id: Device) -> Self {
        Self { kind: 1, id }
    }

    pub fn host_node(id: i32) -> Self {
        Self { kind: 3, id }
    }
}

/// `CUmemAllocationProp`.
#[repr(C)]
pub struct AllocationProperties {
    kind: c_int,
    handle_types: c_int,
    location: Location,
    unused: [u64; 2],
}

impl AllocationProperties {
    /// Describes pinned host memory on a NUMA node.
    pub fn pinned_on_node(node: i32) -> Self {
        const PINNED: c_int = 1;
        Self { kind: PINNED, handle_types: 0, location: Location::host_node(node), unused: [0; 2] }
    }
}

/// `CUmemAccessDesc`.
#[repr(C)]
pub struct Access {
    pub location: Location,
    pub flags: c_int,
}

/// One end of a [`Copy2d`].
#[repr(C)]
#[derive(Default)]
pub struct Copy2dEnd {
    origin: [usize; 2],
    memory_type: c_int,
    host: usize,
    device: usize,
    array: usize,
    pitch: usize,
}

impl Copy2dEnd {
    pub fn on_host(host: usize, pitch: usize) -> Self {
        Self { memory_type: 1, host, pitch, ..Self::default() }
    }

    pub fn on_device(device: usize, pitch: usize) -> Self {
        Self { memory_type: 2, device, pitch, ..Self::default() }
    }
}

/// `CUDA_MEMCPY2D`.
#[repr(C)]
pub struct Copy2d {
    pub from: Copy2dEnd,
    pub to: Copy2dEnd,
    pub width: usize,
    pub height: usize,
}

/// `CUmemcpyAttributes`.
#[repr(C)]
pub struct CopyAttributes {
    pub order: c_int,
    pub hints: [Location; 2],
    pub flags: c_uint,
}

/// The result code of a driver call, and what is needed to turn it into an error.
#[must_use]
pub struct Status<'a> {
    pub code: i32,
    call: &'static str,
    table: &'a Table,
}

impl Status<'_> {
    #[inline]
    pub fn is_ok(&self) -> bool {
        self.code == code::SUCCESS
    }

    #[inline]
    pub fn check(self) -> Result<()> {
        if self.is_ok() { Ok(()) } else { Err(self.error()) }
    }

    /// Like [`Self::check`], but returns `Ok(false)` if the driver does not support the call.
    #[inline]
    pub fn check_supported(self) -> Result<bool> {
        match self.code {
            code::SUCCESS => Ok(true),
            code::NOT_SUPPORTED => Ok(false),
            _ => Err(self.error()),
        }
    }

    #[cold]
    fn error(self) -> Error {
        let mut name = std::ptr::null();
        // SAFETY: the driver writes one pointer.
        let known = unsafe { self.table.cuGetErrorName(self.code, &mut name) }.is_ok() && !name.is_null();
        // SAFETY: the driver's names are static C strings.
        let name = if known { unsafe { CStr::from_ptr(name) } } else { c"an unknown error" };
        let kind = match self.code {
            code::OUT_OF_MEMORY => Kind::OutOfMemory,
            code::NOT_SUPPORTED => Kind::Unsupported,
            _ => Kind::Cuda,
        };
        let message =
            format!("{} failed with {} ({})", self.call.trim_end_matches("_v2"), name.to_string_lossy(), self.code);
        Error::new(kind, message).with_cuda_code(self.code)
    }
}

/// Declares the table, with one method for each entry point. An optional one that the driver lacks returns
/// `CUDA_ERROR_NOT_SUPPORTED`.
macro_rules! table {
    ($($need:ident $name:ident($($argument:ident: $type:ty),*);)*) => {
        #[allow(non_snake_case)]
        #[derive(Clone)]
        pub struct Table {
            $($name: Option<unsafe extern "C" fn($($type),*) -> c_int>,)*
        }

        #[allow(non_snake_case, clippy::too_many_arguments)]
        impl Table {
            /// Looks up every entry point. Fails if a required one is missing.
            ///
            /// # Safety
            /// `library` is a CUDA driver, and is never unloaded.
            unsafe fn resolve(library: &Library) -> Result<Self> {
                Ok(Self {$(
                    // SAFETY: the field's type is the signature that the driver documents for this name.
                    $name: unsafe { lookup(library, stringify!($name), stringify!($need) == "required") }?,
                )*})
            }

            $(
                /// # Safety
                /// As the driver documents for this call.
                #[inline]
                pub unsafe fn $name(&self, $($argument: $type),*) -> Status<'_> {
                    let code = match self.$name {
                        // SAFETY: the caller upholds the call's contract.
                        Some(call) => unsafe { call($($argument),*) },
                        None => code::NOT_SUPPORTED,
                    };
                    Status { code, call: stringify!($name), table: self }
                }
            )*
        }
    };
}

table! {
    required cuInit(flags: c_uint);
    optional cuGetErrorName(code: c_int, name: *mut *const c_char);
    optional cuDriverGetVersion(version: *mut c_int);
    required cuDeviceGetCount(count: *mut c_int);
    required cuDeviceGetAttribute(value: *mut c_int, attribute: c_int, device: CUdevice);
    optional cuDeviceGetName(name: *mut c_char, len: c_int, device: CUdevice);
    optional cuDeviceGetPCIBusId(id: *mut c_char, len: c_int, device: CUdevice);
    required cuDevicePrimaryCtxRetain(context: *mut CUcontext, device: CUdevice);
    required cuDevicePrimaryCtxGetState(device: CUdevice, flags: *mut c_uint, active: *mut c_int);
    required cuCtxGetCurrent(context: *mut CUcontext);
    required cuCtxGetDevice(device: *mut CUdevice);
    optional cuCtxSynchronize();
    required cuCtxPushCurrent_v2(context: CUcontext);
    required cuCtxPopCurrent_v2(context: *mut CUcontext);
    optional cuCtxGetId(context: CUcontext, id: *mut u64);
    optional cuCtxGetApiVersion(context: CUcontext, version: *mut c_uint);
    optional cuThreadExchangeStreamCaptureMode(mode: *mut c_int);

    required cuMemHostAlloc(pointer: *mut *mut c_void, size: usize, flags: c_uint);
    required cuMemFreeHost(pointer: *mut c_void);
    optional cuMemHostRegister_v2(pointer: *mut c_void, size: usize, flags: c_uint);
    optional cuMemHostUnregister(pointer: *mut c_void);
    required cuMemHostGetDevicePointer_v2(device_pointer: *mut CUdeviceptr, pointer: *mut c_void, flags: c_uint);
    optional cuPointerGetAttributes(count: c_uint, attributes: *mut c_int, values: *mut *mut c_void, pointer: CUdeviceptr);

    optional cuMemAlloc_v2(pointer: *mut CUdeviceptr, size: usize);
    optional cuMemFree_v2(pointer: CUdeviceptr);
    optional cuMemcpyHtoDAsync_v2(to: CUdeviceptr, from: *const c_void, size: usize, stream: CUstream);
    optional cuMemcpyDtoHAsync_v2(to: *mut c_void, from: CUdeviceptr, size: usize, stream: CUstream);
    optional cuMemcpy2DAsync_v2(copy: *const Copy2d, stream: CUstream);
    optional cuMemsetD8Async(to: CUdeviceptr, value: u8, size: usize, stream: CUstream);
    // The signature of CUDA 12.8, which later drivers keep beside that of CUDA 13.
    optional cuMemcpyBatchAsync(
        to: *mut usize, from: *mut usize, sizes: *mut usize, count: usize, attributes: *mut CopyAttributes,
        firsts: *mut usize, attribute_count: usize, failed: *mut usize, stream: CUstream
    );
    optional cuModuleLoadData(module: *mut *mut c_void, image: *const c_void);
    optional cuModuleGetFunction(function: *mut *mut c_void, module: *mut c_void, name: *const c_char);
    optional cuModuleUnload(module: *mut c_void);
    optional cuLaunchKernel(
        function: *mut c_void, blocks: c_uint, grid_y: c_uint, grid_z: c_uint, threads: c_uint, block_y: c_uint,
        block_z: c_uint, shared: c_uint, stream: CUstream, arguments: *mut *mut c_void, extra: *mut *mut c_void
    );

    optional cuMemGetAllocationGranularity(granule: *mut usize, properties: *const AllocationProperties, option: c_int);
    optional cuMemAddressReserve(base: *mut CUdeviceptr, size: usize, alignment: usize, hint: CUdeviceptr, flags: u64);
    optional cuMemAddressFree(base: CUdeviceptr, size: usize);
    optional cuMemCreate(handle: *mut u64, size: usize, properties: *const AllocationProperties, flags: u64);
    optional cuMemRelease(handle: u64);
    optional cuMemMap(base: CUdeviceptr, size: usize, offset: usize, handle: u64, flags: u64);
    optional cuMemUnmap(base: CUdeviceptr, size: usize);
    optional cuMemSetAccess(base: CUdeviceptr, size: usize, access: *const Access, count: usize);

    optional cuStreamCreate(stream: *mut CUstream, flags: c_uint);
    optional cuStreamDestroy_v2(stream: CUstream);
    optional cuLaunchHostFunc(stream: CUstream, function: unsafe extern "C" fn(*mut c_void), data: *mut c_void);
    optional cuStreamIsCapturing(stream: CUstream, status: *mut c_int);
    optional cuStreamGetId(stream: CUstream, id: *mut u64);
    optional cuStreamGetCtx(stream: CUstream, context: *mut CUcontext);
    optional cuStreamGetCtx_v2(stream: CUstream, context: *mut CUcontext, green: *mut *mut c_void);
    optional cuStreamSynchronize(stream: CUstream);
    optional cuEventCreate(event: *mut CUevent, flags: c_uint);
    optional cuEventRecord(event: CUevent, stream: CUstream);
    optional cuEventQuery(event: CUevent);

    optional cuStreamGetCaptureInfo_v2(
        stream: CUstream, status: *mut c_int, id: *mut u64, graph: *mut CUgraph, nodes: *mut c_void, count: *mut usize
    );
    optional cuUserObjectCreate(
        object: *mut *mut c_void, data: *mut c_void, destroy: unsafe extern "C" fn(*mut c_void), count: c_uint, flags: c_uint
    );
    optional cuUserObjectRelease(object: *mut c_void, count: c_uint);
    optional cuGraphRetainUserObject(graph: CUgraph, object: *mut c_void, count: c_uint, flags: c_uint);
}

impl Table {
    /// Loads the driver. It is never unloaded, even if this fails: its initialisers have run by then.
    pub fn load() -> Result<Self> {
        // SAFETY: this name is the CUDA driver's. `libcuda.so` would be the toolkit's stub on many machines.
        let library = match unsafe { Library::open(Some("libcuda.so.1"), RTLD_NOW | RTLD_LOCAL) } {
            Ok(library) => ManuallyDrop::new(library),
            Err(libloading::Error::DlOpen { source }) => return Err(error!(NoDriver, "{source}")),
            Err(other) => return Err(error!(NoDriver, "libcuda.so.1: {other}")),
        };
        // SAFETY: it is the driver, and is not dropped.
        unsafe { Self::resolve(&library) }
    }

    pub fn has_context_ids(&self) -> bool {
        self.cuCtxGetId.is_some()
    }

    pub fn has_batch_copies(&self) -> bool {
        self.cuMemcpyBatchAsync.is_some()
    }

    pub fn attribute(&self, device: Device, attribute: DeviceAttribute) -> Result<i32> {
        let mut value = 0;
        // SAFETY: the pointer is to a live integer.
        unsafe { self.cuDeviceGetAttribute(&mut value, attribute as c_int, device) }.check()?;
        Ok(value)
    }
}

/// Looks up one entry point. A missing one leaves no message behind for the program's next `dlerror`.
///
/// # Safety
/// `F` is the type of a pointer to the function `name`.
unsafe fn lookup<F: Copy>(library: &Library, name: &str, required: bool) -> Result<Option<F>> {
    // SAFETY: the caller vouches for `F`, and `Option<F>` also holds a symbol whose value is NULL.
    match unsafe { library.get::<Option<F>>(name) }.as_deref() {
        Ok(&Some(function)) => Ok(Some(function)),
        _ if required => Err(error!(NoDriver, "the driver lacks {name}")),
        _ => Ok(None),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_entry_point_is_an_error_only_if_required_and_leaves_no_dlerror() {
        // SAFETY: the function is never found, so its type does not matter.
        let find = |required| unsafe { lookup::<extern "C" fn()>(&Library::this(), "cuNoSuchCall", required) };
        assert!(find(false).unwrap().is_none());
        // SAFETY: `dlerror` has no preconditions.
        assert!(unsafe { libc::dlerror() }.is_null());
        assert_eq!(find(true).unwrap_err().to_string(), "the driver lacks cuNoSuchCall");
    }
}
