"""Loads and saves PyTorch's tensors as safetensors files."""

import ctypes
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch

from . import _arrays, _checkpoint, _devices, _host_files, _progress, _safetensors
from ._binding import native
from ._checkpoint import Keys, PathLike, Shard
from ._devices import Device, Queue
from ._host_files import FileCopy
from ._progress import Progress
from ._safetensors import Form

TORCH_DTYPES = {name: getattr(torch, ours) for name, (_, ours) in _safetensors.DTYPES.items() if hasattr(torch, ours)}
FORMAT_DTYPES = {dtype: name for name, dtype in TORCH_DTYPES.items()}
PACKED_IN_PAIRS = "F4"


def load_safetensors(
    path: PathLike | Iterable[PathLike],
    device: Device = "cpu",
    *,
    keys: Keys = None,
    progress: bool | Progress | None = None,
    direct: bool = False,
    drop_cache: bool = False,
) -> dict[str, torch.Tensor]:
    """Loads a safetensors file, a list of shards, an index or a folder, and returns its tensors by name.

    They are complete when this returns, and each has memory of its own. `keys` chooses some of them, as a list of names
    or a function of a name. `progress` is True for a bar, or a function of the bytes that are done and their total,
    which cancels by raising. `direct` reads past the page cache on the way to a GPU, which is faster for files that are
    not in it. `drop_cache` leaves no page cache behind.

    A damaged file raises ValueError with the cause, and a missing key KeyError, before any tensor is read.
    """
    target = _devices.resolve(device)
    tensors: dict[str, torch.Tensor] = {}
    with (
        _checkpoint.opened(path, keys, direct and target.type == "cuda") as shards,
        _progress.reporting(progress, "Loading") as report,
    ):
        reads = _allocate(shards, target, tensors)
        if target.type == "cuda":
            total = sum(entry[2] for shard in shards for entry in shard.entries)
            _read_to_gpu(target.index, reads, total, drop_cache, report)
        else:
            _host_files.copy(list(reads), False, drop_cache, report)
    return tensors


def save_safetensors(
    tensors: Mapping[str, torch.Tensor],
    path: PathLike,
    metadata: Mapping[str, str] | None = None,
    *,
    fsync: bool = False,
) -> None:
    """Writes tensors, from GPUs or the CPU, as one safetensors file. If it fails, an old file at `path` is unchanged.

    Tensors that share memory are each written in full, and one that is not contiguous is first copied on its device.
    With `fsync` the file is on the disk when this returns, and otherwise it may be only in the page cache.
    """
    if not isinstance(tensors, Mapping):
        raise TypeError(f"tensors must be a dict of tensors by name, not {type(tensors).__name__}")
    plain = {name: _plain(name, tensor) for name, tensor in tensors.items()}
    header, offsets = _safetensors.make_header((_format_of(*pair) for pair in plain.items()), metadata)
    start = ctypes.create_string_buffer(header, len(header))
    with _checkpoint.replacing(path, fsync) as fd:
        by_device: dict[torch.device, list[FileCopy]] = {}
        for name, tensor in plain.items():
            by_device.setdefault(tensor.device, []).append((tensor.data_ptr(), tensor.nbytes, fd, offsets[name]))
        # A copier, if there is to be one, also writes the host's memory faster.
        on_host = [(ctypes.addressof(start), len(header), fd, 0), *by_device.pop(torch.device("cpu"), [])]
        by_device.setdefault(next(iter(by_device), torch.device("cpu")), []).extend(on_host)
        for device, copies in by_device.items():
            _write(device, copies)


def _read_to_gpu(gpu: int, reads: Iterator[FileCopy], total: int, drop_cache: bool, report: Progress | None) -> None:
    def read(queue: Queue, batch: list[FileCopy], progress: Progress | None = None) -> None:
        native.copy_files(queue, False, batch, drop_cache, progress)

    with _devices.Copies(gpu, read) as copies:
        if report and total:
            report(0, total)
        for copy in reads:
            copies.add(copy, copy[1])
        early = copies.early_bytes
        copies.finish(functools.partial(read, progress=report and (lambda done, _: report(early + done, total))))
        if report and total and early == total:
            report(total, total)


def _write(device: torch.device, writes: list[FileCopy]) -> None:
    def write(queue: Queue, batch: list[FileCopy]) -> None:
        native.copy_files(queue, True, batch, False, None)

    if device.type == "cpu":
        _host_files.copy(writes, True, False, None)
        return
    with _devices.Copies[FileCopy](device.index, write) as copies:
        copies.run(write, writes)


def _allocate(shards: list[Shard], device: torch.device, tensors: dict[str, torch.Tensor]) -> Iterator[FileCopy]:
    """Adds each tensor to `tensors`, and gives the read that fills it."""
    firsts: dict[Form, torch.Tensor] = {}
    for path, fd, entries in shards:
        for name, offset, size, form in entries:
            # This takes two thirds of the time of `torch.empty`.
            if (first := firsts.get(form)) is not None:
                tensor = torch.empty_like(first)
            else:
                tensor = firsts[form] = _empty(f"tensor {name!r} of {path}", *form, device)
            tensors[name] = tensor
            yield tensor.data_ptr(), size, fd, offset


def _empty(name: str, dtype: str, shape: tuple[int, ...], device: torch.device) -> torch.Tensor:
    if dtype not in TORCH_DTYPES:
        raise ValueError(f"{name} is {dtype}, which PyTorch {torch.__version__} lacks")
    if dtype == PACKED_IN_PAIRS:
        if shape[-1] % 2:
            raise ValueError(f"{name} has rows of {shape[-1]} values, and PyTorch needs pairs")
        shape = (*shape[:-1], shape[-1] // 2)
    return torch.empty(shape, dtype=TORCH_DTYPES[dtype], device=device)


def _plain(name: str, tensor: torch.Tensor) -> torch.Tensor:
    """Returns the tensor's values as contiguous bytes."""
    if not isinstance(name, str):
        raise TypeError(f"a tensor's name must be a string, not {name!r}")
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name!r} must be a tensor, not {type(tensor).__name__}")
    if tensor.dtype not in FORMAT_DTYPES:
        raise TypeError(f"tensor {name!r} is {tensor.dtype}, which safetensors lacks")
    tensor = tensor.detach().resolve_conj().resolve_neg()
    _arrays.check_plain_bytes(f"tensor {name!r}", tensor)
    return tensor.contiguous()


def _format_of(name: str, tensor: torch.Tensor) -> tuple[str, str, Sequence[int]]:
    dtype, shape = FORMAT_DTYPES[tensor.dtype], list(tensor.shape)
    if dtype == PACKED_IN_PAIRS:
        shape = [*shape[:-1], 2 * shape[-1]] if shape else [2]
    return name, dtype, shape
