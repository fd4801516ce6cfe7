//! Makes a copy through the copier, with the ordering and the blocking that the driver's would have.

use crate::context;
use crate::driver::{Code, Driver, MemoryKind, PER_THREAD_STREAM, Stream};
use crate::library::{Copier, Entry, Rows};
use crate::reason::{Attempt, Reason, require};
use crate::summary::{self, Work};
use crate::takeover;
use std::time::Duration;

/// The driver's own staging holds this much. For more, its upload waits for the stream.
const DRIVER_STAGING: usize = 2 << 20;
/// How long a copy that may not wait polls a busy stream. It covers the end of the upload before it.
const PATIENCE: Duration = Duration::from_micros(150);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    Up,
    Down,
}

/// Where a copy is queued, and whether its call is a synchronous one.
#[derive(Clone, Copy)]
pub struct Order {
    stream: Stream,
    blocking: bool,
}

impl Order {
    pub const BLOCKING: Self = Self { stream: 0, blocking: true };

    pub fn on(stream: Stream) -> Self {
        Self { stream, blocking: false }
    }

    /// Makes the NULL stream mean the per-thread one.
    pub fn per_thread(self) -> Self {
        Self { stream: if self.stream == 0 { PER_THREAD_STREAM } else { self.stream }, ..self }
    }
}

#[derive(Clone, Copy)]
pub enum Shape<'a> {
    Rows(Rows),
    Batch(&'a [Entry]),
}

/// A copy whose host ranges start in pageable memory.
pub struct Transfer<'a> {
    pub shape: Shape<'a>,
    pub direction: Direction,
    pub bytes: usize,
}

/// Returns the direction of a copy between pageable memory and a GPU.
pub fn direction_of(driver: &Driver, entry: Entry) -> Attempt<Direction> {
    match (driver.memory_kind(entry.to)?, driver.memory_kind(entry.from)?) {
        (MemoryKind::Gpu, MemoryKind::Pageable) => Ok(Direction::Up),
        (MemoryKind::Pageable, MemoryKind::Gpu) => Ok(Direction::Down),
        _ => Err(Reason::NotPageable),
    }
}

/// Makes a copy of one range. `stated` is the direction that the call's name gives.
///
/// # Safety
/// As for `cuMemcpyAsync`.
#[inline]
pub unsafe fn linear(
    to: usize,
    from: usize,
    len: usize,
    stated: Option<Direction>,
    order: Order,
    next: impl FnOnce() -> Code,
) -> Code {
    let attempt = |driver: &Driver| {
        let first = Entry { to, from, len };
        let direction = direction_of(driver, first)?;
        require(stated.is_none_or(|stated| stated == direction), Reason::Arguments)?;
        let shape = Shape::Rows(Rows { first, to_pitch: len, from_pitch: len, height: 1 });
        // SAFETY: passed on to the caller.
        unsafe { Transfer { shape, direction, bytes: len }.run(driver, order) }?;
        if direction == Direction::Up {
            summary::note_upload(from..from + len);
        }
        Ok(())
    };
    takeover::run(Work::Copy, len, attempt, next)
}

impl Transfer<'_> {
    /// After a failure, part of the destination may be written. The driver then makes the whole copy again, behind that.
    ///
    /// # Safety
    /// The ranges and the stream are those of the program's call.
    pub unsafe fn run(&self, driver: &Driver, Order { stream, blocking }: Order) -> Attempt {
        // SAFETY: the stream is live, and the checks come before the calls that need them.
        unsafe {
            driver.check_not_capturing(stream)?;
            let context = context::current(driver)?;
            require(driver.is_stream_of(stream, context.id)?, Reason::Context)?;
            driver.relaxed(|| {
                if !blocking && !self.may_wait() {
                    require(driver.becomes_idle(stream, PATIENCE)?, Reason::WouldWait)?;
                }
                // CUDA promises that a synchronous upload reads its source after the stream's earlier work.
                if blocking && self.direction == Direction::Up && !driver.becomes_idle(stream, Duration::ZERO)? {
                    driver.synchronize(stream)?;
                }
                let is_complete = self.queue(context.copier()?, stream)?;
                if blocking || !is_complete { driver.synchronize(stream) } else { Ok(()) }
            })
        }
    }

    /// Returns whether the driver's asynchronous call would wait for the stream's earlier work, as the copier may.
    /// Waiting where it would not could deadlock a program that has yet to release that work.
    fn may_wait(&self) -> bool {
        match (self.shape, self.direction) {
            (Shape::Batch(_), _) => false,
            (Shape::Rows(_), Direction::Up) => self.bytes > DRIVER_STAGING,
            (Shape::Rows(_), Direction::Down) => true,
        }
    }

    /// Returns whether the host's memory is free again. The copier only queues a part of it that it finds to be pinned.
    ///
    /// # Safety
    /// As for [`Self::run`].
    unsafe fn queue(&self, copier: &Copier, stream: Stream) -> Attempt<bool> {
        let before = copier.pinned_bytes()?;
        // SAFETY: passed on to the caller.
        unsafe {
            match self.shape {
                Shape::Rows(rows) => copier.copy_rows(rows, stream),
                Shape::Batch(entries) => copier.copy_batch(entries, stream),
            }
        }?;
        Ok(copier.pinned_bytes()? == before)
    }
}
