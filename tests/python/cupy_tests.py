"""The CuPy adapter under CuPy itself, on a GPU."""

import gc
import os
import sys
import warnings
from typing import Any

import cupy
import cupyx
import numpy
import pinned
import pinned.cupy
from harness import ROOT, MiB, eventually, held_up, on_new_thread, raises, run


def filled(size: int, value: int) -> Any:
    array = cupyx.empty_pinned(size, "uint8")
    array[:] = value
    return array


def holds(array: Any, value: int) -> bool:
    cupy.cuda.runtime.deviceSynchronize()
    return bool((cupy.asnumpy(array) == value).all())


def overwrite_free_memory() -> list[Any]:
    return [filled(MiB, 99) for _ in range(3)]


def becomes_idle() -> bool:
    # CuPy lets go of its own staging buffers here, and the pool of those that it held back at the next request.
    cupy.cuda.alloc_pinned_memory(0)
    return eventually(lambda: pinned.stats().cached_bytes == pinned.stats().held_bytes)


def test_pinned_arrays_and_staging_come_from_the_pool() -> None:
    before = filled(MiB, 1)
    pinned.cupy.install()
    pinned.cupy.install()
    with raises(RuntimeError, "other settings"):
        pinned.cupy.install(max_bytes=MiB)
    array = filled(MiB, 2)
    assert cupy.cuda.runtime.pointerGetAttributes(array.ctypes.data).type == cupy.cuda.runtime.memoryTypeHost
    assert pinned.stats().in_use_bytes == MiB and cupyx.zeros_pinned(0).size == 0
    assert holds(cupy.asarray(numpy.full(MiB, 3, "uint8")), 3) and pinned.stats().served_bytes == 2 * MiB
    assert holds(cupy.asarray(before), 1)
    del array
    assert becomes_idle() and pinned.trim() >= 2 * MiB and pinned.stats().held_bytes == 0


def test_staged_uploads_get_their_bytes() -> None:
    pinned.cupy.install()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        cupy.empty(8 * MiB, "uint8")
        with held_up(stream.ptr):
            arrays = [cupy.asarray(numpy.full(MiB, value, "uint8")) for value in range(8)]
            overwrite_free_memory()
    assert all(holds(array, value) for value, array in enumerate(arrays)) and becomes_idle()


def upload_and_drop(stream: Any) -> Any:
    target = cupy.empty(MiB, "uint8")
    overwrite_free_memory()
    with stream, held_up(stream.ptr):
        target.set(filled(MiB, 7))
        overwrite_free_memory()
    return target


def test_a_dropped_buffer_waits_for_the_current_stream_as_it_does_not_in_cupy() -> None:
    streams = cupy.cuda.Stream.null, cupy.cuda.Stream(), cupy.cuda.Stream(non_blocking=True)
    assert holds(upload_and_drop(streams[2]), 99), "CuPy's own pool has become safe; docs/python.md says it is not"
    pinned.cupy.install()
    assert all(holds(upload_and_drop(stream), 7) for stream in streams) and becomes_idle()


def test_a_buffer_waits_for_the_stream_that_it_was_taken_on() -> None:
    pinned.cupy.install()
    for stream in cupy.cuda.Stream.null, cupy.cuda.Stream(non_blocking=True):
        target = cupy.empty(MiB, "uint8")
        with held_up(stream.ptr):
            with stream:
                buffers = [filled(MiB, 7)]
                target.set(buffers[0])
            on_new_thread(buffers.clear)
            overwrite_free_memory()
        assert holds(target, 7) and becomes_idle()


def test_a_buffer_that_a_copier_used_still_waits_for_the_stream_of_its_drop() -> None:
    pinned.cupy.install()
    copier, buffer, side = pinned.Copier(), filled(MiB, 7), cupy.cuda.Stream(non_blocking=True)
    first, second = cupy.empty(MiB, "uint8"), cupy.empty(MiB, "uint8")
    overwrite_free_memory()
    with held_up(side.ptr):
        copier.upload(first, buffer)
        with side:
            second.set(buffer)
            del buffer
        cupy.cuda.Stream.null.synchronize()
        pinned.stats()
        overwrite_free_memory()
    assert holds(first, 7) and holds(second, 7)


def test_record_use_covers_any_other_stream() -> None:
    pinned.cupy.install()
    source, stream = cupy.asarray(numpy.full(MiB // 2, 7, "uint8")), cupy.cuda.Stream(non_blocking=True)
    assert holds(source, 7)
    with held_up(stream.ptr):
        part = filled(MiB, 0)[MiB // 2 :]
        source.get(stream, out=part, blocking=False)
        pinned.cupy.record_use(part, stream)
        del part
        later = overwrite_free_memory()
    assert all(holds(array, 99) for array in later)
    pinned.cupy.record_use(cupy.cuda.alloc_pinned_memory(MiB))
    pinned.cupy.record_use(cupyx.empty_pinned(0))
    with raises(pinned.Error, "in no block"):
        pinned.cupy.record_use(numpy.zeros(8))
    with raises(TypeError, "must be a NumPy array"):
        pinned.cupy.record_use(source)
    with raises(TypeError, "must be a CuPy stream"):
        pinned.cupy.record_use(later[0], stream.ptr)


def test_a_buffer_dropped_in_a_capture_lasts_as_long_as_the_graph() -> None:
    pinned.cupy.install()
    target, source = cupy.empty(MiB, "uint8"), filled(MiB, 7)
    with cupy.cuda.Stream() as stream:
        stream.begin_capture()
        runtime = cupy.cuda.runtime
        runtime.memcpyAsync(target.data.ptr, source.ctypes.data, MiB, runtime.memcpyHostToDevice, stream.ptr)
        del source
        graph = stream.end_capture()
        overwrite_free_memory()
        graph.launch()
    assert holds(target, 7) and pinned.stats().graph_bytes == MiB
    del graph
    assert becomes_idle()


def test_a_buffer_outlives_its_stream_even_in_a_cycle() -> None:
    pinned.cupy.install()
    with cupy.cuda.Stream() as stream:
        cycle = [stream, filled(MiB, 1)]
    cycle.append(cycle)
    del stream, cycle
    gc.collect()
    handle = cupy.cuda.runtime.streamCreate()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        with cupy.cuda.ExternalStream(handle):
            buffer = filled(MiB, 1)
    cupy.cuda.runtime.streamDestroy(handle)
    del buffer
    assert becomes_idle()


def test_a_full_pool_raises_the_error_that_cupy_falls_back_on() -> None:
    pinned.cupy.install(max_bytes=4 * MiB)
    with raises(cupy.cuda.runtime.CUDARuntimeError, "out of pinned host memory"):
        filled(5 * MiB, 1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert holds(cupy.asarray(numpy.full(5 * MiB, 7, "uint8")), 7)
    assert "max_bytes" in str(caught[0].message)


def test_a_forked_child_reads_and_drops_a_buffer() -> None:
    warnings.filterwarnings("ignore", ".*multi-threaded")
    pinned.cupy.install()
    buffer = filled(MiB, 7)
    if (child := os.fork()) == 0:
        intact = (buffer == 7).all()
        del buffer
        os._exit(0 if intact else 1)
    assert os.waitpid(child, 0)[1] == 0 and holds(cupy.asarray(buffer), 7)


def test_the_example_runs() -> None:
    assert "every batch came back intact" in run(sys.executable, ROOT / "examples/cupy/round_trip.py")
