//! Launches the kernel of `kernels/blocks.cu`, which explains words, pairs and units. The structs here have its layout.

use super::ids::CheckedPairs;
use super::shape::{Plane, Shape};
use crate::base::error::{Result, ensure, error};
use crate::copy::kernel::{self, THREAD_BLOCKS, THREADS_PER_BLOCK, THREADS_PER_WARP, WARPS_PER_BLOCK};
use crate::copy::layout_tables::LayoutTables;
use crate::driver::{Context, Direction, EnteredStream, Kernel};
use crate::fence::Hold;
use std::ffi::CStr;
use std::ops::Range;

const PTX: &CStr = kernel::ptx(concat!(include_str!("../../../kernels/blocks.ptx"), "\0"));

const WORD: usize = 16;
const MAX_PAIR_WORDS: usize = i32::MAX as usize;
/// The kernel has room for this many planes in shared memory.
const PLANES_PER_LAUNCH: usize = 512;
/// The words that a warp has in flight. A unit is a multiple of this, unless its pairs are too short.
const STEP_WORDS: usize = 256;
/// Long units need fewer reads of ids, and short ones let all warps finish together.
const UNITS_PER_WARP: usize = 8;
const MAX_UNIT_WORDS: usize = 16 * STEP_WORDS;

#[repr(C)]
#[derive(Clone, Copy)]
struct TableEntry {
    plane: Plane,
    first_word: usize,
}

#[repr(C)]
#[derive(Clone, Copy)]
struct Ids {
    start: usize,
    stride: u32,
    size: u32,
    limit: usize,
}

#[repr(C)]
struct Job {
    planes: usize,
    out_of_range_ids: usize,
    ids: [Ids; 2],
    pairs: usize,
    plane_count: u32,
    pair_words: u32,
    plane_words: u32,
    unit: u32,
    upload: u32,
    aligned: u32,
}

/// Sums over the planes before one, which describe any range of planes in constant time.
#[derive(Clone, Copy, Default)]
struct Totals {
    bytes: usize,
    /// The planes that have bytes. Only they are in the table.
    entries: usize,
}

/// The kernel, with the table of one layout.
pub struct BlockKernel {
    kernel: Kernel,
    /// The addresses in a kernel of the table, and of the count of bad ids.
    table: usize,
    out_of_range_ids: usize,
    /// For each plane, and for the end of the last.
    totals: Vec<Totals>,
    /// For each entry of the table, and for the end of the last.
    first_words: Vec<usize>,
    /// The words of each entry if all have equally many, or else 0.
    plane_words: usize,
    aligned: bool,
    limits: [usize; 2],
}

impl BlockKernel {
    /// Loads the kernel, which may wait for running ones. An error says why a layout has to do without.
    pub fn load(context: Context) -> Result<Kernel> {
        Kernel::get(context, PTX, c"pinned_blocks").map_err(|error| error.during("it could not be loaded"))
    }

    /// `reached` has the planes of `shape` that have bytes, at a kernel's addresses. `stream` is of the kernel's
    /// context. The inner error says why the kernel cannot serve these planes.
    pub fn new(
        kernel: Kernel,
        shape: &Shape,
        reached: &[Plane],
        tables: &LayoutTables,
        stream: &EnteredStream,
        hold: &Hold,
    ) -> Result<Result<Self>> {
        let mut first_words = vec![0usize];
        for plane in reached {
            first_words.push(first_words[first_words.len() - 1].saturating_add(words(plane)));
        }
        if first_words[reached.len()] > MAX_PAIR_WORDS {
            return Ok(Err(error!(Unsupported, "one block of all the planes has 32 GiB or more")));
        }
        let entry = |(&plane, &first_word)| TableEntry { plane, first_word };
        let entries: Vec<_> = reached.iter().zip(&first_words).map(entry).collect();
        let Some(stored) = tables.store(&entries, stream, hold)? else {
            return Ok(Err(error!(Unsupported, "it cannot reach pinned memory on this system")));
        };

        let mut totals = vec![Totals::default()];
        for plane in shape.planes() {
            let before = totals[totals.len() - 1];
            let entries = before.entries + usize::from(plane.size > 0);
            totals.push(Totals { bytes: before.bytes + plane.size, entries });
        }
        let is_uniform = reached.windows(2).all(|pair| words(&pair[0]) == words(&pair[1]));
        let is_aligned =
            |it: &Plane| (it.host | it.host_stride | it.device | it.device_stride | it.size).is_multiple_of(WORD);
        Ok(Ok(Self {
            kernel,
            table: stored.table,
            out_of_range_ids: stored.out_of_range_ids,
            totals,
            first_words,
            plane_words: reached.first().filter(|_| is_uniform).map_or(0, words),
            aligned: reached.iter().all(is_aligned),
            limits: shape.blocks(),
        }))
    }

    pub fn check_context(&self, context: &Context) -> Result<()> {
        let cause = "the stream is not of the primary context of the copier's GPU, nor of a green one";
        ensure!(self.kernel.runs_in(context), Unsupported, "{cause}");
        Ok(())
    }

    /// Returns the bytes that one pair has in `planes`.
    pub fn pair_bytes(&self, planes: &Range<usize>) -> usize {
        self.totals[planes.end].bytes - self.totals[planes.start].bytes
    }

    /// Queues the copy of `planes` of each pair. `consumed` is the address in a kernel of a copy of `pairs.consumed`.
    ///
    /// # Safety
    /// [`Self::check_context`] has accepted the stream. The layout's memory, the table and the ids are kept until the
    /// stream is past the copy.
    pub unsafe fn launch(
        &self,
        pairs: &CheckedPairs,
        consumed: usize,
        planes: &Range<usize>,
        direction: Direction,
        stream: &EnteredStream,
    ) -> Result<()> {
        let ids = [0, 1].map(|end| {
            let (start, stride, size) = match pairs.on_gpu[end] {
                Some(start) => (start, pairs.id_size as u32, pairs.id_size as u32),
                None => (consumed + end * size_of::<i32>(), size_of::<[i32; 2]>() as u32, size_of::<i32>() as u32),
            };
            Ids { start, stride, size, limit: self.limits[end] }
        });
        let entries = self.totals[planes.start].entries..self.totals[planes.end].entries;
        for first in entries.clone().step_by(PLANES_PER_LAUNCH) {
            let end = entries.end.min(first + PLANES_PER_LAUNCH);
            let pair_words = self.first_words[end] - self.first_words[first];
            let unit = unit_words(pairs.count, pair_words);
            let mut job = Job {
                planes: self.table + first * size_of::<TableEntry>(),
                out_of_range_ids: if first == entries.start { self.out_of_range_ids } else { 0 },
                ids,
                pairs: pairs.count,
                plane_count: (end - first) as u32,
                pair_words: pair_words as u32,
                plane_words: self.plane_words as u32,
                unit: unit as u32,
                upload: (direction == Direction::Up).into(),
                aligned: self.aligned.into(),
            };
            let blocks = (pairs.count * pair_words).div_ceil(unit).min(THREAD_BLOCKS) as u32;
            // SAFETY: the kernel takes one `Job`. It checks each id, and the caller vouches for the memory.
            unsafe { stream.launch(self.kernel, blocks, THREADS_PER_BLOCK, &mut [(&raw mut job).cast()]) }?;
        }
        Ok(())
    }
}

/// Returns the most words that one block of a plane touches on the host.
fn words(plane: &Plane) -> usize {
    // From block to block, the offset within a word changes by multiples of this.
    let step = 1 << (plane.host_stride | WORD).trailing_zeros();
    (WORD - step + plane.host % step + plane.size).div_ceil(WORD)
}

fn unit_words(pairs: usize, pair_words: usize) -> usize {
    let share = pairs * pair_words / (THREAD_BLOCKS * WARPS_PER_BLOCK * UNITS_PER_WARP);
    // A unit may begin within a pair, and each of its pairs needs a lane.
    let unit = share.clamp(STEP_WORDS, MAX_UNIT_WORDS).min((THREADS_PER_WARP - 1) * pair_words);
    if unit < STEP_WORDS { unit } else { unit - unit % STEP_WORDS }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_plane_has_as_many_words_as_its_most_skewed_block() {
        for (host, host_stride, size) in (0..40 * 40 * 40).map(|n| (n % 40, n / 40 % 40, 1 + n / 1600)) {
            let most = (0..WORD).map(|id| ((host + id * host_stride) % WORD + size).div_ceil(WORD)).max();
            assert_eq!(Some(words(&Plane { host, host_stride, device: 0, device_stride: 0, size })), most);
        }
    }
}
