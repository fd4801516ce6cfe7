//! What the GPU is doing with one buffer, and the CPU's waits for it.

use super::entry::{call, finish_or_abort, follow, give_back, on_stream};
use super::marks::Marks;
use crate::cuda::stream::{Capture, Stream};
use crate::error::{Result, ensure};
use crate::fence::{Deadline, Uses};
use crate::process::streams::{self, Owner};
use cudarc::driver::{CudaStream, SyncOnDrop};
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
    /// The uses by cudarc, until they join the recorded ones.
    marks: Marks,
}

impl Tracker {
    #[inline]
    pub fn new(address: usize, outlives_graphs: bool) -> Self {
        Self { address, outlives_graphs, used: false.into(), written: false.into(), marks: Marks::default() }
    }

    pub fn address(&self) -> usize {
        self.address
    }

    pub fn note_write(&mut self) {
        let has_bytes = self.address != 0;
        (self.used, self.written) = (has_bytes.into(), has_bytes.into());
    }

    /// Comes before work on `stream` is recorded as a use.
    pub fn admit(&self, stream: Stream) -> Result<()> {
        ensure!(
            self.outlives_graphs || stream.capture()? != Capture::Active,
            Unsupported,
            "a graph would outlive the borrow of a registered slice; register memory that is owned"
        );
        self.used.store(self.address != 0, Relaxed);
        Ok(())
    }

    pub fn record(&self, stream: &CudaStream) -> Result<()> {
        if self.address == 0 {
            return Ok(());
        }
        self.used.store(true, Relaxed);
        let record = |stream| self.admit(stream).and_then(|()| streams::record_use(self.address, Some(stream)));
        follow(stream, record, |lost| _ = Owner::of(self.address).map(|owner| owner.add_use(lost)))
    }

    /// Gives what cudarc drops once it has queued a copy on `stream`. Where that cannot be followed, it waits for it.
    pub fn lend<'a>(&'a self, stream: &'a CudaStream, writes: bool) -> SyncOnDrop<'a> {
        if self.address == 0 {
            return SyncOnDrop::Sync(None);
        }
        let mut captured = false;
        let followed = on_stream(stream, |context, ours| {
            captured = ours.capture()? != Capture::None;
            self.admit(ours)?;
            if captured {
                // This use is tied to the graph, so it can be recorded beforehand. If it fails, it is a lost use.
                let _ = streams::record_use(self.address, Some(ours));
                return Ok(Some(SyncOnDrop::Sync(None)));
            }
            self.marks.lend(context, ours, stream, writes)
        });
        match followed {
            Err(error) if captured => panic!("{error}"),
            // Waiting for a stream also ruins any capture that could not be seen.
            followed => followed.ok().flatten().unwrap_or_else(|| SyncOnDrop::sync_stream(stream)),
        }
    }

    /// Every use so far, but for a copy that another thread is just queuing.
    fn uses(&self) -> Result<Uses> {
        let mut uses = streams::uses(self.address)?;
        self.marks.fences().into_iter().for_each(|fence| uses.add(fence));
        Ok(uses)
    }

    pub fn wait(&self, timeout: Duration) -> Result<()> {
        if self.address == 0 { Ok(()) } else { call(|| self.uses()?.wait(Deadline::after(timeout))) }
    }

    fn outlast(&self) -> Result<()> {
        let work = format_args!("the buffer at {:#x} is not free for the CPU", self.address);
        call(|| self.uses()?.outlast()).map_err(|error| error.during(work))
    }

    #[inline]
    pub fn await_writes(&self) -> Result<()> {
        if self.written.load(Acquire) {
            self.outlast()?;
            self.written.store(false, Release);
        }
        Ok(())
    }

    #[inline]
    pub fn await_all(&mut self) -> Result<()> {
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
