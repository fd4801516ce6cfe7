//! Where the CPU gets the bytes of a copy.

use crate::base::error::Result;
use crate::os::{self, file::File};

#[derive(Clone, Copy)]
pub enum Origin {
    Memory { from: usize, streaming: bool },
    File { file: File, offset: u64 },
}

impl Origin {
    pub fn at(self, bytes: usize) -> Self {
        match self {
            Self::Memory { from, streaming } => Self::Memory { from: from + bytes, streaming },
            Self::File { file, offset } => Self::File { file, offset: offset + bytes as u64 },
        }
    }

    /// # Safety
    /// The origin is readable, and `to` is the caller's alone: for `len` bytes, rounded up to a file's alignment.
    pub unsafe fn fill(self, to: usize, len: usize) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe {
            match self {
                Self::Memory { from, streaming } => os::copy::copy(to, from, len, streaming),
                Self::File { file, offset } => file.read(to, offset, len)?,
            }
        }
        Ok(())
    }
}
