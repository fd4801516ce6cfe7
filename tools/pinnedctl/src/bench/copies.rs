//! Copies to a GPU and back.

use super::results::{Figures, Measurement, WrongBytes, median};
use anyhow::{Context, Result, anyhow, ensure};
use pinned::cudarc::driver::{CudaContext, CudaSlice, CudaStream};
use pinned::internal::{self, Bytes};
use pinned::{Buffer, Copier, Memory};
use std::panic;
use std::sync::Arc;
use std::time::Instant;

/// A copier tries both kinds of store on its first copies, so those are not timed.
const UNTIMED: usize = 2;
const ROUNDS: usize = 5;

#[derive(Clone, Copy)]
pub enum Route {
    Pinned,
    Copier,
    Driver,
}

pub const ROUTES: [Route; 3] = [Route::Pinned, Route::Copier, Route::Driver];

/// The host's end of a route.
enum Host {
    Pinned(Buffer<u64>),
    Copier(Vec<u64>, Box<Copier>),
    Driver(Vec<u64>),
}

pub fn round_trip(route: Route, gpu: usize, size: usize) -> Measurement {
    let (name, work) = match route {
        Route::Pinned => ("copy.pinned", "Copy pinned memory"),
        Route::Copier => ("copy.pageable_by_copier", "Copy pageable memory with a copier"),
        Route::Driver => ("copy.pageable_by_driver", "Copy pageable memory with cuMemcpy"),
    };
    Measurement { name: name.into(), work: work.into(), unit: "GB/s", run: Box::new(move || measure(route, gpu, size)) }
}

fn measure(route: Route, gpu: usize, size: usize) -> Result<Figures> {
    let (stream, words) = (open(gpu)?, size / size_of::<u64>());
    let mut host = Host::new(route, gpu, words)?;
    let mut device =
        stream.alloc_zeros::<u64>(words).with_context(|| format!("the GPU cannot spare {}", Bytes(size)))?;
    // No word is zero, and no two are the same.
    let pattern = || (1..).map(|index: u64| index.wrapping_mul(0x9E37_79B9_7F4A_7C15));
    host.words()?.iter_mut().zip(pattern()).for_each(|(word, value)| *word = value);
    let up = rate(size, &stream, || host.upload(&mut device, &stream))?;
    host.words()?.fill(0);
    let down = rate(size, &stream, || host.download(&device, &stream))?;
    match host.words()?.iter().zip(pattern()).position(|(&word, value)| word != value) {
        Some(index) => Err(anyhow!(WrongBytes { offset: index * size_of::<u64>() })),
        None => Ok(vec![(Some("up"), up), (Some("down"), down)]),
    }
}

/// cudarc loads a driver of its own. It prefers `libcuda.so`, and panics if that is unusable.
fn open(gpu: usize) -> Result<Arc<CudaStream>> {
    internal::driver()?;
    let attempt = || CudaContext::new(gpu).and_then(|context| context.new_stream()).map_err(|error| error.to_string());
    let hook = panic::take_hook();
    panic::set_hook(Box::new(|_| {}));
    let outcome = panic::catch_unwind(attempt);
    panic::set_hook(hook);
    let stub = "libcuda.so is not the driver; take the toolkit's stubs folder out of LD_LIBRARY_PATH";
    let cause = match outcome {
        Ok(Ok(stream)) => return Ok(stream),
        Ok(Err(cause)) => cause,
        Err(_) => stub.into(),
    };
    Err(anyhow!("cannot create a stream on GPU {gpu}: {cause}"))
}

/// Returns the median rate in GB/s. Each round is timed until the stream has finished.
fn rate(size: usize, stream: &CudaStream, mut copy: impl FnMut() -> Result<()>) -> Result<f64> {
    let mut round = || {
        let start = Instant::now();
        copy()?;
        stream.synchronize()?;
        Ok(size as f64 / start.elapsed().as_nanos() as f64)
    };
    median(UNTIMED, &mut round)?;
    median(ROUNDS, round)
}

impl Host {
    fn new(route: Route, gpu: usize, words: usize) -> Result<Self> {
        let pageable = || {
            // Past a cgroup's limit the process would be killed.
            let free = internal::headroom().free;
            ensure!(
                words * size_of::<u64>() <= free / 2 || !internal::checks_headroom(),
                "it would take over half of the {} that is free",
                Bytes(free)
            );
            Ok(vec![0; words])
        };
        Ok(match route {
            Route::Pinned => Self::Pinned(Buffer::zeroed_in(words, &Memory::new().gpu(gpu))?),
            Route::Copier => Self::Copier(pageable()?, Copier::builder().gpu(gpu).build()?.into()),
            Route::Driver => Self::Driver(pageable()?),
        })
    }

    fn words(&mut self) -> Result<&mut [u64]> {
        match self {
            Self::Pinned(buffer) => Ok(buffer.as_mut_slice()?),
            Self::Copier(words, _) | Self::Driver(words) => Ok(words),
        }
    }

    fn upload(&self, device: &mut CudaSlice<u64>, stream: &Arc<CudaStream>) -> Result<()> {
        match self {
            Self::Pinned(buffer) => stream.memcpy_htod(buffer, device)?,
            Self::Copier(words, copier) => copier.upload_slice(words, device, stream)?,
            Self::Driver(words) => stream.memcpy_htod(words, device)?,
        }
        Ok(())
    }

    fn download(&mut self, device: &CudaSlice<u64>, stream: &Arc<CudaStream>) -> Result<()> {
        match self {
            Self::Pinned(buffer) => stream.memcpy_dtoh(device, buffer)?,
            Self::Copier(words, copier) => copier.download_slice(device, words, stream)?,
            Self::Driver(words) => stream.memcpy_dtoh(device, words)?,
        }
        Ok(())
    }
}
