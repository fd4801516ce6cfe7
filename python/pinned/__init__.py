"""CUDA page-locked host memory, and fast copies through it.

`empty`, `zeros` and `register` give pinned memory. A `Copier` copies arrays and files, and a `Layout` the blocks of a
KV cache. `pinned.torch` moves and loads models, and it and `pinned.cupy` put the library under each framework.

Every call but `get_include` and `get_cmake_dir` counts as a use of the library, so a child that is forked afterwards
cannot pin memory.
"""

import ctypes
import os
from typing import TYPE_CHECKING

from . import _lazy, _library
from ._library import Error
from ._paths import get_cmake_dir, get_include
from ._structs import CopierStats, Stats

__all__ = [
    "Copier",
    "CopierStats",
    "Error",
    "Layout",
    "Registration",
    "Stats",
    "dump",
    "empty",
    "get_cmake_dir",
    "get_include",
    "record_use",
    "register",
    "stats",
    "trim",
    "zeros",
]
__version__: str = _library.c.pinned_version_string().decode()

# ruff: noqa: TC004 - the other branch gives these names at run time
if TYPE_CHECKING:
    from ._copier import Copier
    from ._layout import Layout
    from ._memory import empty, record_use, zeros
    from ._registration import Registration, register
else:
    _lazy.export(
        globals(),
        _copier=("Copier",),
        _layout=("Layout",),
        _memory=("empty", "record_use", "zeros"),
        _registration=("Registration", "register"),
    )


def stats() -> Stats:
    """What all pools hold and have done. It never waits for the GPU."""
    _library.collect()
    return _library.read_stats(None)


def trim(keep_bytes: int = 0) -> int:
    """Gives idle memory back to the system until at most `keep_bytes` of it is left. Returns how much it gave.

    It waits for running kernels if it gives back registered or host-alloc memory, or closes the copier that the
    package shares.
    """
    keep_bytes, released = _library.byte_count("keep_bytes", keep_bytes), ctypes.c_size_t()
    for trimmer in _library.trimmers:
        trimmer()
    _library.collect()
    _library.check(_library.c.pinned_trim(keep_bytes, ctypes.byref(released)))
    return released.value


def dump(path: str | os.PathLike[str]) -> None:
    """Writes the pools, regions and blocks to a JSON file, for `pinnedctl report`."""
    name = os.fsencode(path)
    if b"\0" in name:
        raise ValueError(f"the path {path!r} has a null character")
    _library.collect()
    _library.check(_library.c.pinned_dump(name))
