//! What the GPU is doing with one buffer, and the CPU's waits for it.

use super::entry::{call, finish_or_abort, follow, give_back, lasting_context, our_stream};
use super::marks::{Copying, Marks};
use crate::base::error::{Error, Result, ensure};
use crate::driver::stream::{Capture, Stream};
use crate::fence::{Deadline, EventPool, Fence, Uses};
use crate::os::fork;
use crate::process::streams::{self, Owner};
use cudarc::driver::{CudaStream, SyncOnDrop};
use std::convert::identity;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::*};
use std::time::Duration;

pub struct Tracker {
    /// That of a block or a registration, or 0 if there are no bytes.
    address: usize,
    outlives_graphs: bool,
    /// Whether there may be a use. Without one, access costs nothing.
    used: AtomicBool,
    /// Whether a use may write. It is set only through `&mut self`, so a reader that has waited may clear it.
    written: AtomicBool,
    /// Whether the pending write, if there is one, is its first.
    unfilled: bool,
    /// The latest copies. Those by cudarc join the recorded uses only at the end.
    marks: Marks,
}

impl Tracker {
    #[inline]
    pub fn new(address: usize, outlives_graphs: bool) -> Self {
        let (used, written, unfilled, marks) = Default::default();
        Self { address, outlives_graphs, used, written, unfilled, marks }
    }

    pub fn address(&self) -> usize {
        self.address
    }

    pub fn note_write(&mut self) {
        let has_bytes = self.address != 0;
        self.unfilled &= *self.written.get_mut();
        self.marks.prune();
        (self.used, self.written) = (has_bytes.into(), has_bytes.into());
    }

    /// Notes that its elements are not initialised before the uses so far have ended.
    pub fn note_unfilled(&mut self) {
        self.unfilled = true;
    }

    /// Keeps borrowed memory out of graphs. For any other, `captured` is not asked.
    fn check_borrow(&self, captured: impl FnOnce() -> bool) -> Result<()> {
        ensure!(
            self.outlives_graphs || !captured(),
            Unsupported,
            "a graph would outlive the borrow of a registered slice; register memory that is owned"
        );
        Ok(())
    }

    /// Comes before a copy on `stream`. Gives whether that is being captured. `refuse` sees a copy that must not be.
    fn admit(&self, stream: Stream, writes: bool, refuse: fn(Error) -> Error) -> Result<bool> {
        let captured = stream.capture()? != Capture::None;
        self.check_borrow(|| captured).map_err(refuse)?;
        // A graph that reads it cannot be ordered after the copy that fills it. For one that writes it, this wait would
        // clear the note of that very write.
        if captured && self.unfilled && !writes {
            self.await_writes()?;
        }
        self.used.store(true, Relaxed);
        Ok(captured)
    }

    fn lose(&self, lost: &Fence) {
        self.used.store(true, Relaxed);
        let _ = Owner::of(self.address).map(|owner| owner.add_use(lost));
    }

    pub fn record(&self, stream: &CudaStream) -> Result<()> {
        let record = |stream: Stream| {
            self.check_borrow(|| stream.capture().is_ok_and(|capture| capture == Capture::Active))?;
            self.used.store(true, Relaxed);
            streams::record_use(self.address, Some(stream))
        };
        if self.address == 0 { Ok(()) } else { follow(stream, record, |lost| self.lose(lost)) }
    }

    /// Comes before a copy by a copier, which records it. The guard is dropped once that is queued. Copies of parts
    /// leave no mark, so that those on two streams can run at once.
    pub fn open<'a>(&'a self, copying: Copying<'a, '_>, stream: Stream, whole: bool) -> Result<SyncOnDrop<'a>> {
        if self.address == 0 || self.admit(stream, copying.writes, identity)? {
            return Ok(SyncOnDrop::Sync(None));
        }
        self.marks.order(copying)?;
        if whole { self.marks.mark(copying, true) } else { Ok(SyncOnDrop::Sync(None)) }
    }

    /// Gives what cudarc drops once it has queued a copy on `stream`. A copy that cannot be followed is a lost use.
    pub fn lend<'a>(&'a self, stream: &'a CudaStream, writes: bool) -> SyncOnDrop<'a> {
        let lend = |ours: Stream, event_pool: Option<&Arc<EventPool>>| {
            // cudarc would queue the copy after an error, so only a panic stops it.
            if self.admit(ours, writes, |refusal| panic!("{refusal}"))? {
                // This use is tied to the graph, so it can be recorded beforehand. A failure leaves a lost use.
                let _ = streams::record_use(self.address, Some(ours));
                return Ok(SyncOnDrop::Sync(None));
            }
            let copying = Copying { stream, event_pool, writes };
            self.marks.order(copying).and_then(|()| self.marks.mark(copying, false))
        };
        if self.address == 0 {
            return SyncOnDrop::Sync(None);
        }
        self.used.store(true, Relaxed);
        let guard = call(|| match lasting_context(stream)? {
            Some(context) => context.within(|| lend(our_stream(stream)?, Some(&EventPool::of(context)))),
            None => lend(our_stream(stream)?, None),
        });
        guard.unwrap_or_else(|error| {
            give_back(|| {
                self.lose(&Fence::lost(error.clone()));
                Err(error.during("a copy cannot be followed, so its buffer is marked for quarantine"))
            });
            SyncOnDrop::sync_stream(stream)
        })
    }

    /// Every use so far, but for a copy that another thread is just queuing.
    fn uses(&self) -> Result<Uses> {
        let mut uses = streams::uses(self.address)?;
        self.marks.fences().into_iter().for_each(|fence| uses.add(fence));
        Ok(uses)
    }

    pub fn wait(&self, timeout: Duration) -> Result<()> {
        if self.address != 0 {
            call(|| self.uses()?.wait(Deadline::after(timeout)))?;
            self.written.store(false, Release);
        }
        Ok(())
    }

    fn outlast(&self) -> Result<()> {
        let work = || format!("the buffer at {:#x} is not free for the CPU", self.address);
        call(|| self.uses()?.outlast()).map_err(|error| error.during(work()))
    }

    #[inline]
    pub fn await_writes(&self) -> Result<()> {
        fork::check()?;
        if self.written.load(Acquire) {
            self.outlast()?;
            self.written.store(false, Release);
        }
        Ok(())
    }

    #[inline]
    pub fn await_all(&mut self) -> Result<()> {
        fork::check()?;
        if *self.used.get_mut() {
            self.outlast()?;
            (self.used, self.written, self.marks) = Default::default();
        }
        Ok(())
    }

    /// Leaves the uses to the block or the registration, or waits for them if its memory is only borrowed.
    fn end(&self) {
        give_back(|| {
            if !self.outlives_graphs {
                return self.uses().and_then(|uses| uses.outlast()).inspect_err(finish_or_abort);
            }
            let owner = Owner::of(self.address)?;
            self.marks.fences().iter().for_each(|fence| _ = owner.add_use(fence));
            Ok(())
        });
    }
}

impl Drop for Tracker {
    #[inline]
    fn drop(&mut self) {
        if *self.used.get_mut() {
            self.end();
        }
    }
}
