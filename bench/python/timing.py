"""What the Python benchmarks share: a model's tensors, and contenders that take turns."""

import gc
import statistics
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

import torch

T = TypeVar("T")
Tensors = dict[str, torch.Tensor]


def _random(shapes: Mapping[str, tuple[int, ...]]) -> Tensors:
    return {name: torch.randn(shape, dtype=torch.bfloat16, device="cuda") for name, shape in shapes.items()}


def large_model() -> Tensors:
    """The 255 tensors of a Llama-like model with 3.6 billion parameters, 6.7 GiB in all."""
    hidden, inner, keys, words = 3072, 8192, 1024, 128256
    layer = {"q": (hidden, hidden), "k": (keys, hidden), "v": (keys, hidden), "o": (hidden, hidden)}
    layer |= {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}
    shapes: dict[str, tuple[int, ...]] = {"embed": (words, hidden), "head": (words, hidden), "norm": (hidden,)}
    for index in range(28):
        shapes |= {f"layers.{index}.{name}": shape for name, shape in layer.items()}
        shapes |= {f"layers.{index}.{name}": (hidden,) for name in ("norm1", "norm2")}
    return _random(shapes)


def small_tensors() -> Tensors:
    """10,000 tensors of 64 KiB."""
    return _random({f"experts.{index}.weight": (128, 256) for index in range(10_000)})


def size_of(tensors: Tensors) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())


def check_equal(got: Tensors, wanted: Tensors) -> None:
    if got.keys() != wanted.keys() or not all(got[name].cuda().equal(tensor) for name, tensor in wanted.items()):
        raise SystemExit("the tensors differ")


def in_turns(
    contenders: Mapping[str, Callable[[], T]], rounds: int, prepare: Callable[[], object], check: Callable[[T], object]
) -> dict[str, float]:
    """Returns each contender's median in seconds, with the wait for the GPU. Each one's first result is checked."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for turn in range(rounds):
        for name, work in contenders.items():
            gc.collect()
            prepare()
            torch.cuda.synchronize()
            start = time.perf_counter()
            result = work()
            torch.cuda.synchronize()
            times[name].append(time.perf_counter() - start)
            if turn == 0:
                check(result)
            del result
    return {name: statistics.median(seconds) for name, seconds in times.items()}
