"""Matches the elements of two arrays, as evenly spaced rows of bytes."""

from typing import NamedTuple

from . import _dtypes
from ._arrays import Array


class Rows(NamedTuple):
    width: int
    height: int
    pitches: tuple[int, int]


def match(first: Array, second: Array) -> Rows:
    """Raises TypeError or ValueError unless copying these rows copies each element to its counterpart."""
    if _have_one_type(first, second) and tuple(first.shape) == tuple(second.shape):
        return _match_strides(first, second)
    _check_flat_copy(first, second)
    return _one_row(first.nbytes)


def _one_row(width: int) -> Rows:
    return Rows(width, 1, (width, width))


def _have_one_type(first: Array, second: Array) -> bool:
    a, b = first.dtype, second.dtype
    return a == b or (first.itemsize == second.itemsize and (_dtypes.stands_in(a, b) or _dtypes.stands_in(b, a)))


def _check_flat_copy(first: Array, second: Array) -> None:
    """A flat array matches any shape, and bytes match any type, if both arrays are in row-major order."""
    both = f"{first.name} is {first.dtype} of shape {tuple(first.shape)}, "
    both += f"but {second.name} is {second.dtype} of shape {tuple(second.shape)}"
    if _have_one_type(first, second):
        if first.nbytes != second.nbytes or min(len(first.shape), len(second.shape)) > 1:
            raise ValueError(f"the shapes differ: {both}")
    elif _dtypes.BYTES not in (first.dtype, second.dtype):
        raise TypeError(f"the types differ, and a copy converts nothing: {both}")
    elif first.nbytes != second.nbytes:
        raise ValueError(f"the sizes differ, {first.nbytes} and {second.nbytes} bytes: {both}")
    for array in first, second:
        if not array.is_contiguous():
            raise ValueError(f"{array.name} must be contiguous, since the shapes or the types differ: {both}")


def _match_strides(first: Array, second: Array) -> Rows:
    if 0 in first.shape:
        return _one_row(0)
    width, height, pitches = first.itemsize, 1, (0, 0)
    # From the innermost dimension of `first` outwards, each has to lengthen the row, start the rows or add to them.
    for *strides, size in sorted(zip(first.strides, second.strides, first.shape)):
        if size == 1:
            continue
        if height == 1 and strides == [width, width]:
            width *= size
        elif height == 1 and min(strides) >= width:
            height, pitches = size, (strides[0], strides[1])
        elif height > 1 and strides == [pitch * height for pitch in pitches]:
            height *= size
        else:
            raise ValueError(
                f"the strides cannot be copied as evenly spaced rows: {first.name} has {tuple(first.strides)} and "
                f"{second.name} {tuple(second.strides)}, in bytes, for the shape {tuple(first.shape)}; "
                "make them contiguous"
            )
    return Rows(width, height, pitches) if height > 1 else _one_row(width)


def is_dense(array: Array) -> bool:
    """Whether its elements fill `nbytes` from its address on, in any order."""
    order = sorted(zip(array.strides, array.shape), reverse=True)
    return array._replace(strides=[stride for stride, _ in order], shape=[size for _, size in order]).is_contiguous()
