"""Pins memory that the caller already has."""

import contextlib
import ctypes
import os
import sys
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from . import _arrays, _library, _rows, _structs

T = TypeVar("T")

# By address, the owners of memory whose registration was dropped while a layout or a graph used it.
_abandoned: dict[int, object] = {}


class Registration(Generic[T]):
    """What `register` returns. The memory stays alive and pinned until this is closed or dropped."""

    def __init__(self, value: T, address: int, owner: object) -> None:
        self._value: T | None = value
        self._address, self._owner, self._process = address, owner, os.getpid()

    def close(self) -> None:
        """Unpins the memory, which waits for running kernels and for its copies. A second call does nothing.

        While a `Layout` or a graph uses the memory it raises `pinned.Error`, and the memory stays pinned.
        """
        address, self._address = self._address, 0
        if address and self._process == os.getpid():
            _arrays.tracked_bases.discard(address)
            if status := _library.c.pinned_unregister(address):
                self._address = address
                _arrays.tracked_bases.add(address)
                _library.check(status)
        self._value = self._owner = None

    def __enter__(self) -> T:
        if self._value is None:
            raise ValueError("the registration is closed")
        return self._value

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if is_finalizing():
            return
        try:
            self.close()
        except _library.Error:
            # If the memory were freed now, the GPU would go on seeing its old pages at these addresses.
            _abandoned[self._address] = self._owner


def register(obj: T, *, block_size: int | None = None, read_only: bool = False) -> Registration[T]:
    """Pins an array, a CPU tensor or a buffer in place, for as long as the result is kept.

    As a context manager the result gives `obj`, and unpins it at the end. The memory must have no gaps. `block_size`
    is as for `empty`. With `read_only` the GPU can only read it, which a shared mapping of a disk file needs, and
    which is implied if `obj` is read-only.
    """
    array = _arrays.describe("obj", obj)
    array.check_on_host()
    if not _rows.is_dense(array):
        raise ValueError(f"obj must be contiguous, but has strides of {tuple(array.strides)} bytes")
    options = _structs.RegisterOptions()
    options.flags = _library.READ_ONLY if read_only or array.read_only else 0
    if block_size is not None:
        options.block_size = _library.byte_count("block_size", block_size, least=1)
    if not array.nbytes:
        return Registration(obj, 0, None)
    unregister_abandoned()
    _library.check(_library.c.pinned_register_with(array.address, array.nbytes, ctypes.byref(options)))
    _arrays.tracked_bases.add(array.address)
    registration = Registration(obj, array.address, array.owner)
    if _arrays.is_tensor(obj):
        _forbid_resizing(array.owner)
    return registration


def _forbid_resizing(storage: Any) -> None:
    """A resize would free the pinned pages. PyTorch refuses it for a storage that NumPy has seen."""
    torch = sys.modules["torch"]
    # Without NumPy, PyTorch has no other way.
    with contextlib.suppress(RuntimeError):
        torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy()


def unregister_abandoned() -> None:
    for address in list(_abandoned):
        if (owner := _abandoned.pop(address, None)) is not None:
            # Its destructor tries again.
            Registration(None, address, owner)


_library.trimmers.append(unregister_abandoned)
os.register_at_fork(after_in_child=_abandoned.clear)
