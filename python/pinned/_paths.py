"""Where the rest of the installed package is."""

from pathlib import Path

PACKAGE = Path(__file__).resolve().parent
try:
    # The installation writes this file. The libraries are inside the package in a wheel, and above it otherwise.
    _TO_LIBRARIES, _TO_HEADERS = (PACKAGE / "folders.txt").read_text(encoding="utf-8").splitlines()
except FileNotFoundError:
    raise ImportError(f"{PACKAGE} is only the source of pinned; install it with pip or CMake") from None
LIBRARY = (PACKAGE / _TO_LIBRARIES).resolve() / "libpinned.so.0"


def get_include() -> str:
    """The folder of pinned.h and pinned.hpp, for an extension that links the library of this package."""
    return str((PACKAGE / _TO_HEADERS).resolve())


def get_cmake_dir() -> str:
    """The folder of the CMake package. Give it to CMake as `pinned_DIR`, and call `find_package(pinned)`."""
    return str(LIBRARY.parent / "cmake/pinned")
