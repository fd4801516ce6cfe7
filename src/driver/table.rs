//! The driver's entry points.
//!
//! They return plain integers: cudarc's `CUresult` is a closed enum, which a newer driver's codes would break. For the
//! same reason the structs that change between CUDA versions are declared here.

use crate::base::error::{Error, Kind, Result};
use crate::os::library::Library;
use cudarc::driver::sys::{CUcontext, CUdevice, CUdeviceptr, CUevent, CUgraph, CUresult, CUstream};
use std::ffi::{CStr, c_char, c_int, c_uint, c_void};

pub mod code {
    use super::CUresult;

    pub const SUCCESS: i32 = CUresult::CUDA_SUCCESS as i32;
    pub const INVALID_VALUE: i32 = CUresult::CUDA_ERROR_INVALID_VALUE as i32;
    pub const OUT_OF_MEMORY: i32 = CUresult::CUDA_ERROR_OUT_OF_MEMORY as i32;
    pub const ALREADY_REGISTERED: i32 = CUresult::CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED as i32;
    pub const NOT_REGISTERED: i32 = CUresult::CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED as i32;
    pub const INVALID_CONTEXT: i32 = CUresult::CUDA_ERROR_INVALID_CONTEXT as i32;
    pub const CONTEXT_DESTROYED: i32 = CUresult::CUDA_ERROR_CONTEXT_IS_DESTROYED as i32;
    pub const OPERATING_SYSTEM: i32 = CUresult::CUDA_ERROR_OPERATING_SYSTEM as i32;
    pub const NOT_READY: i32 = CUresult::CUDA_ERROR_NOT_READY as i32;
    pub const CAPTURE_IMPLICIT: i32 = CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT as i32;
    pub const CAPTURED_EVENT: i32 = CUresult::CUDA_ERROR_CAPTURED_EVENT as i32;
    pub const NOT_PERMITTED: i32 = CUresult::CUDA_ERROR_NOT_PERMITTED as i32;
    pub const NOT_SUPPORTED: i32 = CUresult::CUDA_ERROR_NOT_SUPPORTED as i32;

    /// Whether the code is that of a fault of the GPU, after which its context fails every call until a reset: an ECC
    /// error, a kernel's bad access, timeout or assertion, or another failed launch.
    pub fn is_sticky(code: i32) -> bool {
        matches!(code, 214 | 226 | 700 | 702 | 710 | 714..=719 | 721 | 810 | 911)
    }
}

/// `CUmemLocation`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Location {
    pub kind: c_int,
    pub id: c_int,
}

/// `CUmemAllocationProp`.
#[repr(C)]
pub struct AllocationProperties {
    pub kind: c_int,
    pub handle_types: c_int,
    pub location: Location,
    pub unused: [u64; 2],
}

/// `CUmemAccessDesc`.
#[repr(C)]
pub struct Access {
    pub location: Location,
    pub flags: c_int,
}

/// `CUmemcpyAttributes`.
#[repr(C)]
pub struct CopyAttributes {
    pub order: c_int,
    pub hints: [Location; 2],
    pub flags: c_uint,
}

/// What a driver call answered.
#[must_use]
pub struct Answer<'a> {
    pub code: i32,
    call: &'static str,
    table: &'a Table,
}

impl Answer<'_> {
    #[inline]
    pub fn ok(&self) -> bool {
        self.code == code::SUCCESS
    }

    #[inline]
    pub fn check(self) -> Result<()> {
        if self.ok() { Ok(()) } else { Err(self.error()) }
    }

    #[cold]
    fn error(self) -> Error {
        let mut name = std::ptr::null();
        // SAFETY: the driver writes one pointer.
        let known = unsafe { self.table.cuGetErrorName(self.code, &mut name) }.ok() && !name.is_null();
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

/// Declares the table. A call that the driver lacks answers `NOT_SUPPORTED`.
macro_rules! table {
    ($($need:ident $name:ident($($argument:ident: $type:ty),*);)*) => {
        #[allow(non_snake_case)]
        pub struct Table {
            $($name: Option<unsafe extern "C" fn($($type),*) -> c_int>,)*
        }

        #[allow(non_snake_case, clippy::too_many_arguments)]
        impl Table {
            /// Finds the entry points, or names a required one that is missing.
            ///
            /// # Safety
            /// `library` is a CUDA driver.
            pub unsafe fn load(library: &Library) -> Result<Self, &'static str> {
                let find = |name: &str| library.symbol(CStr::from_bytes_with_nul(name.as_bytes()).ok()?);
                Ok(Self {$(
                    $name: match find(concat!(stringify!($name), "\0")) {
                        None if stringify!($need) == "required" => return Err(stringify!($name)),
                        // SAFETY: this is the signature that the driver documents for the name.
                        found => found.map(|symbol| unsafe {
                            std::mem::transmute::<*mut c_void, unsafe extern "C" fn($($type),*) -> c_int>(symbol.as_ptr())
                        }),
                    },
                )*})
            }

            $(
                /// # Safety
                /// As the driver documents for this call.
                #[inline]
                pub unsafe fn $name(&self, $($argument: $type),*) -> Answer<'_> {
                    // SAFETY: passed on to the caller.
                    let code = self.$name.map_or(code::NOT_SUPPORTED, |call| unsafe { call($($argument),*) });
                    Answer { code, call: stringify!($name), table: self }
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
    pub fn has_context_ids(&self) -> bool {
        self.cuCtxGetId.is_some()
    }

    pub fn has_batch_copies(&self) -> bool {
        self.cuMemcpyBatchAsync.is_some()
    }
}
