"""Times a small pinned allocation and its release from Python, with and without pinned.

Run it with LIBDIR/python on PYTHONPATH. An adapter cannot be taken out again, so the peer is measured first.
"""

import statistics
import timeit
from collections.abc import Callable

import cupy
import numpy
import pinned.cupy
import pinned.torch
import torch

CALLS, ROUNDS = 2000, 9


def microseconds(work: Callable[[], object]) -> float:
    return statistics.median(timeit.repeat(work, number=CALLS, repeat=ROUNDS)) / CALLS * 1e6


def main() -> None:
    small = numpy.ones(8 << 10, dtype=numpy.uint8)

    def tensor() -> torch.Tensor:
        return torch.empty(64 << 10, dtype=torch.uint8, pin_memory=True)

    rows: dict[str, Callable[[], object]] = {
        "PyTorch: a pinned tensor of 64 KiB": tensor,
        "The same, and its non-blocking upload": lambda: tensor().to("cuda", non_blocking=True),
        "CuPy: 64 KiB of pinned memory": lambda: cupy.cuda.alloc_pinned_memory(64 << 10),
        "`cupy.asarray` of 8 KiB": lambda: cupy.asarray(small),
    }
    theirs = {name: microseconds(work) for name, work in rows.items()}
    pinned.torch.install()
    pinned.cupy.install()
    print("| Microseconds | pinned | Its own allocator |\n|---|---|---|")
    for name, work in rows.items():
        ours = microseconds(work)
        print(f"| {name} | {ours:.1f} | {theirs[name]:.1f} ({theirs[name] / ours:.2f}x) |")


if __name__ == "__main__":
    main()
