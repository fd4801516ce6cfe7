//! `pinned_alloc`: chooses the kind of memory, and between a default pool and a dedicated region.

#![forbid(unsafe_code)]

use super::pressure::Hooks;
use super::release::{After, release};
use super::{dedicated, default_pools};
use crate::base::error::Result;
use crate::base::log;
use crate::base::units::Bytes;
use crate::driver::{self, SizeLimit};
use crate::pool::{self, OWN_REGION_FROM, Request};
use crate::region::chunks::{self, CHUNK};
use crate::region::{MemorySpec, Progress};

/// With a `block_size`, only each multiple of that from the block's start has to be copied in one call.
pub fn allocate(request: Request, spec: MemorySpec, block_size: Option<usize>, progress: Progress) -> Result<usize> {
    request.check()?;
    spec.check()?;
    let size = request.size;
    if size == 0 {
        return Ok(0);
    }
    chunks::check_block_size(block_size, size)?;
    if spec.require_cuda {
        spec.driver()?;
    }
    // Requests that can share a pool get the same spec.
    let mut spec = MemorySpec { require_cuda: false, ..spec.unless_pinning_is_off()? };
    spec.device_map = spec.device_map || can_behave_as_host_alloc(&spec, block_size.unwrap_or(size));

    let has_options = block_size.is_some() || !progress.is_default();
    let progress = progress.begin(size)?;
    let block = if spec.shareable || spec.current_context || size >= OWN_REGION_FROM || (size > CHUNK && has_options) {
        dedicated::allocate(&Hooks, request, spec.for_this_thread()?, block_size, &progress)?
    } else {
        pool::acquire(default_pools::pool_for(spec)?, request)?
    };
    if let Err(cancelled) = progress.finish() {
        release(block, None, After::Nothing)?;
        return Err(cancelled);
    }
    Ok(block)
}

/// Whether memory of which one copy has to span `span` bytes can be registered or host-alloc memory. Where the kernel
/// forbids both, mapped memory is better than none, unless the caller has asked for `PINNED_DEVICE_MAP`.
fn can_behave_as_host_alloc(spec: &MemorySpec, span: usize) -> bool {
    let SizeLimit { bytes: largest, imposed_by } = driver::largest_host_alloc();
    if span > largest && spec.backing.is_none() && spec.needs_own_mapping().is_none() {
        log::warn(format_args!(
            "{imposed_by} cannot pin more than {} at once, so {} can only be mapped memory, for which \
             cudaHostGetDevicePointer is wrong; use device_ptr from pinned_query, or set a block_size",
            Bytes(largest),
            Bytes(span)
        ));
    }
    span <= largest
}
