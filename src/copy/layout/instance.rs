//! A layout, and the steps of a call on it.

use super::fallback::DriverCopies;
use super::ids::{CheckedPairs, Pairs};
use super::launch::BlockKernel;
use super::placement::Placement;
use super::shape::Shape;
use crate::base::error::{Result, error};
use crate::base::{bookkeeping, log};
use crate::copy::copier::{Copier, is_capturing};
use crate::copy::kernel::TableMemory;
use crate::copy::lookup::FullLookup;
use crate::copy::route::Route;
use crate::copy::validator::{List, Validator};
use crate::driver::{Direction, Driver, EnteredStream, Stream};
use crate::fence::{Fence, Hold};
use std::ops::Range;
use std::sync::Arc;

pub struct Layout {
    copier: Arc<Copier>,
    shape: Shape,
    placement: Placement,
    /// The kernel, or why the layout has none.
    kernel: Result<BlockKernel>,
    /// Keeps the memory under the layout, and the kernel's table.
    hold: Hold,
}

/// One call, with its arguments checked.
struct Call<'a> {
    pairs: CheckedPairs,
    planes: Range<usize>,
    direction: Direction,
    stream: &'a EnteredStream,
    capturing: bool,
}

impl Layout {
    /// The first layout of a context waits for running kernels, to load its own.
    pub fn new(copier: Arc<Copier>, shape: Shape) -> Result<Self> {
        bookkeeping::check()?;
        let (driver, gpu, hold) = (copier.driver(), copier.gpu(), Hold::open());
        let stream = EnteredStream::legacy_default(driver, driver.primary(gpu)?)?;
        let mut placement = Placement::of(&shape, driver, &stream, gpu, &hold.fence())?;
        let kernel = match placement.for_kernel.take() {
            _ if !copier.pipeline().has_kernel() => Err(error!(Unsupported, "the copier has PINNED_NO_KERNEL")),
            None => Err(error!(Unsupported, "it cannot reach all the memory of the layout, such as managed memory")),
            Some(planes) => match BlockKernel::load(stream.context) {
                Ok(kernel) => BlockKernel::new(kernel, &shape, &planes, copier.layout_tables(), &stream, &hold)?,
                Err(error) => {
                    log::warn(format_args!("a layout runs without its kernel: {error}"));
                    Err(error)
                }
            },
        };
        Ok(Self { copier, shape, placement, kernel, hold })
    }

    pub fn driver(&self) -> &'static Driver {
        self.copier.driver()
    }

    /// Copies that are queued or captured keep their memory. If the copier was destroyed and this is its last layout,
    /// this closes it, and so waits for all the work of every GPU.
    pub fn destroy(self) -> Result<()> {
        drop(self.hold);
        self.copier.layout_tables().collect();
        Arc::into_inner(self.copier).map_or(Ok(()), Copier::close)
    }

    /// Queues the copy of some pairs of blocks, in `plane_count` planes from `first_plane` on, or in all the rest.
    ///
    /// # Safety
    /// Memory under the layout that is not ours is as it was at creation. Ids in host memory are readable. The blocks,
    /// and ids that are on the GPU, belong to the copy until the stream is past it.
    pub unsafe fn copy(
        &self,
        pairs: Pairs,
        first_plane: usize,
        plane_count: Option<usize>,
        direction: Direction,
        stream: Stream,
    ) -> Result<()> {
        let attempt = || {
            let planes = self.shape.select(first_plane, plane_count)?;
            if pairs.count == 0 {
                return Ok(());
            }
            self.placement.check_writable(direction)?;
            let (capturing, stream) = (is_capturing(stream)?, EnteredStream::new(stream)?);
            let mut validator = Validator::new(FullLookup::new(self.driver(), &stream), capturing, List::new());
            // SAFETY: passed on to the caller.
            let pairs = unsafe { pairs.check(self.shape.blocks(), &mut validator) }?;
            if pairs.copied == 0 || planes.is_empty() {
                return Ok(());
            }
            let call = Call { pairs, planes, direction, stream: &stream, capturing };
            let (kernel, mut fence) = (self.kernel_for(&call)?, None);
            // SAFETY: the use is recorded below, and the rest is passed on to the caller.
            let copied = unsafe { self.queue(kernel, &call, &mut fence) };
            // Some copies may be queued even after a failure.
            let Some(fence) = fence.or_else(|| Fence::record(stream.stream)) else { return copied };
            self.hold.add_use(&fence);
            validator.add_gpu_use(&fence);
            let lost = fence.record_error().map(|error| {
                error.during("its use cannot be recorded, so the layout's memory is marked for quarantine")
            });
            copied.and(lost.map_or(Ok(()), Err))
        };
        let verb = if direction == Direction::Up { "upload" } else { "download" };
        attempt().map_err(|error| error.during(format_args!("cannot {verb} {} blocks", pairs.count)))
    }

    /// Returns the kernel if it can run on the call's stream. Fails if it cannot, and the call needs it.
    fn kernel_for(&self, call: &Call) -> Result<Option<&BlockKernel>> {
        let kernel = self.kernel.as_ref().map_err(Clone::clone);
        match kernel.and_then(|kernel| kernel.check_context(&call.stream.context).map(|()| kernel)) {
            Err(cause) if call.pairs.needs_kernel() => Err(error!(
                Unsupported,
                "ids in GPU memory need the kernel, but {cause}; pass ids in host memory instead"
            )),
            kernel => Ok(kernel.ok()),
        }
    }

    /// If it records a fence after the copy, it leaves that in `fence`.
    ///
    /// # Safety
    /// As for [`Self::copy`]. `kernel` is from [`Self::kernel_for`], and the caller adds the use to the hold.
    unsafe fn queue(&self, kernel: Option<&BlockKernel>, call: &Call, fence: &mut Option<Fence>) -> Result<()> {
        let (Call { pairs, planes, direction, stream, capturing }, pipeline) = (call, self.copier.pipeline());
        if let Some(kernel) = kernel {
            let launch = |consumed| {
                // SAFETY: passed on to the caller. The consumed ids are kept by the memory that they are stored in.
                unsafe { kernel.launch(pairs, consumed, planes, *direction, stream) }?;
                pipeline.counters().add_bytes(Route::Gathered, pairs.copied * kernel.pair_bytes(planes));
                Ok(())
            };
            if pairs.consumed.is_empty() {
                return launch(0);
            }
            let mut with_ids_in = |memory: TableMemory| memory.with_table(&pairs.consumed, stream, fence, launch);
            if (!capturing && with_ids_in(TableMemory::Staging(pipeline.staging()))?)
                || with_ids_in(TableMemory::Block)?
            {
                return Ok(());
            }
            if pairs.needs_kernel() {
                return Err(error!(
                    OutOfMemory,
                    "there is no pinned memory for the ids; free some, or raise the limit"
                ));
            }
        }
        let copies = DriverCopies::new(&self.placement, stream, *capturing, pipeline.counters(), *direction);
        // SAFETY: passed on to the caller.
        unsafe { copies.run(&self.shape, planes.clone(), pairs) }
    }
}
