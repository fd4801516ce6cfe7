//! Queuing copies and kernels on a stream, and GPU memory.

use super::context::Entered;
use super::pointer::Known;
use super::stream::{self, Stream};
use super::table::{CopyAttributes, Location};
use super::{Context, Device, Driver, code};
use crate::base::error::Result;
use std::ffi::{CStr, c_void};
use std::ptr::null_mut;

const LEGACY_HANDLE: usize = 1;

/// A stream whose context is current, in relaxed capture mode.
pub struct Queue {
    pub stream: Stream,
    /// That of [`Stream::context`].
    pub context: Context,
    _entered: Entered,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    Up,
    Down,
}

/// A copy between the host and a GPU.
#[derive(Clone, Copy)]
pub struct Move {
    pub direction: Direction,
    pub device: usize,
    pub host: usize,
    pub len: usize,
}

/// A kernel of a module that is never unloaded, since a graph may launch it at any later time.
#[derive(Clone, Copy)]
pub struct Kernel {
    pub context: Context,
    function: usize,
}

impl Move {
    #[inline]
    pub fn new(to: usize, from: usize, len: usize, direction: Direction) -> Self {
        let (device, host) = if direction == Direction::Up { (to, from) } else { (from, to) };
        Self { direction, device, host, len }
    }

    /// Its destination and its source.
    pub fn ends(&self) -> (usize, usize) {
        if self.direction == Direction::Up { (self.device, self.host) } else { (self.host, self.device) }
    }

    pub fn runs_into(&self, next: &Self) -> bool {
        (self.host + self.len, self.device + self.len, self.direction) == (next.host, next.device, next.direction)
    }

    pub fn part(&self, offset: usize, len: usize) -> Self {
        Self { device: self.device + offset, host: self.host + offset, len, ..*self }
    }
}

impl Stream {
    /// It needs a current context.
    ///
    /// # Safety
    /// The host range is the copy's: until the stream is past it if it is pinned, and else until this returns.
    #[inline]
    pub unsafe fn copy(self, Move { direction, device, host, len }: Move) -> Result<()> {
        let (table, stream) = (&self.driver.table, self.handle);
        // SAFETY: the stream is live, the driver checks the GPU's range, and the rest is passed on to the caller.
        unsafe {
            match direction {
                Direction::Up => table.cuMemcpyHtoDAsync_v2(device as _, host as *const c_void, len, stream),
                Direction::Down => table.cuMemcpyDtoHAsync_v2(host as *mut c_void, device as _, len, stream),
            }
        }
        .check()
    }

    /// It needs a current context.
    ///
    /// # Safety
    /// The GPU's range is this work's until the stream is past it.
    pub unsafe fn zero(self, device: usize, len: usize) -> Result<()> {
        // SAFETY: the stream is live, and the rest is passed on to the caller.
        unsafe { self.driver.table.cuMemsetD8Async(device as _, 0, len, self.handle) }.check()
    }
}

impl Queue {
    pub fn new(stream: Stream) -> Result<Self> {
        let context = stream.context()?;
        // A default stream's context is current already. It may be a green one, whose stream the handle has to stay.
        let entered = if stream.is_default() { stream.driver.stay() } else { context.enter() }?;
        Ok(Self { stream, context, _entered: entered })
    }

    pub fn locate(&self, address: usize) -> Result<Option<Known>> {
        self.context.locate_entered(address)
    }

    /// Whether the driver's batch call can be used on this stream, unless it is being captured. It would now and then
    /// fail another thread's launch, on the same stream, of a graph that holds a user object.
    ///
    /// Where registered memory has another device address, the call faults the context on its host address. No pointer
    /// attribute tells registered memory from other pinned memory, so the call is not used there at all.
    pub fn takes_batches(&self) -> bool {
        let driver = self.context.driver;
        driver.table.has_batch_copies()
            && self.stream.handle as usize > LEGACY_HANDLE
            && !stream::watches_graphs()
            && driver.registered_memory_keeps_its_address().unwrap_or(false)
    }

    /// Gives false, with nothing queued, if the driver cannot do that.
    ///
    /// # Safety
    /// The host ranges are pinned, and are the copy's until the stream is past it.
    pub unsafe fn copy_batch(&self, moves: &[Move]) -> Result<bool> {
        const IN_STREAM_ORDER: i32 = 1;
        let (mut to, mut from): (Vec<_>, Vec<_>) = moves.iter().map(Move::ends).unzip();
        let mut sizes: Vec<_> = moves.iter().map(|it| it.len).collect();
        let hints = [Location { kind: 0, id: 0 }; 2];
        let (mut attributes, mut first, mut failed) =
            (CopyAttributes { order: IN_STREAM_ORDER, hints, flags: 0 }, 0, 0);
        let (table, stream) = (&self.context.driver.table, self.stream.handle);
        let (to, from, sizes, count) = (to.as_mut_ptr(), from.as_mut_ptr(), sizes.as_mut_ptr(), moves.len());
        // SAFETY: the arrays have `count` entries, the other pointers are to live values, and the rest is passed on.
        let answer = unsafe {
            table.cuMemcpyBatchAsync(to, from, sizes, count, &mut attributes, &mut first, 1, &mut failed, stream)
        };
        if answer.code == code::NOT_SUPPORTED { Ok(false) } else { answer.check().map(|()| true) }
    }

    /// # Safety
    /// The kernel is of this context, takes an address and a count, and is safe to run with these.
    pub unsafe fn launch(
        &self,
        kernel: Kernel,
        blocks: u32,
        threads: u32,
        mut table: usize,
        mut count: u32,
    ) -> Result<()> {
        let mut arguments = [(&raw mut table).cast::<c_void>(), (&raw mut count).cast()];
        let (function, stream, arguments) =
            (kernel.function as *mut c_void, self.stream.handle, arguments.as_mut_ptr());
        // SAFETY: passed on to the caller.
        unsafe {
            self.context.driver.table.cuLaunchKernel(
                function,
                blocks,
                1,
                1,
                threads,
                1,
                1,
                0,
                stream,
                arguments,
                null_mut(),
            )
        }
        .check()
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is live.
        unsafe { self.context.driver.table.cuStreamSynchronize(self.stream.handle) }.check()
    }
}

impl Context {
    /// It waits for running kernels.
    pub fn load_kernel(&self, ptx: &CStr, name: &CStr) -> Result<Kernel> {
        let (_entered, table, mut module, mut function) = (self.enter()?, &self.driver.table, null_mut(), null_mut());
        // SAFETY: the strings are C strings, and the other pointers are to live handles.
        unsafe {
            table.cuModuleLoadData(&mut module, ptx.as_ptr().cast()).check()?;
            let found = table.cuModuleGetFunction(&mut function, module, name.as_ptr()).check();
            found.inspect_err(|_| drop(table.cuModuleUnload(module).check()))?;
        }
        Ok(Kernel { context: *self, function: function as usize })
    }

    pub fn allocate_on_device(&self, len: usize) -> Result<usize> {
        let (_entered, mut address) = (self.enter()?, 0);
        // SAFETY: the pointer is to a live integer.
        unsafe { self.driver.table.cuMemAlloc_v2(&mut address, len) }.check().map(|()| address as usize)
    }

    /// It waits for running kernels.
    ///
    /// # Safety
    /// The memory is from [`Self::allocate_on_device`], and is not used again.
    pub unsafe fn free_on_device(&self, address: usize) -> Result<()> {
        if self.is_gone()? {
            return Ok(());
        }
        let _entered = self.enter()?;
        // SAFETY: passed on to the caller.
        unsafe { self.driver.table.cuMemFree_v2(address as _) }.check()
    }
}

impl Driver {
    /// Whether the GPU walks the host's page tables, as on Grace. The driver may then copy pageable memory after its
    /// call has returned.
    pub fn reads_pageable_memory(&self, device: Device) -> Result<bool> {
        const USES_HOST_PAGE_TABLES: i32 = 100;
        Ok(self.attribute(device, USES_HOST_PAGE_TABLES)? != 0)
    }
}
