//! The gather kernel, which makes many short copies of pinned memory in one launch. Its source is `kernels/gather.cu`.

use super::counters::Counters;
use super::route::Route;
use super::staging::Staging;
use crate::base::error::Result;
use crate::base::units::KIB;
use crate::driver::{Context, EnteredStream, Kernel, Transfer};
use crate::fence::Fence;
use crate::os;
use crate::pool::Request;
use crate::process::alloc;
use crate::process::release::{After, release};
use crate::region::{MemorySpec, Progress};
use std::ffi::CStr;

const PTX: &CStr = ptx(concat!(include_str!("../../kernels/gather.ptx"), "\0"));

/// This many warps keep the link full, and leave all but four multiprocessors to other kernels.
pub const THREAD_BLOCKS: usize = 4;
pub const WARPS_PER_BLOCK: usize = 16;
pub const THREADS_PER_WARP: usize = 32;
pub const THREADS_PER_BLOCK: u32 = (WARPS_PER_BLOCK * THREADS_PER_WARP) as u32;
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
    /// A block of its own. A graph may outlive the copier, so it cannot hold staging, and keeps this instead.
    Block,
}

/// The launches of one plan.
pub struct Gather<'a> {
    kernel: Kernel,
    stream: &'a EnteredStream,
    table_memory: TableMemory<'a>,
    counters: &'a Counters,
}

impl GatherKernel {
    /// The first call for a context waits for running kernels.
    pub fn load(context: Context) -> Result<Self> {
        Kernel::get(context, PTX, c"pinned_gather").map(Self)
    }

    pub fn runs_in(&self, context: &Context) -> bool {
        self.0.runs_in(context)
    }
}

impl TableMemory<'_> {
    /// Stores `table` until the stream is past what `launch` queues. `launch` gets the table's address in a kernel.
    /// Returns false, without calling it, if there is no memory that a kernel can reach. If it records a fence after
    /// the launch, it leaves that in `fence`.
    pub fn with_table<T>(
        self,
        table: &[T],
        stream: &EnteredStream,
        fence: &mut Option<Fence>,
        launch: impl FnOnce(usize) -> Result<()>,
    ) -> Result<bool> {
        let size = size_of_val(table);
        // Some of the launches may be queued even after a failure.
        let store_and_launch = |memory| -> Result<Option<Result<()>>> {
            let Some(address) = kernel_address(stream, memory)? else { return Ok(None) };
            // SAFETY: the memory was taken below, for this table alone.
            unsafe { os::copy::copy(memory, table.as_ptr() as usize, size, true) };
            Ok(Some(launch(address)))
        };
        match self {
            Self::Staging(staging) => {
                let Some(mut buffer) = staging.take(size, 1) else { return Ok(false) };
                let Some(launched) = store_and_launch(buffer.base())? else { return Ok(false) };
                let recorded = buffer.record_fence(stream.stream);
                *fence = buffer.fence().cloned();
                launched.and(recorded).map(|()| true)
            }
            Self::Block => {
                let Ok(block) = allocate_for_kernels(size) else { return Ok(false) };
                match store_and_launch(block) {
                    Ok(Some(launched)) => {
                        launched.and(release(block, None, After::Stream(Some(stream.stream)))).map(|()| true)
                    }
                    unused => release(block, None, After::Nothing).and(unused).map(|_| false),
                }
            }
        }
    }
}

/// Converts the text of a module, which ends in a zero.
pub const fn ptx(text: &str) -> &CStr {
    match CStr::from_bytes_with_nul(text.as_bytes()) {
        Ok(ptx) => ptx,
        Err(_) => panic!("PTX is text"),
    }
}

/// Allocates a block that is pinned whatever `PINNED_BACKING` says. It never waits for the GPU.
pub fn allocate_for_kernels(size: usize) -> Result<usize> {
    let request = Request { size, never_unpins: true, ..Request::default() };
    alloc::allocate(request, MemorySpec { device_map: true, ..MemorySpec::default() }, None, Progress::default())
}

/// Returns where a kernel of the stream's context finds `address`, if it is sure to reach it.
pub fn kernel_address(stream: &EnteredStream, address: usize) -> Result<Option<usize>> {
    let Some(attributes) = stream.locate(address)? else { return Ok(None) };
    Ok(attributes.for_kernels.map(|base| base + (address - attributes.range.start)))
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
        self.table_memory.with_table(tiles, self.stream, &mut None, |mut table| {
            let (mut count, blocks) = (tiles.len() as u32, tiles.len().div_ceil(WARPS_PER_BLOCK).min(THREAD_BLOCKS));
            let arguments = &mut [(&raw mut table).cast(), (&raw mut count).cast()];
            // SAFETY: the kernel takes a table and its length, and the caller vouches for the tiles in it.
            unsafe { self.stream.launch(self.kernel, blocks as u32, THREADS_PER_BLOCK, arguments) }?;
            self.counters.add_bytes(Route::Gathered, tiles.iter().map(|tile| tile.len).sum());
            Ok(())
        })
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
