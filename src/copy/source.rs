//! Where the CPU reads the bytes of a staged copy.

use crate::base::error::Result;
use crate::os::{self, file::File};

#[derive(Clone, Copy)]
pub enum CopySource {
    /// With `streaming`, the stores to the destination bypass the CPU's caches.
    Memory {
        address: usize,
        streaming: bool,
    },
    File {
        file: File,
        offset: u64,
    },
}

impl CopySource {
    /// Returns the source that starts `bytes` further on.
    pub fn advanced_by(self, bytes: usize) -> Self {
        match self {
            Self::Memory { address, streaming } => Self::Memory { address: address + bytes, streaming },
            Self::File { file, offset } => Self::File { file, offset: offset + bytes as u64 },
        }
    }

    /// Copies the first `len` bytes to `to`.
    ///
    /// # Safety
    /// The source is readable. `to` is writable and used by nobody else for `len` bytes, rounded up to a file's
    /// alignment.
    pub unsafe fn read(self, to: usize, len: usize) -> Result<()> {
        match self {
            // SAFETY: the caller vouches for both ranges.
            Self::Memory { address, streaming } => unsafe { os::copy::copy(to, address, len, streaming) },
            // SAFETY: the caller vouches for `to`.
            Self::File { file, offset } => unsafe { file.read(to, offset, len) }?,
        }
        Ok(())
    }
}
