//! Buffers on a GPU, for programs that have no device allocator of their own.

mod cache;

pub use cache::{gpus, notice_resets};

use crate::base::error::{Error, Result, ensure, error};
use crate::base::stats::Stats;
use crate::base::units::Bytes;
use crate::driver::stream::Stream;
use crate::driver::{self, Device};
use crate::fence::{Fence, State};
use crate::pool::{self, Released};
use crate::process::streams;
use crate::region::MemorySpec;
use cache::{Allocation, Cache, collect, obtain, shrink, with_allocation, with_cache};
use std::ops::Range;

pub struct Buffer {
    /// The bytes that were asked for.
    pub range: Range<usize>,
    pub gpu: Device,
}

fn check_gpu(gpu: Device) -> Result<&'static driver::Driver> {
    MemorySpec { gpu: Some(gpu), ..MemorySpec::default() }.real_driver("a device buffer needs one")
}

pub fn allocate(gpu: Device, size: usize) -> Result<Buffer> {
    pool::check_size(size)?;
    let driver = check_gpu(gpu)?;
    let start = if size == 0 { Ok(0) } else { driver.primary(gpu).and_then(|context| obtain(gpu, context, size)) };
    start.map(|start| Buffer { range: start..start + size, gpu }).map_err(|error| {
        with_cache(gpu, |cache| cache.stats.failures += 1);
        error.during(format_args!("cannot allocate {} on GPU {gpu}", Bytes(size)))
    })
}

/// Releases the buffer at `address`, to be reused after its recorded uses and what is queued on `stream`.
pub fn free(address: usize, stream: Option<Stream>) -> Result<()> {
    let taken = with_allocation(address, |gpu, cache, start| {
        let Allocation { len, out } = cache.allocations.get_mut(&start).expect("it was just found");
        ensure!(out.is_some(), DoubleFree, "the device buffer at {start:#x} was already freed; free each buffer once");
        ensure!(
            start == address,
            InnerPointer,
            "{address:#x} is inside the device buffer at {start:#x}; free it by its start"
        );
        Ok((gpu, *len, out.take().expect("it is out")))
    });
    let (gpu, len, (size, mut uses)) = taken.ok_or_else(|| unknown(address))??;
    let fence = stream.and_then(Fence::record);
    let failure = fence.as_ref().and_then(Fence::refusal);
    fence.into_iter().for_each(|fence| uses.add(fence));
    with_cache(gpu, |cache| {
        (cache.stats.in_use_bytes, cache.stats.in_use_blocks) =
            (cache.stats.in_use_bytes - len, cache.stats.in_use_blocks - 1);
        cache.stats.count_released(size);
        if uses.state() == State::Done {
            _ = cache.idle.insert((len, address))
        } else {
            cache.pending.push_all((len, address), uses)
        }
    });
    failure.map_or(Ok(()), |error| {
        Err(error.during(format_args!("the device buffer at {address:#x} is freed, but quarantined")))
    })
}

fn unknown(address: usize) -> Error {
    error!(UnknownPointer, "{address:#x} is in no device buffer of this library; it may have been freed")
}

/// The buffer around `address`. It is an error if the memory there is ours, but is not a caller's.
pub fn around(address: usize) -> Result<Option<Buffer>> {
    let found = with_allocation(address, |gpu, cache, start| {
        let range = cache.allocations[&start].out.as_ref().map(|(size, _)| start..start + size);
        range.filter(|range| range.contains(&address)).map(|range| Buffer { range, gpu }).ok_or_else(|| {
            error!(InvalidArgument, "{address:#x} is past the end of a device buffer, or in one that was freed")
        })
    });
    found.transpose()
}

pub fn query(address: usize) -> Result<Buffer> {
    around(address).ok().flatten().ok_or_else(|| unknown(address))
}

/// The address of `len` bytes at `offset` from `pointer`, if they lie in its buffer. NULL is an empty buffer.
pub fn address_in(pointer: usize, offset: usize, len: usize) -> Result<usize> {
    let size = if pointer == 0 { 0 } else { query(pointer)?.range.end - pointer };
    ensure!(
        offset.checked_add(len).is_some_and(|end| end <= size),
        InvalidArgument,
        "{len} bytes at offset {offset} run past the device buffer at {pointer:#x}, which ends after {size}"
    );
    Ok(pointer + offset)
}

pub fn record_use(address: usize, stream: Option<Stream>) -> Result<()> {
    query(address).and_then(|_| streams::record_with(address, stream, |fence| add_use(address, fence)))
}

/// Gives whether `address` is in a buffer that is out.
pub fn add_use(address: usize, fence: &Fence) -> bool {
    let add =
        |_, cache: &mut Cache, start| Some(cache.allocations.get_mut(&start)?.out.as_mut()?.1.add_and_count(fence));
    with_allocation(address, add).flatten().map(|crowd| crowd.poll()).is_some()
}

pub fn set_limits(gpu: Device, max_bytes: Option<usize>, keep_bytes: Option<usize>) -> Result<()> {
    check_gpu(gpu).map(|_| with_cache(gpu, |cache| (cache.max_bytes, cache.keep_bytes) = (max_bytes, keep_bytes)))
}

/// Checks `gpu`, and brings its cache up to date.
fn refresh(gpu: Device) -> Result<()> {
    check_gpu(gpu)?;
    notice_resets();
    collect(gpu);
    Ok(())
}

pub fn trim(gpu: Device, keep: usize) -> Result<Released> {
    refresh(gpu).map(|()| shrink(gpu, |_| keep))
}

pub fn stats(gpu: Device) -> Result<Stats> {
    refresh(gpu)?;
    Ok(with_cache(gpu, |cache| {
        // The state of a use can change under the lock, so one reading serves all the sums.
        let states: Vec<_> = cache.pending.states().map(|(&(len, _), state)| (len, state)).collect();
        let waiting = |which: &[State]| states.iter().filter(|(_, it)| which.contains(it)).map(|(len, _)| len).sum();
        Stats {
            cached_bytes: cache.idle_bytes(),
            pending_bytes: waiting(&[State::Done, State::Busy, State::InGraph]),
            quarantined_bytes: waiting(&[State::Unknown]),
            graph_bytes: waiting(&[State::InGraph]),
            limit_bytes: cache.max_bytes.unwrap_or(0),
            largest_free_bytes: cache.idle.last().map_or(0, |&(len, _)| len),
            free_blocks: cache.idle.len(),
            ..cache.stats
        }
    }))
}
