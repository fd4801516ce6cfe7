//! The driver's error codes.

use std::ffi::c_char;

macro_rules! codes {
    ($($name:ident = $code:literal,)*) => {
        $(pub const $name: i32 = $code;)*

        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn cuGetErrorName(code: i32, name: *mut *const c_char) -> i32 {
            *name = match code {
                0 => c"CUDA_SUCCESS".as_ptr(),
                $($name => concat!("CUDA_ERROR_", stringify!($name), "\0").as_ptr().cast(),)*
                _ => std::ptr::null(),
            };
            if (*name).is_null() { INVALID_VALUE } else { 0 }
        }

        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn cuGetErrorString(code: i32, text: *mut *const c_char) -> i32 {
            cuGetErrorName(code, text)
        }
    };
}

codes! {
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NOT_INITIALIZED = 3,
    STUB_LIBRARY = 34,
    NO_DEVICE = 100,
    INVALID_DEVICE = 101,
    INVALID_CONTEXT = 201,
    INVALID_HANDLE = 400,
    ILLEGAL_STATE = 401,
    NOT_FOUND = 500,
    NOT_READY = 600,
    ILLEGAL_ADDRESS = 700,
    CONTEXT_IS_DESTROYED = 709,
    HOST_MEMORY_ALREADY_REGISTERED = 712,
    HOST_MEMORY_NOT_REGISTERED = 713,
    NOT_PERMITTED = 800,
    NOT_SUPPORTED = 801,
    STREAM_CAPTURE_UNSUPPORTED = 900,
    STREAM_CAPTURE_INVALIDATED = 901,
    STREAM_CAPTURE_IMPLICIT = 906,
    CAPTURED_EVENT = 907,
}
