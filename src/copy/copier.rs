//! A copier, and the choice of a route for each copy.

use super::crew::Crew;
use super::gather;
use super::origin::Origin;
use super::staging::{Staging, Usage};
use super::stores::Stores;
use super::survey::Survey;
use crate::base::error::{Error, Kind, Result, ensure};
use crate::base::units::{Bytes, MIB, round_down};
use crate::base::{bookkeeping, log};
use crate::driver::copy::{Direction, Kernel, Move, Queue};
use crate::driver::stream::{Capture, Stream};
use crate::driver::{Device, Driver};
use crate::region::MemorySpec;
use crate::{os, pool};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

const STAGING: usize = 64 * MIB;
const LEAST_STAGING: usize = MIB;
/// More threads than this do not make the link any fuller.
const THREADS: usize = 16;
const MOST_THREADS: usize = 256;
/// What the lists of a batch take for each copy, at their peak.
const BYTES_PER_COPY: usize = 256;
const FIRST_COPIES: usize = 2048;

#[derive(Clone, Debug)]
pub struct Config {
    pub gpu: Option<Device>,
    pub threads: Option<usize>,
    pub staging_bytes: Option<usize>,
    pub kernel: bool,
    /// Whether the CPU's stores bypass its caches. `None` leaves that to us.
    pub streaming: Option<bool>,
}

/// The ways that bytes take.
#[derive(Clone, Copy)]
pub enum Route {
    Direct,
    Batched,
    Gathered,
    Staged,
    /// The driver's own copy of pageable memory.
    Pageable,
}

pub struct Copier {
    pub driver: &'static Driver,
    gpu: Device,
    pub(super) crew: Crew,
    pub(super) staging: Staging,
    pub(super) kernel: Option<Kernel>,
    pub(super) stores: Stores,
    /// Whether the driver's copy of pageable memory may outlast its call.
    pub(super) pageable_is_async: bool,
    bytes: [AtomicU64; 5],
    file_bytes: AtomicU64,
    waits: AtomicU64,
}

/// A snapshot. `pinned_copier_stats_t` documents the fields.
pub struct Report {
    pub gpu: Device,
    pub threads: usize,
    pub has_kernel: bool,
    pub staging_bytes: usize,
    pub staging: Usage,
    /// By route.
    pub bytes: [u64; 5],
    pub file_bytes: u64,
    pub waits: u64,
}

/// One call on a copier, with the stream's context current.
pub(super) struct Call<'a> {
    pub copier: &'a Copier,
    pub queue: Queue,
    pub capturing: bool,
}

impl Copier {
    pub fn new(config: Config) -> Result<Self> {
        let staging = config.staging_bytes.unwrap_or(STAGING);
        let threads = config.threads.unwrap_or_else(|| THREADS.min(os::parallel::cpus()));
        pool::check_size(staging)?;
        ensure!(staging >= LEAST_STAGING, InvalidArgument, "staging_bytes is {staging}; it must be 1 MiB at least");
        ensure!(threads <= MOST_THREADS, InvalidArgument, "threads is {threads}; it must be {MOST_THREADS} at most");
        let spec = MemorySpec { gpu: config.gpu, ..MemorySpec::default() };
        let driver = spec.real_driver("a copier needs one")?;
        let gpu = spec.device(driver);
        let (context, pageable_is_async) = (driver.primary(gpu)?, driver.reads_pageable_memory(gpu)?);
        let unloaded = |error: &Error| log::warn(format_args!("a copier does without its kernel: {error}"));
        let kernel = config.kernel.then(|| gather::load(context).inspect_err(unloaded).ok()).flatten();
        // Loading a kernel waits for running ones.
        pool::give_back_surplus(config.kernel);
        let crew = Crew::new(threads - 1)?;
        let staging = Staging::new(round_down(staging, os::page_size()), MemorySpec { gpu: Some(gpu), ..spec })?;
        let (bytes, file_bytes, waits) = Default::default();
        Ok(Self {
            driver,
            gpu,
            crew,
            staging,
            kernel,
            stores: Stores::new(config.streaming),
            pageable_is_async,
            bytes,
            file_bytes,
            waits,
        })
    }

    /// Waits for all the work of every GPU, its own copies among it.
    pub fn destroy(self) -> Result<()> {
        self.staging.close().map_err(|error| error.during("the copier is destroyed, but its copies may not have ended"))
    }

    /// # Safety
    /// As for [`Self::copy_batch`].
    pub unsafe fn copy(&self, to: usize, from: usize, len: usize, direction: Direction, stream: Stream) -> Result<()> {
        if len == 0 {
            return Ok(());
        }
        // SAFETY: passed on to the caller.
        let outcome = unsafe {
            self.copy_whole(Move::new(to, from, len, direction), stream)
                .unwrap_or_else(|| Call::new(self, stream)?.run(1, |survey| survey.add(to, from, len, Some(direction))))
        };
        outcome.map_err(|error| refusal(error, direction, len))
    }

    /// A copy that is over, at the host's end, when this returns. `lost` is told if a wait for the stream
    /// fails, since the copy may then still be running.
    ///
    /// # Safety
    /// The host range is the copy's until this returns, and the GPU's until the stream is past it.
    pub unsafe fn copy_now(&self, copy: Move, stream: Stream, lost: impl FnOnce(&Error)) -> Result<()> {
        let (Move { direction, len, .. }, (to, from), mut pinned) = (copy, copy.ends(), false);
        let attempt = || {
            let call = Call::new(self, stream)?;
            ensure!(!call.capturing, Unsupported, "a graph would outlive the borrow of a slice; copy a whole Buffer");
            let add = |survey: &mut Survey| {
                survey.add(to, from, len, Some(direction)).map(|()| pinned = !survey.pinned.is_empty())
            };
            // SAFETY: pinned parts are waited for below, and the rest is passed on to the caller.
            let outcome = unsafe { call.run(1, add) };
            // The driver may still be copying pageable memory, if it was a wait for that which failed.
            let may_run = pinned || outcome.as_ref().is_err_and(|error| error.kind() == Kind::Cuda);
            outcome.and(if may_run { call.queue.synchronize().inspect_err(lost) } else { Ok(()) })
        };
        if len == 0 { Ok(()) } else { attempt().map_err(|error| refusal(error, direction, len)) }
    }

    /// `copy` gives the destination, source and size of each of `count` copies.
    ///
    /// # Safety
    /// Their ranges are the copy's: pageable ones until this returns, and the others until the stream is past it.
    pub unsafe fn copy_batch(&self, count: usize, copy: impl Fn(usize) -> [usize; 3], stream: Stream) -> Result<()> {
        if count == 0 {
            return Ok(());
        }
        let add = |survey: &mut Survey, index: usize| {
            let ahead = |by: usize| copy((index + by).min(count - 1));
            survey.foresee(ahead(8), ahead(16));
            let [to, from, len] = copy(index);
            let added = if len == 0 { Ok(()) } else { survey.add(to, from, len, None) };
            added.map_err(|error| error.during(format_args!("copies[{index}]")))
        };
        // The lists are checked as they grow, since a bad copy may end the batch long before `count`.
        let add_all = |survey: &mut Survey| {
            let mut start = 0;
            while start < count {
                let end = count.min((2 * start).max(FIRST_COPIES));
                bookkeeping::check_list(end, BYTES_PER_COPY)?;
                (start..end).try_for_each(|index| add(survey, index))?;
                start = end;
            }
            Ok(())
        };
        // SAFETY: passed on to the caller.
        let outcome = Call::new(self, stream).and_then(|call| unsafe { call.run(count, add_all) });
        outcome.map_err(|error| error.during(format_args!("cannot copy a batch of {count}")))
    }

    pub(super) fn count(&self, route: Route, bytes: usize) {
        self.bytes[route as usize].fetch_add(bytes as u64, Relaxed);
    }

    pub(super) fn count_file(&self, bytes: usize) {
        self.file_bytes.fetch_add(bytes as u64, Relaxed);
    }

    pub(super) fn count_wait(&self, new: bool) {
        self.waits.fetch_add(new.into(), Relaxed);
    }

    pub fn report(&self) -> Report {
        Report {
            gpu: self.gpu,
            threads: self.crew.size(),
            has_kernel: self.kernel.is_some(),
            staging_bytes: self.staging.len,
            staging: self.staging.usage(),
            bytes: self.bytes.each_ref().map(|bytes| bytes.load(Relaxed)),
            file_bytes: self.file_bytes.load(Relaxed),
            waits: self.waits.load(Relaxed),
        }
    }
}

fn refusal(error: Error, direction: Direction, len: usize) -> Error {
    let verb = if direction == Direction::Up { "upload" } else { "download" };
    error.during(format_args!("cannot {verb} {}", Bytes(len)))
}

impl<'a> Call<'a> {
    pub fn new(copier: &'a Copier, stream: Stream) -> Result<Self> {
        let capture = stream.capture()?;
        ensure!(capture != Capture::Ruined, Cuda, "the stream's capture has failed; end it first");
        Ok(Self { copier, queue: Queue::new(stream)?, capturing: capture == Capture::Active })
    }

    /// # Safety
    /// As for [`Copier::copy_batch`].
    unsafe fn run(&self, count: usize, add: impl FnOnce(&mut Survey) -> Result<()>) -> Result<()> {
        let mut survey = Survey::new(self, count);
        add(&mut survey)?;
        let mut pageable = survey.pageable.iter();
        if let Some(Move { host, .. }) = survey.pageable.first().filter(|_| self.capturing) {
            let cause = format!("{host:#x} is pageable, and a graph can capture only copies of pinned memory");
            return Err(Error::new(Kind::Unsupported, cause).advise("use pinned_alloc or pinned_register"));
        }
        // SAFETY: passed on to the caller.
        let outcome = unsafe {
            self.copy_pinned(&survey.pinned, count > 1)
                .and_then(|()| pageable.try_for_each(|&copy| self.copy_unpinned(copy)))
        };
        // Some of it may be queued even after a failure.
        outcome.and(survey.record_uses())
    }

    /// # Safety
    /// The host range is pageable, and is the copy's until this returns.
    unsafe fn copy_unpinned(&self, copy: Move) -> Result<()> {
        let (Move { direction, host: from, len, .. }, stores) = (copy, &self.copier.stores);
        // SAFETY: passed on to the caller.
        unsafe {
            match direction {
                _ if self.copier.leaves_to_driver(direction, len) => self.copy_pageable(copy),
                Direction::Up => stores.run(direction, len, |streaming| {
                    self.upload_staged(copy, Origin::Memory { from, streaming }, 0, self.cut(len))
                }),
                Direction::Down => {
                    stores.run(direction, len, |streaming| self.download_staged(copy, streaming, self.cut(len)))
                }
            }
        }
    }

    /// Leaves pageable memory to the driver.
    ///
    /// # Safety
    /// As for [`Self::copy_unpinned`].
    pub unsafe fn copy_pageable(&self, copy: Move) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe { self.queue.stream.copy(copy) }?;
        self.copier.count(Route::Pageable, copy.len);
        if self.copier.pageable_is_async { self.queue.synchronize() } else { Ok(()) }
    }
}
