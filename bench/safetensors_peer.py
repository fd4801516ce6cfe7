"""Prints the seconds that safetensors takes to load a file onto the GPU, with the fastest of its backends."""

import inspect
import statistics
import sys
import time

import torch
from safetensors.torch import load_file


def seconds(path: str, settings: dict[str, str]) -> float:
    start = time.perf_counter()
    tensors = load_file(path, device="cuda", **settings)
    torch.cuda.synchronize()
    elapsed = time.perf_counter() - start
    # PyTorch keeps their memory, so only the first round pays for allocating it.
    del tensors
    return elapsed


def main(path: str) -> None:
    has_backends = "backend" in inspect.signature(load_file).parameters
    choices = [{"backend": name} for name in ("mmap", "pread")] if has_backends else [{}]
    seconds(path, {})
    print(min(statistics.median(seconds(path, settings) for _ in range(3)) for settings in choices))


if __name__ == "__main__":
    main(sys.argv[1])
