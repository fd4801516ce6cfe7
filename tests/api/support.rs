//! Streams that a test can hold up, graphs, and the simulated driver's controls.

use pinned::cudarc::driver::{CudaContext, CudaStream, result, sys};
use pinned::{Copier, DeviceBuffer, Error, ErrorKind};
use std::ffi::{CStr, c_char, c_void};
use std::fmt::Debug;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

pub const MIB: usize = 1 << 20;
pub type Outcome = Result<(), Box<dyn std::error::Error>>;

/// Elements that differ from their neighbours, and from those of another seed.
pub fn pattern(len: usize, seed: u32) -> Vec<u32> {
    (0..len as u32).map(|index| index.wrapping_mul(0x9e37_79b9) ^ seed).collect()
}

#[track_caller]
pub fn assert_fails<T: Debug>(outcome: Result<T, impl Into<Error>>, kind: ErrorKind, words: &str) {
    let error = outcome.map_err(Into::<Error>::into).unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(words), "{:?}: {error}", error.kind());
}

#[track_caller]
pub fn eventually(condition: impl Fn() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < Duration::from_secs(10), "it never came true");
        std::thread::sleep(Duration::from_millis(1));
    }
}

pub fn new_stream() -> Arc<CudaStream> {
    CudaContext::new(0).unwrap().new_stream().unwrap()
}

/// A stream, a small copier, and `len` zeroes on the GPU.
pub fn setting(len: usize) -> (Arc<CudaStream>, Copier, DeviceBuffer<u32>) {
    let stream = new_stream();
    let on_gpu = DeviceBuffer::zeroed(len, &stream).unwrap();
    (stream, Copier::builder().gpu(0).threads(2).staging_bytes(8 * MIB).build().unwrap(), on_gpu)
}

pub fn has_context() -> bool {
    result::ctx::get_current().unwrap().is_some()
}

/// One that is not primary. cudarc can make one only with some of its features.
pub fn other_context() -> Arc<CudaContext> {
    let mut handle = std::ptr::null_mut();
    result::init().unwrap();
    // SAFETY: this is the call's signature, and cudarc gets a context that nothing else owns.
    unsafe {
        let create = sys::culib().get::<extern "C" fn(*mut sys::CUcontext, u32, i32) -> i32>(b"cuCtxCreate_v2");
        assert_eq!(create.unwrap()(&mut handle, 0, 0), 0);
        CudaContext::from_raw_context(0, 0, handle).unwrap()
    }
}

/// Nothing that is queued on the stream after this runs until it is dropped.
pub struct HoldUp(#[expect(dead_code, reason = "dropping it ends the wait")] mpsc::Sender<()>);

impl HoldUp {
    pub fn new(stream: &CudaStream) -> Self {
        unsafe extern "C" fn wait(receiver: *mut c_void) {
            // SAFETY: it is the box from below.
            let receiver = unsafe { Box::from_raw(receiver.cast::<mpsc::Receiver<()>>()) };
            if receiver.recv_timeout(Duration::from_secs(20)) == Err(mpsc::RecvTimeoutError::Timeout) {
                eprintln!("a call waited for a stream that was held up");
                std::process::abort();
            }
        }
        let (sender, receiver) = mpsc::channel::<()>();
        // SAFETY: the stream is live, and the function takes this box.
        unsafe { sys::cuLaunchHostFunc(stream.cu_stream(), Some(wait), Box::into_raw(Box::new(receiver)).cast()) }
            .result()
            .unwrap();
        Self(sender)
    }

    /// Ends a little later, so that a call can be seen to wait.
    pub fn end_soon(self) {
        std::thread::spawn(move || {
            std::thread::sleep(Duration::from_millis(100));
            drop(self);
        });
    }
}

/// Begins a capture in the mode that the library's own calls could ruin most easily.
pub fn begin_capture(stream: &CudaStream) {
    stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
}

pub fn end_capture(stream: &Arc<CudaStream>) -> pinned::cudarc::driver::CudaGraph {
    let flags = sys::CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
    stream.end_capture(flags).unwrap().unwrap()
}

/// Has the simulated driver fail the next `count` calls whose name starts with `prefix`.
pub fn fail(prefix: &CStr, count: u64, code: i32) {
    // SAFETY: this is the signature of the simulation's function.
    unsafe { sys::culib().get::<extern "C" fn(*const c_char, u64, u64, i32)>(b"sim_fail") }.unwrap()(
        prefix.as_ptr(),
        0,
        count,
        code,
    );
}

/// One of the simulated driver's counts.
pub fn count(what: &CStr) -> u64 {
    // SAFETY: this is the signature of the simulation's function.
    unsafe { sys::culib().get::<extern "C" fn(*const c_char) -> u64>(b"sim_count") }.unwrap()(what.as_ptr())
}
