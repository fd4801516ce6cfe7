"""Serves CuPy's pinned memory from a pool. docs/python.md says how it behaves."""

import contextlib
import functools
from typing import Any

import cupy

from . import _library, _pool

__all__ = ["install", "record_use"]

_installed: _pool.Pool | None = None


def install(
    *, max_bytes: int | None = None, keep_bytes: int | None = None, initial_bytes: int = 0, backing: str = "auto"
) -> None:
    """From now on CuPy's pinned memory comes from a pool. Buffers that were pinned before stay valid.

    The pool holds at most `max_bytes`. Idle memory beyond `keep_bytes` goes back in calls that wait for the GPU anyway,
    such as `pinned.trim`. None is no limit. `initial_bytes` are pinned now, which starts CUDA, so choose the GPU first.
    `backing` is "auto", "registered", "host-alloc" or "mapped". Mapped memory goes back without a wait, but
    cudaHostGetDevicePointer gives a wrong address for it.

    A second call with the same settings keeps the pool, and one with others raises RuntimeError.
    """
    global _installed
    settings = _library.settings(max_bytes, keep_bytes, initial_bytes, backing)
    pool = _installed or _pool.Pool("cupy", settings)
    if pool is not _installed and settings.initial_bytes:
        # With no driver, the pool gives the better error.
        with contextlib.suppress(OSError):
            _start_context()
        pool.make()
    _installed = pool
    if pool.settings != settings:
        raise RuntimeError("pinned is installed in CuPy already, with other settings; give them to the first call")
    cupy.cuda.set_pinned_memory_allocator(
        _pool.backend.CupyAllocator(cupy.cuda, functools.partial(_acquire_slowly, pool))
    )


def record_use(buffer: Any, stream: Any = None) -> None:
    """Keeps a buffer's memory from being reused before the work queued on `stream` so far has ended.

    Call it after queuing a copy. `buffer` is a NumPy array in the pool's memory, or a `PinnedMemoryPointer`. `stream`
    defaults to the current one. While that is being captured, the memory lasts as long as the graph.
    """
    if isinstance(buffer, cupy.cuda.PinnedMemoryPointer):
        address, size = buffer.ptr, buffer.size()
    elif hasattr(buffer, "__array_interface__"):
        address, size = buffer.__array_interface__["data"][0], buffer.size
    else:
        raise TypeError(f"buffer must be a NumPy array or a PinnedMemoryPointer, not {type(buffer).__name__}")
    stream = cupy.cuda.get_current_stream() if stream is None else stream
    if not isinstance(stream, (cupy.cuda.Stream, cupy.cuda.ExternalStream)):
        raise TypeError(f"stream must be a CuPy stream, not {type(stream).__name__}")
    if size:
        _start_context()
        _library.check(_library.c.pinned_record_use(address, stream.ptr))


def _start_context() -> int:
    """The thread's context. The runtime gives a new thread one only when a call needs it."""
    if context := _pool.backend.current_context():
        return context
    with _pool.relaxed():
        cupy.cuda.runtime.free(0)
    return _pool.backend.current_context()


def _acquire_slowly(pool: _pool.Pool, size: int) -> tuple[int, int]:
    """Serves a request that the native allocator cannot serve at once. Returns the pool's handle and the block."""
    _start_context()
    try:
        return pool.make().value or 0, pool.acquire(size)
    except _library.Error as error:
        if error.status not in (*_pool.SHORTAGES, "PINNED_ERR_TOO_LARGE"):
            raise
        # On this error, and no other, cupy.asarray falls back to a pageable copy.
        shortage = cupy.cuda.runtime.CUDARuntimeError(2)
        shortage.args = (f"pinned: out of pinned host memory: {error}",)
        raise shortage from None
