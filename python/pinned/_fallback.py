"""The native module's CuPy allocator, over ctypes, for a free-threaded Python. It records an event for every block.

It takes no lock, since the garbage collector releases blocks anywhere.
"""

import collections
import contextlib
import os
import sys
from collections.abc import Callable
from ctypes import byref, c_int, c_void_p
from typing import Any, NamedTuple

from . import _library
from ._library import c, driver

# The driver's answers in a stream callback, and for the default stream beside a blocking stream's capture.
UNREACHABLE = (800, 906)


class Stream(NamedTuple):
    """A default stream's handle means nothing without its context. `owner` keeps the stream from being destroyed."""

    handle: int
    context: int
    owner: object


# By block, the stream that was current when it was acquired. If the block's own object held it, the garbage collector
# could destroy the stream first in a cycle.
_first_streams: dict[int, Stream] = {}
# By process, the blocks that were released when a stream of theirs could take no event, each with those streams. A
# forked child leaves its parent's alone.
_held: dict[int, collections.deque[tuple[int, list[Stream]]]] = {}


def current_context() -> int:
    context = c_void_p()
    # With no driver there is no context, and the pool gives the error.
    with contextlib.suppress(OSError):
        driver().cuCtxGetCurrent(byref(context))
    return context.value or 0


def release_held() -> None:
    """Releases the blocks that waited for a capture or a stream callback to end, as far as that is possible now."""
    held = _held.get(os.getpid(), collections.deque())
    # Another thread may empty the queue meanwhile.
    with contextlib.suppress(IndexError):
        for _ in range(len(held)):
            _free_or_hold(*held.popleft(), tie_to_graph=False)


def _free_or_hold(block: int, streams: list[Stream], tie_to_graph: bool) -> None:
    if uncovered := [stream for stream in streams if not _cover(block, stream, tie_to_graph)]:
        _held.setdefault(os.getpid(), collections.deque()).append((block, uncovered))
    else:
        c.pinned_free(c_void_p(block))


def _cover(block: int, stream: Stream, tie_to_graph: bool) -> bool:
    """Returns whether the block now waits for the stream's queued work. In a capture, only the graph can be covered."""
    cuda, capturing = driver(), c_int()
    elsewhere = stream.context != current_context()
    if elsewhere and cuda.cuCtxPushCurrent_v2(c_void_p(stream.context)):
        return False
    try:
        if cuda.cuStreamIsCapturing(c_void_p(stream.handle), byref(capturing)) in UNREACHABLE:
            return False
        if tie_to_graph or not capturing:
            # If this fails, the library quarantines the block.
            c.pinned_record_use(block, stream.handle)
        return not capturing
    finally:
        if elsewhere:
            cuda.cuCtxPopCurrent_v2(byref(c_void_p()))


class CupyAllocator:
    def __init__(self, cuda: Any, acquire_slowly: Callable[[int], tuple[int, int]]) -> None:
        self._cuda, self._acquire = cuda, acquire_slowly

    def __call__(self, size: int) -> Any:
        memory = CupyMemory(self._cuda, self._acquire(size)[1], size)
        stream = self._cuda.get_current_stream()
        # The owner of an external stream may destroy it while the block lives.
        if memory.ptr and not isinstance(stream, self._cuda.ExternalStream):
            _first_streams[memory.ptr] = Stream(stream.ptr, current_context(), stream)
        return self._cuda.PinnedMemoryPointer(memory, 0)


class CupyMemory:
    """One block, with the attributes that CuPy reads from a `PinnedMemory`."""

    def __init__(self, cuda: Any, ptr: int, size: int) -> None:
        self.ptr, self.size, self._cuda, self._process = ptr, size, cuda, os.getpid()

    def __int__(self) -> int:
        return self.ptr

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if is_finalizing() or not self.ptr or self._process != os.getpid():
            return
        first = _first_streams.pop(self.ptr, None)
        streams = [first] if first else []
        # A thread with no context has queued nothing.
        if context := current_context():
            last = self._cuda.get_current_stream()
            if not first or (first.handle, first.context) != (last.ptr, context):
                streams.append(Stream(last.ptr, context, last))
        _free_or_hold(self.ptr, streams, tie_to_graph=True)


_library.collectors.append(release_held)
