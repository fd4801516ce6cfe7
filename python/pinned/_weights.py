"""Loads and saves PyTorch's tensors as safetensors files."""

import contextlib
import ctypes
from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch

from . import _arrays, _checkpoint, _devices, _host_files, _safetensors
from ._checkpoint import Keys, PathLike, Stored
from ._copier import Progress
from ._devices import Device
from ._host_files import FileCopy

TORCH_DTYPES = {name: getattr(torch, ours) for name, (_, ours) in _safetensors.DTYPES.items() if hasattr(torch, ours)}
FORMAT_DTYPES = {dtype: name for name, dtype in TORCH_DTYPES.items()}
PACKED_IN_PAIRS = "F4"


def load_safetensors(
    path: PathLike | Iterable[PathLike],
    device: Device = "cpu",
    *,
    keys: Keys = None,
    progress: bool | Progress = False,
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
    with _checkpoint.opened(path, keys, direct and target.type == "cuda") as chosen, _reporting(progress) as report:
        tensors, copies = {}, []
        for stored in chosen:
            tensor = tensors[stored.entry.name] = _allocate(stored, target)
            copies.append((tensor.data_ptr(), stored.entry.size, stored.fd, stored.entry.offset))
        _copy(target, copies, False, drop_cache, report)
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
            _copy(device, copies, True, False, None)


def _copy(
    device: torch.device, copies: list[FileCopy], write: bool, drop_cache: bool, progress: Progress | None
) -> None:
    if device.type == "cuda":
        _devices.copy_files(device.index, copies, write, drop_cache, progress)
    else:
        _host_files.copy(copies, write, drop_cache, progress)


def _allocate(stored: Stored, device: torch.device) -> torch.Tensor:
    _, _, name, dtype, shape = stored.entry
    if dtype not in TORCH_DTYPES:
        raise ValueError(f"tensor {name!r} of {stored.path} is {dtype}, which PyTorch {torch.__version__} lacks")
    if dtype == PACKED_IN_PAIRS:
        if shape[-1] % 2:
            raise ValueError(
                f"tensor {name!r} of {stored.path} has rows of {shape[-1]} values, and PyTorch needs pairs"
            )
        shape = [*shape[:-1], shape[-1] // 2]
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


@contextlib.contextmanager
def _reporting(progress: bool | Progress) -> Iterator[Progress | None]:
    if callable(progress) or not progress:
        yield progress if callable(progress) else None
        return
    from tqdm.auto import tqdm

    with tqdm(desc="Loading", unit="B", unit_scale=True) as bar:

        def report(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        yield report
