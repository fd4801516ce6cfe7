use pinned::cudarc::driver::CudaContext;
use pinned::{Buffer, Copier, DeviceBuffer, Pool};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let stream = CudaContext::new(0)?.new_stream()?;
    let (pool, copier) = (Pool::new()?, Copier::new()?);

    // cudarc's own copy takes a whole buffer. The drop does not wait, and the pool does not reuse it too early.
    let tokens = Buffer::from_slice_in(&[3u32, 1, 4, 1, 5], &pool)?;
    let on_gpu = stream.clone_htod(&tokens)?;
    drop(tokens);
    assert_eq!(copier.download_new(&on_gpu, &pool, &stream)?.as_slice()?, [3, 1, 4, 1, 5]);

    // A copier takes pageable memory too, on several threads.
    let weights: Vec<f32> = (0..1 << 22).map(|index| index as f32).collect();
    let mut layer = DeviceBuffer::zeroed(weights.len(), &stream)?;
    copier.upload_slice(&weights, &mut layer, &stream)?;
    assert_eq!(copier.download_vec(&layer.view(8..10)?, &stream)?, [8.0, 9.0]);
    Ok(())
}
