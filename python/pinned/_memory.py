"""NumPy arrays in pinned memory."""

import ctypes
import math
import operator
import os
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from . import _arrays, _library, _streams, _structs
from ._binding import native

if TYPE_CHECKING:
    from numpy.typing import DTypeLike, NDArray


def empty(shape: int | Sequence[int], dtype: "DTypeLike" = float, *, block_size: int | None = None) -> "NDArray[Any]":
    """Returns a NumPy array in pinned memory, with unspecified contents.

    The array and its views keep the memory alive. Afterwards it is reused once the copies of a `Copier` or a `Layout`
    have ended, and the work on the streams that were current when it was made and when it was dropped.

    `block_size` is the number of bytes that other code copies at once, such as a block of a KV cache. Above 64 MiB
    the memory is then pinned in chunks of whole blocks, which is faster and stalls other threads less.
    """
    return _allocate(shape, dtype, block_size, 0)


def zeros(shape: int | Sequence[int], dtype: "DTypeLike" = float, *, block_size: int | None = None) -> "NDArray[Any]":
    """Like `empty`, but filled with zeros."""
    return _allocate(shape, dtype, block_size, _library.ZERO)


def record_use(array: Any, stream: Any) -> None:
    """Keeps an array's memory from being reused before the work queued on `stream` so far has ended.

    Call it after queuing a kernel, or a framework's own copy, on a stream that is not current. The memory has to be
    from this package, or registered by it. While `stream` is being captured, the memory lasts as long as the graph.
    """
    described, handle = _arrays.describe("array", array), _streams.handle_of(stream)
    described.check_on_host()
    if described.nbytes:
        _library.check(_library.c.pinned_record_use(described.address, handle))


def _allocate(shape: Any, dtype: "DTypeLike", block_size: int | None, flags: int) -> "NDArray[Any]":
    import numpy

    item = numpy.dtype(dtype)
    if item.hasobject:
        raise TypeError("pinned memory cannot hold Python objects")
    try:
        sizes = tuple(map(operator.index, shape if numpy.iterable(shape) else [shape]))
    except TypeError:
        raise TypeError(f"shape must be an integer or a sequence of them, not {shape!r}") from None
    if min(sizes, default=0) < 0:
        raise ValueError(f"the shape {sizes} has a negative size")
    options = _structs.AllocOptions(flags=flags | _library.INHERIT)
    if block_size is not None:
        options.block_size = _library.byte_count("block_size", block_size, least=1)
    size = _library.byte_count("the array's size", math.prod(sizes) * item.itemsize)
    if not size:
        return numpy.zeros(sizes, item)
    array: NDArray[Any] = numpy.ndarray(sizes, item, numpy.asarray(_Block(size, options)))
    return array


class _Block:
    """The owner of an array's memory."""

    def __init__(self, size: int, options: _structs.AllocOptions) -> None:
        self._address, self._process = 0, os.getpid()
        self._first_streams = _streams.current(lasting=True)
        native.release_held()
        address = ctypes.c_void_p()
        _library.check(_library.c.pinned_alloc_with(size, ctypes.byref(options), ctypes.byref(address)))
        self._address = address.value or 0
        _arrays.tracked_bases.add(self._address)
        self.__array_interface__ = {"version": 3, "typestr": "|u1", "shape": (size,), "data": (self._address, False)}

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if is_finalizing() or not self._address or self._process != os.getpid():
            return
        _arrays.tracked_bases.discard(self._address)
        # An array that was made before CUDA started, or on a thread that only fills it, is copied by another thread.
        first = self._first_streams or [_streams.Stream(0, context, None) for context in native.active_contexts()]
        streams = {stream[:2]: stream for stream in first + _streams.current(lasting=False)}
        native.release_block(self._address, list(streams.values()))
