"""The part of pinned.h that the package uses."""

import ctypes
import dataclasses
import operator
from ctypes import c_char_p, c_int32, c_size_t, c_uint32, c_uint64, c_void_p
from typing import NamedTuple

from ._paths import LIBRARY

DEVICE_MAP = 2
REQUIRE_CUDA = 64
INHERIT = 512
KEEP_NONE = 1
# Those that CUDA pins, by the names that PINNED_BACKING takes.
BACKINGS = {"auto": 0, "mapped": 1 << 24, "registered": 2 << 24, "host-alloc": 3 << 24}


class Error(RuntimeError):
    """A call to the library failed.

    `status` is the name of its status, such as "PINNED_ERR_IO", and `cuda_error` the driver's code behind it, or 0.
    """

    status = ""
    cuda_error = 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stats:
    """The fields of `pinned_stats_t`, which pinned.h describes."""

    held_bytes: int
    in_use_bytes: int
    cached_bytes: int
    pending_bytes: int
    quarantined_bytes: int
    peak_held_bytes: int
    peak_in_use_bytes: int
    limit_bytes: int
    requested_bytes: int
    registered_bytes: int
    pageable_bytes: int
    graph_bytes: int
    largest_free_bytes: int
    in_use_blocks: int
    free_blocks: int
    hits: int
    misses: int
    failures: int
    waits: int
    served_bytes: int
    driver_ns: int


class RawStats(ctypes.Structure):
    _fields_ = (("struct_size", c_size_t), *((field.name, c_uint64) for field in dataclasses.fields(Stats)))


class PoolConfig(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("initial_bytes", c_size_t),
        ("max_bytes", c_size_t),
        ("keep_bytes", c_size_t),
        ("block_size", c_size_t),
        ("initial_blocks", c_size_t),
        ("max_blocks", c_size_t),
        ("name", c_char_p),
        ("flags", c_uint32),
        ("backing", c_uint32),
        ("gpu_kind", c_uint32),
        ("gpu", c_int32),
        ("numa_kind", c_uint32),
        ("numa_node", c_int32),
        ("huge_pages", c_uint32),
        ("threads", c_uint32),
        ("progress", c_void_p),
        ("progress_data", c_void_p),
        ("region_callback", c_void_p),
        ("region_data", c_void_p),
    )


class AcquireOptions(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("alignment", c_size_t),
        ("timeout_us", c_uint64),
        ("flags", c_uint32),
        ("reserved", c_uint32),
    )


try:
    c = ctypes.CDLL(str(LIBRARY))
except OSError as cause:
    raise ImportError(f"{cause}; put LIBDIR/python of an installed pinned on PYTHONPATH, and leave it there") from None

c.pinned_last_error.restype = c.pinned_status_name.restype = c.pinned_version_string.restype = c_char_p
c.pinned_trim.argtypes = (c_size_t, c_void_p)
c.pinned_pool_acquire.argtypes = c.pinned_pool_trim.argtypes = (c_void_p, c_size_t, c_void_p)
c.pinned_pool_acquire_with.argtypes = (c_void_p, c_size_t, c_void_p, c_void_p)
c.pinned_free.argtypes = (c_void_p,)
c.pinned_free_after.argtypes = c.pinned_record_use.argtypes = (c_void_p, c_void_p)


def status_name(status: int) -> str:
    return str(c.pinned_status_name(status).decode())


def last_error() -> str:
    return str(c.pinned_last_error().decode(errors="replace"))


def check(status: int) -> None:
    if status:
        error = Error(last_error())
        error.status, error.cuda_error = status_name(status), c.pinned_last_cuda_error()
        raise error


def byte_count(name: str, value: int, least: int = 0) -> int:
    """Refuses what ctypes would silently wrap around."""
    try:
        count = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be a whole number of bytes, not {value!r}") from None
    if not least <= count < 1 << 64:
        raise ValueError(f"{name} must be from {least} to 2**64 - 1 bytes, not {count}")
    return count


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
    raw = RawStats(ctypes.sizeof(RawStats))
    check(c.pinned_pool_stats(pool, ctypes.byref(raw)) if pool else c.pinned_stats(ctypes.byref(raw)))
    return Stats(**{field.name: getattr(raw, field.name) for field in dataclasses.fields(Stats)})
