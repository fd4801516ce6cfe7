"""PyTorch's devices, and where a copy on one is queued."""

from typing import TypeAlias

import torch

from . import _copier, _streams
from ._binding import native
from ._copier import Progress
from ._host_files import FileCopy

Device: TypeAlias = torch.device | str | int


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


def copy_batch(gpu: int, copies: list[tuple[int, int, int]]) -> None:
    """Makes the copies on the GPU's current stream. They have ended when this returns or raises."""
    stream = _stream_outside_capture(gpu)
    copier = _copier.shared(gpu)
    try:
        native.copy_batch((copier._open().address, gpu, _streams.of_torch(gpu), None), copies)
    finally:
        stream.synchronize()


def copy_files(gpu: int, copies: list[FileCopy], write: bool, drop_cache: bool, progress: Progress | None) -> None:
    """Like `copy_batch`, for files."""
    stream = _stream_outside_capture(gpu)
    copier = _copier.shared(gpu)
    try:
        native.copy_files(
            (copier._open().address, gpu, _streams.of_torch(gpu), None), write, copies, drop_cache, progress
        )
    finally:
        stream.synchronize()


def _stream_outside_capture(gpu: int) -> torch.cuda.Stream:
    with torch.cuda.device(gpu):
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError("this call waits for its copies, so a graph cannot capture it; use a pinned.Copier")
        return torch.cuda.current_stream()
