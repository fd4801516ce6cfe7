//! Faults a range in and registers it, chunk by chunk. Registered regions and the caller's own ranges both use this.

use super::budget::{Charge, Monitor};
use super::chunks::{self, CHUNK, Chunks};
use super::progress::Progress;
use crate::base::error::Result;
use crate::driver::{Context, Pin};
use crate::os::parallel;
use crate::os::prefault::{MemoryKind, Prefault, Prefaulted, Prefaulting};
use std::time::Duration;

/// The driver's lock is not fair. Without this pause between chunks, a launch can wait for several of them.
const PAUSE: Duration = Duration::from_micros(10);

/// The work of pinning one range.
pub struct PinJob<'a> {
    /// Covers all the pages of `chunks`, or none.
    pub prefault: Prefault,
    pub chunks: &'a Chunks,
    /// The context in which to register. With `None`, the pages are only faulted in.
    pub context: Option<Context>,
    pub progress: &'a Progress,
    pub charge: &'a mut Charge,
}

impl PinJob<'_> {
    /// Registers each chunk as soon as its pages are in memory. Left to the driver, they would be faulted in on one
    /// thread, with every launch blocked meanwhile. After a failure too, `pins` holds the chunks that were registered.
    ///
    /// # Safety
    /// As for [`Prefault::run`], and the range stays mapped until `pins` is unpinned.
    pub unsafe fn run(self, pins: &mut ChunkPins) -> Result<Prefaulted> {
        let Self { mut prefault, chunks, context, progress, charge } = self;
        let (range, count) = (chunks.range(), chunks.iter().len());
        if count > 1 && prefault.threads.is_none() {
            // Registering is the bottleneck, so some CPUs are left to it and to the program's own threads.
            prefault.threads = Some((3 * parallel::cpus()).div_ceil(4));
        }
        // Reading a private mapping allocates nothing. Its pages are allocated when the driver copies them.
        let read_only = prefault.memory == MemoryKind::Foreign { read_only: true };
        let monitor = Monitor::new(charge, prefault.range.len(), !read_only);

        let register_chunks = |prefaulting: &Prefaulting| {
            for (index, chunk) in chunks.iter().enumerate() {
                for part in chunks::split(chunk.clone(), CHUNK) {
                    monitor.renew_early();
                    prefaulting.wait_until(part.end.min(prefault.range.end))?;
                    // The prefault counts as half of the progress, and registering as the other half.
                    progress.advance(if context.is_some() { part.len() / 2 } else { part.len() })?;
                }
                let Some(context) = context else { continue };
                if index > 0 {
                    std::thread::sleep(PAUSE);
                }
                // SAFETY: the caller keeps the range mapped.
                match unsafe { Pin::register(context, &chunk, read_only) } {
                    Ok(pin) => pins.pins.push(pin),
                    Err(error) if count == 1 => return Err(error),
                    Err(error) => {
                        let (number, offset) = (index + 1, chunk.start - range.start);
                        return Err(error.during(format_args!("chunk {number} of {count}, at offset {offset}")));
                    }
                }
                monitor.shrink_claim_to(range.end - chunk.end);
                progress.advance(chunk.len() / 2)?;
            }
            Ok(())
        };
        // SAFETY: the caller gives the guarantees that `Prefault::run` needs.
        unsafe { prefault.run(&monitor, register_chunks) }
    }
}

/// The driver's registrations of one range. Unregistering waits for every running kernel, so a drop never does it.
#[derive(Default)]
pub struct ChunkPins {
    pins: Vec<Pin>,
    partly_unpinned: bool,
}

impl ChunkPins {
    pub fn is_empty(&self) -> bool {
        self.pins.is_empty()
    }

    /// Returns whether [`Self::unpin`] failed after it had unregistered some chunks.
    pub fn is_partly_unpinned(&self) -> bool {
        self.partly_unpinned
    }

    /// Unregisters every chunk. After a failure, another call continues with those that are left.
    pub fn unpin(&mut self) -> Result<()> {
        while let Some(pin) = self.pins.last() {
            // SAFETY: a registration frees no memory, and the pin is dropped once this succeeds.
            unsafe { pin.unpin() }?;
            self.pins.pop();
            self.partly_unpinned = !self.pins.is_empty();
        }
        Ok(())
    }

    /// Records that a device reset has unregistered every chunk.
    pub fn mark_stale(&mut self) {
        self.pins.iter_mut().for_each(Pin::mark_stale);
    }
}
