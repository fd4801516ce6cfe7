"""Reads and writes host memory without CUDA, so that work on the CPU alone neither needs a GPU nor starts one."""

import collections
import contextlib
import ctypes
import os
from collections.abc import Callable, Sequence

from ._grouping import grouped
from ._progress import Progress
from ._tasks import Task

PIECE = 32 << 20
THREADS = 8

# An address, a size, a descriptor and an offset, as the native module takes them.
FileCopy = tuple[int, int, int, int]


def copy(copies: Sequence[FileCopy], write: bool, drop_cache: bool, progress: Progress | None) -> None:
    """Nothing touches the memory once this has returned or raised."""
    pieces = [
        (address + start, min(PIECE, size - start), fd, offset + start)
        for address, size, fd, offset in copies
        for start in range(0, size, PIECE)
    ]
    # A task for each small tensor would cost more than its read.
    groups, done = collections.deque(grouped(pieces, lambda piece: piece[1], PIECE)), list[int]()
    total = sum(piece[1] for piece in pieces)
    report = progress if progress and total else lambda done, total: None

    def work(after_each: Callable[[], object] = lambda: None) -> None:
        try:
            while group := _take(groups):
                done.append(_copy_group(group, write))
                after_each()
        finally:
            # After a failure, the other threads stop too.
            groups.clear()

    report(0, total)
    with contextlib.ExitStack() as ends:
        for _ in range(min(THREADS, len(groups)) - 1):
            ends.callback(Task(work).wait)
        work(lambda: report(sum(done), total))
    report(total, total)
    for fd in {piece[2] for piece in pieces} if drop_cache else ():
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)


def _take(groups: collections.deque[list[FileCopy]]) -> list[FileCopy]:
    try:
        return groups.popleft()
    except IndexError:
        return []


def _copy_group(group: list[FileCopy], write: bool) -> int:
    for address, size, fd, offset in group:
        rest = memoryview((ctypes.c_char * size).from_address(address))
        while rest:
            count = (os.pwritev if write else os.preadv)(fd, [rest], offset)
            if not count:
                raise OSError(f"{os.readlink(f'/proc/self/fd/{fd}')} was truncated while it was read, at byte {offset}")
            rest, offset = rest[count:], offset + count
    return sum(piece[1] for piece in group)
