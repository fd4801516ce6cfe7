"""Compiles _shim.cpp, once for each build of PyTorch and of this package. PyTorch's C++ has no stable ABI."""

import ctypes
import fcntl
import hashlib
import os
import platform
import shlex
import shutil
import stat
import subprocess
from pathlib import Path

from ._paths import LIBRARY, PACKAGE, get_include

SOURCE = PACKAGE / "_shim.cpp"


def load(torch_folder: Path, torch_build: str, cxx11_abi: bool) -> ctypes.PyDLL:
    """PyTorch is loaded already, so the shim holds no path, and stays valid if either package is moved."""
    headers = Path(get_include())
    if not (headers / "pinned/torch.hpp").exists():
        raise RuntimeError(f"pinned.torch needs {headers}/pinned/torch.hpp; install pinned with its headers")
    flags = ["-std=c++20", "-O2", "-shared", "-fPIC", "-fvisibility=hidden", f"-D_GLIBCXX_USE_CXX11_ABI={cxx11_abi:d}"]
    digest = hashlib.sha256(repr((torch_build, platform.machine(), platform.libc_ver(), flags)).encode())
    for source in SOURCE, headers / "pinned.h", headers / "pinned/torch.hpp", *sorted(headers.glob("pinned/torch/*")):
        digest.update(source.read_bytes())
    shim = cache() / f"torch-{digest.hexdigest()[:20]}.so"
    if not shim.exists():
        inputs = [f"-I{headers}", f"-I{torch_folder}/include", str(SOURCE), str(LIBRARY), f"-L{torch_folder}/lib"]
        build(shim, [*compiler(), *flags, *inputs, "-ltorch_cpu", "-lc10", "-ldl", "-pthread"])
    check_owner(shim.parent, shim)
    try:
        # It keeps the interpreter's lock, so that no Python thread pins a tensor while the allocator is replaced.
        return ctypes.PyDLL(str(shim))
    except OSError as cause:
        raise RuntimeError(f"pinned.torch cannot load its adapter: {cause}; delete {shim} to build it anew") from None


def cache() -> Path:
    """A relative path would mean the working directory. A user with no home directory gets "~" back."""
    for base in os.environ.get("XDG_CACHE_HOME", ""), os.path.expanduser("~/.cache"):
        if os.path.isabs(base):
            return Path(base, "pinned")
    raise RuntimeError("pinned.torch found no home directory to keep its adapter in; set XDG_CACHE_HOME")


def check_owner(*paths: Path) -> None:
    """The shim is code. Root, who may have built it into an image, is trusted, and so is whoever installed us."""
    for path in paths:
        found = path.stat()
        if found.st_uid not in (os.geteuid(), 0, SOURCE.stat().st_uid) or found.st_mode & stat.S_IWOTH:
            raise RuntimeError(
                f"pinned.torch does not trust its cache, since another user can change {path}; "
                "set XDG_CACHE_HOME to a directory of your own"
            )


def compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CXX", ""))
    candidates = [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]
    for command in candidates:
        if shutil.which(command[0]):
            return command
    tried = ", ".join(command[0] for command in candidates)
    raise RuntimeError(
        f"pinned.torch needs a C++ compiler once, to build its adapter, and found none (tried {tried}); "
        "install g++, or set CXX"
    )


def build(shim: Path, command: list[str]) -> None:
    """The ranks of a job start together. One of them compiles, and nobody sees a half-written file."""
    partial = shim.with_suffix(f".{platform.node()}-{os.getpid()}.part")
    try:
        shim.parent.mkdir(0o755, parents=True, exist_ok=True)
        check_owner(shim.parent)
        lock = shim.with_suffix(".lock").open("w")
    except OSError as cause:
        raise RuntimeError(f"pinned.torch cannot write to {shim.parent}: {cause}; set XDG_CACHE_HOME") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
        except OSError:
            pass  # Some network file systems have no locks. Then every rank compiles.
        if shim.exists():
            return
        try:
            result = subprocess.run([*command, "-o", partial], capture_output=True, errors="replace", check=False)
            if result.returncode != 0:
                raise RuntimeError(
                    f"pinned.torch could not build its adapter:\n{shlex.join(command)}\n{result.stderr[:4000]}"
                )
            partial.chmod(0o755)
            partial.replace(shim)
        finally:
            partial.unlink(missing_ok=True)
