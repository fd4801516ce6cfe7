//! Our own calls to `libcuda.so.1`. Only the program initialises it.

use crate::loader::{self, Address, Module, functions};
use crate::reason::{Attempt, Reason, require};
use std::ffi::{CStr, c_char};
use std::ptr::null_mut;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

/// A `CUresult`.
pub type Code = i32;
pub type Stream = usize;

const SONAME: &CStr = c"libcuda.so.1";

pub const SUCCESS: Code = 0;
pub const INVALID_VALUE: Code = 1;
const INVALID_CONTEXT: Code = 201;
pub const NOT_FOUND: Code = 500;
const NOT_READY: Code = 600;
const CONTEXT_IS_DESTROYED: Code = 709;
pub const UNKNOWN: Code = 999;

pub const LEGACY_STREAM: Stream = 1;
pub const PER_THREAD_STREAM: Stream = 2;

functions! {
    struct Functions {
        cuCtxGetCurrent(context: &mut usize) -> Code;
        cuCtxGetId(context: usize, id: &mut u64) -> Code;
        cuCtxGetDevice(device: &mut i32) -> Code;
        cuDeviceGetAttribute(value: &mut i32, attribute: i32, device: i32) -> Code;
        cuPointerGetAttributes(count: u32, attributes: *const i32, values: *const *mut u32, address: usize) -> Code;
        cuMemFreeHost(block: usize) -> Code;
        cuMemHostRegister_v2(start: usize, size: usize, flags: u32) -> Code;
        cuMemHostUnregister(start: usize) -> Code;
        cuThreadExchangeStreamCaptureMode(mode: &mut i32) -> Code;
        cuStreamIsCapturing(stream: Stream, status: &mut i32) -> Code;
        cuStreamGetCtx(stream: Stream, context: &mut usize) -> Code;
        cuStreamSynchronize(stream: Stream) -> Code;
        cuEventCreate(event: &mut usize, flags: u32) -> Code;
        cuEventRecord(event: usize, stream: Stream) -> Code;
        cuEventQuery(event: usize) -> Code;
        cuEventDestroy_v2(event: usize) -> Code;
    }
}

functions! {
    struct GreenFunctions {
        cuStreamGetCtx_v2(stream: Stream, primary: &mut usize, green: &mut usize) -> Code;
    }
}

functions! {
    struct LookupFunctions {
        cuGetProcAddress(name: *const c_char, out: &mut Address, version: i32, flags: u64) -> Code;
    }
}

pub struct Driver {
    calls: Functions,
    /// `None` for a driver that has no green contexts.
    green: Option<GreenFunctions>,
}

/// A context, from its creation until it is destroyed or reset. After a reset, the handle has another id.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct ContextId {
    handle: usize,
    id: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum MemoryKind {
    /// Unknown to the driver.
    Pageable,
    Gpu,
    PinnedOrManaged,
}

/// Returns the driver's library, if the program has loaded it.
pub fn module() -> Option<Module> {
    static MODULE: OnceLock<Module> = OnceLock::new();
    if let Some(&module) = MODULE.get() {
        return Some(module);
    }
    let module = Module::open(SONAME, libc::RTLD_NOLOAD).ok()?;
    Some(*MODULE.get_or_init(|| module))
}

/// Loads the driver's library on the program's behalf, and returns whether there is one.
#[cold]
pub fn load() -> bool {
    Module::open(SONAME, 0).is_ok()
}

pub fn get() -> Attempt<&'static Driver> {
    static DRIVER: OnceLock<Option<Driver>> = OnceLock::new();
    let module = module().ok_or(Reason::Refused)?;
    // SAFETY: cuda.h declares these functions so.
    let load = || unsafe {
        Some(Driver { calls: Functions::resolve(module).ok()?, green: GreenFunctions::resolve(module).ok() })
    };
    loader::load_once(&DRIVER, load).as_ref().ok_or(Reason::OldDriver)
}

/// Returns the driver's own answer to `cuGetProcAddress`.
pub fn proc_address(name: &CStr, version: i32, flags: u64) -> Option<Address> {
    let mut found = null_mut();
    // SAFETY: cuda.h declares the function so, and the name is a C string.
    let code = unsafe {
        (LookupFunctions::resolve(module()?).ok()?.cuGetProcAddress)(name.as_ptr(), &mut found, version, flags)
    };
    (code == SUCCESS && !found.is_null()).then_some(found)
}

fn check(code: Code) -> Attempt {
    require(code == SUCCESS, Reason::Refused)
}

fn as_result(code: Code) -> Result<(), Code> {
    if code == SUCCESS { Ok(()) } else { Err(code) }
}

impl Driver {
    pub fn current_context(&self) -> Attempt<ContextId> {
        let (mut handle, mut id) = (0, 0);
        // SAFETY: it only writes the handle.
        check(unsafe { (self.calls.cuCtxGetCurrent)(&mut handle) })?;
        // SAFETY: the handle is the driver's, or NULL.
        check(unsafe { (self.calls.cuCtxGetId)(handle, &mut id) })?;
        Ok(ContextId { handle, id })
    }

    /// Returns whether the context was destroyed or reset. A driver that is shutting down fails in another way, and
    /// leaves the context's memory to the end of the process.
    pub fn has_ended(&self, context: ContextId) -> bool {
        let mut id = 0;
        // SAFETY: the handle came from the driver, which answers for a destroyed one with an error.
        match unsafe { (self.calls.cuCtxGetId)(context.handle, &mut id) } {
            SUCCESS => id != context.id,
            code => matches!(code, INVALID_CONTEXT | CONTEXT_IS_DESTROYED),
        }
    }

    /// Returns a `CUdevice_attribute` of the current GPU.
    pub fn attribute(&self, attribute: i32) -> Attempt<i32> {
        let (mut device, mut value) = (0, 0);
        // SAFETY: it only writes the device.
        check(unsafe { (self.calls.cuCtxGetDevice)(&mut device) })?;
        // SAFETY: it only writes the value.
        check(unsafe { (self.calls.cuDeviceGetAttribute)(&mut value, attribute, device) }).map(|()| value)
    }

    pub fn is_current_context_green(&self) -> Attempt<bool> {
        let Some(calls) = &self.green else { return Ok(false) };
        let mut green = 0;
        // SAFETY: the default streams always exist, and this one is not being captured.
        unsafe {
            self.check_not_capturing(LEGACY_STREAM)?;
            check((calls.cuStreamGetCtx_v2)(LEGACY_STREAM, &mut 0, &mut green))?;
        }
        Ok(green != 0)
    }

    pub fn memory_kind(&self, address: usize) -> Attempt<MemoryKind> {
        const MEMORY_TYPE_AND_IS_MANAGED: [i32; 2] = [2, 8];
        let (mut memory_type, mut managed) = (0, 0);
        let (attributes, values) = (MEMORY_TYPE_AND_IS_MANAGED, [&raw mut memory_type, &raw mut managed]);
        // SAFETY: neither value is longer than 32 bits.
        check(unsafe { (self.calls.cuPointerGetAttributes)(2, attributes.as_ptr(), values.as_ptr(), address) })?;
        Ok(match (memory_type, managed) {
            (0, 0) => MemoryKind::Pageable,
            (2, 0) => MemoryKind::Gpu,
            _ => MemoryKind::PinnedOrManaged,
        })
    }

    /// Fails as pinning or unpinning would on this thread, and with the same effect on a capture that forbids them.
    ///
    /// The library makes those calls in relaxed capture mode, and so would succeed where the program's must not.
    pub fn check_may_pin(&self) -> Result<(), Code> {
        // SAFETY: freeing NULL passes the same checks as any free, and then does nothing.
        as_result(unsafe { (self.calls.cuMemFreeHost)(0) })
    }

    /// Registers memory in the current context, as the library would.
    ///
    /// # Safety
    /// The range stays mapped while it is registered.
    pub unsafe fn register(&self, start: usize, size: usize) -> Attempt {
        const PORTABLE_AND_MAPPED: u32 = 3;
        // SAFETY: passed on to the caller.
        check(unsafe { (self.calls.cuMemHostRegister_v2)(start, size, PORTABLE_AND_MAPPED) })
    }

    /// Waits for running kernels. It needs no current context.
    pub fn unregister(&self, start: usize) -> Result<(), Code> {
        // SAFETY: it only looks the address up.
        as_result(unsafe { (self.calls.cuMemHostUnregister)(start) })
    }

    /// Runs `work` in relaxed capture mode, in which waiting for a stream does not invalidate the capture of another.
    pub fn relaxed<T>(&self, work: impl FnOnce() -> Attempt<T>) -> Attempt<T> {
        const RELAXED: i32 = 2;
        let mut mode = RELAXED;
        // SAFETY: it only swaps the thread's mode.
        let mut exchange = || check(unsafe { (self.calls.cuThreadExchangeStreamCaptureMode)(&mut mode) });
        exchange()?;
        let outcome = work();
        let _ = exchange();
        outcome
    }

    /// # Safety
    /// The stream is live.
    pub unsafe fn check_not_capturing(&self, stream: Stream) -> Attempt {
        const STREAM_CAPTURE_IMPLICIT: Code = 906;
        let mut status = 0;
        // SAFETY: passed on to the caller.
        let code = unsafe { (self.calls.cuStreamIsCapturing)(stream, &mut status) };
        require(status == 0 && code != STREAM_CAPTURE_IMPLICIT, Reason::Capture).and(check(code))
    }

    /// # Safety
    /// The stream is live.
    pub unsafe fn is_stream_of(&self, stream: Stream, context: ContextId) -> Attempt<bool> {
        let mut handle = 0;
        // SAFETY: passed on to the caller.
        check(unsafe { (self.calls.cuStreamGetCtx)(stream, &mut handle) }).map(|()| handle == context.handle)
    }

    /// # Safety
    /// The stream is live, and is not being captured.
    pub unsafe fn synchronize(&self, stream: Stream) -> Attempt {
        // SAFETY: passed on to the caller.
        check(unsafe { (self.calls.cuStreamSynchronize)(stream) })
    }

    /// Returns whether new work on `stream` could start within `patience`. Unlike a query of the stream, an event also
    /// waits for the legacy default stream, where that is ordered with it.
    ///
    /// # Safety
    /// The stream is live, is of the current context, and is not being captured.
    pub unsafe fn becomes_idle(&self, stream: Stream, patience: Duration) -> Attempt<bool> {
        const DISABLE_TIMING: u32 = 2;
        let (mut event, start) = (0, Instant::now());
        // SAFETY: the event lives for this call, and the driver keeps it until its work has ended.
        unsafe {
            check((self.calls.cuEventCreate)(&mut event, DISABLE_TIMING))?;
            let poll = || loop {
                match (self.calls.cuEventQuery)(event) {
                    NOT_READY if start.elapsed() < patience => std::hint::spin_loop(),
                    NOT_READY => return Ok(false),
                    code => return check(code).map(|()| true),
                }
            };
            let outcome = check((self.calls.cuEventRecord)(event, stream)).and_then(|()| poll());
            (self.calls.cuEventDestroy_v2)(event);
            outcome
        }
    }
}
