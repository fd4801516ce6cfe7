//! Copies between host and GPU memory.

use crate::ids::{IdPairs, Ids};
use crate::library::{self, Blocks, Copy};
use crate::queue::Queue;
use pyo3::prelude::*;

/// `dst` and `src` are each an address and a pitch, and `size` is a width and a height.
#[pyfunction]
pub fn copy_rows(
    py: Python<'_>,
    queue: Queue,
    upload: bool,
    dst: (usize, usize),
    src: (usize, usize),
    size: (usize, usize),
) -> PyResult<()> {
    let (library, (dst, dst_pitch), (src, src_pitch), (width, height)) = (library::get(), dst, src, size);
    // SAFETY: the package has taken both ranges from live arrays, and keeps those that the copy needs afterwards.
    queue.submit(py, |copier, stream| unsafe {
        match (height, upload) {
            (1, true) => (library.pinned_upload)(copier, dst, src, width, stream),
            (1, false) => (library.pinned_download)(copier, dst, src, width, stream),
            _ => (library.pinned_copy_2d)(copier, dst, dst_pitch, src, src_pitch, width, height, stream),
        }
    })
}

/// Each copy is a destination, a source and a size.
#[pyfunction]
pub fn copy_batch(py: Python<'_>, queue: Queue, copies: Vec<(usize, usize, usize)>) -> PyResult<()> {
    let copies: Vec<_> = copies.into_iter().map(|(dst, src, size)| Copy { dst, src, size }).collect();
    let copy = library::get().pinned_copy_batch;
    // SAFETY: as in `copy_rows`.
    queue.submit(py, |copier, stream| unsafe { copy(copier, copies.as_ptr(), copies.len(), stream) })
}

/// `planes` is the first plane and their number.
#[pyfunction]
pub fn copy_blocks(
    py: Python<'_>,
    queue: Queue,
    upload: bool,
    host_ids: &Bound<'_, PyAny>,
    device_ids: &Bound<'_, PyAny>,
    planes: (usize, usize),
) -> PyResult<()> {
    let pairs = IdPairs::new(Ids::read("host_ids", host_ids)?, Ids::read("device_ids", device_ids)?)?;
    let blocks = Blocks {
        struct_size: size_of::<Blocks>(),
        host_ids: pairs.host_ids(),
        device_ids: pairs.device_ids(),
        count: pairs.count(),
        id_size: pairs.id_size(),
        first_plane: planes.0,
        plane_count: planes.1,
    };
    let copy = if upload { library::get().pinned_upload_blocks } else { library::get().pinned_download_blocks };
    // SAFETY: the layout keeps its arrays alive, and `pairs` outlives the call, which consumes ids in host memory.
    queue.submit(py, |layout, stream| unsafe { copy(layout, &blocks, stream) })
}
