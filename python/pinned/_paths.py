"""Where the rest of the installed package is."""

from pathlib import Path

PACKAGE = Path(__file__).resolve().parent
LIBRARY = PACKAGE.parents[1] / "libpinned.so.0"


def get_include() -> str:
    """The folder of pinned.h and pinned.hpp, for an extension that links the library of this package."""
    return str((PACKAGE / (PACKAGE / "headers.txt").read_text().strip()).resolve())


def get_cmake_dir() -> str:
    """The folder of the CMake package. Give it to CMake as `pinned_DIR`, and call `find_package(pinned)`."""
    return str(LIBRARY.parent / "cmake/pinned")
