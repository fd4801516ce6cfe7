//! The steps that every copy shares.

use crate::driver::Entered;
use crate::keep_alive::{self, Fence, Sweep};
use crate::library::{self, Failure};
use pyo3::prelude::*;

/// More than the one entry that a call adds, so that a loop of calls keeps the queue short.
const POLLS_PER_CALL: usize = 3;

/// Where a copy is queued: the handle of a copier or a layout, its GPU and a stream. `owner` is kept alive until the
/// copy has ended.
pub struct Queue {
    handle: usize,
    gpu: u8,
    stream: usize,
    owner: Option<Py<PyAny>>,
}

impl FromPyObject<'_, '_> for Queue {
    type Error = PyErr;

    fn extract(tuple: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let (handle, gpu, stream, owner) = tuple.extract()?;
        Ok(Self { handle, gpu, stream, owner })
    }
}

impl Queue {
    /// Runs `copy(handle, stream)`, which returns a status, on the queue's GPU and without the GIL.
    pub fn submit(self, py: Python<'_>, copy: impl FnOnce(usize, usize) -> i32 + Send) -> PyResult<()> {
        let (mut sweep, mut fence) = (Sweep::of_oldest(py, POLLS_PER_CALL), None);
        let outcome: Result<(), Failure> = py.detach(|| {
            let _entered = Entered::gpu(self.gpu)?;
            if self.owner.is_some() {
                fence = Some(Fence::new()?);
            }
            // A call that fails may have queued a part of its work.
            let outcome = library::check(copy(self.handle, self.stream));
            if let Some(fence) = &fence {
                fence.record(self.stream);
            }
            sweep.poll();
            outcome
        });
        if let (Some(fence), Some(owner)) = (fence, self.owner) {
            keep_alive::keep(py, fence, owner);
        }
        sweep.finish(py);
        Ok(outcome?)
    }
}
