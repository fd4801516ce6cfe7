"""PyTorch: moves, loads and saves models, and serves pinned tensors from a pool. docs/python.md says how it behaves."""

from typing import TYPE_CHECKING

from . import _lazy, _library, _shim

__all__ = ["install", "load_safetensors", "save_safetensors", "to_device", "to_host"]

# ruff: noqa: TC004 - the other branch gives these names at run time
if TYPE_CHECKING:
    from ._moves import to_device, to_host
    from ._weights import load_safetensors, save_safetensors
else:
    _lazy.export(globals(), _moves=("to_device", "to_host"), _weights=("load_safetensors", "save_safetensors"))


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
    _shim.install(settings)
