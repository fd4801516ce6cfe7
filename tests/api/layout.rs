use crate::support::*;
use pinned::cudarc::driver::CudaStream;
use pinned::{Blocks, Buffer, Copier, DeviceBuffer, ErrorKind::*, Geometry, Ids, Layout, Plane, Registrar};
use std::sync::Arc;
use std::time::Duration;

/// The elements of one plane of one block.
const PIECE: usize = 5;
const HOST_LEN: usize = 4 * 2 * PIECE;

/// The host has 4 blocks of two planes, and the GPU has an array of 2 blocks for each plane.
const PLANES: [Plane; 2] = [plane(0), plane(1)];
const GEOMETRY: Geometry = Geometry::new(&PLANES, 4, 2);

const fn plane(device: usize) -> Plane {
    let host_offset = device * PIECE;
    Plane { host_offset, host_stride: 2 * PIECE, device, device_offset: 0, device_stride: PIECE, len: PIECE }
}

fn setting() -> (Arc<CudaStream>, Copier, Buffer<u32>, Vec<DeviceBuffer<u32>>) {
    let stream = new_stream();
    let arrays = (0..2).map(|_| DeviceBuffer::zeroed(2 * PIECE, &stream).unwrap()).collect();
    let copier = Copier::builder().gpu(0).threads(1).staging_bytes(MIB).build().unwrap();
    (stream, copier, Buffer::from_slice(&pattern(HOST_LEN, 1)).unwrap(), arrays)
}

fn one(host_id: &'static i64, device_id: &'static i64) -> Blocks<'static, i64> {
    Blocks::new(std::slice::from_ref(host_id), std::slice::from_ref(device_id))
}

/// Returns the pattern's elements in one plane of one host block.
fn piece(block: usize, plane: usize) -> Vec<u32> {
    pattern(HOST_LEN, 1)[(2 * block + plane) * PIECE..][..PIECE].to_vec()
}

#[test]
#[ignore = "needs CUDA"]
fn blocks_move_by_ids_on_either_side_and_the_cpu_waits_for_them() -> Outcome {
    let (stream, copier, host, arrays) = setting();
    let mut cache = Layout::new(&copier, host, arrays, GEOMETRY, &stream).unwrap();
    cache.upload(Blocks::new(&[3i64, -1, 1][..], &[0, 0, 1][..]), &stream)?;
    assert_eq!(copier.download_vec(&cache.device()[1], &stream)?, [piece(3, 1), piece(1, 1)].concat());

    let on_gpu = stream.clone_htod(&[1i32])?;
    let hold_up = HoldUp::new(&stream);
    cache.download(Blocks::new(&[0][..], Ids::Device(&on_gpu)).planes(1..2), &stream)?;
    assert_fails(cache.host().wait(Duration::ZERO), Timeout, "still uses");
    hold_up.end_soon();
    assert_eq!(cache.host().as_slice()?[..2 * PIECE], [piece(0, 0), piece(1, 1)].concat());
    cache.host_mut().as_mut_slice()?.fill(7);
    cache.upload(one(&2, &1).planes(0..0), &stream)?;
    cache.upload(one(&2, &0), &stream)?;
    assert_eq!(copier.download_vec(&cache.device()[0], &stream)?, [vec![7; PIECE], piece(1, 0)].concat());
    Ok(())
}

#[test]
#[ignore = "needs CUDA"]
fn a_plane_that_leaves_its_array_is_refused_and_the_memory_is_returned() -> Outcome {
    let (stream, copier, mut host, mut arrays) = setting();
    for (bad, cause) in [
        (Plane { host_offset: PIECE + 1, ..PLANES[1] }, "planes[1]: host: its last block ends at element 41"),
        (Plane { device_stride: usize::MAX, ..PLANES[1] }, "planes[1]: device: its last block"),
        (Plane { device: 2, ..PLANES[1] }, "there are 2 arrays"),
        (Plane { host_stride: 1, ..PLANES[1] }, "would overlap"),
    ] {
        let refused = Layout::new(&copier, host, arrays, Geometry::new(&[PLANES[0], bad], 4, 2), &stream).unwrap_err();
        assert_fails(Err::<(), _>(refused.error), InvalidArgument, cause);
        (host, arrays) = refused.value;
    }
    let mut cache = Layout::new(&copier, host, arrays, GEOMETRY, &stream).unwrap();
    assert_fails(cache.upload(one(&4, &0), &stream), InvalidArgument, "host_ids[0] is 4");
    assert_fails(cache.upload(Blocks::new(&[0, 1][..], &[0][..]), &stream), InvalidArgument, "2 host ids and 1");
    assert_fails(cache.upload(one(&0, &0).planes(1..3), &stream), InvalidArgument, "has 2 planes");
    Ok(())
}

#[test]
#[ignore = "needs CUDA"]
fn memory_that_is_taken_out_of_a_layout_is_no_longer_copied() -> Outcome {
    let (stream, copier, host, arrays) = setting();
    let mut cache = Layout::new(&copier, host, arrays, GEOMETRY, &stream).unwrap();
    let taken = std::mem::replace(cache.host_mut(), Buffer::zeroed(HOST_LEN)?);
    assert_fails(cache.download(one(&0, &0), &stream), InvalidArgument, "was replaced");
    assert_eq!(taken.as_slice()?, pattern(HOST_LEN, 1));
    *cache.host_mut() = taken;
    cache.device_mut().swap(0, 1);
    assert_fails(cache.upload(one(&0, &0), &stream), InvalidArgument, "was replaced");
    cache.device_mut().swap(0, 1);
    Ok(cache.upload(one(&0, &0), &stream)?)
}

#[test]
#[ignore = "needs CUDA"]
fn a_registered_vec_and_cudarcs_slices_come_back_after_the_queued_copies() -> Outcome {
    let (stream, copier, ..) = setting();
    let host = Registrar::new().register(vec![0u32; HOST_LEN]).unwrap();
    let arrays = vec![stream.clone_htod(&[1; 2 * PIECE])?, stream.clone_htod(&[2; 2 * PIECE])?];
    let mut cache = Layout::new(&copier, host, arrays, GEOMETRY, &stream).unwrap();
    let hold_up = HoldUp::new(&stream);
    cache.download(one(&0, &1), &stream)?;
    let (host, _arrays) = cache.into_parts();
    hold_up.end_soon();
    assert_eq!(host.into_inner().unwrap()[..3 * PIECE], [[1; PIECE], [2; PIECE], [0; PIECE]].concat());
    Ok(())
}

#[test]
#[ignore = "needs CUDA"]
fn an_id_on_the_gpu_that_is_out_of_range_is_counted() -> Outcome {
    let (stream, copier, host, arrays) = setting();
    let mut cache = Layout::new(&copier, host, arrays, GEOMETRY, &stream).unwrap();
    let mut ids = DeviceBuffer::<i64>::zeroed(1, &stream)?;
    copier.upload_slice(&[4], &mut ids, &stream)?;
    cache.upload(Blocks::new(Ids::Device(&ids), &[0][..]), &stream)?;
    stream.synchronize()?;
    assert_eq!(copier.stats()?.out_of_range_ids, 1);
    Ok(())
}
