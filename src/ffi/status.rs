//! Statuses. A number is never reused.

use crate::base::error::{Error, Kind};
use std::cell::Cell;
use std::ffi::c_char;

/// `PINNED_OK` or a `PINNED_ERR_*` value. Later releases may add more.
pub type pinned_status_t = i32;

/// Success.
pub const PINNED_OK: pinned_status_t = 0;
/// A pointer is NULL, or a flag, alignment, range, struct size or `PINNED_*` variable is invalid. Also returned instead
/// of a deadlock inside a callback: see `pinned_pool_acquire`.
pub const PINNED_ERR_INVALID_ARGUMENT: pinned_status_t = 1;
/// The system, the cgroup, the process's limit or the driver has no more memory.
pub const PINNED_ERR_OUT_OF_MEMORY: pinned_status_t = 2;
/// The pool is at its limit now.
pub const PINNED_ERR_EXHAUSTED: pinned_status_t = 3;
/// The deadline passed.
pub const PINNED_ERR_TIMEOUT: pinned_status_t = 4;
/// This pool could never serve that size.
pub const PINNED_ERR_TOO_LARGE: pinned_status_t = 5;
/// The pointer is not in any memory that the library knows.
pub const PINNED_ERR_UNKNOWN_POINTER: pinned_status_t = 6;
/// The pointer is inside a block or a registration, not at its start.
pub const PINNED_ERR_INNER_POINTER: pinned_status_t = 7;
/// The block was already released. This is detected until its address is reused.
pub const PINNED_ERR_DOUBLE_FREE: pinned_status_t = 8;
/// The block is from another pool.
pub const PINNED_ERR_WRONG_POOL: pinned_status_t = 9;
/// The whole range is pinned already, by this library or by other code.
pub const PINNED_ERR_ALREADY_PINNED: pinned_status_t = 10;
/// Part of the range is pinned already.
pub const PINNED_ERR_OVERLAP: pinned_status_t = 11;
/// The call needs CUDA, and there is no usable driver or GPU.
pub const PINNED_ERR_NO_DRIVER: pinned_status_t = 12;
/// This driver or GPU cannot do it.
pub const PINNED_ERR_UNSUPPORTED: pinned_status_t = 13;
/// The driver failed. `pinned_last_cuda_error` has its code.
pub const PINNED_ERR_CUDA: pinned_status_t = 14;
/// The call was made in a child that was forked after first use.
pub const PINNED_ERR_FORKED: pinned_status_t = 15;
/// Reading or writing a file failed.
pub const PINNED_ERR_IO: pinned_status_t = 16;
/// The pool is closed, or a callback cancelled the call.
pub const PINNED_ERR_CANCELLED: pinned_status_t = 17;
/// A bug in the library.
pub const PINNED_ERR_INTERNAL: pinned_status_t = 18;

const MESSAGE_BYTES: usize = 1024;

thread_local! {
    // Neither has a destructor, so both work in `atexit` handlers and while a thread ends.
    static MESSAGE: Cell<[u8; MESSAGE_BYTES]> = const { Cell::new([0; MESSAGE_BYTES]) };
    static CUDA_CODE: Cell<i32> = const { Cell::new(0) };
}

/// Stores `error` as this thread's last error, and returns its status. A long message is truncated.
#[cold]
pub(super) fn report(error: Error) -> pinned_status_t {
    let text = error.to_string();
    let mut len = text.len().min(MESSAGE_BYTES - 1);
    while !text.is_char_boundary(len) {
        len -= 1;
    }
    let mut message = [0; MESSAGE_BYTES];
    message[..len].copy_from_slice(&text.as_bytes()[..len]);
    MESSAGE.set(message);
    CUDA_CODE.set(error.cuda_code());
    status_of(error.kind())
}

fn status_of(kind: Kind) -> pinned_status_t {
    match kind {
        Kind::InvalidArgument => PINNED_ERR_INVALID_ARGUMENT,
        Kind::OutOfMemory => PINNED_ERR_OUT_OF_MEMORY,
        Kind::Exhausted => PINNED_ERR_EXHAUSTED,
        Kind::Timeout => PINNED_ERR_TIMEOUT,
        Kind::TooLarge => PINNED_ERR_TOO_LARGE,
        Kind::UnknownPointer => PINNED_ERR_UNKNOWN_POINTER,
        Kind::InnerPointer => PINNED_ERR_INNER_POINTER,
        Kind::DoubleFree => PINNED_ERR_DOUBLE_FREE,
        Kind::WrongPool => PINNED_ERR_WRONG_POOL,
        Kind::AlreadyPinned => PINNED_ERR_ALREADY_PINNED,
        Kind::Overlap => PINNED_ERR_OVERLAP,
        Kind::NoDriver => PINNED_ERR_NO_DRIVER,
        Kind::Unsupported => PINNED_ERR_UNSUPPORTED,
        Kind::Cuda => PINNED_ERR_CUDA,
        Kind::Forked => PINNED_ERR_FORKED,
        Kind::Io => PINNED_ERR_IO,
        Kind::Cancelled => PINNED_ERR_CANCELLED,
        Kind::Internal => PINNED_ERR_INTERNAL,
    }
}

/// Returns the name of a status, such as "PINNED_ERR_EXHAUSTED", or "unknown status". The string is static. Never
/// blocks.
#[unsafe(no_mangle)]
pub extern "C" fn pinned_status_name(status: pinned_status_t) -> *const c_char {
    macro_rules! name_among {
        ($($name:ident)*) => {
            match status {
                $($name => concat!(stringify!($name), "\0"),)*
                _ => "unknown status\0",
            }
        };
    }
    let name = name_among!(
        PINNED_OK PINNED_ERR_INVALID_ARGUMENT PINNED_ERR_OUT_OF_MEMORY PINNED_ERR_EXHAUSTED PINNED_ERR_TIMEOUT
        PINNED_ERR_TOO_LARGE PINNED_ERR_UNKNOWN_POINTER PINNED_ERR_INNER_POINTER PINNED_ERR_DOUBLE_FREE
        PINNED_ERR_WRONG_POOL PINNED_ERR_ALREADY_PINNED PINNED_ERR_OVERLAP PINNED_ERR_NO_DRIVER PINNED_ERR_UNSUPPORTED
        PINNED_ERR_CUDA PINNED_ERR_FORKED PINNED_ERR_IO PINNED_ERR_CANCELLED PINNED_ERR_INTERNAL
    );
    name.as_ptr().cast()
}

/// Returns a sentence about this thread's latest failure: the cause, the numbers and the remedy. It is "" before the
/// first failure, and a success does not clear it. The library owns the string, which is valid until this thread's next
/// failure. Never blocks.
#[unsafe(no_mangle)]
pub extern "C" fn pinned_last_error() -> *const c_char {
    MESSAGE.with(|message| message.as_ptr().cast_const().cast())
}

/// Returns the `CUresult` that caused this thread's latest failure, or 0 if the driver did not cause it. Never blocks.
#[unsafe(no_mangle)]
pub extern "C" fn pinned_last_cuda_error() -> i32 {
    CUDA_CODE.get()
}
