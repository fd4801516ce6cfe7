"""Loads the native module, and ties it to the library and to the life of the process."""

import atexit
import os

from . import _library, _native
from ._paths import LIBRARY

__all__ = ["native"]

native = _native
native.bind(LIBRARY, _library.make_error)
os.register_at_fork(after_in_child=native.forget_parent)
atexit.register(native.stop_releasing)
_library.collectors += native.release_kept, native.release_held
