"""PyTorch's devices, and long lists of copies on their current streams."""

import functools
from collections.abc import Callable
from typing import Generic, TypeAlias, TypeVar

import torch

from . import _copier, _streams
from ._tasks import Task

Device: TypeAlias = torch.device | str | int
Queue = tuple[int, int, int, None]
Copy = TypeVar("Copy")

# The bytes of a batch that starts early. A smaller one would not pay, and a larger one could delay an interrupt.
EARLY_BYTES = range(192 << 20, 2 << 30)


def resolve(device: Device) -> torch.device:
    """Returns the CPU, or a GPU with its index."""
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise ValueError(f"device must be the CPU or a CUDA GPU, not {device}")
    current, count = torch.cuda.current_device(), torch.cuda.device_count()
    if device.index is not None and device.index >= count:
        raise ValueError(f"there is no {device}: PyTorch sees {count} GPU{'s' * (count != 1)}")
    return torch.device("cuda", current if device.index is None else device.index)


class Copies(Generic[Copy]):
    """Copies on a GPU's current stream, by the shared copier. They have ended when the `with` block does.

    Allocating a model's tensors takes milliseconds, and has to be done on the caller's thread, whose stream and memory
    pool PyTorch uses. Meanwhile another thread passes the copies that are ready to `submit`.
    """

    def __init__(self, gpu: int, submit: Callable[[Queue, list[Copy]], None]) -> None:
        with torch.cuda.device(gpu):
            if torch.cuda.is_current_stream_capturing():
                raise RuntimeError("this call waits for its copies, so a graph cannot capture it; use a pinned.Copier")
        self._gpu, self._submit = gpu, submit
        self._stream, self._handle = torch.cuda.current_stream(gpu), _streams.of_torch(gpu)
        self._early: Task | None = None
        self._copies: list[Copy] = []
        self._bytes = 0
        self.early_bytes = 0

    def add(self, copy: Copy, size: int) -> None:
        self._copies.append(copy)
        self._bytes += size
        if (
            self._bytes in EARLY_BYTES
            and (self._early is None or self._early.done)
            and self._handle != _streams.PER_THREAD
        ):
            self._wait_for_early()
            self._early = Task(functools.partial(self.run, self._submit, self._copies))
            self._copies, self._bytes, self.early_bytes = [], 0, self.early_bytes + self._bytes

    def finish(self, submit: Callable[[Queue, list[Copy]], None] | None = None) -> None:
        """Makes the remaining copies on this thread, by another `submit` if one is given."""
        self._wait_for_early()
        self.run(submit or self._submit, self._copies)

    def run(self, submit: Callable[[Queue, list[Copy]], None], copies: list[Copy]) -> None:
        """Makes these copies on this thread."""
        if copies:
            copier = _copier.shared(self._gpu)
            submit((copier._open().address, self._gpu, self._handle, None), copies)

    def __enter__(self) -> "Copies[Copy]":
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            self._wait_for_early()
        finally:
            self._stream.synchronize()

    def _wait_for_early(self) -> None:
        if self._early:
            self._early.wait()
