//! Recording and awaiting the uses of whatever an address lies in: a block or a registration.

use super::{query, registrations};
use crate::base::error::Result;
use crate::driver::stream::Stream;
use crate::fence::{Deadline, Fence, Uses};
use crate::pool::block::{self, Found};

pub enum Owner {
    Block(Found),
    /// An address in it.
    Registration(usize),
}

impl Owner {
    pub fn of(address: usize) -> Result<Self> {
        let registered = || registrations::with_uses(address, |_| Self::Registration(address));
        block::around(address).map(Self::Block).or_else(registered).ok_or_else(|| query::unknown(address))
    }

    /// `None` if it has been released since.
    fn with_uses<R>(&self, work: impl FnOnce(&mut Uses) -> R) -> Option<R> {
        match self {
            Self::Block(found) => found.with_uses(work),
            Self::Registration(address) => registrations::with_uses(*address, work),
        }
    }

    /// Gives false if it has been released since.
    pub fn add_use(&self, fence: &Fence) -> bool {
        self.with_uses(|uses| uses.add_and_count(fence)).map(|crowd| crowd.poll()).is_some()
    }
}

/// Records what is queued on `stream`, and has `add` make it a use of what lies at `address`.
pub fn record_with(address: usize, stream: Option<Stream>, add: impl FnOnce(&Fence) -> bool) -> Result<()> {
    let Some(fence) = stream.and_then(Fence::record) else { return Ok(()) };
    let failure = fence.refusal();
    if !add(&fence) {
        return Err(query::unknown(address));
    }
    let work = || format!("a use of {address:#x} cannot be recorded, so it is marked for quarantine");
    failure.map_or(Ok(()), |error| Err(error.during(work())))
}

/// Without a GPU there is no stream, and only the address is checked.
pub fn record_use(address: usize, stream: Option<Stream>) -> Result<()> {
    let owner = Owner::of(address)?;
    record_with(address, stream, |fence| owner.add_use(fence))
}

/// The uses that are recorded so far.
pub fn uses(address: usize) -> Result<Uses> {
    Owner::of(address)?.with_uses(|uses| uses.clone()).ok_or_else(|| query::unknown(address))
}

pub fn wait(address: usize, deadline: Deadline) -> Result<()> {
    uses(address)?.wait(deadline).map_err(|error| error.during(format_args!("{address:#x} is not free to write")))
}
