//! The allocator that CuPy calls for pinned memory. Whatever is rare is left to `pinned.cupy`.

use crate::batches;
use crate::driver::current_context;
use crate::exit;
use crate::library::{self, OK};
use crate::release::{self, Stream};
use pyo3::intern;
use pyo3::prelude::*;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

#[pyclass(frozen)]
pub struct CupyAllocator {
    /// The module `cupy.cuda`.
    cuda: Py<PyAny>,
    /// Gives the thread a context, makes the pool, or makes room. It takes a size, and returns the pool and a block.
    acquire_slowly: Py<PyAny>,
    pool: AtomicUsize,
}

#[pymethods]
impl CupyAllocator {
    #[new]
    fn new(cuda: Py<PyAny>, acquire_slowly: Py<PyAny>) -> Self {
        Self { cuda, acquire_slowly, pool: AtomicUsize::new(0) }
    }

    fn __call__<'py>(&self, py: Python<'py>, size: usize) -> PyResult<Bound<'py, PyAny>> {
        let cuda = self.cuda.bind(py);
        let ptr = self.acquire(py, size)?;
        let generation = release::generation();
        let mut memory = CupyMemory { ptr, size, cuda: cuda.clone().unbind(), first_stream: None, generation };
        let stream = current_stream(cuda, current_context())?;
        // The owner of an external stream may destroy it while the block lives.
        if !stream.owner.bind(py).is_instance(&cuda.getattr(intern!(py, "ExternalStream"))?)? {
            memory.first_stream = Some(stream);
        }
        cuda.getattr(intern!(py, "PinnedMemoryPointer"))?.call1((memory, 0))
    }
}

impl CupyAllocator {
    fn acquire(&self, py: Python<'_>, size: usize) -> PyResult<usize> {
        release::retry_held(py);
        let (pool, mut block) = (self.pool.load(Relaxed), 0);
        if pool != 0 && current_context() != 0 {
            // SAFETY: the package never destroys the pool.
            if py.detach(|| unsafe { (library::get().pinned_pool_acquire)(pool, size, &mut block) }) == OK {
                return Ok(block);
            }
        }
        let (pool, block) = exit::guarded(|| self.acquire_slowly.bind(py).call1((size,)))?.extract()?;
        self.pool.store(pool, Relaxed);
        Ok(block)
    }
}

fn current_stream(cuda: &Bound<'_, PyAny>, context: usize) -> PyResult<Stream> {
    let stream = cuda.getattr(intern!(cuda.py(), "get_current_stream"))?.call0()?;
    Ok(Stream { handle: stream.getattr(intern!(cuda.py(), "ptr"))?.extract()?, context, owner: stream.unbind() })
}

/// One block, with the attributes that CuPy reads from a `PinnedMemory`. It hides its references from the garbage
/// collector, which could otherwise destroy the stream first in a cycle.
#[pyclass(frozen)]
struct CupyMemory {
    #[pyo3(get)]
    ptr: usize,
    #[pyo3(get)]
    size: usize,
    cuda: Py<PyAny>,
    /// The stream that was current when the block was acquired.
    first_stream: Option<Stream>,
    generation: usize,
}

#[pymethods]
impl CupyMemory {
    fn __int__(&self) -> usize {
        self.ptr
    }
}

impl CupyMemory {
    fn release(&mut self, py: Python<'_>) -> PyResult<()> {
        // A thread with no context has queued nothing.
        let context = current_context();
        let last = if context == 0 { None } else { Some(current_stream(self.cuda.bind(py), context)?) };
        match (self.first_stream.take(), last) {
            (Some(first), Some(last)) if first == last => batches::release(py, self.ptr, self.size, first),
            (first, last) => release::release_block(py, self.ptr, first.into_iter().chain(last).collect()),
        }
        Ok(())
    }
}

impl Drop for CupyMemory {
    fn drop(&mut self) {
        if self.ptr == 0 || self.generation != release::generation() {
            return;
        }
        Python::try_attach(|py| {
            // The block may be dropped by an exception that is on its way up.
            let raised = PyErr::take(py);
            // Without its last stream the block cannot be reused safely, so it stays in use.
            if let Err(error) = exit::guarded(|| self.release(py)) {
                error.write_unraisable(py, None);
            }
            if let Some(error) = raised {
                error.restore(py);
            }
        });
    }
}
