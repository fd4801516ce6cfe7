"""Runs one Python test, and has what several of them use: harness.py MACHINE MODULE NAME | --list FILE"""

import ast
import contextlib
import ctypes
import importlib
import os
import re
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NoReturn

MiB = 1 << 20
ROOT = Path(__file__).resolve().parents[2]


def skip(reason: str) -> NoReturn:
    print(f"skipped: {reason}")
    sys.exit(77)


@contextlib.contextmanager
def raises(kind: type[BaseException], words: str) -> Iterator[None]:
    try:
        yield
    except kind as error:
        assert words in str(error), error
        # From Python 3.12 on the traceback is in a cycle, which would keep the locals of the failed call alive.
        error.__traceback__ = None
    else:
        raise AssertionError(f"no {kind.__name__} was raised")


@contextlib.contextmanager
def held_up(stream: int) -> Iterator[None]:
    """Nothing that the block queues on the stream runs before it ends. It fails if the block waits for the stream."""
    library = ctypes.CDLL(os.environ["HOLD_UP"])
    library.new_flag.restype = ctypes.c_void_p
    flag = ctypes.c_uint32.from_address(library.new_flag())
    flag.value = 0
    library.wait_for_flag(ctypes.byref(flag), ctypes.c_void_p(stream))
    rescue = threading.Timer(20, setattr, (flag, "value", 1))
    rescue.start()
    try:
        yield
        assert flag.value == 0, "a call waited for the GPU"
    finally:
        rescue.cancel()
        flag.value = 1


def eventually(condition: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + 10
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.001)
    return True


def on_new_thread(work: Callable[[], object]) -> None:
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()


def run(*command: str | Path, **variables: str) -> str:
    """The output of a program that has to succeed, with nothing on standard error."""
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables, check=False)
    assert result.returncode == 0 and not result.stderr, (
        f"{command}: {result.returncode}\n{result.stdout}{result.stderr}"
    )
    return result.stdout


def code_in(page: str, language: str) -> str:
    blocks = re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    assert blocks, f"{page} has no {language}"
    return "".join(blocks)


def list_tests(file: str) -> None:
    """The file is not imported, since the framework that it needs may be missing or slow to load."""
    for node in ast.parse(Path(file).read_bytes()).body:
        if isinstance(node, ast.FunctionDef) and node.name.startswith("test_"):
            print(node.name.removeprefix("test_"))


def main(machine: str, module: str, name: str) -> None:
    if machine == "gpu" and subprocess.call([os.environ["TESTS"], "--find-gpu"]) == 1:
        skip("there is no GPU")
    try:
        tests = importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name not in ("torch", "cupy", "numpy", "safetensors", "jax"):
            raise
        skip(str(error))
    getattr(tests, f"test_{name}")()


if __name__ == "__main__":
    if sys.argv[1] == "--list":
        list_tests(sys.argv[2])
    else:
        main(*sys.argv[1:])
