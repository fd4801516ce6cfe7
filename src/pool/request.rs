//! What a caller asks for, and the block that serves it.

#![forbid(unsafe_code)]

use crate::base::error::{Result, ensure};
use crate::base::units::{Bytes, GIB};
use std::time::Duration;

/// No machine has this much, and sums of such sizes cannot overflow.
pub const MAX_SIZE: usize = 1 << 46;
const MAX_ALIGNMENT: usize = GIB;

#[derive(Clone, Copy, Debug, Default)]
pub struct Request {
    pub size: usize,
    /// Zero for the default.
    pub alignment: usize,
    pub zero: bool,
    /// How long to wait at the pool's limit, or for another thread's growth.
    pub timeout: Duration,
    /// It fails where it could only be served after a wait for running kernels.
    pub never_unpins: bool,
}

/// The length and alignment of the block that serves a request.
#[derive(Clone, Copy, Debug)]
pub struct Fit {
    pub len: usize,
    pub alignment: usize,
    /// Whether it is larger than the pool's slots.
    pub oversize: bool,
    /// Whether any cached block of this length will do.
    pub cacheable: bool,
}

pub fn check_size(size: usize) -> Result<()> {
    ensure!(size <= MAX_SIZE, TooLarge, "{size} bytes is more than any machine has; check how the size was computed");
    Ok(())
}

impl Request {
    pub fn check(&self) -> Result<()> {
        let alignment = self.alignment;
        ensure!(
            alignment == 0 || (alignment.is_power_of_two() && alignment <= MAX_ALIGNMENT),
            InvalidArgument,
            "alignment is {alignment}; it must be a power of two up to {}, or 0 for the default",
            Bytes(MAX_ALIGNMENT)
        );
        check_size(self.size)
    }
}

impl Fit {
    /// The longest region that it may have to itself, where regions come in units of `page`.
    pub fn longest_own_region(&self, page: usize) -> usize {
        2 * (self.len + self.alignment + page)
    }
}
