//! Many pinned copies at once: by a kernel where they are small, and else by the driver.

use super::copier::{Call, Route};
use super::survey::Leg;
use crate::base::error::Result;
use crate::base::sync::Unpoisoned;
use crate::base::units::KIB;
use crate::driver::Context;
use crate::driver::copy::{Kernel, Move};
use crate::os;
use crate::pool::{self, After, Request};
use crate::process::builtin;
use crate::region::{MemorySpec, Progress};
use std::ffi::CStr;
use std::sync::Mutex;

/// The kernel reaches 92% of the link at any size. A copy engine reaches all of it, but idles for half a microsecond
/// between the copies of a batch call, and for three between separate calls.
const LONGEST_BESIDE_BATCH_CALL: usize = 256 * KIB;
const LONGEST_BESIDE_LOOP: usize = 1024 * KIB;
/// Fewer copies than this do not pay for the launch.
const FEWEST: usize = 8;
/// These many warps keep the link full, and leave all but four multiprocessors to other kernels.
const BLOCKS: usize = 4;
const WARPS_PER_BLOCK: usize = 16;
/// Bounds one launch's table, and with it the time before the first one starts.
const TILES_PER_LAUNCH: usize = 8192;

/// The `Tile` of `kernels/gather.cu`: destination, source and size.
type Tile = [usize; 3];

/// The kernel in `context`. Loading it waits for running kernels, so that is done once.
pub fn load(context: Context) -> Result<Kernel> {
    static LOADED: Mutex<Vec<Kernel>> = Mutex::new(Vec::new());
    const PTX: &CStr =
        match CStr::from_bytes_with_nul(concat!(include_str!("../../kernels/gather.ptx"), "\0").as_bytes()) {
            Ok(ptx) => ptx,
            Err(_) => panic!("PTX is text"),
        };
    if let Some(&known) = LOADED.lock().unpoisoned().iter().find(|kernel| kernel.context.is_same(&context)) {
        return Ok(known);
    }
    let kernel = context.load_kernel(PTX, c"pinned_gather")?;
    // Without an id, a context cannot be told from the one before a reset.
    LOADED.lock().unpoisoned().extend(context.id().map(|_| kernel));
    Ok(kernel)
}

impl Call<'_> {
    /// Queues the legs. Those of one copy are few and long, and have no need of the driver's batch call.
    ///
    /// # Safety
    /// Their ranges are the copy's until the stream is past it.
    pub unsafe fn copy_pinned(&self, legs: &[Leg], of_a_batch: bool) -> Result<()> {
        let batches = || of_a_batch && !self.capturing && self.queue.takes_batches();
        let longest = if batches() { LONGEST_BESIDE_BATCH_CALL } else { LONGEST_BESIDE_LOOP };
        let suits = |leg: &&Leg| leg.for_kernels.is_some() && leg.copy.len <= longest;
        let (count, bytes) =
            legs.iter().filter(suits).fold((0, 0), |(count, sum), leg| (count + 1, sum + leg.copy.len));
        let kernel = self.copier.kernel.filter(|kernel| count >= FEWEST && kernel.context.is_same(&self.queue.context));
        // Counting them spares a pass over a batch that all goes by the kernel.
        let unsuited = legs.len() - kernel.map_or(0, |_| count);
        let mut rest: Vec<_> =
            legs.iter().filter(|leg| !(kernel.is_some() && suits(leg))).take(unsuited).map(|leg| leg.copy).collect();
        if let Some(kernel) = kernel {
            // Each warp gets many tiles, so that all end together.
            let tile = (bytes / (32 * BLOCKS * WARPS_PER_BLOCK)).clamp(4 * KIB, 64 * KIB).next_power_of_two();
            let (mut left, mut tiles) =
                (legs.iter().filter(suits).peekable(), Vec::with_capacity(count.min(TILES_PER_LAUNCH)));
            while left.peek().is_some() {
                let unqueued = left.clone();
                tiles.clear();
                while let Some(leg) = left.next_if(|_| tiles.len() < TILES_PER_LAUNCH) {
                    let copy = Move { host: leg.for_kernels.map_or(0, usize::from), ..leg.copy };
                    let (to, from) = copy.ends();
                    let mut at = 0;
                    while at < copy.len {
                        tiles.push([to + at, from + at, tile.min(copy.len - at)]);
                        at += tile;
                    }
                }
                // SAFETY: the survey found that the kernel reaches these ranges, and the rest is passed on.
                if !unsafe { self.launch(kernel, &tiles) }? {
                    rest.extend(unqueued.map(|leg| leg.copy));
                    break;
                }
            }
        }
        // SAFETY: passed on to the caller.
        unsafe {
            if rest.len() > 1 && batches() && self.queue.copy_batch(&rest)? {
                self.copier.count(Route::Batched, rest.iter().map(|copy| copy.len).sum());
                return Ok(());
            }
            rest.iter()
                .try_for_each(|&copy| self.queue.stream.copy(copy).map(|()| self.copier.count(Route::Direct, copy.len)))
        }
    }

    /// Gives false, with nothing queued, if there is no memory for the table.
    ///
    /// # Safety
    /// The kernel is of the stream's context, and may copy the tiles.
    unsafe fn launch(&self, kernel: Kernel, tiles: &[Tile]) -> Result<bool> {
        let launch = |table: usize| {
            let Some(known) = self.queue.locate(table)? else { return Ok(false) };
            let Some(base) = known.for_kernels else { return Ok(false) };
            let blocks = tiles.len().div_ceil(WARPS_PER_BLOCK).min(BLOCKS) as u32;
            // SAFETY: the table is ours and large enough, and the caller vouches for its tiles.
            unsafe {
                os::copy::copy(table, tiles.as_ptr() as usize, size_of_val(tiles), true);
                let (threads, table) = (32 * WARPS_PER_BLOCK as u32, base + (table - known.range.start));
                self.queue.launch(kernel, blocks, threads, table, tiles.len() as u32)?;
            }
            self.copier.count(Route::Gathered, tiles.iter().map(|[.., len]| len).sum());
            Ok(true)
        };
        let size = size_of_val(tiles);
        if self.capturing {
            // A graph may outlive the copier, and would keep its staging for good.
            let request = Request { size, never_unpins: true, ..Request::default() };
            let spec = MemorySpec { device_map: true, ..MemorySpec::default() };
            let Ok(table) = builtin::allocate(request, spec, None, Progress::default()) else {
                return Ok(false);
            };
            let launched = launch(table);
            let after =
                if matches!(launched, Ok(true)) { After::Stream(Some(self.queue.stream)) } else { After::Nothing };
            return pool::release(table, None, after).and(launched);
        }
        let Some(mut piece) = self.copier.staging.take(size, 1) else { return Ok(false) };
        if launch(piece.base)? { piece.keep_for(self.queue.stream).map(|()| true) } else { Ok(false) }
    }
}
