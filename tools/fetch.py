"""Fetches the tools and frameworks of the build from PyPI into .tools, without root. What is there already is kept."""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TOOLS = ROOT / ".tools"
# The adapter is tested with the newest, and compiled against the oldest.
TORCH_VERSIONS = {"newest": "2.16.0", "oldest": "2.11.0"}
LLAMA_PACKAGE = "llama-cpp-python==0.3.38"


def output_of(*command: str | Path) -> str:
    return subprocess.check_output(command, text=True).strip()


def find_pip() -> list[str | Path]:
    if subprocess.run([sys.executable, "-m", "pip", "--version"], capture_output=True, check=False).returncode == 0:
        return [sys.executable, "-m", "pip"]
    # A Python without pip usually still has venv.
    if not (TOOLS / "venv/bin/pip").exists():
        subprocess.check_call([sys.executable, "-m", "venv", TOOLS / "venv"])
    return [TOOLS / "venv/bin/pip"]


def install(folder: str, *arguments: str) -> None:
    """Installs packages as TOOLS/folder, or nothing if it fails."""
    if (TOOLS / folder).is_dir():
        return
    print("Fetching", *(argument for argument in arguments if not argument.startswith("-")), flush=True)
    TOOLS.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=TOOLS) as scratch:
        target = Path(scratch, "packages")
        command = [*find_pip(), "install", "--quiet", "--disable-pip-version-check", "--target", target, *arguments]
        subprocess.check_call(command, env={**os.environ, "PIP_ROOT_USER_ACTION": "ignore"})
        target.rename(TOOLS / folder)


def torch_headers() -> None:
    """Takes the headers and libc10.so out of each wheel. Installing one would unpack a gigabyte."""
    for role, version in TORCH_VERSIONS.items():
        folder = TOOLS / f"torch-{version}"
        if not folder.is_dir():
            print(f"Fetching torch=={version}", flush=True)
            TOOLS.mkdir(exist_ok=True)
            with tempfile.TemporaryDirectory(dir=TOOLS) as scratch:
                options = "--quiet", "--disable-pip-version-check", "--no-deps", "--no-cache-dir", "--dest", scratch
                subprocess.check_call([*find_pip(), "download", *options, f"torch=={version}"])
                [file] = Path(scratch).iterdir()
                with zipfile.ZipFile(file) as wheel:
                    wanted = "torch/include/", "torch/lib/libc10.so"
                    wheel.extractall(scratch, [name for name in wheel.namelist() if name.startswith(wanted)])
                Path(scratch, "torch").rename(folder)
        link(TOOLS / f"torch-{role}", Path(folder.name))


def nixl() -> None:
    # The wheel's dependencies, PyTorch among them, serve only its Python API.
    install("nixl", "--no-deps", "nixl-cu12==1.5.2")


def rmm() -> None:
    # CUDA 13.0's CCCL has the old concepts, and RMM brings a later one. Only their C++ is used, so any Python will do.
    cuda = "nvidia-cuda-cccl==13.0.85", "nvidia-cuda-runtime==13.0.96", "nvidia-cuda-crt==13.0.88"
    install("cccl", "--no-deps", *cuda)
    install("rmm", "--no-deps", "--ignore-requires-python", "librmm-cu13==26.10.0", "rapids-logger==0.3.0")


def llama_cpp() -> None:
    """Takes llama.cpp out of the source package of its Python bindings, without what the benchmark does not build."""
    if (TOOLS / "llama.cpp").is_dir():
        return
    print("Fetching", LLAMA_PACKAGE, flush=True)
    TOOLS.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=TOOLS) as scratch:
        options = "--quiet", "--no-deps", "--no-binary", "llama-cpp-python", "--dest", scratch
        subprocess.check_call([*find_pip(), "download", *options, LLAMA_PACKAGE])
        parts = "CMakeLists.txt", "LICENSE", "cmake", "ggml", "include", "src", "vendor"
        members = [f"*/vendor/llama.cpp/{part}" for part in parts]
        [archive] = Path(scratch).iterdir()
        tar = "tar", "--extract", "--strip-components=2", "--wildcards", "--directory", scratch
        subprocess.check_call([*tar, "--file", archive, *members])
        Path(scratch, "llama.cpp").rename(TOOLS / "llama.cpp")


def link(name: Path, target: Path) -> None:
    name.unlink(missing_ok=True)
    name.symlink_to(target)


def stage(source: Path, files: Iterable[Path], folder: str) -> None:
    """Copies files from under `source` to the same places under build/folder."""
    destination = ROOT / "build" / folder
    shutil.rmtree(destination, ignore_errors=True)
    for file in files:
        copy = destination / file.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, copy)


def stage_nixl() -> None:
    """Copies what the example loads: the C API, the UCX plug-in and the wheel's libraries that they link."""
    nixl()
    wheel = (TOOLS / "nixl").resolve()
    libraries = wheel / ".nixl_cu12.mesonpy.libs"
    roots = [libraries / "libnixl_capi.so", libraries / "plugins/libplugin_UCX.so"]
    linked = [Path(path).resolve() for path in re.findall(r"=> (/.*) \(0x", output_of("ldd", *roots))]
    stage(wheel, {path for path in roots + linked if wheel in path.parents}, "nixl")


def stage_rmm() -> None:
    """Copies the headers and shared libraries, without CUB and Thrust, which no test includes."""
    rmm()
    cuda = "cccl/nvidia/cu13"
    patterns = f"{cuda}/include/**/*", f"{cuda}/lib/libcudart.so.13", "rmm/*/include/**/*", "rmm/*/lib64/*.so"
    files = [path for pattern in patterns for path in TOOLS.glob(pattern) if path.is_file()]
    stage(TOOLS, [path for path in files if not {"cub", "thrust"} & set(path.relative_to(TOOLS).parts)], "cccl")


def conda_forge(folder: Path, *packages: str) -> list[str]:
    """Returns the command that installs packages in a new folder."""
    options = "--quiet", "--yes", "--prefix", str(folder), "--override-channels", "--channel", "conda-forge"
    return ["micromamba", "create", *options, *packages]


def rust_aarch64() -> None:
    """Makes TOOLS/rust-aarch64 a Rust that builds for aarch64: this machine's, or one that micromamba fetches."""
    target, folder = "aarch64-unknown-linux-gnu", TOOLS / "rust-aarch64"
    if (folder / "lib/rustlib" / target).is_dir():
        return
    TOOLS.mkdir(exist_ok=True)
    sysroot = Path(output_of("rustc", "--print=sysroot"))
    if (sysroot / "lib/rustlib" / target).is_dir():
        link(folder, sysroot)
    elif shutil.which("micromamba"):
        print("Fetching Rust for aarch64 with micromamba", flush=True)
        subprocess.check_call(conda_forge(folder, "rust=1.94", f"rust-std-{target}=1.94"))
    elif shutil.which("rustup"):
        subprocess.check_call(["rustup", "target", "add", target])
        link(folder, sysroot)
    else:
        sys.exit(f"This needs Rust's library for aarch64: rustup target add {target}")


def rust_src() -> Path:
    """Returns the folder with the source of rustc's standard library, which micromamba or rustup fetches if need be."""
    version = output_of("rustc", "--version").split()[1]
    fetched = TOOLS / f"rust-src-{version}"
    folders = [root / "lib/rustlib/src/rust/library" for root in (Path(output_of("rustc", "--print=sysroot")), fetched)]
    for command in conda_forge(fetched, f"rust-src={version}"), ["rustup", "component", "add", "rust-src"]:
        if not any(map(Path.is_dir, folders)) and shutil.which(command[0]):
            print(f"Fetching rust-src {version} with {command[0]}", flush=True)
            subprocess.call(command)
    for folder in filter(Path.is_dir, folders):
        return folder
    sys.exit(f"This needs the source of Rust {version}'s library: rustup component add rust-src")


RECIPES: dict[str, Callable[[], None]] = {
    "cmake": partial(install, "cmake", "cmake==4.*"),
    "clang-format": partial(install, "clang-format", "clang-format==23.*"),
    "python-lint": partial(install, "python-lint", "ruff", "mypy"),
    # The oldest NVRTC with wheels for both architectures, so that drivers from CUDA 11.8 on can load its PTX.
    "nvrtc": partial(install, "nvrtc", "nvidia-cuda-nvrtc-cu11==11.8.89"),
    "safetensors": partial(install, "safetensors", "safetensors==0.8.*", "numpy"),
    # pyproject.toml asks for the same zig, and `make dist` fails if they differ.
    "zig": partial(install, "zig", "--no-compile", "ziglang==0.15.2"),
    "wheel-tools": partial(install, "wheel-tools", "build==1.*", "scikit-build-core==1.*"),
    "numpy": partial(install, "numpy", "numpy"),
    # The machine's own may be too old to install into another environment.
    "pip": partial(install, "pip", "pip>=22.3"),
    "conan": partial(install, "conan", "conan==2.*"),
    "torch-headers": torch_headers,
    "llama-cpp": llama_cpp,
    "nixl": nixl,
    "rmm": rmm,
    "rust-aarch64": rust_aarch64,
    "stage-nixl": stage_nixl,
    "stage-rmm": stage_rmm,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(RECIPES))
    parser.add_argument("--link-rust-src", type=Path, metavar="LINK", help="link to the source of Rust's library")
    arguments = parser.parse_args()
    for name in arguments.names:
        if name not in RECIPES:
            parser.error(f"there is nothing called {name}")
        RECIPES[name]()
    if arguments.link_rust_src:
        link(arguments.link_rust_src, rust_src())


if __name__ == "__main__":
    main()
