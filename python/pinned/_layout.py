"""Copies the blocks of a cache by number."""

import ctypes
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from . import _arrays, _copier, _library, _reaper, _rows, _streams, _structs
from ._arrays import Array
from ._binding import native
from ._copier import Copier
from ._library import c

ADVICE = (
    "The first dimension counts blocks, and a block's elements need the same order at both ends. "
    "List keys and values that lie apart as kv[0] and kv[1]"
)


class _Resources(NamedTuple):
    """A call holds these, so that another thread's `close` cannot destroy the layout under it."""

    handle: _library.Handle
    arrays: list[Array]
    # The owners of the memory that the library cannot keep alive by itself.
    kept: list[object]
    # An array that cannot be written, if there is one: on the host, and on the GPU.
    read_only: list[Array | None]


class Layout:
    """Where the blocks of a KV cache lie, on the host and on one GPU. Any number of threads may share it.

    `host` and `device` are lists of arrays, with a pair for each plane, such as a layer's keys. Block `i` of a plane is
    `array[i]`, which must have no gaps. The host's arrays must be pinned. The two ends may have different numbers of
    blocks. The layout keeps its arrays alive. Making one waits for running kernels.

    Without a `copier` it uses one that the package shares.
    """

    def __init__(self, host: Sequence[Any], device: Sequence[Any], *, copier: Copier | None = None) -> None:
        self._resources: _Resources | None = None
        on_host, on_gpu = _describe_end("host", host), _describe_end("device", device)
        if len(on_host) != len(on_gpu):
            raise ValueError(f"host has {len(on_host)} arrays, but device has {len(on_gpu)}")
        gpu = copier.device if copier else on_gpu[0].gpu
        if gpu is None:
            raise ValueError("device[0] must be on a GPU, but it is in host memory")
        planes = (_structs.Plane * len(on_host))(*(_plane(*pair, gpu) for pair in zip(on_host, on_gpu)))
        blocks = {"host_blocks": on_host[0].shape[0], "device_blocks": on_gpu[0].shape[0]}
        config = _structs.LayoutConfig(planes=planes, plane_count=len(planes), **blocks)

        self._copier, self._gpu, self._plane_count = copier or _copier.shared(gpu), gpu, len(planes)
        self._streams = {array.current_stream for array in on_gpu}
        read_only = [next((array for array in end if array.read_only), None) for end in (on_host, on_gpu)]
        copier_handle, address = self._copier._open(), ctypes.c_void_p()
        _library.check(c.pinned_layout_create(copier_handle.address, ctypes.byref(config), ctypes.byref(address)))
        kept = [array.owner for array in on_host + on_gpu if array.needs_keeping()]
        handle = _library.Handle(address.value or 0, c.pinned_layout_destroy)
        self._resources = _Resources(handle, on_host + on_gpu, kept, read_only)

    @property
    def copier(self) -> Copier:
        """The copier whose statistics count its copies."""
        return self._copier

    def upload(self, host_ids: Any, device_ids: Any, stream: Any = None, *, planes: range | None = None) -> None:
        """Copies host block `host_ids[i]` to GPU block `device_ids[i]`, in the order of `stream`. It never waits.

        The default stream is the current one of the framework of the GPU's arrays. Ids are a list, or a flat array of
        int32 or int64. A pair with a negative id is skipped, and no destination may occur twice. Ids on the host are
        read at once, and one that is out of range raises `pinned.Error`. Ids on the GPU are read when the stream gets
        there, so a graph can replay with new ones, and one that is out of range moves nothing. `planes` limits the
        copy to some of the arrays, such as `range(2, 4)`.
        """
        self._copy(host_ids, device_ids, stream, planes, upload=True)

    def download(self, host_ids: Any, device_ids: Any, stream: Any = None, *, planes: range | None = None) -> None:
        """Like `upload`, but from the GPU to the host. Synchronize the stream before reading the blocks."""
        self._copy(host_ids, device_ids, stream, planes, upload=False)

    def close(self) -> None:
        """Lets go of the arrays. Copies that are queued, and graphs that captured some, keep what they need."""
        self._resources = None
        _reaper.wake()

    def __enter__(self) -> "Layout":  # noqa: PYI034 - Python 3.10 has no Self
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():
            self.close()

    def _copy(self, host_ids: Any, device_ids: Any, stream: Any, planes: range | None, upload: bool) -> None:
        if (resources := self._resources) is None or not resources.handle.is_open():
            raise ValueError("the layout is closed")
        if (read_only := resources.read_only[upload]) is not None:
            read_only.check_writable()
        on = _streams.agreed(self._streams, self._gpu) if stream is None else _streams.handle_on(stream, self._gpu)
        # Until the layout is closed, only ids can be kept needlessly, and the next copy drops those.
        kept: list[object] = [resources.kept]
        host_ids = self._ids("host_ids", host_ids, on, kept)
        device_ids = self._ids("device_ids", device_ids, on, kept)
        queue = resources.handle.address, self._gpu, on, kept
        native.copy_blocks(queue, upload, host_ids, device_ids, (0, 0) if planes is None else self._check(planes))
        if self._resources is None:
            _reaper.wake()

    def _ids(self, name: str, ids: Any, stream: int, kept: list[object]) -> Any:
        """Returns them as the native module takes them. The owner of ids on the GPU is added to `kept`."""
        if isinstance(ids, list):
            return ids
        if isinstance(ids, (tuple, range)):
            return list(ids)
        array = _arrays.describe(name, ids, stream)
        if len(array.shape) != 1:
            raise ValueError(f"{name} must have one dimension, but its shape is {tuple(array.shape)}")
        if not array.shape[0]:
            return []
        if array.dtype not in ("int32", "int64"):
            raise TypeError(f"{name} must be int32 or int64, not {array.dtype}")
        if array.gpu is not None:
            array.check_on_gpu(self._gpu)
            if array.strides[0] != array.itemsize and array.shape[0] > 1:
                raise ValueError(f"{name} must be contiguous, since it is on the GPU")
            kept.append(array.owner)
        return array.address, array.shape[0], array.strides[0], array.itemsize, array.gpu is not None, array.owner

    def _check(self, planes: range) -> tuple[int, int]:
        if not isinstance(planes, range):
            raise TypeError(f"planes must be a range, not {type(planes).__name__}")
        if planes.step != 1 or not 0 <= planes.start < planes.stop <= self._plane_count:
            raise ValueError(f"planes must be one or more in a row, within range({self._plane_count}), not {planes}")
        return planes.start, len(planes)


def _describe_end(name: str, values: Sequence[Any]) -> list[Array]:
    # An array would iterate too, but over its blocks.
    if not isinstance(values, (list, tuple)):
        raise TypeError(f"{name} must be a list of arrays, not {type(values).__name__}")
    if not values:
        raise ValueError(f"{name} has no arrays")
    arrays = [_arrays.describe(f"{name}[{index}]", value) for index, value in enumerate(values)]
    for array in arrays:
        if not array.shape or not array.shape[0]:
            raise ValueError(f"{array.name} has no blocks: its shape is {tuple(array.shape)}")
        if array.shape[0] != arrays[0].shape[0]:
            raise ValueError(f"{array.name} has {array.shape[0]} blocks, but {name}[0] has {arrays[0].shape[0]}")
    return arrays


def _plane(host: Array, device: Array, gpu: int) -> _structs.Plane:
    host.check_on_host()
    device.check_on_gpu(gpu)
    ends = host, device
    blocks = [end._replace(name=f"a block of {end.name}", shape=end.shape[1:], strides=end.strides[1:]) for end in ends]
    try:
        rows = _rows.match(*blocks)
    except ValueError as cause:
        raise ValueError(f"{cause}. {ADVICE}") from None
    if rows.height > 1:
        raise ValueError(f"the blocks of {host.name} or of {device.name} have gaps. {ADVICE}")
    if rows.width and native.pinned_base(host.address) is None:
        raise ValueError(f"{host.name} is not pinned; make it with pinned.empty, or keep the result of pinned.register")
    for end in ends:
        if end.shape[0] > 1 and end.strides[0] < rows.width:
            raise ValueError(f"the blocks of {end.name} overlap or run backwards: their stride is {end.strides[0]}")
    host_stride, device_stride = (end.strides[0] if end.shape[0] > 1 else rows.width for end in ends)
    return _structs.Plane(host.address, host_stride, device.address, device_stride, rows.width)
