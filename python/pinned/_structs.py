"""The structs of pinned.h that the package uses."""

import ctypes
import dataclasses
from ctypes import c_char_p, c_int32, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any, ClassVar


class Extensible(ctypes.Structure):
    """A struct that starts with its size."""

    _fields_: ClassVar[Any] = (("struct_size", c_size_t),)

    def __init__(self, **fields: Any) -> None:
        super().__init__(ctypes.sizeof(self), **fields)


_GPU = ("gpu_kind", c_uint32), ("gpu", c_int32)
_NUMA = ("numa_kind", c_uint32), ("numa_node", c_int32)
_PINNING = ("threads", c_uint32), ("progress", c_void_p), ("progress_data", c_void_p)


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


class RawStats(Extensible):
    _fields_ = tuple((field.name, c_uint64) for field in dataclasses.fields(Stats))


@dataclasses.dataclass(frozen=True, kw_only=True)
class CopierStats:
    """The fields of `pinned_copier_stats_t`, which pinned.h describes."""

    staging_bytes: int
    staging_in_use_bytes: int
    staging_quarantined_bytes: int
    peak_staging_bytes: int
    direct_bytes: int
    batched_bytes: int
    gathered_bytes: int
    staged_bytes: int
    pageable_bytes: int
    file_bytes: int
    waits: int
    threads: int
    flags: int
    gpu: int
    out_of_range_ids: int
    written_file_bytes: int


class RawCopierStats(Extensible):
    _fields_ = (
        *((field.name, c_uint64) for field in dataclasses.fields(CopierStats)[:11]),
        ("threads", c_uint32),
        ("flags", c_uint32),
        ("gpu", c_int32),
        ("reserved", c_uint32),
        ("out_of_range_ids", c_uint64),
        ("written_file_bytes", c_uint64),
    )


class PoolConfig(Extensible):
    _fields_ = (
        ("initial_bytes", c_size_t),
        ("max_bytes", c_size_t),
        ("keep_bytes", c_size_t),
        ("block_size", c_size_t),
        ("initial_blocks", c_size_t),
        ("max_blocks", c_size_t),
        ("name", c_char_p),
        ("flags", c_uint32),
        ("backing", c_uint32),
        *_GPU,
        *_NUMA,
        ("huge_pages", c_uint32),
        *_PINNING,
        ("region_callback", c_void_p),
        ("region_data", c_void_p),
        ("spare_bytes", c_size_t),
    )


class AcquireOptions(Extensible):
    _fields_ = (("alignment", c_size_t), ("timeout_us", c_uint64), ("flags", c_uint32), ("reserved", c_uint32))


class AllocOptions(Extensible):
    _fields_ = (
        ("alignment", c_size_t),
        ("block_size", c_size_t),
        ("flags", c_uint32),
        ("backing", c_uint32),
        *_GPU,
        *_NUMA,
        ("huge_pages", c_uint32),
        *_PINNING,
    )


class RegisterOptions(Extensible):
    _fields_ = (("block_size", c_size_t), ("flags", c_uint32), *_GPU, *_NUMA, *_PINNING)


class CopierConfig(Extensible):
    _fields_ = (("staging_bytes", c_size_t), ("threads", c_uint32), ("flags", c_uint32), *_GPU)


class Plane(ctypes.Structure):
    _fields_ = (
        ("host", c_void_p),
        ("host_stride", c_size_t),
        ("device", c_void_p),
        ("device_stride", c_size_t),
        ("size", c_size_t),
    )


class LayoutConfig(Extensible):
    _fields_ = (
        ("planes", ctypes.POINTER(Plane)),
        ("plane_count", c_size_t),
        ("host_blocks", c_size_t),
        ("device_blocks", c_size_t),
    )
