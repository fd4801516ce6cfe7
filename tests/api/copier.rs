use crate::support::*;
use pinned::cudarc::driver::CudaContext;
use pinned::{Buffer, Copier, DeviceBuffer, ErrorKind::*, Memory, Part, Pool};
use std::io::Write;
use std::mem::MaybeUninit;

const LEN: usize = MIB / 4;

#[test]
#[ignore = "needs CUDA"]
fn slices_of_any_length_go_up_and_come_back_into_uninitialised_memory() -> Outcome {
    let (stream, copier, mut on_gpu) = setting(5 * MIB);
    for len in [0, 1, 1000, LEN + 1, 5 * MIB] {
        let (elements, mut view) = (pattern(len, len as u32), on_gpu.view_mut(..len)?);
        copier.upload_slice(&elements, &mut view, &stream)?;
        let (mut room, mut slice) = (vec![MaybeUninit::uninit(); len], vec![0; len]);
        assert_eq!(copier.download_uninit(&view, &mut room, &stream)?, elements);
        assert_eq!(copier.download_vec(&view, &stream)?, elements);
        assert_eq!(copier.download_new(&view, &Memory::new(), &stream)?.as_slice()?, elements);
        copier.download_slice(&view, &mut slice, &stream)?;
        assert_eq!(slice, elements);
    }
    Ok(())
}

#[test]
#[ignore = "needs CUDA"]
fn a_buffer_is_copied_without_a_wait_and_both_ends_are_kept() -> Outcome {
    let ((stream, copier, mut on_gpu), pool) = (setting(LEN), Pool::builder().initial_bytes(2 * MIB).build()?);
    let hold = HoldUp::new(&stream);
    copier.upload(&Buffer::from_slice_in(&pattern(LEN, 1), &pool)?, &mut on_gpu, &stream)?;
    let back = copier.download_new(&on_gpu, &pool, &stream)?;
    drop(on_gpu);
    assert_eq!((pool.stats()?.pending_bytes, pinned::device_stats(0)?.pending_bytes), (MIB, MIB));
    hold.end_soon();
    assert_eq!(back.as_slice()?, pattern(LEN, 1));
    stream.synchronize()?;
    assert_eq!(pinned::device_trim(0, 0)?, MIB);
    Ok(())
}

#[test]
#[ignore = "needs CUDA"]
fn a_bare_slice_of_pinned_memory_is_the_callers_again_on_return() -> Outcome {
    let ((stream, copier, mut on_gpu), mut buffer) = (setting(LEN), Buffer::from_slice(&pattern(LEN, 1))?);
    let slice = buffer.as_mut_slice()?;
    HoldUp::new(&stream).end_soon();
    copier.upload_slice(slice, &mut on_gpu, &stream)?;
    slice.fill(0);
    HoldUp::new(&stream).end_soon();
    copier.download_slice(&on_gpu, slice, &stream)?;
    assert_eq!(slice, pattern(LEN, 1));
    Ok(())
}

#[test]
#[ignore = "needs the simulated driver"]
fn a_failed_wait_for_a_bare_slice_becomes_one_for_the_whole_gpu() -> Outcome {
    let ((stream, copier, on_gpu), mut buffer) = (setting(LEN), Buffer::from_slice(&pattern(LEN, 1))?);
    let slice = buffer.as_mut_slice()?;
    HoldUp::new(&stream).end_soon();
    fail(c"cuStreamSynchronize", 1, 999);
    assert_fails(copier.download_slice(&on_gpu, slice, &stream), Cuda, "cannot download");
    assert_eq!(slice, vec![0; LEN]);
    Ok(())
}

#[test]
#[ignore = "needs CUDA"]
fn a_device_buffer_never_shows_what_it_held_before() -> Outcome {
    let (stream, copier, mut on_gpu) = setting(LEN);
    copier.upload_slice(&pattern(LEN, 1), &mut on_gpu, &stream)?;
    stream.synchronize()?;
    let address = on_gpu.device_ptr();
    drop(on_gpu);
    let again = DeviceBuffer::<u32>::zeroed(LEN, &stream)?;
    assert_eq!((again.device_ptr(), again.gpu(), copier.download_vec(&again, &stream)?), (address, 0, vec![0; LEN]));
    let units = DeviceBuffer::<()>::zeroed(7, &stream)?;
    assert_eq!((copier.download_vec(&units.view(2..)?, &stream)?.len(), units.record_use(&stream)?), (5, ()));
    pinned::device_set_limits(0, Some(MIB), None)?;
    assert_fails(DeviceBuffer::<u8>::zeroed(1, &stream), Exhausted, "raise the limit");
    assert_fails(DeviceBuffer::<u64>::zeroed(usize::MAX, &stream), TooLarge, "more than any machine has");
    Ok(())
}

#[test]
#[ignore = "needs CUDA"]
fn views_are_checked_for_range_size_and_alignment() -> Outcome {
    let (stream, copier, mut on_gpu) = setting(8);
    copier.upload_slice(&[u64::MAX], &mut on_gpu.view_mut(2..=3)?.cast()?, &stream)?;
    assert_eq!(copier.download_vec(&on_gpu.view(1..)?.view(..3)?, &stream)?, [0, u32::MAX, u32::MAX]);
    assert!(on_gpu.view(8..)?.is_empty());
    assert_fails(on_gpu.view(..9), InvalidArgument, "0..9 is not a range within 8 elements");
    assert_fails(on_gpu.view(9..), InvalidArgument, "9..8");
    assert_fails(on_gpu.view_mut(..=usize::MAX), InvalidArgument, "not a range");
    assert_fails(on_gpu.view(1..3)?.cast::<u64>(), InvalidArgument, "not aligned");
    assert_fails(on_gpu.view(..3)?.cast::<u64>(), InvalidArgument, "not a whole number");
    let unequal = "the source has 7 elements and the destination 8";
    assert_fails(copier.upload_slice(&[0; 7], &mut on_gpu, &stream), InvalidArgument, unequal);
    assert_fails(copier.download(&on_gpu.view(1..)?, &mut Buffer::zeroed(8)?, &stream), InvalidArgument, unequal);
    Ok(())
}

#[test]
#[ignore = "needs CUDA"]
fn parts_are_scattered_and_gathered_or_none_is() -> Outcome {
    let ((stream, copier, mut on_gpu), elements) = (setting(64 * 1024), pattern(64 * 1024, 1));
    let (cache, mut back) = (Buffer::from_slice(&elements)?, Buffer::zeroed(elements.len())?);
    let mut parts: Vec<_> = (0..64).map(|page| Part { from: page * 1024, to: (63 - page) * 1024, len: 1024 }).collect();
    copier.upload_parts(&cache, &mut on_gpu, &parts, &stream)?;
    assert_eq!(copier.download_vec(&on_gpu.view(..1024)?, &stream)?, elements[63 * 1024..]);
    parts.push(Part { from: 0, to: usize::MAX, len: 2 });
    assert_fails(copier.download_parts(&on_gpu, &mut back, &parts, &stream), InvalidArgument, "parts[64]");
    let beyond = [Part { from: elements.len(), to: 0, len: 1 }];
    assert_fails(copier.upload_parts(&cache, &mut on_gpu, &beyond, &stream), InvalidArgument, "parts[0]");
    assert!(back.as_slice()?.iter().all(|&element| element == 0));
    HoldUp::new(&stream).end_soon();
    copier.download_parts(&on_gpu, &mut back, &parts[..64], &stream)?;
    assert_eq!(back.as_slice()?, elements);
    Ok(())
}

#[test]
#[ignore = "needs CUDA"]
fn a_file_fills_a_slice_of_cudarcs() -> Outcome {
    let ((stream, copier, _), elements, mut file) = (setting(0), pattern(LEN, 1), tempfile::tempfile()?);
    file.write_all(pinned::bytemuck::cast_slice(&elements))?;
    let mut on_gpu = stream.alloc_zeros::<u32>(LEN)?;
    copier.upload_file(&file, 4, &mut on_gpu.slice_mut(1..), &stream)?;
    assert_eq!(copier.download_vec(&on_gpu.slice(1..), &stream)?, elements[1..]);
    assert_fails(copier.upload_file(&file, 4, &mut on_gpu, &stream), Io, "offset");
    Ok(())
}

#[test]
#[ignore = "needs CUDA"]
fn a_default_stream_works_on_a_thread_without_a_context_and_leaves_it_so() -> Outcome {
    let (stream, copier) = (CudaContext::new(0)?.default_stream(), Copier::builder().no_kernel().build()?);
    let work = || {
        let mut on_gpu = DeviceBuffer::zeroed(3, &stream)?;
        copier.upload(&Buffer::from_slice(&[1u8, 2, 3])?, &mut on_gpu, &stream)?;
        let back = copier.download_vec(&on_gpu, &stream)?;
        Ok::<_, pinned::Error>((back, has_context()))
    };
    assert_eq!(std::thread::scope(|scope| scope.spawn(work).join().unwrap())?, (vec![1, 2, 3], false));
    Ok(())
}

#[test]
#[ignore = "needs CUDA"]
fn a_graph_captures_whole_buffers_only() -> Outcome {
    let ((stream, copier, on_gpu), mut buffer) = (setting(LEN), Buffer::from_slice(&pattern(LEN, 1))?);
    begin_capture(&stream);
    assert_fails(copier.download_slice(&on_gpu, buffer.as_mut_slice()?, &stream), Unsupported, "outlive the borrow");
    assert_fails(copier.download_new(&on_gpu, &Memory::new(), &stream), Unsupported, "cannot fill a new buffer");
    assert_fails(DeviceBuffer::<u8>::zeroed(1, &stream), Unsupported, "cannot fill a new buffer");
    copier.download(&on_gpu, &mut buffer, &stream)?;
    let graph = end_capture(&stream);
    graph.launch()?;
    assert_fails(buffer.as_slice().map(drop), Timeout, "a CUDA graph uses it");
    stream.synchronize()?;
    drop(graph);
    assert_eq!(buffer.as_slice()?, vec![0; LEN]);
    Ok(())
}

#[test]
#[ignore = "needs CUDA"]
fn the_cpu_writes_only_after_an_upload_of_all_or_part() -> Outcome {
    let (stream, copier, mut on_gpu) = setting(LEN);
    for whole in [true, false] {
        let mut buffer = Buffer::from_slice(&pattern(LEN, whole.into()))?;
        HoldUp::new(&stream).end_soon();
        match whole {
            true => copier.upload(&buffer, &mut on_gpu, &stream)?,
            false => copier.upload_parts(&buffer, &mut on_gpu, &[Part { from: 0, to: 0, len: LEN }], &stream)?,
        }
        buffer.as_mut_slice()?.fill(0);
        assert_eq!(copier.download_vec(&on_gpu, &stream)?, pattern(LEN, whole.into()));
    }
    Ok(())
}

#[test]
#[ignore = "needs CUDA"]
fn cudarc_orders_its_own_work_after_a_copiers() -> Outcome {
    let (stream, copier, _) = setting(0);
    let (other, buffer) = (stream.context().new_stream()?, Buffer::from_slice(&pattern(LEN, 1))?);
    let mut on_gpu = stream.alloc_zeros(LEN)?;
    HoldUp::new(&stream).end_soon();
    copier.upload(&buffer, &mut on_gpu, &stream)?;
    assert_eq!(other.clone_dtoh(&on_gpu)?, pattern(LEN, 1));
    Ok(())
}

#[test]
#[ignore = "needs CUDA"]
fn a_device_buffer_is_not_reused_under_its_zeroing_or_a_recorded_use() -> Outcome {
    let (stream, _copier, used) = setting(LEN);
    drop(DeviceBuffer::<u32>::zeroed(LEN, &stream)?);
    stream.synchronize()?;
    let _hold = HoldUp::new(&stream);
    drop(DeviceBuffer::<u32>::zeroed(LEN, &stream)?);
    used.record_use(&stream)?;
    drop(used);
    assert_eq!(pinned::device_stats(0)?.pending_bytes, 2 * MIB);
    Ok(())
}

#[test]
#[ignore = "needs CUDA"]
fn a_graph_never_reads_a_new_buffer_before_it_is_filled() -> Outcome {
    let ((stream, copier, source), pool) = (setting(LEN), Pool::builder().block_size(MIB).max_blocks(1).build()?);
    let captured = stream.context().new_stream()?;
    let mut target = DeviceBuffer::zeroed(LEN, &captured)?;
    pool.acquire(MIB)?.into_filled(0xdead_u32)?;
    HoldUp::new(&stream).end_soon();
    let fresh = copier.download_new(&source, &pool, &stream)?;
    begin_capture(&captured);
    copier.upload(&fresh, &mut target, &captured)?;
    let graph = end_capture(&captured);
    graph.launch()?;
    assert_eq!(copier.download_vec(&target, &captured)?, vec![0; LEN]);
    Ok(())
}

#[test]
#[ignore = "needs CUDA"]
fn a_graph_that_writes_a_new_buffer_keeps_the_cpu_from_it() -> Outcome {
    let (stream, copier, source) = setting(LEN);
    let mut fresh = copier.download_new(&source, &Memory::new(), &stream)?;
    begin_capture(&stream);
    copier.download(&source, &mut fresh, &stream)?;
    let _graph = end_capture(&stream);
    assert_fails(fresh.as_slice().map(drop), Timeout, "a CUDA graph uses it");
    Ok(())
}

#[test]
#[ignore = "needs CUDA"]
fn the_statistics_count_each_route_with_either_kind_of_stores() -> Outcome {
    let (stream, _, mut on_gpu) = setting(4 * LEN);
    let builder = Copier::builder().threads(2).staging_bytes(8 * MIB).no_kernel();
    for (seed, builder) in [(1, builder.clone().cached_stores()), (2, builder.streaming_stores())] {
        let copier = builder.build()?;
        copier.upload_slice(&pattern(4 * LEN, seed), &mut on_gpu, &stream)?;
        assert_eq!(copier.download_new(&on_gpu, &Memory::new(), &stream)?.as_slice()?, pattern(4 * LEN, seed));
        let stats = copier.stats()?;
        assert_eq!((stats.staged_bytes, stats.direct_bytes), (4 * MIB as u64, 4 * MIB as u64));
        assert_eq!((stats.staging_bytes, stats.threads, stats.has_kernel, stats.gpu), (8 * MIB, 2, false, 0));
    }
    Ok(())
}
