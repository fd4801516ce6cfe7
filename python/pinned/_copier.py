"""Copies between host memory or files and a GPU."""

import ctypes
import io
import operator
import os
import weakref
from collections.abc import Iterable
from typing import Any

from . import _arrays, _library, _progress, _reaper, _rows, _streams, _structs
from ._arrays import Array
from ._binding import native
from ._library import c
from ._progress import Progress
from ._structs import CopierStats


class Copier:
    """Copies host memory of any kind, and files, to and from one GPU. Any number of threads may share it.

    `device` is the GPU's ordinal, by default that of the current GPU. Pageable memory and files pass through
    `staging_bytes` of pinned memory, 64 MiB by default, on up to `threads` threads. With `kernel=False` no copy takes a
    multiprocessor from other work.

    Making, closing and dropping a copier wait for running kernels, so keep one.
    """

    def __init__(
        self,
        device: int | None = None,
        *,
        threads: int | None = None,
        staging_bytes: int | None = None,
        kernel: bool = True,
    ) -> None:
        config = _structs.CopierConfig(flags=0 if kernel else _library.NO_KERNEL)
        if device is not None:
            config.gpu_kind, config.gpu = _library.GPU_ORDINAL, _library.small_count("device", device, least=0)
        if threads is not None:
            config.threads = _library.small_count("threads", threads, least=1)
        if staging_bytes is not None:
            config.staging_bytes = _library.byte_count("staging_bytes", staging_bytes, least=1)
        address = ctypes.c_void_p()
        _library.check(c.pinned_copier_create(ctypes.byref(config), ctypes.byref(address)))
        self._handle: _library.Handle | None = _library.Handle(address.value or 0, c.pinned_copier_destroy)
        self._device = self.stats().gpu

    @property
    def device(self) -> int:
        """The ordinal of its GPU."""
        return self._device

    def upload(self, dst: Any, src: Any, stream: Any = None) -> None:
        """Copies the host array `src` to the GPU array `dst`, in the order of `stream`.

        The default stream is the current one of the framework of `dst`. Pageable memory has been read when this
        returns. Pinned memory is read later, so do not change it until the stream has got there. Either array may be
        dropped at once.
        """
        self._copy(("src", src), ("dst", dst), stream, upload=True)

    def download(self, dst: Any, src: Any, stream: Any = None) -> None:
        """Copies the GPU array `src` to the host array `dst`, in the order of `stream`.

        The default stream is the current one of the framework of `src`. Pageable memory is filled when this returns.
        Pinned memory is filled later, so synchronize the stream before reading it. Either array may be dropped at once.
        """
        self._copy(("dst", dst), ("src", src), stream, upload=False)

    def read_files(
        self,
        entries: Iterable[tuple[Any, Any, int]],
        stream: Any = None,
        *,
        progress: bool | Progress | None = None,
        drop_cache: bool = False,
    ) -> None:
        """Fills arrays from files. Each entry is a contiguous array, an open file or its descriptor, and an offset.

        Host arrays are filled when this returns, and GPU arrays in the order of `stream`. `progress` is True for a
        bar, or a function of the bytes that are done and their total, which cancels by raising. `drop_cache`
        leaves no page cache behind.
        """
        self._copy_files(entries, stream, progress, drop_cache, write=False)

    def write_files(
        self,
        entries: Iterable[tuple[Any, Any, int]],
        stream: Any = None,
        *,
        progress: bool | Progress | None = None,
        drop_cache: bool = False,
    ) -> None:
        """Like `read_files`, but writes the arrays as they are once `stream` gets there. It waits for that."""
        self._copy_files(entries, stream, progress, drop_cache, write=True)

    def stats(self) -> CopierStats:
        """Its limits, and how many bytes took each route. It never waits for the GPU."""
        handle = self._open()
        return _library.read_copier_stats(handle.address)

    def close(self) -> None:
        """Gives its threads and staging back, once its layouts are closed too. It waits for all work on the GPU."""
        self._handle = None

    def __enter__(self) -> "Copier":  # noqa: PYI034 - Python 3.10 has no Self
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _open(self) -> _library.Handle:
        """A call holds the result, so that another thread's `close` cannot destroy the copier under it."""
        if (handle := self._handle) is None or not handle.is_open():
            raise ValueError("the copier is closed")
        return handle

    def _copy(self, on_host: tuple[str, Any], on_gpu: tuple[str, Any], stream: Any, upload: bool) -> None:
        handle, given = self._open(), None if stream is None else _streams.handle_on(stream, self._device)
        host, device = _arrays.describe(*on_host), _arrays.describe(*on_gpu, given)
        host.check_on_host()
        # An empty array of the CUDA array interface has no address to tell its GPU by.
        if device.nbytes or device.address:
            device.check_on_gpu(self._device)
        dst, src = (device, host) if upload else (host, device)
        dst.check_writable()
        width, height, pitches = _rows.match(dst, src)
        if not width:
            return
        on = device.current_stream(self._device) if given is None else given
        kept = [] if _recorded_in_torch(on_gpu[1], device, stream) else [device.owner]
        if host.needs_keeping():
            kept.append(host.owner)
        try:
            queue = handle.address, self._device, on, kept or None
            native.copy_rows(queue, upload, (dst.address, pitches[0]), (src.address, pitches[1]), (width, height))
        finally:
            _reaper.wake()

    def _copy_files(
        self,
        entries: Iterable[tuple[Any, Any, int]],
        stream: Any,
        progress: bool | Progress | None,
        drop: bool,
        write: bool,
    ) -> None:
        handle, given = self._open(), None if stream is None else _streams.handle_on(stream, self._device)
        # The list keeps the files open.
        entries, arrays, copies = list(entries), [], []
        for index, entry in enumerate(entries):
            if not isinstance(entry, (tuple, list)) or len(entry) != 3:
                raise TypeError(f"entries[{index}] must be a tuple of an array, a file and an offset")
            value, file, offset = entry
            array = _arrays.describe(f"the array of entries[{index}]", value, given)
            if array.gpu is not None:
                array.check_on_gpu(self._device)
            if not array.is_contiguous():
                raise ValueError(f"{array.name} must be contiguous")
            if not write:
                array.check_writable()
            arrays.append(array)
            offset = _library.byte_count(f"the offset of entries[{index}]", offset)
            copies.append((array.address, array.nbytes, _descriptor(file), offset))
        on_gpu = [array for array in arrays if array.gpu is not None]
        on = _streams.agreed({array.current_stream for array in on_gpu}, self._device) if given is None else given
        # A write has ended when the call returns.
        kept = [] if write else [array.owner for array in on_gpu]
        try:
            with _progress.reporting(progress, "Writing" if write else "Reading") as report:
                native.copy_files((handle.address, self._device, on, kept or None), write, copies, drop, report)
        finally:
            _reaper.wake()


def _descriptor(file: Any) -> int:
    if isinstance(file, int):
        return _library.small_count("a descriptor", file, least=0)
    if not hasattr(file, "fileno"):
        raise TypeError(f"a file must be open, or a descriptor, not {type(file).__name__}")
    if isinstance(file, io.BufferedIOBase) and not hasattr(file, "raw"):
        raise TypeError(f"a file must be a plain one, not a {type(file).__name__}, whose descriptor has other bytes")
    # Python may hold bytes that were written to it.
    if hasattr(file, "flush"):
        file.flush()
    return operator.index(file.fileno())


def _recorded_in_torch(value: Any, array: Array, stream: Any) -> bool:
    """Tells PyTorch's allocator of the copy if that suffices. Dropping the tensor then frees it as promptly as ever."""
    storage: Any = array.owner
    # A storage that cannot be resized has its memory from elsewhere.
    if not _arrays.is_tensor(value) or not storage.resizable():
        return False
    lasting = _streams.lasting_in_torch(stream, value.device)
    if lasting is not None:
        value.record_stream(lasting)
    return lasting is not None


class _SharedCopier(Copier):
    def close(self) -> None:
        """Does nothing, since others use it. `pinned.trim` closes it."""


_shared: dict[int, Copier] = {}


def shared(gpu: int) -> Copier:
    """The copier of the calls that are given none. It lasts until a `trim`."""
    return _shared.get(gpu) or _shared.setdefault(gpu, _SharedCopier(gpu))


def _drop_unused() -> None:
    alive = weakref.WeakValueDictionary(_shared)
    _shared.clear()
    _shared.update(alive)


_library.trimmers.append(_drop_unused)
os.register_at_fork(after_in_child=_shared.clear)
