//! Takes a snapshot and writes it to a writer, a descriptor or a file.

use super::{encoding, snapshot};
use crate::base::error::{Result, error};
use crate::os::output::{self, Descriptor};
use std::io::Write;
use std::os::fd::RawFd;
use std::path::Path;

/// Writes a dump to `out` through a buffer, and flushes `out`.
pub fn to_writer(out: impl Write) -> Result<()> {
    encoding::write(&snapshot::take()?, out).map_err(|cause| error!(Io, "cannot write the dump: {cause}"))
}

/// Writes a dump to `fd`, from its current position.
pub fn to_descriptor(fd: RawFd) -> Result<()> {
    match Descriptor::new(fd) {
        Some(descriptor) => to_writer(descriptor),
        None => Err(error!(InvalidArgument, "cannot write the dump: descriptor {fd} is not open for writing")),
    }
}

/// Writes a dump to a file. On failure, an existing file is unchanged.
pub fn to_path(path: &Path) -> Result<()> {
    let dump = snapshot::take()?;
    output::replace(path, |file| encoding::write(&dump, file))
        .map_err(|cause| error!(Io, "cannot write the dump to {path:?}: {cause}"))
}
