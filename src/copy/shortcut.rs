//! A copy that the driver can take whole, as most can. A survey would add a tenth to the time of a small one.
//!
//! The driver checks the GPU's end and finds the context. Whatever it refuses goes the long way, which says why.

use super::copier::{Copier, Route};
use crate::base::error::Result;
use crate::base::units::{KIB, MIB};
use crate::device;
use crate::driver::copy::{Direction, Move};
use crate::driver::stream::{Capture, Stream};
use crate::pool::block;
use crate::process::query::{self, Territory};
use crate::process::streams::Owner;

impl Copier {
    /// `None`, with nothing queued, for any other copy.
    ///
    /// # Safety
    /// As for [`Self::copy_batch`].
    #[inline]
    pub(super) unsafe fn copy_whole(&self, copy: Move, stream: Stream) -> Option<Result<()>> {
        let Move { direction, device, host, len } = copy;
        let (host_end, device_end) = (host.checked_add(len)?, device.checked_add(len)?);
        let (territory, territory_end) = query::territory(host);
        let (owner, end) = match territory {
            Territory::Pool => {
                let found = block::around(host)?;
                let end = found.range.end;
                (Some(Owner::Block(found)), end)
            }
            Territory::Registration(start) => (Some(Owner::Registration(start)), territory_end),
            Territory::Foreign => (None, territory_end),
        };
        let buffer = device::around(device).ok()?;
        let swapped = !matches!(query::territory(device).0, Territory::Foreign);
        let within =
            host != 0 && !swapped && host_end <= end && buffer.as_ref().is_none_or(|it| device_end <= it.range.end);
        if !within || stream.capture().ok()? != Capture::None {
            return None;
        }
        let route = match self.driver.host_range(host).ok()? {
            Some(pinned) if host_end <= pinned.end => Route::Direct,
            None if self.leaves_to_driver(direction, len) => Route::Pageable,
            _ => return None,
        };
        // SAFETY: passed on to the caller.
        unsafe { stream.copy(copy) }.ok()?;
        self.count(route, len);
        let owner = owner.filter(|_| matches!(route, Route::Direct));
        Some(super::survey::record_uses(stream, owner.as_slice(), buffer.map(|it| it.range.start).as_slice()))
    }

    /// Up to these sizes the driver's own copy of pageable memory is as fast as staging on one thread, and more threads
    /// would not wake in time.
    pub(super) fn leaves_to_driver(&self, direction: Direction, len: usize) -> bool {
        !self.pageable_is_async && len <= if direction == Direction::Up { MIB } else { 16 * KIB }
    }
}
