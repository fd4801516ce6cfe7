"""Runs programs alone and under `pinnedctl run`."""

import os
import re
import subprocess
import sys

from tool import TOOL, Outcome

PRELOAD = os.environ["PRELOAD"]

# The start of a Python program that uses the driver. `cuda` has its calls, and `device` is 64 MiB of GPU memory.
WITH_CUDA = """
import ctypes, mmap, os
from ctypes import byref, c_size_t, c_void_p
cuda, context, device, block = ctypes.CDLL("libcuda.so.1"), c_void_p(), c_void_p(), c_void_p()
MIB = 1 << 20
assert cuda.cuInit(0) == cuda.cuDevicePrimaryCtxRetain(byref(context), 0) == cuda.cuCtxSetCurrent(context) == 0
assert cuda.cuMemAlloc_v2(byref(device), c_size_t(64 * MIB)) == 0
def upload(source, size):
    assert cuda.cuMemcpyHtoD_v2(device, source, c_size_t(size)) == 0
def allocate(size, flags=0):
    assert cuda.cuMemHostAlloc(byref(block), c_size_t(size), flags) == 0
"""


def python(program: str) -> list[str]:
    return [sys.executable, "-c", program]


def succeed(command: list[str], **variables: str) -> Outcome:
    outcome = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, check=False)
    assert outcome.returncode == 0, (outcome.returncode, outcome.stdout[-2000:], outcome.stderr)
    return outcome


def with_summary(command: list[str], *options: str, **variables: str) -> Outcome:
    return succeed([TOOL, "run", "--summary", *options, "--", *command], **variables)


def taken_over(summary: str) -> dict[str, int]:
    """The number of calls, by their kind in the singular."""
    found = re.findall(r"took over (\d+) (\w+)", summary)
    return {kind.replace("ies", "y").removesuffix("s"): int(calls) for calls, kind in found}


def compare(command: list[str], **variables: str) -> dict[str, int]:
    """Checks that a program prints the same alone and preloaded, and returns what was taken over."""
    alone, preloaded = succeed(command, **variables), with_summary(command, **variables)
    pairs = zip(alone.stdout.splitlines(), preloaded.stdout.splitlines(), strict=True)
    differences = [f"alone:     {left}\npreloaded: {right}" for left, right in pairs if left != right]
    assert alone.stdout and not differences, "\n".join([" ".join(command), *differences[:20], preloaded.stderr])
    return taken_over(preloaded.stderr)
