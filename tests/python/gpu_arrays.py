"""Streams and GPU arrays straight from the driver, which speak the protocols as a framework's do."""

import contextlib
import ctypes
import functools
import math
from collections.abc import Iterator, Sequence
from ctypes import byref, c_size_t, c_void_p
from typing import Any


@functools.cache
def cuda() -> ctypes.CDLL:
    """The driver. The first call makes the first GPU current."""
    driver, context = ctypes.CDLL("libcuda.so.1"), c_void_p()
    assert driver.cuInit(0) == driver.cuDevicePrimaryCtxRetain(byref(context), 0) == 0
    assert driver.cuCtxSetCurrent(context) == 0
    return driver


def new_stream() -> int:
    stream = c_void_p()
    assert cuda().cuStreamCreate(byref(stream), 1) == 0
    return stream.value or 0


def synchronize() -> None:
    assert cuda().cuCtxSynchronize() == 0


class Graph:
    def __init__(self, stream: int) -> None:
        self.stream, self.graph = c_void_p(stream), c_void_p()

    @contextlib.contextmanager
    def capturing(self) -> Iterator[None]:
        assert cuda().cuStreamBeginCapture_v2(self.stream, 0) == 0
        yield
        assert cuda().cuStreamEndCapture(self.stream, byref(self.graph)) == 0

    def replay(self) -> None:
        executable = c_void_p()
        assert cuda().cuGraphInstantiateWithFlags(byref(executable), self.graph, ctypes.c_uint64(0)) == 0
        assert cuda().cuGraphLaunch(executable, self.stream) == 0
        synchronize()
        assert cuda().cuGraphExecDestroy(executable) == 0

    def destroy(self) -> None:
        assert cuda().cuGraphDestroy(self.graph) == 0


class GpuArray:
    """It starts with `contents`, or as zeros. Its memory is never freed, since that would wait."""

    def __init__(
        self, shape: int | Sequence[int], typestr: str = "|u1", contents: bytes = b"", **interface: object
    ) -> None:
        shape = (shape,) if isinstance(shape, int) else tuple(shape)
        self.size, address = len(contents) or math.prod(shape) * int(typestr[2:]), c_void_p()
        if self.size:
            assert cuda().cuMemAlloc_v2(byref(address), c_size_t(self.size)) == 0
            assert cuda().cuMemcpyHtoD_v2(address, contents or bytes(self.size), c_size_t(self.size)) == 0
            synchronize()
        self.address = address.value or 0
        self.interface = {"version": 3, "shape": shape, "typestr": typestr, "data": (self.address, False), **interface}

    @property
    def __cuda_array_interface__(self) -> dict[str, object]:
        return self.interface

    def read(self) -> bytes:
        return read_gpu(self.address, self.size)


def read_gpu(address: int, size: int) -> bytes:
    synchronize()
    buffer = ctypes.create_string_buffer(size)
    assert cuda().cuMemcpyDtoH_v2(buffer, c_void_p(address), c_size_t(size)) == 0
    return buffer.raw


def host_alloc(contents: bytes) -> Any:
    """A buffer that other code has pinned."""
    address = c_void_p()
    assert cuda().cuMemHostAlloc(byref(address), c_size_t(len(contents)), 0) == 0
    ctypes.memmove(address, contents, len(contents))
    return (ctypes.c_ubyte * len(contents)).from_address(address.value or 0)


class Exporter:
    """Gives floats of a `GpuArray` by DLPack, from `offset` bytes on. With no `flags` it is older than version 1."""

    def __init__(self, array: GpuArray, count: int, offset: int = 0, flags: int | None = None) -> None:
        self.flags, self.streams, self.device = flags, list[int](), (2, 0)
        self.shape = ctypes.c_int64(count)
        cuda_device, one_dimension_of_float32 = 2, 1 | 2 << 32 | 32 << 40 | 1 << 48
        tensor = array.address, cuda_device, one_dimension_of_float32, ctypes.addressof(self.shape), 0, offset
        words = (*tensor, 0, 0) if flags is None else (1, 0, 0, flags, *tensor)
        self.struct = (ctypes.c_uint64 * len(words))(*words)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.device

    def __dlpack__(self, stream: int, **options: object) -> object:
        if options and self.flags is None:
            raise TypeError("unexpected keyword argument")
        self.streams.append(stream)
        prototype = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, ctypes.c_char_p, c_void_p)
        name = b"dltensor" if self.flags is None else b"dltensor_versioned"
        return prototype(("PyCapsule_New", ctypes.pythonapi))(self.struct, name, None)
