//! The gather kernel, which makes many short copies of pinned memory in one launch. Its source is `kernels/gather.cu`.

use super::counters::Counters;
use super::route::Route;
use super::staging::Staging;
use crate::base::error::Result;
use crate::base::sync::Unpoisoned;
use crate::base::units::KIB;
use crate::driver::{Context, EnteredStream, Kernel, Transfer};
use crate::os;
use crate::pool::Request;
use crate::process::alloc;
use crate::process::release::{After, release};
use crate::region::{MemorySpec, Progress};
use std::ffi::CStr;
use std::sync::Mutex;

const PTX: &CStr = match CStr::from_bytes_with_nul(concat!(include_str!("../../kernels/gather.ptx"), "\0").as_bytes()) {
    Ok(ptx) => ptx,
    Err(_) => panic!("PTX is text"),
};

/// This many warps keep the link full, and leave all but four multiprocessors to other kernels.
const THREAD_BLOCKS: usize = 4;
const WARPS_PER_BLOCK: usize = 16;
const THREADS_PER_WARP: usize = 32;
/// Each warp gets about this many tiles, so that all warps finish together.
const TILES_PER_WARP: usize = 32;
/// Bounds the table of one launch, and with it the time before the first launch starts.
const TILES_PER_LAUNCH: usize = 8192;

/// What one warp copies at a time. It has the layout of the kernel's `Tile`.
#[repr(C)]
#[derive(Debug, PartialEq, Eq)]
struct Tile {
    to: usize,
    from: usize,
    len: usize,
}

/// The kernel, loaded into one context.
#[derive(Clone, Copy)]
pub struct GatherKernel(Kernel);

/// Where a launch's table of tiles is stored.
#[derive(Clone, Copy)]
pub enum TableMemory<'a> {
    Staging(&'a Staging),
    /// A block that the graph being captured keeps. A graph may outlive the copier, so it cannot hold staging.
    Graph,
}

/// The launches of one plan.
pub struct Gather<'a> {
    kernel: Kernel,
    stream: &'a EnteredStream,
    table_memory: TableMemory<'a>,
    counters: &'a Counters,
}

impl GatherKernel {
    /// Loading waits for running kernels, so it is done once for each context.
    pub fn load(context: Context) -> Result<Self> {
        static LOADED: Mutex<Vec<GatherKernel>> = Mutex::new(Vec::new());
        if let Some(&loaded) = LOADED.lock().unpoisoned().iter().find(|kernel| kernel.runs_in(&context)) {
            return Ok(loaded);
        }
        let kernel = Self(Kernel::load(context, PTX, c"pinned_gather")?);
        // Without an id, a context cannot be told from the one that had its handle before a reset.
        if context.has_unique_id() {
            LOADED.lock().unpoisoned().push(kernel);
        }
        Ok(kernel)
    }

    pub fn runs_in(&self, context: &Context) -> bool {
        self.0.context.is_same(context)
    }
}

impl<'a> Gather<'a> {
    pub fn new(
        GatherKernel(kernel): GatherKernel,
        stream: &'a EnteredStream,
        table_memory: TableMemory<'a>,
        counters: &'a Counters,
    ) -> Self {
        Self { kernel, stream, table_memory, counters }
    }

    /// Queues `transfers`, which are `count` in number and `bytes` in all. Returns how many were queued, which is fewer
    /// if the memory for tables ran out.
    ///
    /// # Safety
    /// The kernel runs in the stream's context, and can reach both ends of each transfer. The ranges belong to the copy
    /// until the stream is past it.
    pub unsafe fn run(
        &self,
        mut transfers: impl Iterator<Item = Transfer>,
        count: usize,
        bytes: usize,
    ) -> Result<usize> {
        let tile_len = tile_len(bytes);
        let mut tiles = Vec::with_capacity(count.min(TILES_PER_LAUNCH));
        let mut queued = 0;
        loop {
            let taken = fill_table(&mut tiles, &mut transfers, tile_len);
            // SAFETY: the tiles cover the caller's transfers and nothing else.
            if taken == 0 || !unsafe { self.launch(&tiles) }? {
                return Ok(queued);
            }
            queued += taken;
        }
    }

    /// Returns false, with nothing queued, if there is no memory for the table.
    ///
    /// # Safety
    /// As for [`Self::run`].
    unsafe fn launch(&self, tiles: &[Tile]) -> Result<bool> {
        let (size, stream) = (size_of_val(tiles), self.stream.stream);
        match self.table_memory {
            TableMemory::Staging(staging) => {
                let Some(mut buffer) = staging.take(size, 1) else { return Ok(false) };
                // SAFETY: the buffer has room for the tiles, and its fence keeps it for the kernel.
                let launched = unsafe { self.launch_with_table(buffer.base(), tiles) }?;
                if launched {
                    buffer.record_fence(stream)?;
                }
                Ok(launched)
            }
            TableMemory::Graph => {
                let request = Request { size, never_unpins: true, ..Request::default() };
                let spec = MemorySpec { device_map: true, ..MemorySpec::default() };
                let Ok(table) = alloc::allocate(request, spec, None, Progress::default()) else { return Ok(false) };
                // SAFETY: the block has room for the tiles, and is not reused until the graph is gone.
                let launched = unsafe { self.launch_with_table(table, tiles) };
                let after = if matches!(launched, Ok(true)) { After::Stream(Some(stream)) } else { After::Nothing };
                release(table, None, after)?;
                launched
            }
        }
    }

    /// Returns false, with nothing queued, if the kernel cannot reach `table`.
    ///
    /// # Safety
    /// As for [`Self::run`]. `table` has room for the tiles, and belongs to the kernel until the stream is past it.
    unsafe fn launch_with_table(&self, table: usize, tiles: &[Tile]) -> Result<bool> {
        let Some(attributes) = self.stream.locate(table)? else { return Ok(false) };
        let Some(base) = attributes.for_kernels else { return Ok(false) };
        // SAFETY: the caller vouches for the table.
        unsafe { os::copy::copy(table, tiles.as_ptr() as usize, size_of_val(tiles), true) };
        let table_in_kernel = base + (table - attributes.range.start);
        let blocks = tiles.len().div_ceil(WARPS_PER_BLOCK).min(THREAD_BLOCKS) as u32;
        let threads = (WARPS_PER_BLOCK * THREADS_PER_WARP) as u32;
        // SAFETY: the kernel takes a table and its length, and the caller vouches for the tiles in it.
        unsafe { self.stream.launch(self.kernel, blocks, threads, table_in_kernel, tiles.len() as u32) }?;
        self.counters.add_bytes(Route::Gathered, tiles.iter().map(|tile| tile.len).sum());
        Ok(true)
    }
}

/// Returns the length of a tile, for transfers of `bytes` in all.
fn tile_len(bytes: usize) -> usize {
    (bytes / (TILES_PER_WARP * WARPS_PER_BLOCK * THREAD_BLOCKS)).clamp(4 * KIB, 64 * KIB).next_power_of_two()
}

/// Replaces `tiles` with those of the next launch, and returns the number of transfers that they cover.
fn fill_table(tiles: &mut Vec<Tile>, transfers: &mut impl Iterator<Item = Transfer>, tile_len: usize) -> usize {
    tiles.clear();
    let mut taken = 0;
    for transfer in transfers {
        let (to, from) = transfer.ends();
        let mut rest = Tile { to, from, len: transfer.len };
        while rest.len > tile_len {
            tiles.push(Tile { len: tile_len, ..rest });
            rest = Tile { to: rest.to + tile_len, from: rest.from + tile_len, len: rest.len - tile_len };
        }
        tiles.push(rest);
        taken += 1;
        if tiles.len() >= TILES_PER_LAUNCH {
            break;
        }
    }
    taken
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::driver::Direction;

    #[test]
    fn a_full_table_ends_with_a_whole_transfer() {
        let count = TILES_PER_LAUNCH.div_ceil(3);
        let (mut tiles, mut transfers) =
            (Vec::new(), (0..=count).map(|_| Transfer::new(100, 200, 25, Direction::Down)));
        assert_eq!((fill_table(&mut tiles, &mut transfers, 10), tiles.len()), (count, 3 * count));
        assert_eq!(fill_table(&mut tiles, &mut transfers, 10), 1);
        assert_eq!(tiles, [(0, 10), (10, 10), (20, 5)].map(|(at, len)| Tile { to: 100 + at, from: 200 + at, len }));
        assert_eq!(fill_table(&mut tiles, &mut transfers, 10), 0);
    }
}
