//! Reading a file into GPU memory.

use super::copier::{Call, Copier};
use super::origin::Origin;
use super::pipeline::Cut;
use super::survey::{self, Survey};
use crate::base::error::{Result, ensure};
use crate::base::units::{Bytes, MIB};
use crate::driver::copy::{Direction, Move};
use crate::driver::stream::Stream;
use crate::os::file::File;
use std::os::fd::RawFd;

impl Copier {
    /// # Safety
    /// The GPU's range is the copy's until the stream is past it.
    pub unsafe fn upload_file(&self, device: usize, fd: RawFd, offset: u64, len: usize, stream: Stream) -> Result<()> {
        if len == 0 {
            return Ok(());
        }
        let attempt = || {
            survey::check_range(device, len)?;
            let (file, call) = (File::new(fd, offset, len)?, Call::new(self, stream)?);
            ensure!(!call.capturing, Unsupported, "a graph cannot capture the reading of a file; load it beforehand");
            let mut survey = Survey::new(&call, 0);
            survey.device_end(device, len, Direction::Up)?;
            // A direct read starts on a boundary, and what comes before `offset` is not sent on.
            let skip = (offset % file.alignment as u64) as usize;
            let origin = Origin::File { file, offset: offset - skip as u64 };
            let copy = Move { direction: Direction::Up, device, host: 0, len };
            // A disk wants long reads, and the page cache many threads.
            let piece = call.cut(len.saturating_mul(8)).piece.max(file.alignment);
            let part = if file.is_direct() { piece } else { piece.min(MIB) };
            let cut = Cut { piece, part, alignment: file.alignment, shared: len > MIB };
            // SAFETY: reading a file is always safe, and the rest is passed on to the caller.
            let outcome = unsafe { call.upload_staged(copy, origin, skip, cut) };
            outcome.and(survey.record_uses()).map(|()| self.count_file(len))
        };
        attempt().map_err(|error| {
            error.during(format_args!("cannot upload {} from offset {offset} of descriptor {fd}", Bytes(len)))
        })
    }
}
