//! What becomes of a buffer when following its copies fails, and what following them costs.

use crate::interop::{LEN, check_that_an_upload_is_recorded, setting};
use crate::support::*;
use pinned::cudarc::driver::{DriverError, sys};
use pinned::{Buffer, Copier, ErrorKind::*};
use std::time::Duration;

#[test]
#[ignore = "needs the simulated driver"]
fn a_copy_whose_event_is_not_recorded_is_quarantined_and_the_next_is_followed() -> Outcome {
    let stream = new_stream();
    // SAFETY: the test uses one stream.
    unsafe { stream.context().disable_event_tracking() };
    let (pool, mut buffer, mut on_gpu) = setting(&stream);
    let mut bystander = Buffer::zeroed(LEN)?;
    stream.memcpy_dtoh(&on_gpu, &mut bystander)?;
    fail(c"cuEventRecord", 1, 999);
    stream.memcpy_htod(&buffer, &mut on_gpu)?;
    assert_fails(buffer.as_mut_slice().map(drop), Cuda, "cannot be followed");
    drop(buffer);
    assert_eq!((pool.stats()?.quarantined_bytes, bystander.as_slice()?[0]), (MIB, 0));
    check_that_an_upload_is_recorded(&stream)
}

#[test]
#[ignore = "needs the simulated driver"]
fn events_are_reused() -> Outcome {
    let stream = new_stream();
    let (pool, buffer, mut on_gpu) = setting(&stream);
    drop(buffer);
    for _ in 0..200 {
        let buffer = pool.acquire_timeout(4, Duration::MAX)?.into_zeroed()?;
        stream.memcpy_htod(&buffer, &mut on_gpu)?;
    }
    assert!(count(c"events") < 10, "{}", count(c"events"));
    Ok(())
}

#[test]
#[ignore = "needs the simulated driver"]
fn a_copy_that_cannot_be_marked_or_waited_for_is_quarantined() -> Outcome {
    for (stream, call) in [(new_stream(), c"cuEventCreate"), (other_context().new_stream()?, c"cuStreamSynchronize")] {
        let (pool, mut buffer, on_gpu) = setting(&stream);
        fail(call, 1, 999);
        stream.memcpy_dtoh(&on_gpu, &mut buffer)?;
        drop(buffer);
        assert_eq!(pool.stats()?.quarantined_bytes, MIB);
    }
    Ok(())
}

#[test]
#[ignore = "needs the simulated driver"]
fn no_event_from_before_a_reset_is_used() -> Outcome {
    check_that_an_upload_is_recorded(&new_stream())?;
    // SAFETY: nothing of the context is left.
    unsafe { sys::cuDevicePrimaryCtxReset_v2(0) }.result()?;
    pinned::invalidate()?;
    check_that_an_upload_is_recorded(&new_stream())
}

#[test]
#[ignore = "needs the simulated driver"]
fn a_use_on_a_stream_that_cannot_be_asked_is_quarantined() -> Outcome {
    let stream = new_stream();
    let (pool, buffer, _on_gpu) = setting(&stream);
    fail(c"cuStream", 2, 999);
    assert_fails(buffer.record_read(&stream), Cuda, "marked for quarantine");
    drop(buffer);
    assert_eq!(pool.stats()?.quarantined_bytes, MIB);
    Ok(())
}

#[test]
#[ignore = "needs the simulated driver"]
fn writes_on_many_streams_leave_few_marks() -> Outcome {
    let first = new_stream();
    let (_pool, mut buffer, on_gpu) = setting(&first);
    let streams: Vec<_> = (0..40).map(|_| first.context().new_stream()).collect::<Result<_, _>>()?;
    for stream in &streams {
        stream.memcpy_dtoh(&on_gpu, &mut buffer)?;
        buffer.as_slice()?;
    }
    assert!(count(c"events") < 10, "{}", count(c"events"));
    Ok(())
}

#[test]
#[ignore = "needs CUDA"]
fn a_copier_leaves_the_programs_own_error_to_it() -> Outcome {
    let (stream, copier) = (new_stream(), Copier::new()?);
    let (buffer, mut on_gpu) = (Buffer::<u8>::zeroed(1)?, pinned::DeviceBuffer::zeroed(1, &stream)?);
    let earlier = Err(DriverError(sys::CUresult::CUDA_ERROR_INVALID_VALUE));
    stream.context().record_err(earlier);
    (0..2).try_for_each(|_| copier.upload(&buffer, &mut on_gpu, &stream))?;
    assert_eq!(stream.context().check_err(), earlier);
    Ok(())
}
