//! OS-locked memory: pageable memory that `mlock` keeps resident. It is the default without a GPU.

use super::allocation::Allocation;
use super::pageable::note_pageable;
use crate::base::backing::Backing;
use crate::base::error::Result;
use crate::os::lock;
use crate::region::spec::MemorySpec;

/// Locks adjacent pageable allocations: all or none, since a partly locked block would only waste `RLIMIT_MEMLOCK`.
///
/// If the kernel refuses, they stay pageable. That is an error only if `spec` insists on this backing.
pub fn lock(spec: &MemorySpec, pieces: &mut [Allocation]) -> Result<()> {
    let (Some(first), Some(last)) = (pieces.first(), pieces.last()) else { return Ok(()) };
    let range = first.info().range.start..last.info().range.end;
    if let Err(error) = lock::lock(&range) {
        lock::unlock(&range);
        if spec.backing.is_some() && !spec.allow_pageable {
            return Err(error);
        }
        note_pageable(&error);
        return Ok(());
    }
    for piece in pieces {
        piece.info_mut().backing = Backing::OsLocked;
    }
    Ok(())
}
