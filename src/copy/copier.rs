//! The copier's entry points. Each builds a plan and has the pipeline run it.

use super::files::{FileEntry, FileOptions, FilePlan};
use super::kernel::GatherKernel;
use super::layout_tables::LayoutTables;
use super::lookup::{FullLookup, QuickLookup};
use super::pipeline::{Pipeline, Report};
use super::plan::{Copy2d, CopyPlan, Entry, SpareLists};
use super::staging::Staging;
use super::stores::StorePolicy;
use super::workers::WorkerPool;
use crate::base::error::{Error, Kind, Result, ensure, error};
use crate::base::log;
use crate::base::options::{self, MAX_THREADS};
use crate::base::sync::Unpoisoned;
use crate::base::units::{Bytes, MIB, round_down};
use crate::driver::{Capture, Context, Device, Direction, Driver, EnteredStream, Stream, Transfer};
use crate::os::{self, file::FileAccess};
use crate::process::release::After;
use crate::process::{pools, pressure};
use crate::region::MemorySpec;
use crate::{device, fence, pool};
use std::os::fd::RawFd;
use std::sync::{Arc, Mutex};

const DEFAULT_STAGING: usize = 64 * MIB;
const MIN_STAGING: usize = MIB;
/// More threads than this do not make the link any fuller.
const DEFAULT_THREADS: usize = 16;

#[derive(Clone, Debug)]
pub struct Config {
    pub gpu: Option<Device>,
    /// See [`MemorySpec::current_context`].
    pub current_context: bool,
    pub threads: Option<usize>,
    pub staging_bytes: Option<usize>,
    pub kernel: bool,
    /// Whether the CPU's stores bypass its caches. With `None`, the copier chooses.
    pub streaming: Option<bool>,
}

pub struct Copier {
    driver: &'static Driver,
    gpu: Device,
    /// The context that pins its staging, if the caller chose that.
    own_context: Option<Context>,
    pipeline: Pipeline,
    layout_tables: LayoutTables,
    /// A batch that finds it taken by another thread allocates its own lists.
    spare_lists: Mutex<SpareLists>,
}

impl Copier {
    pub fn new(config: Config) -> Result<Self> {
        let staging = config.staging_bytes.unwrap_or(DEFAULT_STAGING);
        let threads =
            config.threads.or(options::get()?.threads).unwrap_or_else(|| DEFAULT_THREADS.min(os::parallel::cpus()));
        pool::check_size(staging)?;
        ensure!(staging >= MIN_STAGING, InvalidArgument, "staging_bytes is {staging}; it must be 1 MiB at least");
        ensure!(threads <= MAX_THREADS, InvalidArgument, "threads is {threads}; it must be {MAX_THREADS} at most");
        let spec = MemorySpec { gpu: config.gpu, current_context: config.current_context, ..MemorySpec::default() };
        let driver = spec.real_driver("a copier needs one")?;
        let gpu = spec.device(driver);
        let context = spec.context(driver)?;
        let own_context = config.current_context.then_some(context);
        let pageable_is_async = driver.capabilities().walks_host_page_tables(gpu)?;

        let mut kernel = None;
        if config.kernel {
            match GatherKernel::load(context) {
                Ok(loaded) => kernel = Some(loaded),
                Err(error) => log::warn(format_args!("a copier cannot load its kernel, and runs without: {error}")),
            }
        }
        // Loading a kernel waits for running ones, so such a call may also wait to free idle regions.
        pressure::give_back_surplus(config.kernel);

        let workers = WorkerPool::new(threads)?;
        let spec = MemorySpec { gpu: own_context.is_none().then_some(gpu), ..spec };
        let staging = Staging::new(round_down(staging, os::page_size()), spec)?;
        let pipeline = Pipeline::new(kernel, workers, staging, StorePolicy::new(config.streaming), pageable_is_async);
        Ok(Self {
            driver,
            gpu,
            own_context,
            pipeline,
            layout_tables: LayoutTables::default(),
            spare_lists: Mutex::default(),
        })
    }

    /// Waits for all the work of every GPU, which includes this copier's copies. If layouts share it, the last of them
    /// closes it.
    pub fn destroy(self: Arc<Self>) -> Result<()> {
        Arc::into_inner(self).map_or_else(fence::drain, Self::close)
    }

    pub(super) fn close(self) -> Result<()> {
        drop(self.layout_tables);
        // A drain would bring a primary context back to life.
        let has_ended = self.own_context.is_some_and(|context| context.is_gone().unwrap_or(false));
        let closed = self.pipeline.close(if has_ended { After::Nothing } else { After::Everything });
        closed.map_err(|error| error.during("the copier is destroyed, but its copies may not have ended"))
    }

    pub fn driver(&self) -> &'static Driver {
        self.driver
    }

    pub(super) fn gpu(&self) -> Device {
        self.gpu
    }

    pub(super) fn pipeline(&self) -> &Pipeline {
        &self.pipeline
    }

    pub(super) fn layout_tables(&self) -> &LayoutTables {
        &self.layout_tables
    }

    /// Returns the number of ids in GPU memory that its layouts have found to be out of range.
    pub fn out_of_range_ids(&self) -> u64 {
        self.layout_tables.out_of_range_ids()
    }

    pub fn report(&self) -> Report {
        self.pipeline.report(self.gpu)
    }

    /// Makes one upload or download.
    ///
    /// # Safety
    /// As for [`Self::copy_batch`].
    pub unsafe fn copy(&self, to: usize, from: usize, len: usize, direction: Direction, stream: Stream) -> Result<()> {
        if len == 0 {
            return Ok(());
        }
        let transfer = Transfer::new(to, from, len, direction);
        let attempt = || {
            let capturing = is_capturing(stream)?;
            // The driver does not check the addresses of a copy that it only captures.
            if !capturing {
                let mut plan = CopyPlan::new(QuickLookup::new(self.driver), false);
                if plan.add(transfer).is_ok()
                    // SAFETY: passed on to the caller.
                    && let Some(outcome) = unsafe { self.pipeline.try_run_quick(&plan, direction, stream) }
                {
                    return outcome;
                }
            }
            // SAFETY: passed on to the caller.
            unsafe { self.plan_and_run(stream, capturing, |plan| plan.add(transfer)) }
        };
        attempt().map_err(|error| cannot_copy(error, transfer))
    }

    /// Makes one copy, and returns only once its host range is free again. If a wait for the stream fails, the copy may
    /// still be running, and `wait_failed` is called.
    ///
    /// # Safety
    /// The host range belongs to the copy until this returns, and the GPU range until the stream is past it.
    pub unsafe fn copy_now(&self, transfer: Transfer, stream: Stream, wait_failed: impl FnOnce(&Error)) -> Result<()> {
        if transfer.len == 0 {
            return Ok(());
        }
        // SAFETY: passed on to the caller.
        unsafe { self.plan_and_finish(stream, |plan| plan.add(transfer), wait_failed) }
            .map_err(|error| cannot_copy(error, transfer))
    }

    /// Makes `count` copies. `entry` returns the destination, source and size of each.
    ///
    /// # Safety
    /// Pageable ranges belong to the copy until this returns, and all others until the stream is past it.
    pub unsafe fn copy_batch(&self, count: usize, entry: impl Fn(usize) -> Entry, stream: Stream) -> Result<()> {
        if count == 0 {
            return Ok(());
        }
        let attempt = || -> Result<()> {
            let capturing = is_capturing(stream)?;
            let stream = EnteredStream::new(stream)?;
            let lists = std::mem::take(&mut *self.spare_lists.lock().unpoisoned());
            let mut plan = CopyPlan::for_batch(FullLookup::new(self.driver, &stream), capturing, count, lists);
            plan.add_batch(count, entry)?;
            // SAFETY: the plan was made for this stream, and the rest is passed on to the caller.
            unsafe { self.pipeline.run(&plan, &stream) }?;
            *self.spare_lists.lock().unpoisoned() = plan.into_spare_lists();
            Ok(())
        };
        attempt().map_err(|error| error.during(format_args!("cannot copy a batch of {count}")))
    }

    /// Makes one 2D copy, in the direction that its pointers show.
    ///
    /// # Safety
    /// As for [`Self::copy_batch`], for each row.
    pub unsafe fn copy_2d(&self, copy: Copy2d, stream: Stream) -> Result<()> {
        if copy.width == 0 || copy.height == 0 {
            return Ok(());
        }
        // SAFETY: passed on to the caller.
        let attempt = || unsafe { self.plan_and_run(stream, is_capturing(stream)?, |plan| plan.add_2d(copy)) };
        attempt().map_err(|error| cannot_copy_rows(error, copy))
    }

    /// Like [`Self::copy_now`], for a 2D copy.
    ///
    /// # Safety
    /// As for [`Self::copy_now`], for each row.
    pub unsafe fn copy_2d_now(&self, copy: Copy2d, stream: Stream, wait_failed: impl FnOnce(&Error)) -> Result<()> {
        if copy.width == 0 || copy.height == 0 {
            return Ok(());
        }
        // SAFETY: passed on to the caller.
        unsafe { self.plan_and_finish(stream, |plan| plan.add_2d(copy), wait_failed) }
            .map_err(|error| cannot_copy_rows(error, copy))
    }

    /// Reads `len` bytes from `offset` of a file into GPU memory.
    ///
    /// # Safety
    /// The GPU range belongs to the copy until the stream is past it.
    pub unsafe fn upload_file(&self, device: usize, fd: RawFd, offset: u64, len: usize, stream: Stream) -> Result<()> {
        if len == 0 {
            return Ok(());
        }
        let attempt = || {
            let stream = enter_for_files(stream)?;
            let entry = FileEntry { memory: device, len, offset, fd };
            let plan = FilePlan::for_upload(FullLookup::new(self.driver, &stream), entry)?;
            // SAFETY: the plan was made for this stream, and the rest is passed on to the caller.
            unsafe { self.pipeline.run_files(&plan, FileOptions::default(), &stream) }
        };
        attempt().map_err(|error| {
            error.during(format_args!("cannot upload {} from offset {offset} of descriptor {fd}", Bytes(len)))
        })
    }

    /// Reads or writes `count` ranges of files.
    ///
    /// # Safety
    /// Host ranges belong to the copy until this returns, and GPU ranges until the stream is past it.
    pub unsafe fn copy_files(
        &self,
        access: FileAccess,
        count: usize,
        entry: impl Fn(usize) -> FileEntry,
        options: FileOptions,
        stream: Stream,
    ) -> Result<()> {
        if count == 0 {
            return Ok(());
        }
        let attempt = || {
            let stream = enter_for_files(stream)?;
            // SAFETY: passed on to the caller.
            let plan = unsafe { FilePlan::for_list(FullLookup::new(self.driver, &stream), access, count, entry) }?;
            // SAFETY: the plan was made for this stream, and the rest is passed on to the caller.
            unsafe { self.pipeline.run_files(&plan, options, &stream) }
        };
        let verb = if access == FileAccess::Read { "read" } else { "write" };
        attempt().map_err(|error| error.during(format_args!("cannot {verb} a list of {count}")))
    }

    /// Enters the stream's context, has `fill` add copies to a plan, and runs that.
    ///
    /// # Safety
    /// As for [`Self::copy_batch`].
    unsafe fn plan_and_run(
        &self,
        stream: Stream,
        capturing: bool,
        fill: impl FnOnce(&mut CopyPlan<FullLookup>) -> Result<()>,
    ) -> Result<()> {
        let stream = EnteredStream::new(stream)?;
        let mut plan = CopyPlan::new(FullLookup::new(self.driver, &stream), capturing);
        fill(&mut plan)?;
        // SAFETY: the plan was made for this stream, and the rest is passed on to the caller.
        unsafe { self.pipeline.run(&plan, &stream) }
    }

    /// Like [`Self::plan_and_run`], but returns only once the plan's host ranges are free again.
    ///
    /// # Safety
    /// As for [`Self::copy_now`].
    unsafe fn plan_and_finish(
        &self,
        stream: Stream,
        fill: impl FnOnce(&mut CopyPlan<FullLookup>) -> Result<()>,
        wait_failed: impl FnOnce(&Error),
    ) -> Result<()> {
        ensure!(
            !is_capturing(stream)?,
            Unsupported,
            "a graph would outlive the borrow of a slice; copy a whole Buffer"
        );
        let stream = EnteredStream::new(stream)?;
        let mut plan = CopyPlan::new(FullLookup::new(self.driver, &stream), false);
        fill(&mut plan)?;
        // SAFETY: pinned segments are waited for below, and the rest is passed on to the caller.
        let outcome = unsafe { self.pipeline.run(&plan, &stream) };
        // The driver may still be copying pageable memory too, if what failed was the wait for that.
        let may_be_running = !plan.pinned().is_empty()
            || !plan.pinned_strided().is_empty()
            || outcome.as_ref().is_err_and(|error| error.kind() == Kind::Cuda);
        let waited = if may_be_running { stream.synchronize().inspect_err(wait_failed) } else { Ok(()) };
        outcome.and(waited)
    }
}

/// Stops trusting all memory and events from before now, on the host and on the GPUs, as after a device reset.
pub fn invalidate() {
    device::notice_resets();
    pools::invalidate(None);
}

#[inline]
pub(super) fn is_capturing(stream: Stream) -> Result<bool> {
    match stream.capture()? {
        Capture::None => Ok(false),
        Capture::Active => Ok(true),
        Capture::Invalidated => Err(error!(Cuda, "the stream's capture has failed; end it first")),
    }
}

/// Enters a stream that is not being captured.
pub fn enter_for_files(stream: Stream) -> Result<EnteredStream> {
    ensure!(
        !is_capturing(stream)?,
        Unsupported,
        "a graph cannot capture the reading or writing of a file; do that outside"
    );
    EnteredStream::new(stream)
}

#[cold]
fn cannot_copy(error: Error, transfer: Transfer) -> Error {
    let verb = if transfer.direction == Direction::Up { "upload" } else { "download" };
    error.during(format_args!("cannot {verb} {}", Bytes(transfer.len)))
}

#[cold]
fn cannot_copy_rows(error: Error, copy: Copy2d) -> Error {
    error.during(format_args!("cannot copy {} rows of {}", copy.height, Bytes(copy.width)))
}
