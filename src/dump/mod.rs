//! All that the process holds, as JSON. `docs/dump.md` defines the format.
//!
//! The snapshot is complete before the first byte is written, so a slow reader holds up no other thread.

#![forbid(unsafe_code)]

mod format;
mod json;
mod snapshot;

pub use format::backing_word;

use crate::base::error::{Result, error};
use crate::os::output::{self, Descriptor};
use snapshot::Snapshot;
use std::io::Write;
use std::os::fd::RawFd;
use std::path::Path;

/// Writes a dump in large pieces, and flushes `out`.
pub fn write(out: impl Write) -> Result<()> {
    format::write(&Snapshot::take()?, out).map_err(|cause| error!(Io, "cannot write the dump: {cause}"))
}

pub fn write_to_descriptor(fd: RawFd) -> Result<()> {
    let refusal = || error!(InvalidArgument, "cannot write the dump: descriptor {fd} is not open for writing");
    write(Descriptor::new(fd).ok_or_else(refusal)?)
}

/// Writes a dump to a file. If that fails, a file that was there is as it was.
pub fn save(path: &Path) -> Result<()> {
    let snapshot = Snapshot::take()?;
    output::replace(path, |file| format::write(&snapshot, file))
        .map_err(|cause| error!(Io, "cannot write the dump to {path:?}: {cause}"))
}
