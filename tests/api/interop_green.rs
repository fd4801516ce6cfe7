//! Streams of green contexts.

use crate::interop::{LEN, check_that_an_upload_is_recorded, setting};
use crate::support::*;
use pinned::cudarc::driver::{CudaContext, CudaStream, result, sys};
use pinned::{Buffer, Copier, DeviceBuffer};
use std::ptr::null_mut;
use std::sync::Arc;

/// Calls the driver by name, since cudarc has these calls only with some of its features.
macro_rules! cu {
    ($name:ident($($argument:expr => $type:ty),*)) => {{
        // SAFETY: this is the call's signature, and each pointer is to a value that is large enough.
        let code = unsafe {
            sys::culib().get::<unsafe extern "C" fn($($type),*) -> i32>(stringify!($name).as_bytes()).unwrap()($($argument),*)
        };
        assert_eq!(code, 0, stringify!($name));
    }};
}

/// A green context of a few multiprocessors. It is never dropped, since cudarc would destroy it by the wrong call.
fn green_context() -> Arc<CudaContext> {
    type Resource = [u64; 64];
    let [mut whole, mut part, mut rest]: [Resource; 3] = [[0; 64]; 3];
    let (mut parts, mut descriptor, mut green, mut handle) = (1, 0, 0, null_mut());
    std::mem::forget(CudaContext::new(0).unwrap());
    cu!(cuDeviceGetDevResource(0 => i32, &mut whole => *mut Resource, 1 => i32));
    cu!(cuDevSmResourceSplitByCount(
        &mut part => *mut Resource, &mut parts => *mut u32, &whole => *const Resource, &mut rest => *mut Resource,
        0 => u32, 16 => u32
    ));
    cu!(cuDevResourceGenerateDesc(&mut descriptor => *mut usize, &mut part => *mut Resource, 1 => u32));
    cu!(cuGreenCtxCreate(&mut green => *mut usize, descriptor => usize, 0 => i32, 1 => u32));
    cu!(cuCtxFromGreenCtx(&mut handle => *mut sys::CUcontext, green => usize));
    // SAFETY: the context is live, and nothing else owns it.
    let context = unsafe { CudaContext::from_raw_context(0, 0, handle) }.unwrap();
    std::mem::forget(context.clone());
    context
}

/// A green context's own stream, its NULL stream, and the first again as a stream of the primary context.
fn green_streams() -> [Arc<CudaStream>; 3] {
    let context = green_context();
    let stream = context.new_stream().unwrap();
    std::mem::forget(stream.clone());
    // SAFETY: the stream is never destroyed, and takes the primary context's events and memory.
    let wrapped = unsafe { CudaContext::new(0).unwrap().wrap_borrowed_stream(stream.cu_stream()) };
    [stream, context.default_stream(), wrapped]
}

#[test]
#[ignore = "needs green contexts"]
fn cudarcs_copy_on_a_green_stream_is_recorded() -> Outcome {
    for stream in green_streams() {
        check_that_an_upload_is_recorded(&stream)?;
        assert_eq!(result::ctx::get_current()?, Some(stream.context().cu_ctx()));
    }
    Ok(())
}

#[test]
#[ignore = "needs green contexts"]
fn our_own_calls_take_a_green_stream() -> Outcome {
    let (streams, copier) = (green_streams(), Copier::new()?);
    for stream in streams {
        let (pool, buffer, _) = setting(&stream);
        let (mut on_gpu, mut back) = (DeviceBuffer::zeroed(LEN, &stream)?, Buffer::zeroed(LEN)?);
        let hold = HoldUp::new(&stream);
        copier.upload(&buffer, &mut on_gpu, &stream)?;
        copier.download(&on_gpu, &mut back, &stream)?;
        buffer.release_after(&stream)?;
        assert_eq!(pool.stats()?.pending_bytes, MIB);
        assert_eq!(result::ctx::get_current()?, Some(stream.context().cu_ctx()));
        hold.end_soon();
        assert_eq!(back.as_slice()?, pattern(LEN, 1));
        stream.synchronize()?;
        assert_eq!((pool.stats()?.pending_bytes, pool.stats()?.quarantined_bytes), (0, 0));
    }
    Ok(())
}
