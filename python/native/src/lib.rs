//! `pinned._native`: the hot paths of the Python package. `_native.pyi` describes it to Python.
//!
//! Handles and memory arrive as integers, which the package has taken from live objects and keeps alive for the call.
//! Every call that can block releases the GIL. The mutexes are locked only with the GIL, so a `fork` finds them unlocked.

mod batches;
mod copies;
mod cupy;
mod dlpack;
mod driver;
mod exit;
mod files;
mod functions;
mod ids;
mod keep_alive;
mod library;
mod queue;
mod release;
mod safetensors;

use pyo3::prelude::*;

#[pymodule(gil_used = true)]
mod _native {
    #[pymodule_export]
    use crate::{
        batches::release_held,
        copies::{copy_batch, copy_blocks, copy_rows},
        cupy::CupyAllocator,
        dlpack::read_dlpack,
        driver::{active_contexts, current_context, gpu_of, order_streams},
        files::copy_files,
        keep_alive::{kept_count, pinned_base, release_kept},
        library::bind,
        release::{release_block, stop_releasing},
        safetensors::parse_safetensors,
    };

    /// Leaves the parent's blocks and arrays alone in a forked child.
    #[pyo3::pyfunction]
    fn forget_parent() {
        crate::batches::forget_parent();
        crate::keep_alive::forget_parent();
        crate::release::forget_parent();
    }
}
