"""The calls of pinned.h that are rare enough for ctypes, and the checks of their arguments."""

import ctypes
import dataclasses
import functools
import operator
import os
import re
import sys
from collections.abc import Callable
from ctypes import c_char_p, c_size_t, c_void_p
from typing import NamedTuple, NoReturn

from ._paths import LIBRARY
from ._structs import CopierStats, RawCopierStats, RawStats, Stats

DEVICE_MAP = 2
READ_ONLY = 8
ZERO = 16
REQUIRE_CUDA = 64
INHERIT = 512
NO_KERNEL = 2048
GPU_ORDINAL = 1
KEEP_NONE = 1
# Those that CUDA pins, by the names that PINNED_BACKING takes.
BACKINGS = {"auto": 0, "mapped": 1 << 24, "registered": 2 << 24, "host-alloc": 3 << 24}

# What the library's messages mean in Python.
PYTHON_NAMES = {
    "pinned_alloc": "pinned.empty",
    "pinned_register": "pinned.register",
    "pinned_trim": "pinned.trim",
    "PINNED_READ_ONLY": "read_only=True",
    "PINNED_NO_KERNEL": "kernel=False",
    "copies[": "entries[",
    "; if the ids are int32_t, set id_size to 4": "",
}
# Quoted text is the user's own, such as a path, and stays as it is.
C_NAMES_OR_QUOTED = re.compile("|".join([r'"(?:\\.|[^"\\])*"', *map(re.escape, PYTHON_NAMES)]))


class Error(RuntimeError):
    """A call to the library failed.

    `status` is the name of its status, such as "PINNED_ERR_IO", and `cuda_error` the driver's code behind it, or 0.
    """

    status = ""
    cuda_error = 0


try:
    c = ctypes.CDLL(str(LIBRARY))
except OSError as cause:
    raise ImportError(f"{cause}; put LIBDIR/python of an installed pinned on PYTHONPATH, and leave it there") from None

c.pinned_last_error.restype = c.pinned_status_name.restype = c.pinned_version_string.restype = c_char_p
c.pinned_trim.argtypes = (c_size_t, c_void_p)
c.pinned_pool_acquire.argtypes = c.pinned_pool_trim.argtypes = (c_void_p, c_size_t, c_void_p)
c.pinned_pool_acquire_with.argtypes = (c_void_p, c_size_t, c_void_p, c_void_p)
c.pinned_alloc_with.argtypes = (c_size_t, c_void_p, c_void_p)
c.pinned_register_with.argtypes = (c_void_p, c_size_t, c_void_p)
c.pinned_unregister.argtypes = c.pinned_copier_destroy.argtypes = c.pinned_layout_destroy.argtypes = (c_void_p,)
c.pinned_record_use.argtypes = c.pinned_copier_stats.argtypes = (c_void_p, c_void_p)
c.pinned_layout_create.argtypes = (c_void_p, c_void_p, c_void_p)

# Modules add to these as they are imported. A collector releases what the GPU has finished with, and never waits. A
# trimmer may wait.
collectors: list[Callable[[], object]] = []
trimmers: list[Callable[[], object]] = []


@functools.cache
def driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def status_name(status: int) -> str:
    return str(c.pinned_status_name(status).decode())


def make_error(status: int, message: str, cuda_error: int) -> Error:
    error = Error(C_NAMES_OR_QUOTED.sub(lambda found: PYTHON_NAMES.get(found[0], found[0]), message))
    error.status, error.cuda_error = status_name(status), cuda_error
    return error


def check(status: int) -> None:
    if status:
        raise make_error(status, c.pinned_last_error().decode(errors="replace"), c.pinned_last_cuda_error())


def collect() -> None:
    for collector in collectors:
        collector()


class Handle:
    """A copier or a layout of the library, which is destroyed with this object."""

    def __init__(self, address: int, destroy: Callable[[int], object]) -> None:
        self.address, self._destroy, self._process = address, destroy, os.getpid()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a copier or a layout cannot be copied or pickled")

    def is_open(self) -> bool:
        if self._process != os.getpid():
            # It fails, and says why.
            read_stats(None)
        return bool(self.address)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing() and self._process == os.getpid():
            # In a cycle of garbage, the destructors of other objects may still reach this one.
            address, self.address = self.address, 0
            self._destroy(address)


def byte_count(name: str, value: int, least: int = 0) -> int:
    """Refuses what ctypes would silently wrap around."""
    try:
        count = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be a whole number of bytes, not {value!r}") from None
    if not least <= count < 1 << 64:
        raise ValueError(f"{name} must be from {least} to 2**64 - 1 bytes, not {count}")
    return count


def small_count(name: str, value: int, least: int) -> int:
    """Like `byte_count`, for an argument of 32 bits."""
    if not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if not least <= value < 1 << 31:
        raise ValueError(f"{name} must be from {least} to 2**31 - 1, not {value}")
    return operator.index(value)


class Settings(NamedTuple):
    """The arguments of an `install`, as a pool's configuration has them, where 0 is the default."""

    max_bytes: int
    keep_bytes: int
    initial_bytes: int
    backing: int


def settings(max_bytes: int | None, keep_bytes: int | None, initial_bytes: int = 0, backing: str = "auto") -> Settings:
    if not isinstance(backing, str) or backing not in BACKINGS:
        raise ValueError(f"backing must be one of {', '.join(map(repr, BACKINGS))}, not {backing!r}")
    return Settings(
        0 if max_bytes is None else byte_count("max_bytes", max_bytes, least=1),
        0 if keep_bytes is None else byte_count("keep_bytes", keep_bytes) or KEEP_NONE,
        byte_count("initial_bytes", initial_bytes),
        BACKINGS[backing],
    )


def read_stats(pool: c_void_p | None) -> Stats:
    raw = RawStats()
    check(c.pinned_pool_stats(pool, ctypes.byref(raw)) if pool else c.pinned_stats(ctypes.byref(raw)))
    return Stats(**{field.name: getattr(raw, field.name) for field in dataclasses.fields(Stats)})


def read_copier_stats(copier: int) -> CopierStats:
    raw = RawCopierStats()
    check(c.pinned_copier_stats(copier, ctypes.byref(raw)))
    return CopierStats(**{field.name: getattr(raw, field.name) for field in dataclasses.fields(CopierStats)})
