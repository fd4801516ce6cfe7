//! Tracks the GPU's uses of one buffer, and makes the CPU wait for them.

use super::copy_events::{CopyEvents, PlannedCopy};
use super::entry::{call, finish_or_abort, give_back, record_or_lose, retained_context, wrap_stream};
use crate::base::error::{Error, Result, ensure};
use crate::driver::{Capture, Context, Direction, Stream};
use crate::fence::{Deadline, EventPool, Fence, Uses};
use crate::os::fork;
use crate::process::streams::{self, UseHolder};
use cudarc::driver::{CudaStream, SyncOnDrop};
use std::convert::identity;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::*};
use std::time::Duration;

pub struct Tracker {
    /// The start of a block or a registration, or 0 for an empty buffer.
    address: usize,
    outlives_graphs: bool,
    /// Whether there may be a use. Without one, access costs nothing.
    used: AtomicBool,
    /// Whether a use may write. It is set only through `&mut self`, so a reader that has waited may clear it.
    written: AtomicBool,
    /// Whether the pending write, if there is one, is the one that initialises the buffer.
    unfilled: bool,
    /// The latest copies. Those by cudarc are added to the recorded uses only on drop.
    copies: CopyEvents,
}

impl Tracker {
    #[inline]
    pub fn new(address: usize, outlives_graphs: bool) -> Self {
        let (used, written, unfilled, copies) = Default::default();
        Self { address, outlives_graphs, used, written, unfilled, copies }
    }

    pub fn address(&self) -> usize {
        self.address
    }

    /// Notes that the GPU is about to write the buffer.
    pub fn note_write(&mut self) {
        let has_bytes = self.address != 0;
        self.unfilled &= *self.written.get_mut();
        self.copies.prune();
        *self.used.get_mut() = has_bytes;
        *self.written.get_mut() = has_bytes;
    }

    /// Notes that its elements are not initialised before the uses so far have ended.
    pub fn note_unfilled(&mut self) {
        self.unfilled = true;
    }

    /// Fails if a graph would capture borrowed memory. `captured` is called only for such memory.
    fn check_borrow(&self, captured: impl FnOnce() -> bool) -> Result<()> {
        ensure!(
            self.outlives_graphs || !captured(),
            Unsupported,
            "a graph would outlive the borrow of a registered slice; register memory that is owned"
        );
        Ok(())
    }

    /// Prepares for a copy on `stream`, and returns whether the stream is being captured. If the copy must not be
    /// captured, the error passes through `on_refusal`.
    fn begin_copy(&self, stream: Stream, writes: bool, on_refusal: fn(Error) -> Error) -> Result<bool> {
        let captured = stream.capture()? != Capture::None;
        self.check_borrow(|| captured).map_err(on_refusal)?;
        // A graph that reads the buffer cannot be ordered after the copy that fills it, so the CPU waits for that copy.
        // A graph that writes skips the wait, which would clear the `written` flag that was just set for it.
        if captured && self.unfilled && !writes {
            self.await_writes()?;
        }
        self.used.store(true, Relaxed);
        Ok(captured)
    }

    fn add_lost_use(&self, lost: &Fence) {
        self.used.store(true, Relaxed);
        if let Ok(owner) = UseHolder::of(self.address) {
            owner.add_use(lost);
        }
    }

    /// Records the work queued on `stream` so far as a use.
    pub fn record(&self, stream: &CudaStream) -> Result<()> {
        let record = |stream: Stream| {
            self.check_borrow(|| stream.capture().is_ok_and(|capture| capture == Capture::Active))?;
            self.used.store(true, Relaxed);
            streams::record_use(self.address, Some(stream))
        };
        if self.address == 0 { Ok(()) } else { record_or_lose(stream, record, |lost| self.add_lost_use(lost)) }
    }

    /// Prepares for a copy by a copier, which records the use itself. `context` is the stream's, and is current. Drop the
    /// guard once the copy is queued. Copies of parts record no event here, so that those on two streams can run at once.
    pub fn before_copier_copy<'a>(
        &'a self,
        stream: &'a CudaStream,
        context: Context,
        direction: Direction,
        whole: bool,
    ) -> Result<SyncOnDrop<'a>> {
        let writes = direction == Direction::Down;
        if self.address == 0 || self.begin_copy(wrap_stream(stream)?, writes, identity)? {
            return Ok(SyncOnDrop::Sync(None));
        }
        let event_pool = EventPool::of(context);
        let copy = PlannedCopy { stream, event_pool: Some(&event_pool), writes };
        self.copies.order(copy)?;
        if whole { self.copies.guard(copy, true) } else { Ok(SyncOnDrop::Sync(None)) }
    }

    /// Returns the guard that cudarc drops once it has queued a copy on `stream`. A copy that cannot be tracked becomes
    /// a lost use, which quarantines the buffer.
    pub fn before_cudarc_copy<'a>(&'a self, stream: &'a CudaStream, writes: bool) -> SyncOnDrop<'a> {
        let prepare = |ours: Stream, event_pool: Option<&Arc<EventPool>>| {
            // cudarc would queue the copy after an error, so only a panic stops it.
            if self.begin_copy(ours, writes, |refusal| panic!("{refusal}"))? {
                // This use is tied to the graph, so it can be recorded beforehand. A failure leaves a lost use.
                let _ = streams::record_use(self.address, Some(ours));
                return Ok(SyncOnDrop::Sync(None));
            }
            let copy = PlannedCopy { stream, event_pool, writes };
            self.copies.order(copy)?;
            self.copies.guard(copy, false)
        };
        if self.address == 0 {
            return SyncOnDrop::Sync(None);
        }
        self.used.store(true, Relaxed);
        let guard = call(|| match retained_context(stream)? {
            Some(context) => context.within(|| prepare(wrap_stream(stream)?, Some(&EventPool::of(context)))),
            None => prepare(wrap_stream(stream)?, None),
        });
        guard.unwrap_or_else(|error| {
            give_back(|| {
                self.add_lost_use(&Fence::lost(error.clone()));
                Err(error.during("a copy cannot be tracked, so its buffer is marked for quarantine"))
            });
            SyncOnDrop::sync_stream(stream)
        })
    }

    /// Returns every use so far, except a copy that another thread is still queuing.
    fn uses(&self) -> Result<Uses> {
        let mut uses = streams::uses(self.address)?;
        for fence in self.copies.fences() {
            uses.add(fence);
        }
        Ok(uses)
    }

    pub fn wait(&self, timeout: Duration) -> Result<()> {
        if self.address != 0 {
            call(|| self.uses()?.wait(Deadline::after(timeout)))?;
            self.written.store(false, Release);
        }
        Ok(())
    }

    fn wait_for_uses(&self) -> Result<()> {
        let work = || format!("the buffer at {:#x} is not free for the CPU", self.address);
        call(|| self.uses()?.wait_without_deadline()).map_err(|error| error.during(work()))
    }

    #[inline]
    pub fn await_writes(&self) -> Result<()> {
        fork::check()?;
        if self.written.load(Acquire) {
            self.wait_for_uses()?;
            self.written.store(false, Release);
        }
        Ok(())
    }

    #[inline]
    pub fn await_all(&mut self) -> Result<()> {
        fork::check()?;
        if *self.used.get_mut() {
            self.wait_for_uses()?;
            (self.used, self.written, self.copies) = Default::default();
        }
        Ok(())
    }

    /// Adds cudarc's copies to the recorded uses of the block or registration. For borrowed memory, waits instead.
    fn hand_over_uses(&self) {
        give_back(|| {
            if !self.outlives_graphs {
                return self.uses().and_then(|uses| uses.wait_without_deadline()).inspect_err(finish_or_abort);
            }
            let owner = UseHolder::of(self.address)?;
            for fence in self.copies.fences() {
                owner.add_use(&fence);
            }
            Ok(())
        });
    }
}

impl Drop for Tracker {
    #[inline]
    fn drop(&mut self) {
        if *self.used.get_mut() {
            self.hand_over_uses();
        }
    }
}
