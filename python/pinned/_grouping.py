"""Divides a list of copies by their bytes."""

from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")


def grouped(items: Iterable[T], size_of: Callable[[T], int], least: int) -> list[list[T]]:
    """Each group but the last has `least` bytes or more."""
    groups: list[list[T]] = []
    room = 0
    for item in items:
        if room <= 0:
            groups.append([])
            room = least
        groups[-1].append(item)
        room -= size_of(item)
    return groups
