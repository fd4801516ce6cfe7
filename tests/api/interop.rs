//! cudarc's own copies of our buffers.

use crate::support::*;
use pinned::cudarc::driver::{CudaContext, CudaSlice, CudaStream, sys};
use pinned::{Buffer, Copier, ErrorKind::*, Pool};
use std::sync::Arc;
use std::time::Duration;

pub const LEN: usize = MIB / 4;

pub fn setting(stream: &Arc<CudaStream>) -> (Pool, Buffer<u32>, CudaSlice<u32>) {
    let pool = Pool::builder().block_size(MIB).max_blocks(1).build().unwrap();
    let buffer = Buffer::from_slice_in(&pattern(LEN, 1), &pool).unwrap();
    (pool, buffer, stream.alloc_zeros(LEN).unwrap())
}

/// Neither the copy nor the drop waits, and the block is not available until the copy has ended.
pub fn check_that_an_upload_is_recorded(stream: &Arc<CudaStream>) -> Outcome {
    let (pool, buffer, mut on_gpu) = setting(stream);
    let hold = HoldUp::new(stream);
    stream.memcpy_htod(&buffer, &mut on_gpu)?;
    assert_eq!(buffer.as_slice()?[1], pattern(2, 1)[1]);
    assert_fails(buffer.wait(Duration::ZERO), Timeout, "the GPU still uses it");
    drop(buffer);
    assert_eq!(pool.stats()?.pending_bytes, MIB);
    assert_fails(pool.acquire(MIB), Exhausted, "waiting on the GPU");
    hold.end_soon();
    pool.acquire_timeout(MIB, Duration::MAX)?.into_zeroed::<u32>()?;
    assert_eq!(stream.clone_dtoh(&on_gpu)?, pattern(LEN, 1));
    Ok(())
}

#[test]
#[ignore = "needs CUDA"]
fn an_upload_is_recorded_on_every_kind_of_stream() -> Outcome {
    let context = CudaContext::new(0)?;
    check_that_an_upload_is_recorded(&context.default_stream())?;
    check_that_an_upload_is_recorded(&context.per_thread_stream())?;
    check_that_an_upload_is_recorded(&context.new_stream()?)?;
    // SAFETY: the test uses one stream at a time.
    unsafe { context.disable_event_tracking() };
    check_that_an_upload_is_recorded(&context.new_stream()?)
}

#[test]
#[ignore = "needs CUDA"]
fn the_cpu_waits_for_the_copies_that_it_would_clash_with() -> Outcome {
    let stream = new_stream();
    let (_pool, mut buffer, mut on_gpu) = setting(&stream);
    HoldUp::new(&stream).end_soon();
    stream.memcpy_htod(&buffer, &mut on_gpu)?;
    buffer.as_mut_slice()?.fill(0);
    HoldUp::new(&stream).end_soon();
    stream.memcpy_dtoh(&on_gpu, &mut buffer)?;
    assert_eq!(buffer.as_slice()?, pattern(LEN, 1));
    buffer.as_mut_slice()?.fill(0);
    HoldUp::new(&stream).end_soon();
    stream.memcpy_dtoh(&on_gpu, &mut buffer)?;
    assert_eq!(buffer.into_bytes()?, pinned::bytemuck::cast_slice::<u32, u8>(&pattern(LEN, 1)));
    Ok(())
}

#[test]
#[ignore = "needs CUDA"]
fn copies_of_one_buffer_on_two_streams_keep_their_order() -> Outcome {
    let (first, copier) = (new_stream(), Copier::new()?);
    let second = first.context().new_stream()?;
    let (_pool, mut buffer, mut target) = setting(&second);
    let (mut source, mut spare) = (first.alloc_zeros(LEN)?, first.alloc_zeros(LEN)?);
    for (seed, copier_writes, copier_reads) in [(2, false, false), (3, true, false), (4, false, true), (5, true, true)]
    {
        let write = |from: &CudaSlice<u32>, buffer: &mut Buffer<u32>| match copier_writes {
            true => copier.download(from, buffer, &first).unwrap(),
            false => first.memcpy_dtoh(from, buffer).unwrap(),
        };
        first.memcpy_htod(&pattern(LEN, seed), &mut source)?;
        HoldUp::new(&first).end_soon();
        write(&source, &mut buffer);
        first.memcpy_htod(&buffer, &mut spare)?;
        first.memset_zeros(&mut source)?;
        // The read comes after the write. It is held up for longer, and the next write comes after it.
        for hold in [false, true] {
            hold.then(|| (second.synchronize().unwrap(), HoldUp::new(&second).end_soon()));
            match copier_reads {
                true => copier.upload(&buffer, &mut target, &second)?,
                false => second.memcpy_htod(&buffer, &mut target)?,
            }
            hold.then(|| write(&source, &mut buffer));
            assert_eq!(second.clone_dtoh(&target)?, pattern(LEN, seed));
        }
        buffer.as_mut_slice()?;
    }
    Ok(())
}

#[test]
#[ignore = "needs CUDA"]
fn a_stream_that_joins_a_capture_within_a_copy_frees_nothing_under_the_graph() -> Outcome {
    let (origin, copier) = (new_stream(), Copier::new()?);
    let joiners = [origin.context().new_stream()?, origin.context().new_stream()?];
    let (pool, buffer, _) = setting(&origin);
    // SAFETY: it is zeroed before it is read. It is never dropped, which would wait for its captured events.
    let on_gpu = Box::leak(Box::new(unsafe { origin.alloc::<u32>(LEN) }?));
    let other_pool = Pool::builder().initial_bytes(2 * MIB).build()?;
    origin.synchronize()?;
    begin_capture(&origin);
    origin.memset_zeros(on_gpu)?;
    assert_fails(copier.download_new(on_gpu, &other_pool, &joiners[0]), Unsupported, "cannot fill a new buffer");
    joiners[1].memcpy_htod(&buffer, on_gpu)?;
    joiners.iter().try_for_each(|joiner| origin.join(joiner))?;
    let _graph = end_capture(&origin);
    assert_eq!(buffer.wait(Duration::ZERO).unwrap_err().cuda_code(), sys::CUresult::CUDA_ERROR_INVALID_VALUE as i32);
    drop(buffer);
    assert_eq!((pool.stats()?.quarantined_bytes, other_pool.stats()?.graph_bytes), (MIB, MIB));
    Ok(())
}

#[test]
#[ignore = "needs CUDA"]
fn a_use_outlasts_its_stream() -> Outcome {
    let lasting = new_stream();
    // SAFETY: the test orders the two streams itself.
    unsafe { lasting.context().disable_event_tracking() };
    let (pool, buffer, mut on_gpu) = setting(&lasting);
    lasting.synchronize()?;
    let brief = lasting.context().new_stream()?;
    let hold = HoldUp::new(&brief);
    brief.memcpy_htod(&buffer, &mut on_gpu)?;
    drop(brief);
    drop(buffer);
    assert_eq!(pool.stats()?.pending_bytes, MIB);
    drop(hold);
    pool.acquire_timeout(MIB, Duration::MAX)?.into_zeroed::<u32>()?;
    assert_eq!(lasting.clone_dtoh(&on_gpu)?, pattern(LEN, 1));
    Ok(())
}

#[test]
#[ignore = "needs CUDA"]
fn each_threads_default_stream_is_followed_apart() -> Outcome {
    let context = CudaContext::new(0)?;
    let stream = context.per_thread_stream();
    let (_pool, buffer, mut mine) = setting(&stream);
    let mut theirs = stream.alloc_zeros::<u32>(LEN)?;
    stream.synchronize()?;
    let hold = HoldUp::new(&stream);
    stream.memcpy_htod(&buffer, &mut mine)?;
    let elsewhere = || stream.memcpy_htod(&buffer, &mut theirs).and_then(|()| stream.synchronize());
    std::thread::scope(|scope| scope.spawn(elsewhere).join().unwrap())?;
    assert_fails(buffer.wait(Duration::ZERO), Timeout, "the GPU still uses it");
    drop(hold);
    Ok(buffer.wait(Duration::MAX)?)
}

#[test]
#[ignore = "needs CUDA"]
fn no_number_of_copies_or_streams_makes_one_wait() -> Outcome {
    let first = new_stream();
    let (_pool, mut buffer, mut on_gpu) = setting(&first);
    let others: Vec<_> = (0..100).map(|_| first.context().new_stream()).collect::<Result<_, _>>()?;
    for stream in others.iter().chain([&first; 100]) {
        stream.memcpy_htod(&buffer, &mut on_gpu)?;
    }
    first.memset_zeros(&mut on_gpu)?;
    let hold = HoldUp::new(&first);
    first.memcpy_htod(&buffer, &mut on_gpu)?;
    hold.end_soon();
    buffer.as_mut_slice()?.fill(0);
    assert_eq!(first.clone_dtoh(&on_gpu)?, pattern(LEN, 1));
    Ok(())
}

#[test]
#[ignore = "needs CUDA"]
fn a_captured_copy_keeps_the_block_for_as_long_as_the_graph() -> Outcome {
    let stream = new_stream();
    // SAFETY: the test uses one stream.
    unsafe { stream.context().disable_event_tracking() };
    let (pool, mut buffer, mut on_gpu) = setting(&stream);
    begin_capture(&stream);
    stream.memcpy_htod(&buffer, &mut on_gpu)?;
    let graph = end_capture(&stream);
    assert_eq!(buffer.as_slice()?, pattern(LEN, 1));
    assert_fails(buffer.as_mut_slice().map(drop), Timeout, "a CUDA graph uses it");
    drop(buffer);
    assert_eq!(pool.stats()?.graph_bytes, MIB);
    graph.launch()?;
    assert_eq!(stream.clone_dtoh(&on_gpu)?, pattern(LEN, 1));
    drop(graph);
    eventually(|| pool.acquire(MIB).is_ok());
    Ok(())
}

#[test]
#[ignore = "needs CUDA"]
fn a_first_copy_leaves_another_streams_capture_and_the_context_as_they_were() -> Outcome {
    let stream = new_stream();
    let captured = stream.context().new_stream()?;
    // SAFETY: the streams share no memory.
    unsafe { stream.context().disable_event_tracking() };
    let ((_pool, mut buffer, mut on_gpu), mut other) = (setting(&stream), captured.alloc_zeros::<u32>(1)?);
    begin_capture(&captured);
    captured.memset_zeros(&mut other)?;
    stream.memcpy_htod(&buffer, &mut on_gpu)?;
    buffer.as_mut_slice()?.fill(0);
    stream.memcpy_htod(&buffer, &mut on_gpu)?;
    let dropped = std::thread::spawn(move || {
        drop(buffer);
        has_context()
    });
    assert!(!dropped.join().unwrap());
    end_capture(&captured).launch()?;
    Ok(captured.synchronize()?)
}

#[test]
#[ignore = "needs CUDA"]
fn a_stream_of_a_context_that_is_not_primary_is_waited_for_or_refused() -> Outcome {
    let stream = other_context().new_stream()?;
    let (pool, mut buffer, mut on_gpu) = setting(&stream);
    HoldUp::new(&stream).end_soon();
    stream.memcpy_htod(&buffer, &mut on_gpu)?;
    buffer.as_mut_slice()?.fill(0);
    assert_eq!(stream.clone_dtoh(&on_gpu)?, pattern(LEN, 1));
    assert_fails(buffer.release_after(&stream), Unsupported, "not of a primary context");
    assert_eq!(pool.stats()?.quarantined_bytes, MIB);
    let mut other = Buffer::<u8>::zeroed(1)?;
    assert_fails(other.record_read(&stream), Unsupported, "marked for quarantine");
    assert_fails(other.as_mut_slice().map(drop), Unsupported, "cannot be followed");
    pinned::invalidate()?;
    assert_eq!((pool.stats()?.quarantined_bytes, other.as_mut_slice()?.len()), (0, 1));
    Ok(())
}

#[test]
#[ignore = "needs CUDA"]
fn work_of_the_programs_own_can_be_recorded() -> Outcome {
    let stream = new_stream();
    let (pool, mut buffer, _on_gpu) = setting(&stream);
    let hold = HoldUp::new(&stream);
    buffer.record_read(&stream)?;
    assert!(buffer.as_slice().is_ok() && buffer.wait(Duration::ZERO).is_err());
    buffer.record_write(&stream)?;
    hold.end_soon();
    assert!(buffer.as_slice().is_ok() && buffer.wait(Duration::ZERO).is_ok());
    let _hold = HoldUp::new(&stream);
    buffer.release_after(&stream)?;
    assert_eq!(pool.stats()?.pending_bytes, MIB);
    Ok(())
}

#[test]
#[ignore = "needs CUDA"]
fn buffers_are_released_together() -> Outcome {
    let (pool, stream) = (Pool::builder().block_size(MIB).build()?, new_stream());
    let buffers = || [1, 0, 1].map(|len| Buffer::from_slice_in(&pattern(len, 1), &pool).unwrap());
    let (first, second) = (buffers(), buffers());
    Buffer::release_many_after(first, &stream)?;
    stream.synchronize()?;
    let hold = HoldUp::new(&stream);
    Buffer::release_many_after(second, &stream)?;
    assert_eq!((pool.stats()?.pending_bytes, pool.stats()?.in_use_bytes), (2 * MIB, 0));
    drop(hold);
    let unusable = other_context().new_stream()?;
    assert_fails(Buffer::release_many_after(buffers(), &unusable), Unsupported, "quarantine");
    assert_eq!(pool.stats()?.quarantined_bytes, 2 * MIB);
    Ok(())
}

#[test]
#[ignore = "needs CUDA"]
fn a_read_waits_for_no_other_read() -> Outcome {
    let first = new_stream();
    let second = first.context().new_stream()?;
    let ((_pool, mut buffer, mut on_gpu), mut other) = (setting(&first), second.alloc_zeros::<u32>(LEN)?);
    first.memcpy_dtoh(&on_gpu, &mut buffer)?;
    let _hold = HoldUp::new(&first);
    first.memcpy_htod(&buffer, &mut on_gpu)?;
    second.memcpy_htod(&buffer, &mut other)?;
    assert_eq!(second.clone_dtoh(&other)?, vec![0; LEN]);
    Ok(())
}
