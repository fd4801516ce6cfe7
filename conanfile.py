"""The Conan 2 recipe. It builds with the machine's cargo and CMake."""

import re
from pathlib import Path
from typing import Any, ClassVar

from conan import ConanFile
from conan.errors import ConanInvalidConfiguration
from conan.tools.cmake import CMake, CMakeToolchain, cmake_layout
from conan.tools.files import copy, rm, rmdir


class Pinned(ConanFile):  # type: ignore[misc]
    name = "pinned"
    description = "Allocates, registers and pools CUDA page-locked host memory"
    license = "MIT OR Apache-2.0"
    topics = "cuda", "pinned", "allocator", "gpu"
    package_type = "library"
    languages = "C"
    settings: ClassVar[Any] = "os", "arch", "compiler", "build_type"
    options: ClassVar[Any] = {"shared": [True, False]}
    # Each copy of the library in a process has its own pools and budget.
    default_options: ClassVar[Any] = {"shared": True}
    test_package_folder = "tests/package/conan"
    exports_sources = (
        *(f"{folder}/*" for folder in (".cargo", "cmake", "examples/rust", "include", "kernels", "preload", "src")),
        *(f"{member}/*" for member in ("python/native", "tools/pinnedctl", "tools/sim")),
        *("build.rs", "Cargo.*", "CMakeLists.txt", "LICENSE-*"),
    )

    def set_version(self) -> None:
        manifest = Path(self.recipe_folder, "Cargo.toml").read_text()
        [self.version] = re.findall(r'^version = "([^"]+)"', manifest, re.MULTILINE)

    def validate(self) -> None:
        if self.settings.os != "Linux" or self.settings.arch not in ("x86_64", "armv8"):
            raise ConanInvalidConfiguration("pinned needs Linux on x86_64 or armv8")

    def package_id(self) -> None:
        """Cargo makes the same optimised library whatever these are."""
        del self.info.settings.compiler
        del self.info.settings.build_type

    def layout(self) -> None:
        cmake_layout(self)

    def generate(self) -> None:
        toolchain = CMakeToolchain(self)
        toolchain.cache_variables["PINNED_PYTHON"] = False
        toolchain.generate()

    def build(self) -> None:
        cmake = CMake(self)
        cmake.configure()
        cmake.build()

    def package(self) -> None:
        CMake(self).install()
        root = Path(self.package_folder)
        copy(self, "LICENSE-*", self.source_folder, root / "licenses")
        # Conan writes its own files for CMake and pkg-config.
        for folder in "lib/cmake", "lib/pkgconfig", "share":
            rmdir(self, root / folder)
        rm(self, "*.a" if self.options.shared else "*.so*", root / "lib")

    def package_info(self) -> None:
        self.cpp_info.libs = ["pinned"]
        if not self.options.shared:
            self.cpp_info.set_property("cmake_target_aliases", ["pinned::static"])
            self.cpp_info.system_libs = ["pthread", "dl", "m"]
            # Threads run our destructors when they end, which may be after a dlclose of whatever links this.
            self.cpp_info.sharedlinkflags = ["-Wl,-z,nodelete"]
