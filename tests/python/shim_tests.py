"""How pinned.torch builds and caches its adapter. PyTorch is its real headers, and stand_in.cpp."""

import ctypes
import importlib
import os
import subprocess
import sys
import tempfile
import types
from pathlib import Path
from typing import Any

from harness import ROOT, raises, skip

HEADER = "include/ATen/core/CachingHostAllocator.h"


def adapter(version: str = "2.11.0+cu130", cuda: str | None = "13.0") -> Any:
    folder = os.environ["STAND_IN"] or skip("PyTorch's headers are not here")
    ctypes.CDLL(f"{folder}/lib/libtorch_cpu.so")
    torch = sys.modules.setdefault("torch", types.ModuleType("torch"))
    vars(torch).update(__file__=f"{folder}/__init__.py", __version__=version, compiled_with_cxx11_abi=lambda: True)
    vars(torch).update(version=types.SimpleNamespace(cuda=cuda, git_version="0"))
    return importlib.import_module("pinned.torch")


def test_is_built_once_for_each_pytorch_even_by_ranks_that_start_together() -> None:
    with tempfile.TemporaryDirectory() as folder:
        counting = Path(folder, "counting compiler")
        counting.write_text(f'#!/bin/sh\necho >>{folder}/calls\nexec c++ "$@"\n')
        counting.chmod(0o755)
        os.environ.update(XDG_CACHE_HOME=folder, CXX=f"'{counting}' -O0")
        install = adapter().install
        rank = [sys.executable, "-c", "import shim_tests; shim_tests.adapter().install()"]
        ranks = [subprocess.Popen(rank, cwd=Path(__file__).parent) for _ in range(3)]
        assert [rank.wait() for rank in ranks] == [0, 0, 0]
        assert Path(folder, "calls").read_text() == "\n"

        os.environ["CXX"] = "no-such-compiler"
        install(max_bytes=1 << 30)
        install(max_bytes=1 << 30)
        with raises(RuntimeError, "already, with other settings"):
            install()
        with raises(RuntimeError, "needs a C++ compiler once"):
            adapter(version="2.11.1").install()


def test_says_why_it_cannot_be_built() -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(XDG_CACHE_HOME=folder, CXX="sh -c 'echo bad flag >&2; exit 1'")
        with raises(RuntimeError, "\nbad flag"):
            adapter().install()
        assert [path.suffix for path in Path(folder, "pinned").iterdir()] == [".lock"]
        # This one writes a file that is no library.
        os.environ["CXX"] = "sh -c 'for last; do :; done; echo >\"$last\"'"
        with raises(RuntimeError, "to build it anew"):
            adapter().install()
        Path(folder, "file").touch()
        os.environ["XDG_CACHE_HOME"] = f"{folder}/file"
        with raises(RuntimeError, "set XDG_CACHE_HOME"):
            adapter().install()
        os.environ.update(CXX="", PATH=folder)
        with raises(RuntimeError, "found none (tried c++, g++, clang++)"):
            adapter().install()


def test_is_not_loaded_from_where_another_user_can_write() -> None:
    with tempfile.TemporaryDirectory() as folder:
        # This one writes a file that is no library, so the error tells whether it was loaded.
        os.environ.update(XDG_CACHE_HOME=folder, CXX="sh -c 'for last; do :; done; echo >\"$last\"'")
        os.umask(0)
        with raises(RuntimeError, "to build it anew"):
            adapter().install()
        shim = next(Path(folder).glob("pinned/*.so"))
        for path in shim, shim.parent:
            path.chmod(0o777)
            with raises(RuntimeError, f"another user can change {path};"):
                adapter().install()
            path.chmod(0o755)
            if os.geteuid() == 0:
                os.chown(path, 54321, -1)
                with raises(RuntimeError, f"another user can change {path};"):
                    adapter().install()
                os.chown(path, 0, -1)


def test_is_never_kept_in_the_working_directory() -> None:
    with tempfile.TemporaryDirectory() as folder:
        install = adapter().install
        os.chdir(folder)
        os.environ.update(XDG_CACHE_HOME="relative", HOME=f"{folder}/home", CXX="false")
        with raises(RuntimeError, "could not build"):
            install()
        os.environ["HOME"] = "relative"
        with raises(RuntimeError, "set XDG_CACHE_HOME"):
            install()
        assert os.listdir() == ["home"]


def is_refused(module: Any, words: str) -> None:
    for part in words, "`pinnedctl run -- python ...`":
        with raises(RuntimeError, part):
            module.install()


def with_header(folder: str, old: str, new: str) -> Any:
    """The adapter, beside a PyTorch that has only its allocator's header, with one change."""
    module = adapter(version="2.99.0a0+git1234")
    text = Path(os.environ["STAND_IN"], HEADER).read_text()
    assert old in text
    Path(folder, HEADER).parent.mkdir(parents=True, exist_ok=True)
    Path(folder, HEADER).write_text(text.replace(old, new))
    sys.modules["torch"].__file__ = f"{folder}/__init__.py"
    return module


def test_refuses_a_pytorch_that_cannot_take_it() -> None:
    is_refused(adapter(version="2.9.1"), "2.11 or later, and this is 2.9.1")
    is_refused(adapter(cuda=None), "needs a CUDA build")
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(XDG_CACHE_HOME=folder, CXX="false")
        is_refused(adapter(version="3.0.0"), "could not build its adapter for PyTorch 3.0.0")
        os.environ["CXX"] = "sh -c 'for last; do :; done; echo >\"$last\"'"
        is_refused(adapter(), "cannot load its adapter")


def test_refuses_allocator_hooks_that_it_does_not_know() -> None:
    hook = "virtual void reset_peak_stats() = 0;"
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(XDG_CACHE_HOME=folder, CXX="false")
        for added, words in (
            ("virtual std::vector<int>\n  prefetch(int bytes) { return {}; }", "2.99.0a0+git1234: prefetch."),
            ("virtual void empty_cache(int pool) {}", "2.99.0a0+git1234: empty_cache."),
            ("// virtual void a();\n /* virtual void b(); */ virtual ~HostAllocator() = default;", "could not build"),
        ):
            is_refused(with_header(folder, hook, f"{hook}\n  {added}"), words)
        changed = with_header(folder, " HostAllocator :", " Renamed :")
        is_refused(changed, "has no HostAllocator")
        Path(folder, HEADER).unlink()
        is_refused(changed, "needs PyTorch's C++ headers")


def test_follows_the_hooks_of_the_header_and_not_its_version() -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(XDG_CACHE_HOME=folder, CXX="false")
        end = "virtual void reset_peak_stats() = 0;"
        for hook, history, pools in ("get_traces", 1, 0), ("create_pool", 0, 1):
            with raises(RuntimeError, f"-DPINNED_TORCH_HAS_HISTORY={history} -DPINNED_TORCH_HAS_HOST_POOLS={pools}"):
                with_header(folder, end, f"virtual void {hook}();\n}};").install()


def test_the_cpp_header_refuses_an_old_pytorch() -> None:
    with tempfile.TemporaryDirectory() as folder:
        version = Path(folder, "torch/headeronly/version.h")
        version.parent.mkdir(parents=True)
        version.write_text("#define TORCH_VERSION_MAJOR 2\n#define TORCH_VERSION_MINOR 10\n")
        # Still older ones lack that file.
        for includes in [f"-I{folder}"], []:
            command = ["c++", "-E", f"-I{ROOT}/include", *includes, f"{ROOT}/python/pinned/_shim.cpp"]
            errors = subprocess.run(command, capture_output=True, text=True, check=False).stderr
            first = next(line for line in errors.splitlines() if "error" in line)
            assert "2.11 or later" in first and "pinnedctl run" in first, errors
