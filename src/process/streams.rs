//! Records and waits for the GPU's uses of the block or registration that contains an address.

use super::{query, registrations};
use crate::base::error::Result;
use crate::block::{self, LiveBlock};
use crate::driver::Stream;
use crate::fence::{Deadline, Fence, Uses};

/// The block or registration that keeps the uses of an address.
pub enum UseHolder {
    Block(LiveBlock),
    /// The registration that starts at this address.
    Registration(usize),
}

impl UseHolder {
    pub fn of(address: usize) -> Result<Self> {
        if let Some(found) = block::containing(address) {
            Ok(Self::Block(found))
        } else if let Some(start) = registrations::start_of(address) {
            Ok(Self::Registration(start))
        } else {
            Err(query::unknown(address))
        }
    }

    /// Returns `None` if the owner has been released since it was found.
    fn with_uses<R>(&self, work: impl FnOnce(&mut Uses) -> R) -> Option<R> {
        match self {
            Self::Block(found) => found.with_uses(work),
            Self::Registration(start) => registrations::with_uses(*start, work),
        }
    }

    /// Returns false if the owner has been released since it was found.
    pub fn add_use(&self, fence: &Fence) -> bool {
        let Some(to_poll) = self.with_uses(|uses| uses.add_and_start_poll(fence)) else { return false };
        // Polling calls the driver, so it happens outside the owner's lock.
        to_poll.run();
        true
    }
}

/// Records a fence on `stream`, and passes it to `add`, which returns false if nothing lies at `address` any more.
pub fn record_with(address: usize, stream: Option<Stream>, add: impl FnOnce(&Fence) -> bool) -> Result<()> {
    let Some(fence) = stream.and_then(Fence::record) else { return Ok(()) };
    let failure = fence.record_error();
    if !add(&fence) {
        return Err(query::unknown(address));
    }
    match failure {
        Some(error) => {
            Err(error.during(format_args!("a use of {address:#x} cannot be recorded, so it is marked for quarantine")))
        }
        None => Ok(()),
    }
}

/// Records the work on `stream` as a use of `address`. Without a stream, only the address is checked.
pub fn record_use(address: usize, stream: Option<Stream>) -> Result<()> {
    let owner = UseHolder::of(address)?;
    record_with(address, stream, |fence| owner.add_use(fence))
}

/// Returns the uses that have been recorded so far.
pub fn uses(address: usize) -> Result<Uses> {
    UseHolder::of(address)?.with_uses(|uses| uses.clone()).ok_or_else(|| query::unknown(address))
}

/// Waits until the uses that have been recorded so far have ended.
pub fn wait(address: usize, deadline: Deadline) -> Result<()> {
    uses(address)?.wait(deadline).map_err(|error| error.during(format_args!("{address:#x} is not free to write")))
}
