"""Compiles and calls _shim.cpp. PyTorch's C++ has no stable ABI, so each build of it gets a shim of its own."""

import ctypes
import fcntl
import hashlib
import os
import platform
import re
import shlex
import shutil
import stat
import subprocess
from pathlib import Path

import torch

from . import _library
from ._paths import LIBRARY, PACKAGE, get_include

SOURCE = PACKAGE / "_shim.cpp"
ADVICE = "`pinnedctl run -- python ...` needs no adapter, and works with any CUDA build of PyTorch"

# The virtual functions of at::HostAllocator that the adapter overrides: always, and under each macro of version.hpp.
HOOKS = {
    "record_event",
    "empty_cache",
    "get_stats",
    "reset_accumulated_stats",
    "reset_peak_stats",
    "begin_allocate_to_pool",
    "end_allocate_to_pool",
    "release_pool",
}
OPTIONAL_HOOKS = {
    "PINNED_TORCH_HAS_HISTORY": {
        "record_history",
        "is_history_enabled",
        "get_segments",
        "get_traces",
        "record_external_register",
        "record_external_unregister",
    },
    "PINNED_TORCH_HAS_HOST_POOLS": {
        "create_pool",
        "retain_pool",
        "is_host_mem_pool",
        "get_pool_use_count",
        "begin_allocate_current_thread_to_pool",
        "end_allocate_current_thread_to_pool",
    },
}


def install(settings: _library.Settings) -> None:
    """Replaces PyTorch's host allocator, or raises RuntimeError and leaves it as it is."""
    if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < (2, 11):
        raise refusal(f"needs PyTorch 2.11 or later, and this is {torch.__version__}")
    if torch.version.cuda is None:
        raise refusal(f"needs a CUDA build of PyTorch, which this {torch.__version__} is not")
    torch_build = f"{torch.__version__} {torch.version.git_version}"
    shim = load(Path(torch.__file__).parent, torch_build, torch.compiled_with_cxx11_abi())
    shim.install.restype = ctypes.c_char_p
    if failure := shim.install(*map(ctypes.c_size_t, settings)):
        raise RuntimeError(failure.decode(errors="replace"))


def refusal(reason: str, details: str = "") -> RuntimeError:
    return RuntimeError(f"pinned.torch {reason}. {ADVICE}.{details}")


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
        build(
            shim, [*compiler(), *flags, *hook_macros(torch_folder), *inputs, "-ltorch_cpu", "-lc10", "-ldl", "-pthread"]
        )
    check_owner(shim.parent, shim)
    try:
        # It keeps the interpreter's lock, so that no Python thread pins a tensor while the allocator is replaced.
        return ctypes.PyDLL(str(shim))
    except OSError as cause:
        raise refusal(f"cannot load its adapter: {cause}; delete {shim} to build it anew") from None


def hook_macros(torch_folder: Path) -> list[str]:
    """Tells the adapter which hooks PyTorch has. One that it does not override would compile, and then do nothing."""
    header = torch_folder / "include/ATen/core/CachingHostAllocator.h"
    try:
        code = re.sub(r"//[^\n]*|/\*.*?\*/", "", header.read_text("utf-8", "replace"), flags=re.DOTALL)
    except OSError as cause:
        raise refusal(f"needs PyTorch's C++ headers: {cause}") from None
    interface = re.search(r"\bHostAllocator\s*:(?!:)[^;{]*\{(.*?)^\};", code, re.DOTALL | re.MULTILINE)
    if not interface:
        raise refusal(f"does not know PyTorch {torch.__version__}, which has no HostAllocator in {header}")
    hooks = re.findall(r"\bvirtual\b[^;{~]*?(\w+)\s*\(", interface[1])
    known = HOOKS.union(*OPTIONAL_HOOKS.values())
    # A name that occurs twice has a new overload.
    if unknown := sorted({hook for hook in hooks if hook not in known or hooks.count(hook) > 1}):
        raise refusal(f"does not know these allocator hooks of PyTorch {torch.__version__}: {', '.join(unknown)}")
    return [f"-D{macro}={not group.isdisjoint(hooks):d}" for macro, group in OPTIONAL_HOOKS.items()]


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
    raise refusal(
        f"needs a C++ compiler once, to build its adapter, and found none (tried {tried}); install g++, or set CXX"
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
            # Warnings about PyTorch's headers would crowd the error out of the message.
            result = subprocess.run([*command, "-w", "-o", partial], capture_output=True, errors="replace", check=False)
            if result.returncode != 0:
                details = f"\n{shlex.join(command)}\n{result.stderr[:4000]}"
                raise refusal(f"could not build its adapter for PyTorch {torch.__version__}", details)
            partial.chmod(0o755)
            partial.replace(shim)
        finally:
            partial.unlink(missing_ok=True)
