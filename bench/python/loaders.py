"""Each library's ways of loading shards onto the GPU, as tensors that outlive the loader."""

import os
from collections.abc import Callable
from functools import partial

import fastsafetensors
import instanttensor
import pinned.torch
import runai_model_streamer
import safetensors.torch
from timing import Tensors

Loader = Callable[[list[str]], Tensors]


def with_safetensors(files: list[str], backend: str) -> Tensors:
    tensors = {}
    for file in files:
        tensors.update(safetensors.torch.load_file(file, device="cuda", backend=backend))
    return tensors


def with_instanttensor(files: list[str], backend: str, concurrency: int | None = None) -> Tensors:
    options = {"backend": instanttensor.Backend[backend], "concurrency": concurrency}
    with instanttensor.safe_open(list(files), framework="pt", device=0, **options) as opened:
        return dict(opened.tensors())


def with_fastsafetensors(files: list[str], block: int, bounce_kib: int = 16 << 10, direct: bool = False) -> Tensors:
    os.environ["FASTSAFETENSORS_ODIRECT"] = str(int(direct))
    loader = fastsafetensors.SafeTensorsFileLoader(None, "cuda:0", bbuf_size_kb=bounce_kib, nogds=True)
    loader.add_filenames({0: files})
    buffers = loader.copy_files_to_device(max_copy_block_size=block)
    tensors = {name: buffers.get_tensor(name) for name in loader.get_keys()}
    buffers.close()
    loader.close()
    return tensors


def with_run_ai(files: list[str], strategy: str) -> Tensors:
    os.environ["RUNAI_STREAMER_FS_STRATEGY"] = strategy
    with runai_model_streamer.SafetensorsStreamer() as streamer:
        streamer.stream_files(files, device="cuda:0")
        return {name: tensor.cuda() for name, tensor in streamer.get_tensors()}


def settings(cached: bool) -> dict[str, Loader]:
    """By "library: setting". Ways that bypass the page cache are tried only on files that are not in it."""
    ways: dict[str, Loader] = {"pinned: default": partial(pinned.torch.load_safetensors, device="cuda")}
    ways["safetensors: mmap"] = partial(with_safetensors, backend="mmap")
    ways["safetensors: pread"] = partial(with_safetensors, backend="pread")
    ways["InstantTensor: URING_BUFFERED"] = partial(with_instanttensor, backend="URING_BUFFERED")
    ways["fastsafetensors: buffered"] = partial(with_fastsafetensors, block=16 << 30)
    ways["Run:ai: sync_buffered"] = partial(with_run_ai, strategy="sync_buffered")
    if cached:
        ways["InstantTensor: MMAP"] = partial(with_instanttensor, backend="MMAP")
        ways["InstantTensor: MMAP, 16 threads"] = partial(with_instanttensor, backend="MMAP", concurrency=16)
        ways["fastsafetensors: small blocks"] = partial(with_fastsafetensors, block=64 << 20)
        ways["fastsafetensors: large bounce"] = partial(with_fastsafetensors, block=64 << 20, bounce_kib=64 << 10)
        ways["Run:ai: io_uring_buffered"] = partial(with_run_ai, strategy="io_uring_buffered")
    else:
        ways["pinned: direct"] = partial(pinned.torch.load_safetensors, device="cuda", direct=True)
        ways["InstantTensor: URING"] = partial(with_instanttensor, backend="URING")
        ways["fastsafetensors: direct"] = partial(with_fastsafetensors, block=16 << 30, direct=True)
        ways["Run:ai: io_uring_direct"] = partial(with_run_ai, strategy="io_uring_direct")
    return ways
