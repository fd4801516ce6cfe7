//! The statistics of a copier.

#![forbid(unsafe_code)]

use super::copier::Copier;
use super::entry::call;
use crate::base::error::Result;
use crate::copy::{self, FileAccess, Route};

/// A copier's limits and use, as in [`pinned_copier_stats_t`](crate::ffi::pinned_copier_stats_t). The fields of type
/// `u64` never decrease.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct CopierStats {
    /// Its staging memory, which [`stats`](crate::stats) counts as in use.
    pub staging_bytes: usize,
    /// The part of the staging that calls are using, or that the GPU may still use.
    pub staging_in_use_bytes: usize,
    /// The part of the staging that is not reused until an [`invalidate`](crate::invalidate).
    pub staging_quarantined_bytes: usize,
    /// The most staging that was in use at once.
    pub peak_staging_bytes: usize,
    /// Pinned bytes that were copied by one call to the driver each.
    pub direct_bytes: u64,
    /// Pinned bytes that were copied by the driver's batch call.
    pub batched_bytes: u64,
    /// Pinned bytes that were copied by a kernel.
    pub gathered_bytes: u64,
    /// Bytes that went through staging.
    pub staged_bytes: u64,
    /// Bytes that were left to the driver's pageable copy.
    pub pageable_bytes: u64,
    /// Bytes that were read from files.
    pub file_bytes: u64,
    /// Bytes that were written to files.
    pub written_file_bytes: u64,
    /// Copies that found all the staging taken by others.
    pub waits: u64,
    /// The ids in GPU memory that were out of range for their layout, in the copies that have run.
    pub out_of_range_ids: u64,
    /// The number of threads that work on one copy, including the caller's.
    pub threads: usize,
    /// False if the kernel is forbidden, or the driver could not load it.
    pub has_kernel: bool,
    /// Its GPU's ordinal.
    pub gpu: usize,
}

impl CopierStats {
    pub(crate) fn of(copier: &copy::Copier) -> Self {
        let report = copier.report();
        Self {
            staging_bytes: report.staging_bytes,
            staging_in_use_bytes: report.staging.in_use,
            staging_quarantined_bytes: report.staging.quarantined,
            peak_staging_bytes: report.staging.peak,
            direct_bytes: report.bytes[Route::Direct as usize],
            batched_bytes: report.bytes[Route::Batched as usize],
            gathered_bytes: report.bytes[Route::Gathered as usize],
            staged_bytes: report.bytes[Route::Staged as usize],
            pageable_bytes: report.bytes[Route::Pageable as usize],
            file_bytes: report.file_bytes[FileAccess::Read as usize],
            written_file_bytes: report.file_bytes[FileAccess::Write as usize],
            waits: report.waits,
            out_of_range_ids: copier.out_of_range_ids(),
            threads: report.threads,
            has_kernel: report.has_kernel,
            gpu: report.gpu as usize,
        }
    }
}

impl Copier {
    /// Returns its limits, and how many bytes took each route. It never waits for the GPU.
    pub fn stats(&self) -> Result<CopierStats> {
        call(|| Ok(CopierStats::of(&self.0)))
    }
}
