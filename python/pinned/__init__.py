"""CUDA page-locked host memory for PyTorch and CuPy.

`pinned.torch.install()` and `pinned.cupy.install()` put the library under each. The calls here are for the whole
process. Each counts as a use of the library, so a child that is forked afterwards cannot pin memory.
"""

import ctypes
import os

from . import _library, _pool
from ._library import Error, Stats
from ._paths import get_cmake_dir, get_include

__all__ = ["Error", "Stats", "dump", "get_cmake_dir", "get_include", "stats", "trim"]
__version__: str = _library.c.pinned_version_string().decode()


def stats() -> Stats:
    """What all pools hold and have done. It never waits for the GPU."""
    _pool.release_held()
    return _library.read_stats(None)


def trim(keep_bytes: int = 0) -> int:
    """Gives idle memory back to the system until at most `keep_bytes` of it is left. Returns how much it gave.

    It waits for running kernels if it gives back registered or host-alloc memory.
    """
    _pool.release_held()
    released = ctypes.c_size_t()
    _library.check(_library.c.pinned_trim(_library.byte_count("keep_bytes", keep_bytes), ctypes.byref(released)))
    return released.value


def dump(path: str | os.PathLike[str]) -> None:
    """Writes the pools, regions and blocks to a JSON file, for `pinnedctl report`."""
    name = os.fsencode(path)
    if b"\0" in name:
        raise ValueError(f"the path {path!r} has a null character")
    _pool.release_held()
    _library.check(_library.c.pinned_dump(name))
