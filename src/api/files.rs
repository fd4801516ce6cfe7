//! Reads and writes of many tensors, on a GPU or the host, over any number of files.

use super::copier::Copier;
use super::device::{DeviceSource, DeviceTarget};
use super::entry::{finish_or_abort, on_stream};
use super::span::Span;
use crate::base::error::Result;
use crate::copy::{self, FileAccess, FileEntry};
use bytemuck::Pod;
use cudarc::driver::{CudaStream, SyncOnDrop};
use std::fmt;
use std::ops::ControlFlow;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::panic::{self, AssertUnwindSafe};

/// A range of a file, and the memory that [`Copier::read_files`] fills from it.
#[derive(Debug)]
#[must_use]
pub struct FileRead<'a>(Entry<'a>);

/// Memory, and the place in a file where [`Copier::write_files`] puts it.
#[derive(Debug)]
#[must_use]
pub struct FileWrite<'a>(Entry<'a>);

/// Options of [`Copier::read_files`] and [`Copier::write_files`].
#[derive(Default)]
#[must_use]
pub struct FileOptions<'a> {
    progress: Option<Progress<'a>>,
    drop_cache: bool,
}

type Progress<'a> = Box<dyn FnMut(u64, u64) -> ControlFlow<()> + 'a>;

struct Entry<'a> {
    file: BorrowedFd<'a>,
    offset: u64,
    element_size: usize,
    place: Place<'a>,
}

/// Memory that is borrowed for `'a`: mutably, in a [`FileRead`].
enum Place<'a> {
    Host(Span),
    /// Orders the stream after the memory's earlier uses, if its owner tracks them.
    Device(Box<dyn FnOnce(&'a CudaStream) -> (Span, SyncOnDrop<'a>) + 'a>),
}

impl<'a> FileRead<'a> {
    /// Fills all of `to` from `offset`, which is in bytes.
    pub fn device<T: Pod>(file: &'a impl AsFd, offset: u64, to: &'a mut impl DeviceTarget<T>) -> Self {
        Self(Entry::new::<T>(file, offset, Place::Device(Box::new(move |stream| to.write_on(stream)))))
    }

    /// The same for host memory. For a [`Buffer`](crate::Buffer), pass its `as_mut_slice`.
    pub fn host<T: Pod>(file: &'a impl AsFd, offset: u64, to: &'a mut [T]) -> Self {
        Self(Entry::new::<T>(file, offset, Place::Host(Span::of_mut(to))))
    }
}

impl<'a> FileWrite<'a> {
    /// Writes all of `from` at `offset`, which is in bytes.
    pub fn device<T: Pod>(file: &'a impl AsFd, offset: u64, from: &'a impl DeviceSource<T>) -> Self {
        Self(Entry::new::<T>(file, offset, Place::Device(Box::new(move |stream| from.read_on(stream)))))
    }

    /// The same for host memory. For a [`Buffer`](crate::Buffer), pass its `as_slice`.
    pub fn host<T: Pod>(file: &'a impl AsFd, offset: u64, from: &'a [T]) -> Self {
        Self(Entry::new::<T>(file, offset, Place::Host(Span::of(from))))
    }
}

impl<'a> FileOptions<'a> {
    /// No progress is reported, and the page cache is left to the system.
    pub fn new() -> Self {
        Self::default()
    }

    /// Calls `report` on the calling thread with the bytes that are done and their total: 0 first, and the total last.
    /// `Break` cancels the call, which fails with [`ErrorKind::Cancelled`](crate::ErrorKind::Cancelled). A panic
    /// cancels it too, and continues once the copier's threads have stopped.
    pub fn progress(self, report: impl FnMut(u64, u64) -> ControlFlow<()> + 'a) -> Self {
        Self { progress: Some(Box::new(report)), ..self }
    }

    /// Leaves none of the ranges in the page cache. A write then waits for the disk.
    pub fn drop_cache(self) -> Self {
        Self { drop_cache: true, ..self }
    }
}

impl<'a> Entry<'a> {
    fn new<T>(file: &'a impl AsFd, offset: u64, place: Place<'a>) -> Self {
        Self { file: file.as_fd(), offset, element_size: size_of::<T>(), place }
    }

    /// The guard is dropped once the copies are queued.
    fn resolve(self, stream: &'a CudaStream) -> (FileEntry, SyncOnDrop<'a>) {
        let (span, guard) = match self.place {
            Place::Host(span) => (span, SyncOnDrop::Sync(None)),
            Place::Device(use_on) => use_on(stream),
        };
        let len = span.len * self.element_size;
        (FileEntry { memory: span.address, len, offset: self.offset, fd: self.file.as_raw_fd() }, guard)
    }
}

impl Copier {
    /// Makes all of `reads` in one pipeline, as `pinned_read_files` does. The files have been read when this returns,
    /// and host memory is filled. If there is any host memory, it waits for the stream. Otherwise the last copies to
    /// the GPU may still be queued.
    ///
    /// A bad entry is refused with its index, before anything is read. So is a stream that is being captured.
    pub fn read_files<'a>(
        &self,
        reads: impl IntoIterator<Item = FileRead<'a>>,
        options: FileOptions,
        stream: &'a CudaStream,
    ) -> Result<()> {
        let entries = reads.into_iter().map(|read| read.0).collect();
        // SAFETY: a `FileRead` borrows its memory mutably, and every bit pattern is a valid `Pod`.
        unsafe { self.copy_files(FileAccess::Read, entries, options, stream) }
    }

    /// Makes all of `writes`, as `pinned_write_files` does. It waits for the stream, and syncs nothing to the disk.
    /// Two writes that overlap in a file are refused.
    pub fn write_files<'a>(
        &self,
        writes: impl IntoIterator<Item = FileWrite<'a>>,
        options: FileOptions,
        stream: &'a CudaStream,
    ) -> Result<()> {
        let entries = writes.into_iter().map(|write| write.0).collect();
        // SAFETY: the memory is only read.
        unsafe { self.copy_files(FileAccess::Write, entries, options, stream) }
    }

    /// # Safety
    /// For [`FileAccess::Read`], any bytes may be written to the entries' memory.
    unsafe fn copy_files<'a>(
        &self,
        access: FileAccess,
        entries: Vec<Entry<'a>>,
        FileOptions { progress, drop_cache }: FileOptions,
        stream: &'a CudaStream,
    ) -> Result<()> {
        // A panic must not unwind past workers that still use the borrowed memory.
        let mut panicked = None;
        let mut progress = progress.map(|mut report| {
            let panicked = &mut panicked;
            move |done, total| match panic::catch_unwind(AssertUnwindSafe(|| report(done, total))) {
                Ok(flow) => flow.is_continue(),
                Err(payload) => {
                    *panicked = Some(payload);
                    false
                }
            }
        });

        let outcome = on_stream(stream, |_, ours| {
            // The guards and the wait below must not reach a stream that is being captured.
            let ours = copy::enter_for_files(ours)?;
            let borrows_host = entries.iter().any(|entry| matches!(entry.place, Place::Host(_)));
            let (entries, _guards): (Vec<_>, Vec<_>) = entries.into_iter().map(|entry| entry.resolve(stream)).unzip();
            let options = copy::FileOptions { progress: progress.as_mut().map(|report| report as _), drop_cache };
            // SAFETY: the files and the memory are borrowed, and the owners of the GPU's ranges record the use.
            let outcome = unsafe { self.0.copy_files(access, entries.len(), |i| entries[i], options, ours.stream) };
            // A slice may be managed memory, which is copied on the stream as the GPU's is.
            let waited = if borrows_host { ours.synchronize().inspect_err(finish_or_abort) } else { Ok(()) };
            outcome.and(waited)
        });

        drop(progress);
        match panicked {
            Some(payload) => panic::resume_unwind(payload),
            None => outcome,
        }
    }
}

impl fmt::Debug for Entry<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Entry").field("file", &self.file).field("offset", &self.offset).finish_non_exhaustive()
    }
}

impl fmt::Debug for FileOptions<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FileOptions").field("drop_cache", &self.drop_cache).finish_non_exhaustive()
    }
}
