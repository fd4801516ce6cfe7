//! Divides a plan into lanes: sequences of segments, each with its own limit on the threads that work on it.

use super::plan::{FilePlan, FileSegment};
use crate::base::units::{KIB, MIB};
use crate::copy::job::WorkerLimit;
use crate::copy::route::MAX_WITHOUT_WORKERS;
use crate::os::HUGE_PAGE;
use crate::os::file::{File, FileAccess};
use crate::os::file_window::{self, FileWindow};
use std::collections::VecDeque;
use std::ops::Range;

/// A file counts as cached if this many samples are, each at least [`SAMPLE_DISTANCE`] from the last.
const SAMPLES: usize = 16;
const SAMPLE_DISTANCE: usize = MIB;
/// Files that are not cached are read at this many places at once, or at one for each file if they are more.
const COLD_LANES: usize = 4;
/// With spare lanes, a worker that has finished its own goes on with another.
const LANES_PER_WORKER: usize = 2;
/// The kernel's read-ahead needs this many bytes to reach its full window.
const MIN_COLD_LANE: usize = 16 * MIB;
/// The size of one read of a cached file. A piece goes to the GPU only when its last read ends, and the caller queues it
/// only between reads of its own. So longer reads leave threads without staging, and the link idle.
const CACHED_READ: usize = 128 * KIB;
/// A window is three times as fast as `pwrite`, so from this many files on a thread for each is faster.
const MIN_FILES_WITHOUT_WINDOWS: usize = 4;
/// From this many bytes on, it pays to allocate a file's blocks before writing them.
const MIN_PREALLOCATED: usize = 16 * MIB;

pub struct Lane {
    pub segments: VecDeque<FileSegment>,
    pub limit: WorkerLimit,
    /// The most bytes in one system call.
    pub part: usize,
}

pub struct Lanes {
    pub lanes: VecDeque<Lane>,
    /// The window of each file of the plan, if it has one.
    pub windows: Vec<Option<FileWindow>>,
}

/// How the threads share a file.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Sharing {
    /// The CPU is the limit, and all threads work side by side.
    Parallel,
    /// Only many requests at once keep the disk busy.
    Direct,
    /// One thread at a time, in the order of the offsets. More readers of a file that is not cached defeat the kernel's
    /// read-ahead, and more writers wait for the file's lock. Both burn ten times the CPU time, and gain nothing.
    Sequential,
}

impl Lanes {
    pub fn new(plan: &FilePlan, workers: usize) -> Self {
        let workers = if bytes_of(plan.segments()) > MAX_WITHOUT_WORKERS { workers } else { 0 };
        let tries_windows = workers > 1 && plan.by_file().len() < MIN_FILES_WITHOUT_WINDOWS;
        let mut windows = Vec::new();
        let mut groups = [const { Vec::new() }; 3];
        for (file, segments) in plan.by_file() {
            let window =
                if plan.access() == FileAccess::Write { prepare_write(file, segments, tries_windows) } else { None };
            let sharing = match plan.access() {
                _ if file.is_direct() => Sharing::Direct,
                FileAccess::Read if workers > 0 && is_cold(file, segments) => Sharing::Sequential,
                FileAccess::Write if window.is_none() => Sharing::Sequential,
                _ => Sharing::Parallel,
            };
            groups[sharing as usize].extend_from_slice(segments);
            windows.push(window);
        }

        let [parallel, direct, sequential] = groups;
        let lane = |segments: Vec<_>, limit, part| Lane { segments: segments.into(), limit, part };
        // Two threads that wrote to one huge page of a window would wait for each other's faults.
        let part = match plan.access() {
            FileAccess::Read => CACHED_READ,
            FileAccess::Write => HUGE_PAGE,
        };
        let parallel_workers = workers.min(bytes_of(&parallel) / part);
        let parallel_limit = match plan.access() {
            FileAccess::Read => WorkerLimit::PerJob(parallel_workers),
            FileAccess::Write => WorkerLimit::blocking(parallel_workers),
        };
        let mut lanes = VecDeque::from([
            lane(parallel, parallel_limit, part),
            lane(direct, WorkerLimit::blocking(workers), 2 * MIB),
        ]);
        let sequences = split_sequential(sequential, plan.access(), (LANES_PER_WORKER * workers).max(1));
        lanes.extend(
            sequences.into_iter().map(|segments| lane(segments, WorkerLimit::blocking(workers.min(1)), 4 * MIB)),
        );
        lanes.retain(|lane| !lane.segments.is_empty());
        Self { lanes, windows }
    }
}

fn bytes_of(segments: &[FileSegment]) -> usize {
    segments.iter().map(|segment| segment.len).sum()
}

/// Returns the offsets from the first byte of one file's sorted segments to their last.
pub fn extent_of(segments: &[FileSegment]) -> Range<usize> {
    segments[0].offset..segments.iter().map(FileSegment::end).max().unwrap_or(0)
}

/// Allocates the blocks of a long write. Returns a window for it, if that is wanted and possible.
fn prepare_write(file: &File, segments: &[FileSegment], tries_window: bool) -> Option<FileWindow> {
    let (extent, bytes) = (extent_of(segments), bytes_of(segments));
    // The gaps would be allocated too.
    if bytes < MIN_PREALLOCATED || extent.len().saturating_sub(bytes) > bytes / 16 {
        return None;
    }
    // A window leaves out both ends. They are reserved first, so that another file's window cannot take their room.
    file_window::preallocate(file, extent.clone());
    if tries_window { FileWindow::new(file, extent) } else { None }
}

fn is_cold(file: &File, segments: &[FileSegment]) -> bool {
    let distance = (bytes_of(segments) / SAMPLES).max(SAMPLE_DISTANCE);
    // The first bytes are often cached only because the caller has read a header.
    let mut next = distance.min(bytes_of(segments)) / 2;
    for segment in segments {
        while next < segment.len {
            if file.misses_the_cache(segment.offset + next) {
                return true;
            }
            next += distance;
        }
        next -= segment.len;
    }
    false
}

/// Splits sorted segments into at most `most` sequences of about the same size. Those of a write share no file.
fn split_sequential(segments: Vec<FileSegment>, access: FileAccess, most: usize) -> Vec<Vec<FileSegment>> {
    let (files, bytes) = (segments.chunk_by(|a, b| a.file == b.file).count(), bytes_of(&segments));
    let wanted = if access == FileAccess::Read { files.max(COLD_LANES.min(bytes / MIN_COLD_LANE)) } else { files };
    let count = wanted.clamp(1, most);
    let (quota, mut sequences, mut done) = (bytes.div_ceil(count), vec![Vec::new(); count], 0);
    for (index, file) in segments.chunk_by(|a, b| a.file == b.file).enumerate() {
        if access == FileAccess::Write {
            sequences[index % count].extend_from_slice(file);
            continue;
        }
        for mut segment in file.iter().copied() {
            while segment.len > 0 {
                let len = segment.len.min(quota - done % quota);
                sequences[done / quota].push(segment.split_off_front(len));
                done += len;
            }
        }
    }
    sequences
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Splits one segment for each of `sizes`, each in its own file. Returns the files and sizes of each sequence.
    fn split(sizes: &[usize], access: FileAccess, most: usize) -> Vec<Vec<(usize, usize)>> {
        let segment =
            |(file, &len)| FileSegment { entry: file, file, offset: 0, memory: 1, len, gpu: None, in_place: false };
        let sequences = split_sequential(sizes.iter().enumerate().map(segment).collect(), access, most);
        sequences.iter().map(|segments| segments.iter().map(|segment| (segment.file, segment.len)).collect()).collect()
    }

    #[test]
    fn a_file_has_one_writer() {
        assert_eq!(split(&[100 * MIB], FileAccess::Write, 8), [[(0, 100 * MIB)]]);
        assert_eq!(split(&[5, 6, 7], FileAccess::Write, 2), [vec![(0, 5), (2, 7)], vec![(1, 6)]]);
    }

    #[test]
    fn cold_reads_are_divided_evenly_among_few_readers() {
        assert_eq!(split(&[MIB], FileAccess::Read, 8), [[(0, MIB)]]);
        assert_eq!(split(&[COLD_LANES * 64 * MIB], FileAccess::Read, 8), [[(0, 64 * MIB)]; COLD_LANES]);
        assert_eq!(split(&[1, 9], FileAccess::Read, 8), [vec![(0, 1), (1, 4)], vec![(1, 5)]]);
    }
}
