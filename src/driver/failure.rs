//! The driver's result codes, and what they mean to the rest of the library.

#![forbid(unsafe_code)]

use crate::base::error::Error;

/// The values of `CUresult` that the library tells apart.
pub mod code {
    use cudarc::driver::sys::CUresult;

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
}

/// Why a driver call failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    /// The thread is running a stream callback, where the driver refuses every call. A later call may succeed.
    InStreamCallback,
    /// The GPU has faulted, and its context fails every call until it is reset. CUDA calls this a sticky error: an ECC
    /// error, a kernel's bad access, timeout or assertion, or another failed launch.
    GpuFault,
    /// The driver lacks the call, or the GPU lacks the feature.
    NotSupported,
    InvalidValue,
    OutOfMemory,
    /// Part of the range is registered already.
    AlreadyRegistered,
    /// A system call of the driver's failed, for example in a sandbox.
    OperatingSystem,
    /// The event was last recorded in a stream capture, so it cannot be queried or waited for.
    CapturedEvent,
    /// The NULL stream was used while a blocking stream was being captured.
    ImplicitCapture,
    /// No context is current, or the handle is not a context's.
    InvalidContext,
    Other,
}

impl Failure {
    /// Returns the failure behind `error`, or `None` if the driver had no part in it.
    pub fn of(error: &Error) -> Option<Self> {
        Some(match error.cuda_code() {
            code::SUCCESS => return None,
            code::NOT_PERMITTED => Self::InStreamCallback,
            // They are numbers because cudarc names the later ones only when it is built for a recent CUDA.
            214 | 226 | 700 | 702 | 710 | 714..=719 | 721 | 810 | 911 => Self::GpuFault,
            code::NOT_SUPPORTED => Self::NotSupported,
            code::INVALID_VALUE => Self::InvalidValue,
            code::OUT_OF_MEMORY => Self::OutOfMemory,
            code::ALREADY_REGISTERED => Self::AlreadyRegistered,
            code::OPERATING_SYSTEM => Self::OperatingSystem,
            code::CAPTURED_EVENT => Self::CapturedEvent,
            code::CAPTURE_IMPLICIT => Self::ImplicitCapture,
            code::INVALID_CONTEXT => Self::InvalidContext,
            _ => Self::Other,
        })
    }

    /// Returns whether this is the failure behind `error`.
    pub fn caused(self, error: &Error) -> bool {
        Self::of(error) == Some(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::error::error;
    use cudarc::driver::sys::CUresult::{self, *};

    fn from_driver(code: CUresult) -> Error {
        error!(Cuda, "a call failed").with_cuda_code(code as i32)
    }

    #[test]
    fn an_error_of_our_own_has_no_failure() {
        assert_eq!(Failure::of(&error!(OutOfMemory, "the limit is reached")), None);
    }

    #[test]
    fn the_failure_survives_rewording() {
        let refusal = from_driver(CUDA_ERROR_NOT_PERMITTED).during("pinning").advise("try later");
        assert!(Failure::InStreamCallback.caused(&refusal));
        assert!(Failure::InStreamCallback.caused(&error!(Overlap, "another message").caused_by(&refusal)));
    }

    #[test]
    fn only_errors_that_outlive_their_call_are_gpu_faults() {
        for code in
            [CUDA_ERROR_ECC_UNCORRECTABLE, CUDA_ERROR_ILLEGAL_ADDRESS, CUDA_ERROR_ASSERT, CUDA_ERROR_LAUNCH_FAILED]
        {
            assert!(Failure::GpuFault.caused(&from_driver(code)), "{code:?}");
        }
        for code in [CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES, CUDA_ERROR_CONTEXT_IS_DESTROYED, CUDA_ERROR_UNKNOWN] {
            assert_eq!(Failure::of(&from_driver(code)), Some(Failure::Other), "{code:?}");
        }
    }
}
