"""PyTorch: moves, loads and saves models, and serves pinned tensors from a pool. docs/python.md says how it behaves."""

import ctypes
from pathlib import Path

import torch

from . import _library, _shim
from ._moves import to_device, to_host
from ._weights import load_safetensors, save_safetensors

__all__ = ["install", "load_safetensors", "save_safetensors", "to_device", "to_host"]


def install(
    *, max_bytes: int | None = None, keep_bytes: int | None = None, initial_bytes: int = 0, backing: str = "auto"
) -> None:
    """From now on PyTorch's pinned memory comes from a pool. Tensors that were pinned before stay valid.

    The pool holds at most `max_bytes`. Idle memory beyond `keep_bytes` goes back in calls that wait for the GPU anyway,
    such as `pinned.trim`. None is no limit. `initial_bytes` are pinned now, which starts CUDA, so choose the GPU first.
    `backing` is "auto", "registered", "host-alloc" or "mapped". Mapped memory goes back without a wait, but
    cudaHostGetDevicePointer gives a wrong address for it.

    The first call on a machine compiles an adapter, which needs a C++ compiler. A second call with the same
    settings does nothing, and one with others raises RuntimeError.
    """
    settings = _library.settings(max_bytes, keep_bytes, initial_bytes, backing)
    if tuple(map(int, torch.__version__.split(".")[:2])) < (2, 11):
        raise RuntimeError(f"pinned.torch needs PyTorch 2.11 or later, and this is {torch.__version__}")
    if torch.version.cuda is None:
        raise RuntimeError(f"pinned.torch needs a CUDA build of PyTorch, which this {torch.__version__} is not")
    build = f"{torch.__version__} {torch.version.git_version}"
    shim = _shim.load(Path(torch.__file__).parent, build, torch.compiled_with_cxx11_abi())
    shim.install.restype = ctypes.c_char_p
    if failure := shim.install(*map(ctypes.c_size_t, settings)):
        raise RuntimeError(failure.decode(errors="replace"))
