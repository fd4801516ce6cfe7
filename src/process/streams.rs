//! Recording and awaiting the uses of whatever an address lies in: a block or a registration.

use super::{query, registrations};
use crate::cuda::stream::Stream;
use crate::error::Result;
use crate::fence::{Deadline, Fence, Uses};
use crate::pool::block;

fn with_uses<R>(address: usize, work: impl FnOnce(&mut Uses) -> R) -> Result<R> {
    match block::around(address) {
        Some(found) => found.with_uses(work),
        None => registrations::with_uses(address, work),
    }
    .ok_or_else(|| query::unknown(address))
}

/// Without a GPU there is no stream, and only the address is checked.
pub fn record_use(address: usize, stream: Option<Stream>) -> Result<()> {
    if block::around(address).is_none() {
        with_uses(address, |_| ())?;
    }
    let Some(fence) = stream.and_then(Fence::record) else { return Ok(()) };
    let failure = fence.refusal();
    let crowd = with_uses(address, |uses| {
        uses.add(fence);
        uses.is_crowded().then(|| uses.clone())
    })?;
    if let Some(uses) = crowd {
        uses.poll();
    }
    let work = format_args!("a use of {address:#x} cannot be recorded, so it is marked for quarantine");
    failure.map_or(Ok(()), |error| Err(error.during(work)))
}

pub fn wait(address: usize, deadline: Deadline) -> Result<()> {
    let uses = with_uses(address, |uses| uses.clone())?;
    uses.wait(deadline).map_err(|error| error.during(format_args!("{address:#x} is not free to write")))
}
