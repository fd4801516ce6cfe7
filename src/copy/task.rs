//! The CPU's side of a staged copy: copies of memory, and reads and writes of files.

use crate::os::copy::{Rows, copy_rows};
use crate::os::file::{File, FileError};
use crate::os::file_window;
use std::ops::Range;

#[derive(Clone)]
pub enum Task {
    /// With `streaming`, the stores may bypass the CPU's caches.
    Copy {
        rows: Rows,
        streaming: bool,
    },
    Read {
        file: File,
        offsets: Range<usize>,
        to: usize,
    },
    /// `window` is the address at which the offsets are mapped, if they are.
    Write {
        file: File,
        offsets: Range<usize>,
        from: usize,
        window: Option<usize>,
    },
    DropCache {
        file: File,
        offsets: Range<usize>,
    },
}

/// Tasks, divided into parts. One thread runs all the tasks of a part, in order.
#[derive(Default)]
pub struct TaskList {
    tasks: Vec<Task>,
    /// The index of the first task of each part.
    starts: Vec<usize>,
    last_part_bytes: usize,
}

impl Task {
    /// # Safety
    /// Its source is readable. Its destination is writable and used by nobody else, for a length that a direct read
    /// rounds up to its file's alignment.
    unsafe fn run(&self) -> Result<(), FileError> {
        match *self {
            // SAFETY: passed on to the caller.
            Self::Copy { rows, streaming } => unsafe { copy_rows(rows, streaming) },
            // SAFETY: passed on to the caller.
            Self::Read { file, ref offsets, to } => unsafe { file.read(to, offsets.start, offsets.len()) }?,
            Self::Write { file, ref offsets, from, window } => {
                // SAFETY: passed on to the caller.
                let done = window.map_or(0, |to| unsafe { file_window::write(to, from, offsets.len()) });
                // This takes whatever the window has not, and finds the cause if that is an error.
                file.write(from + done, offsets.start + done, offsets.len() - done)?;
            }
            Self::DropCache { file, ref offsets } => file.start_dropping(offsets.clone()),
        }
        Ok(())
    }
}

impl TaskList {
    /// Appends tasks that move `bytes` and have to run in order. They join the last part unless that would make it
    /// longer than `part_len`.
    pub fn push(&mut self, tasks: impl IntoIterator<Item = Task>, bytes: usize, part_len: usize) {
        if self.starts.is_empty() || self.last_part_bytes + bytes > part_len {
            self.starts.push(self.tasks.len());
            self.last_part_bytes = 0;
        }
        self.tasks.extend(tasks);
        self.last_part_bytes += bytes;
    }

    pub fn part_count(&self) -> usize {
        self.starts.len()
    }

    /// # Safety
    /// As for [`Task::run`], for each task of the part.
    pub unsafe fn run_part(&self, index: usize) -> Result<(), FileError> {
        let end = self.starts.get(index + 1).map_or(self.tasks.len(), |&next| next);
        // SAFETY: passed on to the caller.
        self.tasks[self.starts[index]..end].iter().try_for_each(|task| unsafe { task.run() })
    }
}
