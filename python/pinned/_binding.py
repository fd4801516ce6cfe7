"""Loads the native module, and ties it to the library and to the life of the process."""

import atexit
import os

from . import _lazy, _library
from ._paths import LIBRARY

# Such a Python would try to load the module, and fail with a SystemError that names no cause.
if _lazy.is_free_threaded:
    raise ImportError(
        "this part of pinned needs a Python with the GIL; a free-threaded one has pinned.stats, pinned.trim, "
        "pinned.dump, pinned.torch.install and pinned.cupy"
    )

from . import _native

__all__ = ["native"]

native = _native
native.bind(LIBRARY, _library.make_error)
os.register_at_fork(after_in_child=native.forget_parent)
atexit.register(native.stop_releasing)
_library.collectors += native.release_kept, native.release_held
