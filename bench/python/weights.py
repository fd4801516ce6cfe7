"""Times loading, saving and moving a model's tensors, beside the peers.

It needs PyTorch, safetensors, instanttensor, fastsafetensors and runai-model-streamer, and 22 GiB in TMPDIR on a disk.
"""

import argparse
import concurrent.futures
import contextlib
import mmap
import os
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import loaders
import pinned
import pinned.torch
import safetensors.torch
import timing
import torch
from timing import Tensors

SHARDS = 4
ROWS = "cached", "uncached", "save", "move"


def empty_the_allocators() -> None:
    """As in a process that has only started CUDA: each load pays for its GPU memory, and ours for its copier."""
    pinned.trim()
    torch.cuda.empty_cache()
    torch._C._host_emptyCache()


def evict(files: list[str]) -> None:
    empty_the_allocators()
    for file in files:
        with open(file, "rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def fill_the_cache(files: list[str]) -> None:
    buffer = bytearray(16 << 20)
    for file in files:
        with open(file, "rb", buffering=0) as opened:
            while opened.readinto(buffer):
                pass


@contextlib.contextmanager
def sharded(model: Tensors) -> Iterator[list[str]]:
    """Gives files of about equal size, which are on the disk and in the page cache."""
    shards: list[Tensors] = [{} for _ in range(SHARDS)]
    total, done = timing.size_of(model), 0
    for name, tensor in model.items():
        shards[done * SHARDS // total][name] = tensor
        done += tensor.nbytes
    with tempfile.TemporaryDirectory() as folder:
        files = [f"{folder}/model-{index}.safetensors" for index in range(SHARDS)]
        for shard, file in zip(shards, files):
            safetensors.torch.save_file(shard, file)
        os.sync()
        yield files


def read_directly(files: list[str], threads: int, piece: int) -> None:
    """Reads the files to no GPU, which shows what the disk can do."""
    fds = [os.open(file, os.O_RDONLY | os.O_DIRECT) for file in files]
    pieces = iter([(fd, offset) for fd in fds for offset in range(0, os.fstat(fd).st_size, piece)])

    def read(thread: int) -> None:
        buffer = mmap.mmap(-1, piece, mmap.MAP_PRIVATE)
        buffer.madvise(mmap.MADV_HUGEPAGE)
        for fd, offset in pieces:
            os.preadv(fd, [buffer], offset)

    with concurrent.futures.ThreadPoolExecutor(threads) as pool:
        list(pool.map(read, range(threads)))
    for fd in fds:
        os.close(fd)


def report(title: str, model: Tensors, seconds: dict[str, float]) -> None:
    ours = min(time for name, time in seconds.items() if name.startswith("pinned"))
    print(f"\n| {title} | ms | GB/s | Its time over ours |\n|---|---|---|---|")
    for name, time in sorted(seconds.items(), key=lambda pair: pair[1]):
        print(
            f"| {name} | {time * 1e3:.1f} | {timing.size_of(model) / time / 1e9:.2f} | {time / ours:.2f} |", flush=True
        )


def load(model: Tensors, files: list[str], cached: bool, rounds: int) -> dict[str, float]:
    ways: dict[str, Callable[[], Tensors | None]] = {}
    for name, loader in loaders.settings(cached).items():
        ways[name] = partial(loader, files)
    if cached:
        fill_the_cache(files)
    else:
        for threads, mebibytes in (4, 16), (16, 4):
            ways[f"The disk: {threads} threads"] = partial(read_directly, files, threads, mebibytes << 20)
    prepare = empty_the_allocators if cached else partial(evict, files)
    return timing.in_turns(ways, rounds, prepare, lambda got: None if got is None else timing.check_equal(got, model))


def save(model: Tensors, rounds: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "model.safetensors")
        ways = {
            "pinned": lambda: pinned.torch.save_safetensors(model, file),
            "safetensors": lambda: safetensors.torch.save_file(model, file),
        }

        def prepare() -> None:
            file.unlink(missing_ok=True)
            empty_the_allocators()

        return timing.in_turns(
            ways, rounds, prepare, lambda _: timing.check_equal(safetensors.torch.load_file(file), model)
        )


def move(model: Tensors, to: str, rounds: int) -> dict[str, float]:
    source = model if to == "cpu" else {name: tensor.cpu() for name, tensor in model.items()}
    ways = {
        "pinned": lambda: pinned.torch.to_device(source, to),
        "PyTorch": lambda: {name: tensor.to(to) for name, tensor in source.items()},
    }
    return timing.in_turns(ways, rounds, empty_the_allocators, lambda got: timing.check_equal(got, model))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    rows, rounds = arguments.rows, arguments.rounds
    for title, make in ("6.7 GiB", timing.large_model), ("10,000 tensors", timing.small_tensors):
        model = make()
        with sharded(model) as files:
            # In this order, since InstantTensor leaves the files mapped, and so in the page cache.
            for row in "uncached", "cached":
                if row in rows:
                    report(f"Loading {title}, {row}", model, load(model, files, row == "cached", rounds))
        if "save" in rows:
            report(f"Saving {title}", model, save(model, rounds))
        for to in ("cuda", "cpu") if "move" in rows else ():
            report(f"Moving {title} to {to}", model, move(model, to, rounds))


if __name__ == "__main__":
    main()
