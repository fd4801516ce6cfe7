"""Moves PyTorch's tensors between the host and a GPU, in large batches."""

import collections
import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from . import _arrays, _devices
from ._binding import native
from ._devices import Device, Queue
from ._grouping import grouped

T = TypeVar("T")

BATCH_BYTES = 256 << 20
# A shallow copy of any other mapping might share its items with the original.
DICTS = dict, collections.UserDict


def to_device(x: T, device: Device = "cuda") -> T:
    """Like `x.to(device)` for a tensor or a module, or for lists, tuples and dicts of them, nested to any depth.

    A module is changed in place, and containers are copied. Anything else in them stays as it is, and a tensor that
    occurs twice is moved once. The copies run on the current stream, and have ended when this returns.
    """
    target = _devices.resolve(device)
    sources = {id(tensor): tensor for tensor in _tensors_in(x, top=True)}
    moved = _copy_across([tensor for tensor in sources.values() if _crosses_the_link(tensor, target)], target)

    def result_of(tensor: torch.Tensor) -> torch.Tensor:
        key = id(tensor)
        if key not in sources:
            return tensor.to(target)
        if key not in moved:
            moved[key] = tensor.to(target)
        if tensor.requires_grad and torch.is_grad_enabled() and not moved[key].requires_grad:
            moved[key] = _Moved.apply(tensor, [moved[key]])
        return moved[key]

    rebuilt: T = _rebuilt(x, result_of)
    return rebuilt


def to_host(x: T) -> T:
    """Like `to_device(x, "cpu")`. As with `x.cpu()`, the results are in pageable memory."""
    return to_device(x, "cpu")


def _copy_across(tensors: list[torch.Tensor], target: torch.device) -> dict[int, torch.Tensor]:
    """Returns the copies by the ids of their sources."""
    results, by_gpu = {}, dict[int, _devices.Copies[tuple[int, int, int]]]()
    # What the copies read has to live until they have ended.
    compacted = []
    with contextlib.ExitStack() as ends:
        for tensor in tensors:
            gpu = tensor.get_device() if tensor.is_cuda else target.index
            if gpu not in by_gpu:
                by_gpu[gpu] = ends.enter_context(_devices.Copies(gpu, _submit))
            result = results[id(tensor)] = torch.empty_like(tensor, device=target)
            # The result has other strides only if the tensor has gaps, or overlaps itself.
            if result.stride() != tensor.stride():
                tensor = torch.empty_like(tensor).copy_(tensor.detach())
                compacted.append(tensor)
            by_gpu[gpu].add((result.data_ptr(), tensor.data_ptr(), size := result.nbytes), size)
        for copies in by_gpu.values():
            copies.finish()
    return results


def _submit(queue: Queue, copies: list[tuple[int, int, int]]) -> None:
    """A copier times a call with each kind of stores before it picks one, so no call should have the whole model."""
    for batch in grouped(copies, lambda copy: copy[2], BATCH_BYTES):
        native.copy_batch(queue, batch)


def _crosses_the_link(tensor: torch.Tensor, target: torch.device) -> bool:
    """Anything else, such as a sparse tensor or a subclass with a `to` of its own, is left to PyTorch."""
    is_ordinary = type(tensor) in (torch.Tensor, torch.nn.Parameter) and _arrays.holds_plain_bytes(tensor)
    return is_ordinary and tensor.is_cuda != (target.type == "cuda")


class _Moved(torch.autograd.Function):  # type: ignore[misc]
    """Gives a copy that has been made the place in the autograd graph that `to` would."""

    @staticmethod
    def forward(context: Any, source: torch.Tensor, result: list[torch.Tensor]) -> torch.Tensor:
        context.device = source.device
        return result[0]

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient.to(context.device), None


def _tensors_in(value: object, top: bool = False) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, torch.nn.Module):
        for parameter in value.parameters():
            yield parameter
            if parameter.grad is not None:
                yield parameter.grad
        yield from value.buffers()
    elif isinstance(value, (*DICTS, list, tuple)):
        for item in value.values() if isinstance(value, DICTS) else value:
            yield from _tensors_in(item)
    elif top:
        raise TypeError(f"x must be a tensor, a module, or lists, tuples and dicts of them, not {type(value).__name__}")


def _rebuilt(value: Any, result_of: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    if isinstance(value, torch.Tensor):
        return result_of(value)
    if isinstance(value, torch.nn.Module):
        # This is how `to` reaches the parameters, and what modules override to take part.
        return value._apply(result_of)
    if isinstance(value, (*DICTS, list)):
        # A copy keeps the type and the attributes, such as the metadata of a state dict.
        result = copy.copy(value)
        for key, item in value.items() if isinstance(value, DICTS) else enumerate(value):
            result[key] = _rebuilt(item, result_of)
        return result
    if isinstance(value, tuple):
        items = [_rebuilt(item, result_of) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value
