"""A pool for a framework that does not say which streams use a block, so that its caller names them at the release."""

import collections
import contextlib
import ctypes
import functools
import os
import time
from collections.abc import Iterator
from ctypes import byref, c_void_p
from typing import NamedTuple

from . import _library
from ._library import c

SHORTAGES = ("PINNED_ERR_EXHAUSTED", "PINNED_ERR_TIMEOUT", "PINNED_ERR_OUT_OF_MEMORY")
# The driver's answers in a stream callback, and for the default stream beside a blocking stream's capture.
NOT_NOW = (800, 906)
RELAXED = 2


class Stream(NamedTuple):
    """A default stream's handle means nothing without its context. `owner` keeps the stream from being destroyed."""

    handle: int
    context: int
    owner: object


# By process, the blocks that were released when a stream of theirs could take no event. A forked child leaves its
# parent's alone.
_held: dict[int, collections.deque[tuple[int, list[Stream]]]] = collections.defaultdict(collections.deque)


@functools.cache
def driver() -> ctypes.CDLL:
    cuda = ctypes.CDLL("libcuda.so.1")
    cuda.cuStreamIsCapturing.argtypes = (c_void_p, c_void_p)
    return cuda


def current_context() -> int:
    context = c_void_p()
    driver().cuCtxGetCurrent(byref(context))
    return context.value or 0


@contextlib.contextmanager
def relaxed() -> Iterator[None]:
    """In it, the thread's calls leave other threads' captures alone. Before CUDA has started there is no mode."""
    exchange, mode = driver().cuThreadExchangeStreamCaptureMode, ctypes.c_int(RELAXED)
    changed = exchange(byref(mode)) == 0
    try:
        yield
    finally:
        if changed:
            exchange(byref(mode))


class Pool:
    """It is made at the first request, or by `make`. It takes no lock: the garbage collector releases blocks anywhere."""

    def __init__(self, name: str, settings: _library.Settings) -> None:
        self.settings = settings
        self._config = _library.PoolConfig(ctypes.sizeof(_library.PoolConfig), **settings._asdict())
        self._config.name = name.encode()
        self._config.flags = _library.INHERIT | _library.REQUIRE_CUDA | _library.DEVICE_MAP
        self._made: dict[None, c_void_p] = {}

    def acquire(self, size: int) -> int:
        release_held()
        pool, block = self._made.get(None) or self.make(), c_void_p()
        status = c.pinned_pool_acquire(pool, size, byref(block))
        if status and _library.status_name(status) in SHORTAGES:
            self._make_room(pool, size, block)
            status = 0 if block else c.pinned_pool_acquire(pool, size, byref(block))
        _library.check(status)
        return block.value or 0

    @staticmethod
    def release(block: int, streams: list[Stream], again: bool = False) -> None:
        """The block is reused after what is queued on `streams`. If a use cannot be recorded, it is quarantined."""
        later = [stream for stream in streams if not record(block, stream, tie_to_graph=not again)]
        if later:
            _held[os.getpid()].append((block, later))
        else:
            c.pinned_free(block)

    def make(self) -> c_void_p:
        pool = c_void_p()
        _library.check(c.pinned_pool_create(byref(self._config), byref(pool)))
        first = self._made.setdefault(None, pool)
        if first is not pool:
            c.pinned_pool_destroy(pool)
        return first

    @staticmethod
    def _make_room(pool: c_void_p, size: int, block: c_void_p) -> None:
        """Waits for blocks that only the GPU still has. Live buffers may be the caller's own."""
        briefly = _library.AcquireOptions(ctypes.sizeof(_library.AcquireOptions), timeout_us=20_000)
        deadline = time.monotonic() + 30
        now = _library.read_stats(pool)
        while time.monotonic() < deadline:
            status = c.pinned_pool_acquire_with(pool, size, byref(briefly), byref(block))
            if block:
                return
            # It looks on both sides of a wait: during one, the GPU may finish, or another thread may drop a buffer.
            before, now = now, _library.read_stats(pool)
            expected = any(stats.pending_bytes > stats.graph_bytes for stats in (before, now))
            if _library.status_name(status) != "PINNED_ERR_TIMEOUT" or not expected:
                break
        # Idle registered memory makes room for a larger block only through a trim, which waits for running kernels.
        if not now.limit_bytes or size <= now.limit_bytes - (now.held_bytes - now.cached_bytes):
            _library.check(c.pinned_pool_trim(pool, 0, None))


def release_held() -> None:
    if _held and (held := _held.get(os.getpid())):
        with contextlib.suppress(IndexError):
            for _ in range(len(held)):
                Pool.release(*held.popleft(), again=True)


def record(block: int, stream: Stream, tie_to_graph: bool) -> bool:
    """Gives false if the work that is queued cannot be covered yet. In a capture only the graph can be."""
    cuda, capturing = driver(), ctypes.c_int()
    elsewhere = stream.context != current_context()
    if elsewhere and cuda.cuCtxPushCurrent_v2(c_void_p(stream.context)):
        return False
    try:
        if cuda.cuStreamIsCapturing(stream.handle, byref(capturing)) in NOT_NOW:
            return False
        if tie_to_graph or not capturing:
            c.pinned_record_use(block, stream.handle)
        return not capturing
    finally:
        if elsewhere:
            cuda.cuCtxPopCurrent_v2(byref(c_void_p()))
