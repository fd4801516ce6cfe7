"""Finds the memory of an array, whatever framework or protocol it comes by."""

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from . import _buffer, _dtypes, _streams
from ._binding import native

DLPACK_HOST, DLPACK_CUDA = (1, 3), (2, 13)

# The starts of the memory of `empty` and `register`, which the library itself keeps until its copies have ended.
tracked_bases: set[int] = set()


class Array(NamedTuple):
    """`strides` are in bytes, and `gpu` is None on the host. The memory lives at least as long as `owner`."""

    name: str
    address: int
    shape: Sequence[int]
    strides: Sequence[int]
    itemsize: int
    dtype: str
    gpu: int | None
    read_only: bool
    owner: object
    current_stream: Callable[[int], int] = _streams.default

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize

    def is_contiguous(self) -> bool:
        """Whether it is in row-major order, with no gaps."""
        wanted = contiguous_strides(self.shape, self.itemsize)
        return 0 in self.shape or all(size == 1 or a == b for size, a, b in zip(self.shape, self.strides, wanted))

    def needs_keeping(self) -> bool:
        """Whether a copy may use the memory after its call, with nothing but `owner` to stop its reuse."""
        if self.gpu is not None:
            return True
        base = native.pinned_base(self.address)
        if base is None or base in tracked_bases:
            return False
        # The library follows its own blocks, and CuPy's must be dropped on the caller's stream. But PyTorch's adapter
        # gives a capture's temporary to the next one without asking the library.
        root = self.owner
        while (parent := getattr(root, "base", None)) is not None:
            root = parent
        return base == 0 or type(root).__module__.startswith("torch")

    def check_writable(self) -> None:
        if self.read_only:
            raise ValueError(f"{self.name} is read-only")

    def check_on_host(self) -> None:
        if self.gpu is not None:
            raise ValueError(f"{self.name} must be in host memory, but it is on GPU {self.gpu}")

    def check_on_gpu(self, gpu: int) -> None:
        if self.gpu != gpu:
            where = "in host memory" if self.gpu is None else f"on GPU {self.gpu}"
            raise ValueError(f"{self.name} must be on GPU {gpu}, but it is {where}")


def contiguous_strides(shape: Sequence[int], itemsize: int) -> list[int]:
    strides = []
    for size in reversed(shape):
        strides.append(itemsize)
        itemsize *= size
    return strides[::-1]


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def describe(name: str, value: Any, stream: int | None = None) -> Array:
    """`name` is for messages. A producer that orders its own work, by a protocol, is told of `stream`."""
    if is_tensor(value):
        return _of_tensor(name, value)
    if (numpy := sys.modules.get("numpy")) and isinstance(value, numpy.ndarray):
        dtype, read_only = _dtypes.of_framework(value.dtype), not value.flags.writeable
        return Array(name, value.ctypes.data, value.shape, value.strides, value.itemsize, dtype, None, read_only, value)
    if (cupy := sys.modules.get("cupy")) and isinstance(value, cupy.ndarray):
        form = value.shape, value.strides, value.itemsize, _dtypes.of_framework(value.dtype)
        return Array(name, value.data.ptr, *form, value.device.id, False, value, _streams.of_cupy)
    if hasattr(value, "__dlpack__"):
        return _of_dlpack(name, value, stream)
    if (interface := getattr(value, "__cuda_array_interface__", None)) is not None:
        return _of_cuda_interface(name, value, interface, stream)
    try:
        view = memoryview(value)
    except TypeError:
        raise TypeError(
            f"{name} must be an array with DLPack, __cuda_array_interface__ or the buffer protocol, "
            f"not {type(value).__name__}"
        ) from None
    form = view.shape or (), view.strides or (), view.itemsize, _dtypes.of_format(view.format, view.itemsize)
    return Array(name, _buffer.address_of(view), *form, None, view.readonly, view)


def holds_plain_bytes(tensor: Any) -> bool:
    """Whether a tensor's values are the bytes at its address. A subclass that takes over operators may have none."""
    torch = sys.modules["torch"]
    return (
        tensor.layout is torch.strided
        and (tensor.is_cpu or tensor.is_cuda)
        and type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and not (tensor.is_conj() or tensor.is_neg() or tensor.is_quantized or tensor.is_nested)
    )


def check_plain_bytes(name: str, tensor: Any) -> None:
    if not holds_plain_bytes(tensor):
        raise TypeError(
            f"{name} must be a plain tensor on the CPU or a GPU, not a meta, sparse, nested, quantized, "
            "distributed or lazily conjugated or negated one"
        )
    if not tensor.data_ptr() and tensor.numel():
        raise ValueError(f"{name} has no memory: its storage was freed")


def _of_tensor(name: str, tensor: Any) -> Array:
    """DLPack is slower, and refuses a parameter."""
    check_plain_bytes(name, tensor)
    itemsize = tensor.itemsize
    form = tensor.shape, [stride * itemsize for stride in tensor.stride()], itemsize, _dtypes.of_framework(tensor.dtype)
    gpu = tensor.get_device() if tensor.is_cuda else None
    # The storage, since the tensor may be given another.
    return Array(name, tensor.data_ptr(), *form, gpu, False, tensor.untyped_storage(), _streams.of_torch)


def _of_dlpack(name: str, value: Any, stream: int | None) -> Array:
    device_type, device_id = value.__dlpack_device__()
    if device_type not in (*DLPACK_HOST, *DLPACK_CUDA):
        raise ValueError(f"{name} must be in host or CUDA memory, but its DLPack device type is {int(device_type)}")
    gpu = device_id if device_type in DLPACK_CUDA else None
    options = {} if gpu is None else {"stream": stream or _streams.LEGACY}
    try:
        capsule = value.__dlpack__(**options, max_version=(1, 0))
    except TypeError:
        # The protocol asks for this: a producer from before version 1 lacks the argument.
        capsule = value.__dlpack__(**options)
    address, shape, strides, data_type, read_only = native.read_dlpack(capsule)
    dtype, itemsize = _dtypes.of_dlpack(*data_type)
    strides = contiguous_strides(shape, itemsize) if strides is None else [stride * itemsize for stride in strides]
    # JAX's arrays are immutable, but its capsules do not say so.
    if (jax := sys.modules.get("jax")) and isinstance(value, jax.Array):
        read_only = True
    return Array(name, address, shape, strides, itemsize, dtype, gpu, read_only, (capsule, value))


def _of_cuda_interface(name: str, value: object, interface: dict[str, Any], stream: int | None) -> Array:
    if interface.get("mask") is not None:
        raise TypeError(f"{name} has a mask, which cannot be copied")
    (address, read_only), shape = interface["data"], interface["shape"]
    dtype, itemsize = _dtypes.of_typestr(interface["typestr"])
    strides = interface.get("strides") or contiguous_strides(shape, itemsize)
    gpu, own = native.gpu_of(address), interface.get("stream") or 0
    if gpu is not None and own and stream not in (None, own):
        native.order_streams(gpu, own, stream or 0)
    return Array(name, address, shape, strides, itemsize, dtype, gpu, read_only, value, lambda gpu: own)
