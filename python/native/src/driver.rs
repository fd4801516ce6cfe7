//! What the module asks of CUDA itself: contexts, captures and the owner of an address.

use crate::functions::functions;
use crate::library::Failure;
use pyo3::prelude::*;
use std::path::Path;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

functions! {
    struct Driver {
        cuCtxGetCurrent(context: &mut usize) -> i32;
        cuCtxGetDevice(gpu: &mut i32) -> i32;
        cuCtxPushCurrent_v2(context: usize) -> i32;
        cuCtxPopCurrent_v2(context: &mut usize) -> i32;
        cuDevicePrimaryCtxRetain(context: &mut usize, gpu: i32) -> i32;
        cuDevicePrimaryCtxGetState(gpu: i32, flags: &mut u32, active: &mut i32) -> i32;
        cuThreadExchangeStreamCaptureMode(mode: &mut i32) -> i32;
        cuStreamIsCapturing(stream: usize, status: &mut i32) -> i32;
        cuStreamWaitEvent(stream: usize, event: usize, flags: u32) -> i32;
        cuEventCreate(event: &mut usize, flags: u32) -> i32;
        cuEventRecord(event: usize, stream: usize) -> i32;
        cuEventDestroy_v2(event: usize) -> i32;
        cuPointerGetAttributes(count: u32, attributes: *const i32, values: *const *mut i32, address: usize) -> i32;
    }
}

const NOT_INITIALIZED: i32 = 3;

/// Runs a call of the driver, and returns its code.
fn call(work: impl FnOnce(&Driver) -> i32) -> i32 {
    static DRIVER: OnceLock<Option<Driver>> = OnceLock::new();
    // SAFETY: cuda.h declares these functions so.
    let driver = DRIVER.get_or_init(|| unsafe { Driver::open(Path::new("libcuda.so.1")) }.ok());
    driver.as_ref().map_or(NOT_INITIALIZED, work)
}

fn check(action: &str, code: i32) -> Result<(), Failure> {
    if code == 0 { Ok(()) } else { Err(Failure::of_driver(action, code)) }
}

/// Returns the thread's context, or 0.
#[pyfunction]
pub fn current_context() -> usize {
    let mut context = 0;
    // SAFETY: the call only writes its output.
    call(|cuda| unsafe { (cuda.cuCtxGetCurrent)(&mut context) });
    context
}

/// It is never released, which would reset it.
fn primary_context(gpu: u8) -> Result<usize, Failure> {
    static PRIMARY: [AtomicUsize; 256] = [const { AtomicUsize::new(0) }; 256];
    let mut context = PRIMARY[usize::from(gpu)].load(Relaxed);
    if context == 0 {
        // SAFETY: the call only writes its output.
        let code = call(|cuda| unsafe { (cuda.cuDevicePrimaryCtxRetain)(&mut context, gpu.into()) });
        check("get the GPU's primary context", code)?;
        PRIMARY[usize::from(gpu)].store(context, Relaxed);
    }
    Ok(context)
}

/// Returns the primary contexts that the process uses. It starts none.
#[pyfunction]
pub fn active_contexts(py: Python<'_>) -> Vec<usize> {
    py.detach(|| {
        let mut contexts = Vec::new();
        for gpu in 0..=u8::MAX {
            let mut active = 0;
            // SAFETY: the call only writes its outputs. It fails after the last GPU.
            if call(|cuda| unsafe { (cuda.cuDevicePrimaryCtxGetState)(gpu.into(), &mut 0, &mut active) }) != 0 {
                break;
            }
            if active != 0 {
                contexts.extend(primary_context(gpu).ok());
            }
        }
        contexts
    })
}

/// A context that is current while this lives. A default stream's handle means nothing without one.
pub struct Entered {
    pushed: bool,
}

impl Entered {
    pub fn context(context: usize) -> Result<Self, Failure> {
        let pushed = context != current_context();
        if pushed {
            // SAFETY: the context was current on some thread, or is a primary one.
            check("enter a context", call(|cuda| unsafe { (cuda.cuCtxPushCurrent_v2)(context) }))?;
        }
        Ok(Self { pushed })
    }

    /// Stays in the thread's context if that is on `gpu`, and otherwise enters the GPU's primary context.
    pub fn gpu(gpu: u8) -> Result<Self, Failure> {
        let mut current = -1;
        // SAFETY: the call only writes its output.
        if call(|cuda| unsafe { (cuda.cuCtxGetDevice)(&mut current) }) == 0 && current == i32::from(gpu) {
            return Ok(Self { pushed: false });
        }
        Self::context(primary_context(gpu)?)
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        if self.pushed {
            // SAFETY: this pops the context that was pushed.
            call(|cuda| unsafe { (cuda.cuCtxPopCurrent_v2)(&mut 0) });
        }
    }
}

/// Runs `work` in the mode in which this thread's calls leave other threads' captures alone.
pub fn relaxed(work: impl FnOnce()) {
    const RELAXED: i32 = 2;
    // SAFETY: the call only swaps the thread's mode with its argument.
    let exchange = |mode: &mut i32| call(|cuda| unsafe { (cuda.cuThreadExchangeStreamCaptureMode)(mode) });
    let mut mode = RELAXED;
    let changed = exchange(&mut mode) == 0;
    work();
    if changed {
        exchange(&mut mode);
    }
}

#[derive(PartialEq)]
pub enum StreamState {
    Running,
    Capturing,
    /// No event can be recorded now: in a stream callback, or on the default stream beside a blocking stream's capture.
    Unreachable,
}

/// After any other error the stream counts as running, so that the library meets the error and quarantines the block.
pub fn stream_state(stream: usize) -> StreamState {
    const NOT_PERMITTED: i32 = 800;
    const CAPTURE_IMPLICIT: i32 = 906;
    let mut status = 0;
    // SAFETY: the stream's owner is alive.
    match call(|cuda| unsafe { (cuda.cuStreamIsCapturing)(stream, &mut status) }) {
        NOT_PERMITTED | CAPTURE_IMPLICIT => StreamState::Unreachable,
        0 if status != 0 => StreamState::Capturing,
        _ => StreamState::Running,
    }
}

#[derive(PartialEq)]
pub enum Memory {
    Pageable,
    Pinned,
    Gpu(i32),
}

pub fn memory_at(address: usize) -> Memory {
    const ATTRIBUTES: [i32; 3] = [MEMORY_TYPE, IS_MANAGED, DEVICE_ORDINAL];
    const MEMORY_TYPE: i32 = 2;
    const IS_MANAGED: i32 = 8;
    const DEVICE_ORDINAL: i32 = 9;
    const HOST: i32 = 1;
    let mut values = [0; 3];
    let outputs = values.each_mut().map(std::ptr::from_mut);
    // SAFETY: the driver only looks the address up, and each of these attributes has at most 4 bytes.
    call(|cuda| unsafe { (cuda.cuPointerGetAttributes)(3, ATTRIBUTES.as_ptr(), outputs.as_ptr(), address) });
    match values {
        [0, ..] => Memory::Pageable,
        [HOST, 0, _] => Memory::Pinned,
        [.., gpu] => Memory::Gpu(gpu),
    }
}

/// Returns the GPU that owns an address, or None for host memory.
#[pyfunction]
pub fn gpu_of(address: usize) -> Option<i32> {
    match memory_at(address) {
        Memory::Gpu(gpu) => Some(gpu),
        _ => None,
    }
}

/// Makes later work on `waiting` wait for what is queued on `first`. A graph cannot wait for work outside it, and runs
/// whenever it is launched, so nothing is done for one.
#[pyfunction]
pub fn order_streams(py: Python<'_>, gpu: u8, first: usize, waiting: usize) -> PyResult<()> {
    const DISABLE_TIMING: u32 = 2;
    const ACTION: &str = "wait for the array's stream";
    Ok(py.detach(|| {
        let (_entered, mut event) = (Entered::gpu(gpu)?, 0);
        if stream_state(waiting) == StreamState::Capturing && stream_state(first) != StreamState::Capturing {
            return Ok(());
        }
        // SAFETY: both streams are alive, and the event is used only between its creation and its destruction.
        unsafe {
            check(ACTION, call(|cuda| (cuda.cuEventCreate)(&mut event, DISABLE_TIMING)))?;
            let ordered = check(ACTION, call(|cuda| (cuda.cuEventRecord)(event, first)))
                .and_then(|()| check(ACTION, call(|cuda| (cuda.cuStreamWaitEvent)(waiting, event, 0))));
            call(|cuda| (cuda.cuEventDestroy_v2)(event));
            ordered
        }
    })?)
}
