//! Reading and writing lists of ranges of files.

use super::callbacks::pinned_progress_callback_t;
use super::constants::PINNED_DROP_CACHE;
use super::copier::{on_stream, pinned_copier_t};
use super::extensible::{self, impl_extensible};
use super::flags::Flags;
use super::guard;
use super::status::pinned_status_t;
use super::streams::pinned_stream_t;
use crate::base::error::ensure;
use crate::copy::{FileAccess, FileEntry, FileOptions};
use std::ffi::c_void;

/// One range of a file, and its memory. It is an array element, so it has no `struct_size`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct pinned_file_copy_t {
    /// GPU memory, or host memory of any kind.
    pub memory: *mut c_void,
    /// An entry of size 0 is skipped.
    pub size: usize,
    /// Where the range starts in the file.
    pub offset: u64,
    /// The open file. The caller keeps it open until the call returns.
    pub fd: i32,
    /// Must be 0.
    pub reserved: u32,
}

/// Options of `pinned_read_files` and `pinned_write_files`. Initialise it with `PINNED_INIT(pinned_file_options_t)`.
#[repr(C)]
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct pinned_file_options_t {
    pub struct_size: usize,
    /// Called with the number of bytes that have been read or written. Cancelling undoes none of them. Default: none.
    pub progress: pinned_progress_callback_t,
    /// Passed to `progress`.
    pub progress_data: *mut c_void,
    /// `PINNED_DROP_CACHE`, or 0.
    pub flags: u32,
    /// Must be 0.
    pub reserved: u32,
}

impl_extensible!(pinned_file_options_t, 32);

/// # Safety
/// The handles are NULL or live, the array has `count` entries, `options` is NULL or as large as it says, and the
/// caller leaves the entries' memory to the call.
unsafe fn copy_files(
    access: FileAccess,
    copier: *mut pinned_copier_t,
    copies: *const pinned_file_copy_t,
    count: usize,
    options: *const pinned_file_options_t,
    stream: pinned_stream_t,
) -> pinned_status_t {
    // SAFETY: passed on to the caller.
    unsafe {
        on_stream(copier, stream, |copier, stream| {
            guard::check_array("copies", copies, count)?;
            let options = extensible::read(options)?;
            ensure!(options.reserved == 0, InvalidArgument, "options.reserved is {}; it must be 0", options.reserved);
            let drop_cache = Flags::exactly(options.flags, PINNED_DROP_CACHE, "files")?.has(PINNED_DROP_CACHE);
            for index in 0..count {
                let reserved = copies.add(index).read().reserved;
                ensure!(reserved == 0, InvalidArgument, "copies[{index}]: reserved is {reserved}; it must be 0");
            }
            let entry = |index| {
                let pinned_file_copy_t { memory, size, offset, fd, .. } = copies.add(index).read();
                FileEntry { memory: memory as usize, len: size, offset, fd }
            };
            let data = options.progress_data;
            let mut progress = options.progress.map(|call| move |done, total| call(done, total, data) == 0);
            let progress = progress.as_mut().map(|progress| progress as &mut dyn FnMut(u64, u64) -> bool);
            copier.copy_files(access, count, entry, FileOptions { progress, drop_cache }, stream)
        })
    }
}

/// Reads many ranges of files into memory, such as all the tensors of a checkpoint. The entries may have any order,
/// size and alignment, and may overlap in a file but not in memory. `options` may be NULL.
///
/// When this returns, the reads have ended and host memory is filled. GPU memory, which includes managed memory, is
/// filled in the order of `stream`. The reads of a descriptor with `O_DIRECT` are direct. No file position changes.
///
/// If one entry is refused, nothing is read, and the message names the entry. A short file or a failed read returns
/// `PINNED_ERR_IO`. After a failure midway, or a cancellation, the message also says how many bytes and leading entries
/// were done; the memory of the others may be partly written. It is refused on a stream that is being captured.
///
/// Short ranges of GPU memory are copied as in `pinned_copy_batch`, so its rule on graph launches applies.
///
/// WAITS for `stream` first if any entry is host memory, and otherwise as `pinned_upload` does for pageable memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinned_read_files(
    copier: *mut pinned_copier_t,
    copies: *const pinned_file_copy_t,
    count: usize,
    options: *const pinned_file_options_t,
    stream: pinned_stream_t,
) -> pinned_status_t {
    // SAFETY: passed on to the caller.
    unsafe { copy_files(FileAccess::Read, copier, copies, count, options, stream) }
}

/// Like `pinned_read_files`, but writes memory to files, as it is once `stream` gets there. Entries that overlap in a
/// file are refused, and so is `O_APPEND`.
///
/// The writes have ended when this returns, but are not synced. No byte outside the entries changes, and a file grows
/// only to the end of its last entry. A full disk returns `PINNED_ERR_IO`, with the entry and the offset. Entries are
/// written in any order, so after a failure a file may have its full length and still lack some.
///
/// A file takes one buffered write at a time, so several files are faster than one. One that is open with `O_RDWR` may
/// be written through a mapping instead, on all the threads. With `O_DIRECT`, the partial blocks at the ends of a range
/// go through the page cache, and the descriptor lacks that flag, for all threads, while one is written.
///
/// WAITS for `stream`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinned_write_files(
    copier: *mut pinned_copier_t,
    copies: *const pinned_file_copy_t,
    count: usize,
    options: *const pinned_file_options_t,
    stream: pinned_stream_t,
) -> pinned_status_t {
    // SAFETY: passed on to the caller.
    unsafe { copy_files(FileAccess::Write, copier, copies, count, options, stream) }
}
