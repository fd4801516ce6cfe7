//! The operations on device buffers.

use super::caches::{self, with_allocation, with_cache};
use crate::base::error::{Error, Result, ensure, error};
use crate::base::stats::Stats;
use crate::base::units::Bytes;
use crate::driver::{Device, Driver, Stream};
use crate::fence::Fence;
use crate::pool::{self, Released};
use crate::process::streams;
use crate::region::MemorySpec;
use std::ops::Range;

pub struct Buffer {
    /// The bytes that were requested. The allocation may be longer.
    pub range: Range<usize>,
    pub gpu: Device,
}

/// An empty buffer has the address 0, and holds no memory.
pub fn allocate(gpu: Device, size: usize) -> Result<Buffer> {
    pool::check_size(size)?;
    let driver = check_gpu(gpu)?;
    if size == 0 {
        return Ok(Buffer { range: 0..0, gpu });
    }
    match driver.primary(gpu).and_then(|context| caches::acquire(gpu, context, size)) {
        Ok(start) => Ok(Buffer { range: start..start + size, gpu }),
        Err(error) => {
            with_cache(gpu, |cache| cache.count_failure());
            Err(error.during(format_args!("cannot allocate {} on GPU {gpu}", Bytes(size))))
        }
    }
}

/// Frees the buffer at `address`. It is reused only after its recorded uses and the work that is queued on `stream`.
pub fn free(address: usize, stream: Option<Stream>) -> Result<()> {
    let found = with_allocation(address, |gpu, cache, start| (gpu, cache.start_release(start, address)));
    let (gpu, release) = found.ok_or_else(|| unknown(address))?;
    let mut release = release?;
    let mut record_error = None;
    if let Some(fence) = stream.and_then(Fence::record) {
        record_error = fence.record_error();
        release.uses.add(fence);
    }
    with_cache(gpu, |cache| cache.finish_release(release));
    match record_error {
        Some(error) => Err(error.during(format_args!("the device buffer at {address:#x} is freed, but quarantined"))),
        None => Ok(()),
    }
}

/// Returns the buffer that contains `address`, or `None` if the memory is not the library's. Fails if it is the
/// library's, but no caller may use it.
pub fn around(address: usize) -> Result<Option<Buffer>> {
    match with_allocation(address, |gpu, cache, start| (gpu, cache.requested_range(start))) {
        None => Ok(None),
        Some((gpu, Some(range))) if range.contains(&address) => Ok(Some(Buffer { range, gpu })),
        Some(_) => {
            Err(error!(InvalidArgument, "{address:#x} is past the end of a device buffer, or in one that was freed"))
        }
    }
}

/// Returns the buffer that contains `address`.
pub fn query(address: usize) -> Result<Buffer> {
    match around(address) {
        Ok(Some(buffer)) => Ok(buffer),
        _ => Err(unknown(address)),
    }
}

/// Returns `pointer + offset`, if the `len` bytes from there lie in the buffer of `pointer`. NULL is an empty buffer.
pub fn address_in(pointer: usize, offset: usize, len: usize) -> Result<usize> {
    let size = if pointer == 0 { 0 } else { query(pointer)?.range.end - pointer };
    ensure!(
        offset.checked_add(len).is_some_and(|end| end <= size),
        InvalidArgument,
        "{len} bytes at offset {offset} run past the device buffer at {pointer:#x}, which ends after {size}"
    );
    Ok(pointer + offset)
}

/// Records the work that is queued on `stream` as a use of the buffer that contains `address`.
pub fn record_use(address: usize, stream: Option<Stream>) -> Result<()> {
    query(address)?;
    streams::record_with(address, stream, |fence| add_use(address, fence))
}

/// Adds a use to the buffer that contains `address`. Returns false if no such buffer is in use.
pub fn add_use(address: usize, fence: &Fence) -> bool {
    let found = with_allocation(address, |_, cache, start| Some(cache.uses_mut(start)?.add_and_start_poll(fence)));
    let Some(Some(poll)) = found else { return false };
    poll.run();
    true
}

pub fn set_limits(gpu: Device, max_bytes: Option<usize>, keep_bytes: Option<usize>) -> Result<()> {
    check_gpu(gpu)?;
    with_cache(gpu, |cache| cache.set_limits(max_bytes, keep_bytes));
    Ok(())
}

/// Frees idle buffers until at most `keep` bytes are idle.
pub fn trim(gpu: Device, keep: usize) -> Result<Released> {
    refresh(gpu)?;
    Ok(caches::shrink(gpu, |_| keep))
}

pub fn stats(gpu: Device) -> Result<Stats> {
    refresh(gpu)?;
    Ok(with_cache(gpu, |cache| cache.stats()))
}

/// Checks `gpu`, and brings its cache up to date.
fn refresh(gpu: Device) -> Result<()> {
    check_gpu(gpu)?;
    caches::notice_resets();
    caches::reclaim(gpu, usize::MAX);
    Ok(())
}

fn check_gpu(gpu: Device) -> Result<&'static Driver> {
    MemorySpec { gpu: Some(gpu), ..MemorySpec::default() }.real_driver("a device buffer needs one")
}

fn unknown(address: usize) -> Error {
    error!(UnknownPointer, "{address:#x} is in no device buffer of this library; it may have been freed")
}
