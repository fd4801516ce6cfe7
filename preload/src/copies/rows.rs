//! The 2D copies.

use super::transfer::{Direction, Order, Shape, Transfer, direction_of};
use crate::driver::{Code, Driver};
use crate::library::{Entry, Rows};
use crate::reason::{Attempt, Reason, require};
use crate::summary::Work;
use crate::takeover;

// `CUmemorytype`.
const HOST: u32 = 1;
const DEVICE: u32 = 2;
const UNIFIED: u32 = 4;

/// The copier is measured to be ahead of the driver from this width on.
const MIN_WIDTH: usize = 512;
/// `CU_DEVICE_ATTRIBUTE_MAX_PITCH` of every GPU.
const MAX_PITCH: usize = i32::MAX as usize;

#[repr(C)]
struct End {
    x: usize,
    y: usize,
    memory_type: u32,
    host: usize,
    device: usize,
    array: usize,
    pitch: usize,
}

/// `CUDA_MEMCPY2D`.
#[repr(C)]
pub struct Copy2d {
    from: End,
    to: End,
    width: usize,
    height: usize,
}

/// # Safety
/// As for `cuMemcpy2DAsync`.
#[inline]
pub unsafe fn rows(copy: *const Copy2d, order: Order, next: impl FnOnce() -> Code) -> Code {
    // SAFETY: it is NULL or readable.
    let Some(copy) = (unsafe { copy.as_ref() }) else { return next() };
    let bytes = copy.width.saturating_mul(copy.height);
    // SAFETY: passed on to the caller.
    takeover::run(Work::Copy, bytes, |driver| unsafe { copy.transfer(driver, bytes)?.run(driver, order) }, next)
}

impl Copy2d {
    fn transfer(&self, driver: &Driver, bytes: usize) -> Attempt<Transfer<'static>> {
        let Self { from, to, width, height } = self;
        let first = Entry { to: to.first_byte(*width)?, from: from.first_byte(*width)?, len: *width };
        let direction = direction_of(driver, first)?;
        let (host, gpu) = if direction == Direction::Up { (from, to) } else { (to, from) };
        require(host.memory_type != DEVICE && gpu.memory_type != HOST, Reason::Arguments)?;
        require(*width >= MIN_WIDTH, Reason::NarrowRows)?;
        let rows = Rows { first, to_pitch: to.pitch, from_pitch: from.pitch, height: *height };
        Ok(Transfer { shape: Shape::Rows(rows), direction, bytes })
    }
}

impl End {
    fn first_byte(&self, width: usize) -> Attempt<usize> {
        let base = match self.memory_type {
            HOST => self.host,
            DEVICE | UNIFIED => self.device,
            _ => return Err(Reason::NotPageable),
        };
        require(self.x.saturating_add(width) <= self.pitch && self.pitch <= MAX_PITCH, Reason::Arguments)?;
        let offset = self.y.checked_mul(self.pitch).and_then(|row| row.checked_add(self.x));
        offset.and_then(|offset| base.checked_add(offset)).ok_or(Reason::Arguments)
    }
}
