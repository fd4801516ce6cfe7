"""A pool for a framework that does not say which streams use a block, so that its caller names them at the release."""

import contextlib
import ctypes
import time
from collections.abc import Iterator
from ctypes import byref, c_void_p
from typing import TYPE_CHECKING

from . import _lazy, _library, _structs
from ._library import c, driver

if TYPE_CHECKING or not _lazy.is_free_threaded:
    from ._binding import native as backend
else:
    from . import _fallback as backend

__all__ = ["SHORTAGES", "Pool", "backend", "relaxed"]

SHORTAGES = ("PINNED_ERR_EXHAUSTED", "PINNED_ERR_TIMEOUT", "PINNED_ERR_OUT_OF_MEMORY")
RELAXED = 2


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
        self._config = _structs.PoolConfig(**settings._asdict())
        self._config.name = name.encode()
        self._config.flags = _library.INHERIT | _library.REQUIRE_CUDA | _library.DEVICE_MAP
        self._made: dict[None, c_void_p] = {}

    def acquire(self, size: int) -> int:
        backend.release_held()
        pool, block = self.make(), c_void_p()
        status = c.pinned_pool_acquire(pool, size, byref(block))
        if status and _library.status_name(status) in SHORTAGES:
            self._make_room(pool, size, block)
            status = 0 if block else c.pinned_pool_acquire(pool, size, byref(block))
        _library.check(status)
        return block.value or 0

    def make(self) -> c_void_p:
        """Returns its handle."""
        if made := self._made.get(None):
            return made
        pool = c_void_p()
        _library.check(c.pinned_pool_create(byref(self._config), byref(pool)))
        first = self._made.setdefault(None, pool)
        if first is not pool:
            c.pinned_pool_destroy(pool)
        return first

    @staticmethod
    def _make_room(pool: c_void_p, size: int, block: c_void_p) -> None:
        """Waits for blocks that only the GPU still has. Live buffers may be the caller's own."""
        briefly = _structs.AcquireOptions(timeout_us=20_000)
        deadline = time.monotonic() + 30
        now = _library.read_stats(pool)
        while time.monotonic() < deadline:
            backend.release_held()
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
