"""Pinned NumPy arrays, and copies of arrays with any strides."""

import ctypes
import os
import random
import sys
import warnings
from typing import Any

import numpy
import pinned
from gpu_arrays import GpuArray, cuda, new_stream, synchronize
from harness import MiB, eventually, held_up, on_new_thread, raises, run


def test_arrays_have_the_shape_and_type_that_numpy_gives() -> None:
    record = numpy.dtype([("a", "u1"), ("b", ">f8")])
    for shape in 5, (), (2, 3), [4, 0], numpy.int64(7), numpy.array([2, 2]):
        for dtype in "float16", bool, record, "datetime64[s]", ("f4", (2,)):
            wanted, got = numpy.zeros(shape, dtype), pinned.zeros(shape, dtype)
            assert type(got) is numpy.ndarray and got.flags.writeable and got.flags.c_contiguous
            assert (got.shape, got.dtype, got.tobytes()) == (wanted.shape, wanted.dtype, wanted.tobytes())
    assert pinned.empty(1).dtype == numpy.float64
    for kind, words, arguments in (
        (TypeError, "Python objects", (4, object)),
        (TypeError, "integer", (1.5, "u1")),
        (ValueError, "negative size", ((-2, -2), "u1")),
        (ValueError, "the array's size must be", ((1 << 40, 1 << 40), "u1")),
        (pinned.Error, "", (1 << 50, "u1")),
    ):
        with raises(kind, words):
            pinned.empty(*arguments)
    with raises(pinned.Error, "block_size"):
        pinned.empty(8, "u1", block_size=9)


def test_a_view_keeps_the_memory_and_zeros_clears_reused_memory() -> None:
    whole = pinned.empty(MiB, "u1")
    whole[:] = 7
    address, view = whole.ctypes.data, whole[10:]
    del whole
    pinned.empty(MiB, "u1")[:] = 9
    assert (view == 7).all() and pinned.stats().in_use_bytes == MiB
    del view
    cleared = [pinned.zeros(MiB, "u1") for _ in range(2)]
    assert address in [array.ctypes.data for array in cleared] and not numpy.any(cleared)


def test_an_array_is_dropped_under_a_copy_without_a_wait() -> None:
    copier, stream = pinned.Copier(), new_stream()
    for size in MiB, 256 * MiB:
        device, host = GpuArray(MiB), pinned.empty(size, "u1", block_size=MiB)
        host[:MiB] = 7
        with held_up(stream):
            copier.upload(device, host[:MiB], stream)
            del host
            assert pinned.stats().pending_bytes >= size
            pinned.empty(MiB, "u1")[:] = 9
        assert device.read() == bytes([7]) * MiB
        assert eventually(lambda: pinned.stats().pending_bytes == 0)


def test_other_codes_copy_is_covered_on_the_current_stream_or_by_record_use() -> None:
    for stream in 0, new_stream():
        device, host = GpuArray(MiB), pinned.empty(MiB, "u1")
        host[:] = 7
        with held_up(stream):
            arguments = map(ctypes.c_void_p, (device.address, host.ctypes.data, MiB, stream))
            assert cuda().cuMemcpyHtoDAsync_v2(*arguments) == 0
            if stream:
                pinned.record_use(host[5:], stream)
            del host
            pinned.empty(MiB, "u1")[:] = 9
        assert device.read() == bytes([7]) * MiB
    with raises(pinned.Error, "in no block"):
        pinned.record_use(numpy.zeros(8), stream)


def test_an_array_that_only_threads_without_cuda_own_waits_for_the_default_stream() -> None:
    device, hosts = GpuArray(MiB), []
    for size in MiB, 256 * MiB:
        on_new_thread(lambda size=size: hosts.append(pinned.empty(size, "u1")))
        with held_up(0):
            assert (
                cuda().cuMemcpyHtoDAsync_v2(*map(ctypes.c_void_p, (device.address, hosts[0].ctypes.data, MiB, 0))) == 0
            )
            on_new_thread(hosts.clear)
            assert pinned.stats().pending_bytes == size
        synchronize()


def random_view(chance: random.Random, shape: list[int], order: list[int]) -> tuple[Any, Any]:
    """Returns an array of noise, and a view of it that has this shape."""
    steps = [chance.choice([1, 1, 1, 1, 2, -1]) for _ in shape]
    sizes = [size * abs(step) + chance.choice([0, 0, 1]) for size, step in zip(shape, steps)]
    whole = numpy.frombuffer(bytearray(chance.randbytes(2 * int(numpy.prod(sizes)))), "u2")
    view = whole.reshape([sizes[axis] for axis in order]).transpose(numpy.argsort(order))
    return whole, view[tuple(slice(None, None, step) for step in steps)][tuple(map(slice, shape))]


def test_any_strides_are_copied_as_numpy_does_or_refused() -> None:
    copier, chance, copied = pinned.Copier(), random.Random(1), 0
    for _ in range(600):
        shape = [chance.choice([1, 2, 3, 5]) for _ in range(chance.randint(1, 4))]
        order = chance.sample(range(len(shape)), len(shape))
        (mirror, mirrored), upload = random_view(chance, shape, order), chance.random() < 0.5
        whole, host = random_view(chance, shape, order if chance.random() < 0.8 else sorted(order))
        device = GpuArray(shape, "<u2", mirror.tobytes(), strides=mirrored.strides)
        device.interface["data"] = device.address + mirrored.ctypes.data - mirror.ctypes.data, False
        wanted = whole.copy()
        try:
            copier.upload(device, host) if upload else copier.download(host, device)
        except ValueError as error:
            assert "evenly spaced rows" in str(error) and not (host.flags.c_contiguous and mirrored.flags.c_contiguous)
        else:
            copied += 1
            if upload:
                mirrored[...] = host
            else:
                numpy.ndarray(shape, "u2", wanted, host.ctypes.data - whole.ctypes.data, host.strides)[...] = mirrored
        assert device.read() == mirror.tobytes() and (whole == wanted).all()
    assert copied > 200


def test_types_match_only_where_no_value_changes() -> None:
    copier = pinned.Copier()
    copier.upload(GpuArray(4, "<V2"), numpy.zeros(4, "u2"))
    copier.upload(GpuArray((2, 2), "<f4"), numpy.zeros((4, 4), "u1"))
    for dtype in ">f4", "i4", "u4", "f8":
        with raises(TypeError, "the types differ"):
            copier.upload(GpuArray(4, "<f4"), numpy.zeros(4, dtype))
    with raises(ValueError, "evenly spaced rows"):
        copier.upload(GpuArray((2, 2)), numpy.broadcast_to(numpy.zeros(2, "u1"), (2, 2)))
    with raises(TypeError, "Python objects"):
        copier.upload(GpuArray(8), numpy.zeros(1, object))


def test_an_array_in_any_order_is_registered() -> None:
    array = numpy.zeros((100, 30, 7)).transpose(1, 2, 0)
    with pinned.register(array):
        assert pinned.stats().registered_bytes == array.nbytes
    with raises(ValueError, "must be contiguous"):
        pinned.register(array[::-1])


def test_a_forked_child_reads_and_drops_an_array() -> None:
    warnings.filterwarnings("ignore", ".*multi-threaded")
    arrays = [pinned.empty(size, "u1") for size in (MiB, 256 * MiB)]
    for array in arrays:
        array[-1] = 7
    synchronize()
    if (child := os.fork()) == 0:
        os._exit(sum(arrays.pop()[-1] != 7 for _ in range(2)))
    assert os.waitpid(child, 0)[1] == 0


def test_arrays_need_no_gpu_and_a_copier_says_that_it_does() -> None:
    code = """if True:
        import pinned
        print(pinned.zeros(4, "i4").sum())
        try: pinned.Copier()
        except pinned.Error as error: print(error.status)
    """
    assert run(sys.executable, "-c", code, LD_LIBRARY_PATH="", CUDA_VISIBLE_DEVICES="-1") == "0\nPINNED_ERR_NO_DRIVER\n"
