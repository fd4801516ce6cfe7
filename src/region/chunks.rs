//! Registering a range in chunks that end on the boundaries of its blocks. One copy cannot span two registrations, and
//! other threads' launches wait for each.

use super::budget::{Charge, Watch};
use super::progress::Progress;
use crate::base::error::{Result, ensure};
use crate::base::units::{Bytes, GIB, MIB, round_down};
use crate::driver::Context;
use crate::driver::host::Pin;
use crate::os::touch::{Touch, Touched};
use crate::os::{self, HUGE_PAGE};
use std::ops::Range;
use std::sync::LazyLock;
use std::time::Duration;

/// Registering this much holds launches up for 2 to 4 ms, and larger chunks are no faster.
pub const CHUNK: usize = 64 * MIB;

/// A range cut into equal parts, of which the last may be short.
#[derive(Clone)]
pub struct Chunks {
    pub range: Range<usize>,
    each: usize,
}

/// The most that `cuMemHostAlloc` may be asked for, and who says so.
pub fn largest_host_alloc() -> (usize, &'static str) {
    static LARGEST: LazyLock<(usize, &str)> = LazyLock::new(|| match os::kernel_version() {
        // Pinning more in one call fails, and leaks its pages until the machine restarts.
        (6, 11) => (2 * GIB, "Linux 6.11"),
        _ => (usize::MAX, "the driver"),
    });
    *LARGEST
}

/// The most that one registration may cover, in whole pages, and who says so.
pub fn largest_registration() -> (usize, &'static str) {
    largest_host_alloc().min((511 * GIB, "the driver"))
}

pub fn check_block_size(block_size: Option<usize>, size: usize) -> Result<()> {
    let block_size = block_size.unwrap_or(size);
    ensure!(block_size <= size, InvalidArgument, "block_size is {block_size}, above the size of {size}");
    Ok(())
}

impl Chunks {
    pub fn whole(range: Range<usize>) -> Self {
        Self { each: range.len(), range }
    }

    /// Cuts `range` at multiples of `block_size` from its start, into chunks that can be registered here.
    pub fn for_blocks(range: Range<usize>, block_size: usize) -> Result<Self> {
        let most = (CHUNK / block_size).max(1);
        // Chunks that share no page are a little faster.
        let ending_on =
            |unit: usize| (most.div_ceil(2)..=most).rfind(|count| (count * block_size).is_multiple_of(unit));
        let count = ending_on(HUGE_PAGE).or_else(|| ending_on(os::page_size())).unwrap_or(most);
        let chunks = Self { each: (count * block_size).min(range.len()), range };
        let (largest, who) = largest_registration();
        ensure!(
            chunks.iter().all(|chunk| os::pages_of(&chunk).len() <= largest),
            Unsupported,
            "{} would be one registration, and {who} cannot take more than {}; set a block_size below that",
            Bytes(chunks.each),
            Bytes(largest)
        );
        Ok(chunks)
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = Range<usize>> + use<> {
        let (end, each) = (self.range.end, self.each);
        self.range.clone().step_by(each).map(move |start| start..end.min(start + each))
    }

    /// The length of every chunk but the last.
    pub fn each(&self) -> usize {
        self.each
    }

    /// The chunk that holds `address`.
    pub fn around(&self, address: usize) -> Range<usize> {
        let start = self.range.start + round_down(address - self.range.start, self.each);
        start..self.range.end.min(start + self.each)
    }
}

/// The registrations of a range. Unpinning waits for every running kernel, so only [`Self::unpin`] does it.
#[derive(Default)]
pub struct Pins {
    pins: Vec<Pin>,
    broken: bool,
}

/// Everything that pinning a range takes.
pub struct Pinning<'a> {
    pub chunks: &'a Chunks,
    pub touch: Touch,
    /// `None` only brings the pages in.
    pub context: Option<Context>,
    pub read_only: bool,
    pub progress: &'a Progress,
    pub charge: &'a mut Charge,
}

impl Pinning<'_> {
    /// Registers each chunk as soon as its pages are there: the driver would fault them in on one thread, and block
    /// every launch meanwhile. After a failure `pins` holds what has to be undone.
    ///
    /// # Safety
    /// As for [`Touch::run`], and the range stays mapped until `pins` is unpinned.
    pub unsafe fn run(self, pins: &mut Pins) -> Result<Touched> {
        let Self { chunks, mut touch, context, read_only, progress, charge } = self;
        let count = chunks.iter().len();
        if count > 1 {
            // Registering sets the pace, so some CPUs are left to it and to the program's own threads.
            touch.threads = touch.threads.or_else(|| Some((3 * os::parallel::cpus()).div_ceil(4)));
        }
        // Reading a private mapping allocates nothing, so there the pages arrive when the driver copies them.
        let watch = Watch::new(charge, touch.range.len(), !read_only);
        let follow = |touching: &os::touch::Touching| {
            for (number, chunk) in chunks.iter().enumerate() {
                // Touching counts as half of the progress, and registering as the other.
                for part in (Chunks { range: chunk.clone(), each: CHUNK }).iter() {
                    touching.reach(part.end.min(touch.range.end))?;
                    progress.advance(if context.is_some() { part.len() / 2 } else { part.len() })?;
                }
                let Some(context) = context else { continue };
                if number > 0 {
                    // The driver's lock is not fair: without a pause, a launch can wait for several chunks.
                    std::thread::sleep(Duration::from_micros(10));
                }
                let offset = chunk.start - chunks.range.start;
                // SAFETY: the caller keeps the range mapped.
                pins.pins.push(unsafe { Pin::register(context, &chunk, read_only) }.map_err(|error| match count {
                    1 => error,
                    _ => error.during(format_args!("chunk {} of {count}, at offset {offset}", number + 1)),
                })?);
                watch.leave_at_most(chunks.range.end - chunk.end);
                progress.advance(chunk.len() / 2)?;
            }
            Ok(())
        };
        // SAFETY: passed on to the caller.
        unsafe { touch.run(&watch, follow) }
    }
}

impl Pins {
    pub fn is_empty(&self) -> bool {
        self.pins.is_empty()
    }

    /// Whether an unpinning failed after it had unpinned some chunks.
    pub fn is_broken(&self) -> bool {
        self.broken
    }

    /// After a failure, another call carries on with the chunks that are left.
    pub fn unpin(&mut self) -> Result<()> {
        while let Some(pin) = self.pins.last() {
            // SAFETY: it is a registration, which has no memory of its own, and success drops it.
            unsafe { pin.unpin() }?;
            self.pins.pop();
            self.broken = true;
        }
        Ok(())
    }

    /// Notes that a device reset has unpinned them.
    pub fn mark_stale(&mut self) {
        self.pins.iter_mut().for_each(|pin| pin.stale = true);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn chunks_cover_the_range_and_cut_no_block() {
        let mut random = fastrand::Rng::with_seed(4);
        for _ in 0..300 {
            let block = (30.0 * random.f64()).exp2() as usize;
            let (start, len) = (random.usize(1..GIB), random.usize(block..8 * GIB));
            let chunks = Chunks::for_blocks(start..start + len, block).unwrap();
            let mut reached = start;
            for chunk in chunks.iter() {
                assert!(chunk.start == reached && (chunk.start - start).is_multiple_of(block));
                assert!(chunk.len() <= CHUNK.max(block) && (chunk.len() >= CHUNK / 4 || chunk.end == start + len));
                assert_eq!(chunks.around(random.usize(chunk.clone())), chunk);
                reached = chunk.end;
            }
            assert_eq!(reached, start + len);
        }
    }
}
