"""The streams of the frameworks. A framework is only looked up, never imported."""

import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from ._binding import native

LEGACY, PER_THREAD = 1, 2


class Stream(NamedTuple):
    """A default stream's handle means nothing without its context. `owner` keeps the stream from being destroyed."""

    handle: int
    context: int
    owner: object


def handle_of(stream: Any) -> int:
    """The `cudaStream_t` of a framework's stream, or of an integer."""
    if getattr(getattr(stream, "device", None), "type", "cuda") != "cuda":
        raise ValueError(f"stream must be a CUDA stream, but it is on {stream.device}")
    for name in "cuda_stream", "native_handle", "ptr":
        if (handle := getattr(stream, name, None)) is not None and _is_stream(stream):
            return int(handle)
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    if type(stream).__name__ in ("CUstream", "cudaStream_t"):
        return int(stream)
    if isinstance(stream, int) and not isinstance(stream, bool):
        if not 0 <= stream < 1 << 64:
            raise ValueError(f"{stream} is not the handle of a stream")
        return stream
    raise TypeError(f"stream must be a CUDA stream, or its handle as an int, not {type(stream).__name__}")


def _is_stream(value: object) -> bool:
    """CuPy's events and memory have a `ptr` too."""
    return any("Stream" in kind.__name__ for kind in type(value).__mro__)


def handle_on(stream: Any, gpu: int) -> int:
    """Like `handle_of`. A default stream of another GPU would silently mean that of `gpu`, so it is refused."""
    handle, own = handle_of(stream), getattr(stream, "device_index", None)
    own = getattr(stream, "device_id", -1) if own is None else own
    if own not in (-1, gpu):
        raise ValueError(f"the stream is on GPU {own}, but the copy is on GPU {gpu}")
    return handle


def agreed(finders: Iterable[Callable[[int], int]], gpu: int) -> int:
    """The current stream of several arrays' frameworks, or the default stream if there are none."""
    handles = {find(gpu) or LEGACY for find in finders}
    if len(handles) > 1:
        raise ValueError("the arrays' frameworks have different current streams; give the call a stream")
    return handles.pop() if handles else LEGACY


def of_torch(gpu: int) -> int:
    # The public call builds a Stream, which takes as long as queuing a copy.
    return int(sys.modules["torch"]._C._cuda_getCurrentRawStream(gpu))


def of_cupy(gpu: int) -> int:
    return int(sys.modules["cupy"].cuda.get_current_stream(gpu).ptr)


def default(gpu: int) -> int:
    return 0


def is_external(stream: Any) -> bool:
    """Whether someone other than PyTorch may destroy this stream of PyTorch's. Its own streams last forever."""
    return bool(stream.stream_id and stream.stream_id == stream.cuda_stream)


def lasting_in_torch(stream: Any, device: Any) -> Any:
    """`stream`, or the current one for None, if PyTorch's allocator can record an event on it at any later time."""
    torch = sys.modules["torch"]
    stream = torch.cuda.current_stream(device) if stream is None else stream
    return stream if isinstance(stream, torch.cuda.Stream) and not is_external(stream) else None


def current(lasting: bool) -> list[Stream]:
    """Where this thread queues work now. With `lasting`, only the streams that nobody else can destroy."""
    context = native.current_context()
    if not context:
        return []
    streams = []
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        stream = torch.cuda.current_stream()
        streams.append((stream.cuda_stream, stream, is_external(stream)))
    if cupy := sys.modules.get("cupy"):
        stream = cupy.cuda.get_current_stream()
        streams.append((stream.ptr, stream, isinstance(stream, cupy.cuda.ExternalStream)))
    if not streams:
        return [Stream(0, context, None)]
    return [Stream(handle, context, owner) for handle, owner, external in streams if not (lasting and external)]
