//! Counts the bytes that are done, for the progress callback and for the message of a failure.

use super::plan::FileSegment;
use crate::base::error::{Error, Result, ensure};
use crate::driver::EnteredStream;

/// Called with the bytes that are done and the total. It returns false to cancel the call.
pub type FileProgress<'a> = &'a mut dyn FnMut(u64, u64) -> bool;

pub struct Ledger<'a, 'p> {
    stream: &'a EnteredStream,
    /// The bytes that each entry has left.
    left: Vec<usize>,
    done: usize,
    total: usize,
    progress: Option<FileProgress<'p>>,
}

impl<'a, 'p> Ledger<'a, 'p> {
    pub fn new(segments: &[FileSegment], progress: Option<FileProgress<'p>>, stream: &'a EnteredStream) -> Self {
        let mut left = vec![0; segments.iter().map(|segment| segment.entry + 1).max().unwrap_or(0)];
        for segment in segments {
            left[segment.entry] = segment.len;
        }
        Self { stream, total: left.iter().sum(), left, done: 0, progress }
    }

    pub fn done(&self) -> usize {
        self.done
    }

    /// Counts bytes of entries as done, and reports them unless they are the last.
    pub fn add(&mut self, entries: &[(usize, usize)]) -> Result<()> {
        for &(entry, len) in entries {
            self.left[entry] -= len;
            self.done += len;
        }
        if self.done < self.total { self.report() } else { Ok(()) }
    }

    pub fn report(&mut self) -> Result<()> {
        let Some(progress) = &mut self.progress else { return Ok(()) };
        let goes_on = self.stream.call_back(|| progress(self.done as u64, self.total as u64))?;
        ensure!(goes_on, Cancelled, "the progress callback cancelled it");
        Ok(())
    }

    /// Appends what was done to the message of `error`.
    pub fn annotate(&self, error: Error, names_entries: bool) -> Error {
        let error = error.advise(format_args!("{} of {} bytes were done", self.done, self.total));
        match self.left.iter().position(|&left| left > 0) {
            Some(first) if first > 0 && names_entries => {
                error.advise(format_args!("the first {first} of the entries are complete"))
            }
            _ => error,
        }
    }
}
