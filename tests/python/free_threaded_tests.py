"""The package on a free-threaded Python, which cannot load the native module. Any other Python pretends to be one."""

import concurrent.futures
import ctypes
import gc
import importlib
import inspect
import os
import sys
import threading
import time
import types
import unittest.mock
import warnings
import weakref
from collections.abc import Callable
from typing import Any

from harness import MiB, eventually, held_up, on_new_thread, raises

sys.modules["pinned._native"] = None
with unittest.mock.patch.object(sys, "abiflags", "t"):
    import pinned

cuda = ctypes.CDLL("libcuda.so.1")
current = threading.local()


class Stream:
    """A blocking stream, as CuPy's are by default. It becomes the thread's current one."""

    def __init__(self) -> None:
        context, self.handle = ctypes.c_void_p(), ctypes.c_void_p()
        assert cuda.cuInit(0) == cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
        assert cuda.cuCtxSetCurrent(context) == cuda.cuStreamCreate(ctypes.byref(self.handle), 0) == 0
        self.ptr, current.stream = self.handle.value, self


class ExternalStream(Stream):
    pass


def install(**settings: int) -> Callable[[int], Any]:
    """Installs the adapter in a stand-in for CuPy, and returns the allocator that CuPy would call."""
    allocators: list[Callable[[int], Any]] = []
    sys.modules["cupy"] = types.SimpleNamespace(
        cuda=types.SimpleNamespace(
            ExternalStream=ExternalStream,
            PinnedMemoryPointer=lambda memory, offset: memory,
            get_current_stream=lambda: current.stream,
            runtime=types.SimpleNamespace(CUDARuntimeError=MemoryError),
            set_pinned_memory_allocator=allocators.append,
        )
    )
    importlib.import_module("pinned.cupy").install(**settings)
    return allocators[0]


def becomes_idle() -> bool:
    return eventually(lambda: pinned.stats().cached_bytes == pinned.stats().held_bytes)


def test_only_the_names_that_work_are_listed_and_the_others_say_why() -> None:
    assert {*pinned.__all__} <= {*dict(inspect.getmembers(pinned))}
    assert {"Error", "Stats", "dump", "stats", "trim"} <= {*pinned.__all__} and pinned.trim() == 0
    with raises(ImportError, "needs a Python with the GIL"):
        pinned.Copier()


def test_a_cupy_buffer_waits_for_the_streams_of_its_allocation_and_of_its_drop() -> None:
    allocate, streams = install(), (Stream(), Stream())
    for busy in streams:
        with held_up(busy.ptr):
            current.stream = streams[0]
            buffer = allocate(MiB)
            assert (int(buffer), buffer.size, pinned.stats().in_use_bytes) == (buffer.ptr, MiB, MiB)
            current.stream = streams[1]
            del buffer
            time.sleep(0.05)
            assert pinned.stats().pending_bytes == MiB
        assert becomes_idle()


def test_a_cupy_buffer_that_a_thread_with_no_context_drops_waits_for_the_default_stream() -> None:
    allocate = install()
    Stream().ptr = 0
    buffers = [allocate(MiB)]
    with held_up(0):
        on_new_thread(buffers.clear)
        assert eventually(lambda: pinned.stats().pending_bytes == MiB)
    assert becomes_idle()


def test_a_cupy_buffer_dropped_in_a_capture_waits_for_the_graph_and_for_earlier_work() -> None:
    allocate, default, stream, graph = install(), Stream(), Stream(), ctypes.c_void_p()
    default.ptr = 0
    captured = allocate(MiB)
    current.stream = default
    beside = allocate(MiB)
    with held_up(stream.ptr):
        assert cuda.cuStreamBeginCapture_v2(stream.handle, 0) == 0
        del beside
        current.stream = stream
        del captured
        assert pinned.stats().in_use_bytes == 2 * MiB
        assert cuda.cuStreamEndCapture(stream.handle, ctypes.byref(graph)) == 0
        assert (pinned.stats().in_use_bytes, pinned.stats().graph_bytes) == (0, MiB)
        assert cuda.cuGraphDestroy(graph) == 0
        assert eventually(lambda: pinned.stats().graph_bytes == 0)
        assert pinned.stats().pending_bytes == 2 * MiB
    assert becomes_idle()


def test_a_cupy_buffer_keeps_its_stream_alive_unless_that_is_external() -> None:
    allocate = install()
    for kind in Stream, ExternalStream:
        stream = weakref.ref(kind())
        buffer = allocate(MiB)
        Stream()
        gc.collect()
        assert (stream() is None) == (kind is ExternalStream)
        del buffer
        assert stream() is None and becomes_idle()


def test_a_full_pool_raises_the_error_that_cupy_falls_back_on() -> None:
    allocate = install(max_bytes=2 * MiB)
    Stream()
    buffer = allocate(2 * MiB)
    with raises(MemoryError, "out of pinned host memory"):
        allocate(1)
    del buffer
    assert allocate(2 * MiB).ptr and not allocate(0).ptr


def test_a_forked_child_leaves_its_parents_cupy_buffer_alone() -> None:
    allocate = install()
    Stream()
    buffer = allocate(MiB)
    warnings.simplefilter("ignore", DeprecationWarning)
    if (child := os.fork()) == 0:
        before = cuda.sim_count(b"cu")
        del buffer
        os._exit(cuda.sim_count(b"cu") != before)
    assert os.waitpid(child, 0)[1] == 0 and pinned.stats().in_use_bytes == MiB


def test_threads_never_share_a_cupy_buffer() -> None:
    allocate = install()

    def churn(mark: int) -> None:
        Stream()
        for _ in range(200):
            buffers = [allocate(4096) for _ in range(3)]
            for buffer in buffers:
                ctypes.memset(buffer.ptr, mark, 4096)
            assert all(ctypes.string_at(buffer.ptr, 4096) == bytes([mark]) * 4096 for buffer in buffers)

    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        list(threads.map(churn, range(4)))
    assert becomes_idle() and pinned.stats().served_bytes == 4 * 200 * 3 * 4096
