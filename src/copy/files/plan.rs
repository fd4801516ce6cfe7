//! The entries of a call that reads or writes files, checked before any is touched.

use crate::base::bookkeeping;
use crate::base::error::{Result, ensure, error};
use crate::base::units::KIB;
use crate::copy::lookup::FullLookup;
use crate::copy::span::SpanKind;
use crate::copy::validator::{GpuEnd, List, Validator, check_range};
use crate::driver::Direction;
use crate::os::file::{File, FileAccess, FileError};
use crate::os::inspect;
use std::collections::BTreeMap;
use std::os::fd::RawFd;

/// The memory that a call takes for each entry, at its peak.
const BYTES_PER_ENTRY: usize = 512;
/// Host memory from this size on gets a system call of its own. Shorter neighbours share one, through a buffer.
const MIN_IN_PLACE: usize = 16 * KIB;

/// One range of a file, and the memory that it is read into or written from.
#[derive(Clone, Copy, Debug)]
pub struct FileEntry {
    pub memory: usize,
    pub len: usize,
    pub offset: u64,
    pub fd: RawFd,
}

/// A validated entry, or what is left of one.
#[derive(Clone, Copy)]
pub struct FileSegment {
    /// The index of its entry.
    pub entry: usize,
    /// The index of its file in the plan.
    pub file: usize,
    pub offset: usize,
    pub memory: usize,
    pub len: usize,
    /// It is `None` for host memory.
    pub gpu: Option<GpuEnd>,
    /// Whether the kernel reads or writes its memory itself, with no buffer in between.
    pub in_place: bool,
}

pub struct FilePlan<'a> {
    validator: Validator<FullLookup<'a>>,
    access: FileAccess,
    /// Whether errors name an entry by its index.
    is_list: bool,
    files: Vec<File>,
    file_indexes: BTreeMap<RawFd, usize>,
    /// Sorted by file, and then by offset.
    segments: Vec<FileSegment>,
}

impl FileSegment {
    pub fn end(&self) -> usize {
        self.offset + self.len
    }

    /// Removes the first `len` bytes, and returns them.
    pub fn split_off_front(&mut self, len: usize) -> Self {
        let front = Self { len, ..*self };
        *self = Self { offset: self.offset + len, memory: self.memory + len, len: self.len - len, ..*self };
        front
    }
}

impl<'a> FilePlan<'a> {
    /// Plans `count` entries. An error names the entry's index.
    ///
    /// # Safety
    /// Nobody else is using the host memory that is to be read into.
    pub unsafe fn for_list(
        lookup: FullLookup<'a>,
        access: FileAccess,
        count: usize,
        entry: impl Fn(usize) -> FileEntry,
    ) -> Result<Self> {
        let mut plan = Self::empty(lookup, access, true);
        for index in 0..count {
            // The memory is checked in steps, since a bad entry may end the list long before `count`.
            if index.is_power_of_two() {
                bookkeeping::check_list(count.min(2 * index), BYTES_PER_ENTRY)?;
            }
            plan.add(index, entry(index)).map_err(|error| error.during(format_args!("copies[{index}]")))?;
        }
        if access == FileAccess::Write {
            plan.check_for_overlaps()?;
        }
        plan.segments.sort_unstable_by_key(|segment| (segment.file, segment.offset, segment.entry));
        Ok(plan)
    }

    /// Plans one read, whose memory has to be the GPU's.
    pub fn for_upload(lookup: FullLookup<'a>, entry: FileEntry) -> Result<Self> {
        let mut plan = Self::empty(lookup, FileAccess::Read, false);
        plan.add(0, entry)?;
        Ok(plan)
    }

    fn empty(lookup: FullLookup<'a>, access: FileAccess, is_list: bool) -> Self {
        let (files, file_indexes, segments) = Default::default();
        Self { validator: Validator::new(lookup, false, List::new()), access, is_list, files, file_indexes, segments }
    }

    pub fn validator(&self) -> &Validator<FullLookup<'a>> {
        &self.validator
    }

    pub fn access(&self) -> FileAccess {
        self.access
    }

    /// Returns the direction of the copies between staging and the GPU.
    pub fn direction(&self) -> Direction {
        if self.access == FileAccess::Read { Direction::Up } else { Direction::Down }
    }

    pub fn is_list(&self) -> bool {
        self.is_list
    }

    pub fn segments(&self) -> &[FileSegment] {
        &self.segments
    }

    pub fn file(&self, index: usize) -> &File {
        &self.files[index]
    }

    /// Returns each file with its segments, in the order of the files' indexes.
    pub fn by_file(&self) -> impl ExactSizeIterator<Item = (&File, &[FileSegment])> {
        let first_of = |file| self.segments.partition_point(|segment| segment.file < file);
        self.files
            .iter()
            .enumerate()
            .map(move |(index, file)| (file, &self.segments[first_of(index)..first_of(index + 1)]))
    }

    pub fn has_host_memory(&self) -> bool {
        self.segments.iter().any(|segment| segment.gpu.is_none())
    }

    /// Returns the index of the entry that a read or write has failed at.
    pub fn entry_at(&self, &FileError { fd, offset, address, .. }: &FileError) -> Option<usize> {
        let file = *self.file_indexes.get(&fd)?;
        let mut unfinished = self.segments.iter().filter(|segment| segment.file == file && segment.end() > offset);
        // Entries may overlap in the file, but not in memory.
        let in_place = unfinished.clone().find(|it| it.in_place && it.memory + offset == address + it.offset);
        in_place.or_else(|| unfinished.find(|segment| !segment.in_place)).map(|segment| segment.entry)
    }

    fn add(&mut self, entry: usize, FileEntry { memory, len, offset, fd }: FileEntry) -> Result<()> {
        if len == 0 {
            return Ok(());
        }
        let (file, offset) = (self.index_of(fd)?, offset as usize);
        self.files[file].check_range(offset, len).map_err(|error| match self.is_list {
            true => error.during(format_args!("{len} bytes at offset {offset} of descriptor {fd}")),
            false => error,
        })?;
        let gpu = self.check_memory(memory, len)?;
        // A direct file needs aligned memory, which the kernel can pin for it.
        let in_place = gpu.is_none() && !self.files[file].is_direct() && len >= MIN_IN_PLACE;
        // In place, the read itself fails on such memory. Trying every entry would fault fresh memory in on one thread.
        if self.access == FileAccess::Read && gpu.is_none() && !in_place && self.validator.kind_at(memory)?.is_none() {
            // SAFETY: only a list has host memory, and the caller of `for_list` vouches for that.
            let is_read_only = unsafe { inspect::would_fault_on_write(memory) };
            ensure!(!is_read_only, InvalidArgument, "{memory:#x} is read-only");
        }
        self.segments.push(FileSegment { entry, file, offset, memory, len, gpu, in_place });
        Ok(())
    }

    fn index_of(&mut self, fd: RawFd) -> Result<usize> {
        if let Some(&index) = self.file_indexes.get(&fd) {
            return Ok(index);
        }
        let file = File::new(fd, self.access);
        self.files.push(if self.is_list {
            file.map_err(|error| error.during(format_args!("descriptor {fd}")))
        } else {
            file
        }?);
        self.file_indexes.insert(fd, self.files.len() - 1);
        Ok(self.files.len() - 1)
    }

    fn check_memory(&mut self, memory: usize, len: usize) -> Result<Option<GpuEnd>> {
        check_range(memory, len)?;
        let kind = self.validator.kind_at(memory)?;
        if !self.is_list || matches!(kind, Some(SpanKind::Gpu | SpanKind::Managed)) {
            return self.validator.check_gpu_end(memory, len, self.direction()).map(Some);
        }
        // A read writes to host memory, as a download does.
        let direction = if self.access == FileAccess::Read { Direction::Down } else { Direction::Up };
        let mut done = 0;
        while done < len {
            done += self.validator.check_host_part(memory, len, done, direction)?.len;
        }
        if kind.is_none() {
            self.validator.check_readable(memory)?;
        }
        Ok(None)
    }

    /// Entries are written in no order, so what an overlap would leave in the file is a matter of chance.
    fn check_for_overlaps(&mut self) -> Result<()> {
        let files = &self.files;
        self.segments.sort_unstable_by_key(|segment| (files[segment.file].identity, segment.offset));
        for pair in self.segments.windows(2) {
            let (file, next_file) = (&files[pair[0].file], &files[pair[1].file]);
            if file.is_storage && file.identity == next_file.identity && pair[1].offset < pair[0].end() {
                let (first, second) = (pair[0].entry.min(pair[1].entry), pair[0].entry.max(pair[1].entry));
                let offset = pair[1].offset;
                return Err(error!(
                    InvalidArgument,
                    "copies[{second}]: it overlaps copies[{first}] at offset {offset} of their file"
                ));
            }
        }
        Ok(())
    }
}
