"""`load_safetensors` and `save_safetensors`, against the safetensors package."""

import contextlib
import io
import json
import os
import resource
import signal
import tempfile
from pathlib import Path
from typing import Any

import pinned
import safetensors
import safetensors.torch
import torch
from harness import MiB, raises
from pinned import _weights
from pinned.torch import load_safetensors, save_safetensors

DEVICES = "cpu", "cuda"
# Beside the test programs, where the file system is more likely to have direct I/O.
scratch = tempfile.TemporaryDirectory(dir=Path(os.environ["HOLD_UP"]).parent)
FOLDER = Path(scratch.name)
FILE = FOLDER / "model.safetensors"


def noise(dtype: Any, *shape: int) -> Any:
    size = torch.Size(shape).numel() * dtype.itemsize
    return (
        torch.randint(2 if dtype == torch.bool else 256, (size + 8,), dtype=torch.uint8)[:size].view(dtype).view(shape)
    )


def every_type() -> dict[str, Any]:
    assert len(_weights.TORCH_DTYPES) == 20
    shapes = (3, 5), (0, 4), (1,)
    tensors = {
        f"{name} {shape}": noise(dtype, *shape) for name, dtype in _weights.TORCH_DTYPES.items() for shape in shapes
    }
    return tensors | {'größe\n"': noise(torch.float32), "large": noise(torch.float16, 20 * MiB + 1)}


def assert_same(got: dict[str, Any], wanted: dict[str, Any], device: str = "cpu") -> None:
    assert got.keys() == wanted.keys()
    for name, tensor in got.items():
        assert (tensor.dtype, tensor.shape, tensor.device.type) == (wanted[name].dtype, wanted[name].shape, device), (
            name
        )
        if tensor.numel():
            ours, theirs = (each.reshape(-1).view(torch.uint8).cpu() for each in (tensor, wanted[name]))
            assert ours.equal(theirs), name


def test_every_type_that_safetensors_writes_is_loaded() -> None:
    safetensors.torch.save_file(tensors := every_type(), FILE)
    for device in DEVICES:
        for options in {}, {"direct": True}, {"drop_cache": True}:
            assert_same(load_safetensors(FILE, device, **options), tensors, device)


def test_safetensors_reads_every_type_that_is_saved() -> None:
    tensors = every_type()
    for places in *([device] for device in DEVICES), DEVICES:
        placed = {name: tensor.to(places[index % len(places)]) for index, (name, tensor) in enumerate(tensors.items())}
        save_safetensors(placed, FILE, {"format": "pt"})
        assert_same(safetensors.torch.load_file(FILE), tensors)
        with safetensors.safe_open(FILE, "pt") as opened:
            assert opened.metadata() == {"format": "pt"}
    save_safetensors({}, FILE)
    assert safetensors.torch.load_file(FILE) == load_safetensors(FILE, DEVICES[-1]) == {}


def test_shared_strided_and_lazy_tensors_are_saved_by_value() -> None:
    for device in DEVICES:
        base = torch.nn.Parameter(torch.randn(6, 8, device=device))
        tensors = {"base": base, "tied": base, "turned": base.T, "row": base[2], "wide": base[0].expand(3, 8)}
        tensors["conjugate"] = torch.complex(base, base).conj()
        save_safetensors(tensors, FILE)
        assert all(got.equal(tensors[name].cpu()) for name, got in safetensors.torch.load_file(FILE).items())


def test_unaligned_tensors_are_loaded_and_types_that_pytorch_lacks_are_named() -> None:
    header = {
        "odd": {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]},
        "wide": {"dtype": "I64", "shape": [1], "data_offsets": [1, 9]},
        "six": {"dtype": "F6_E2M3", "shape": [4], "data_offsets": [9, 12]},
        "nibbles": {"dtype": "F4", "shape": [2, 1], "data_offsets": [12, 13]},
    }
    text = json.dumps(header).encode()
    FILE.write_bytes(len(text).to_bytes(8, "little") + text + b"\7" + (5).to_bytes(8, "little") + bytes(4))
    for device in DEVICES:
        loaded = load_safetensors(FILE, device, keys=["odd", "wide"])
        assert (loaded["odd"].item(), (loaded["wide"] + 1).item()) == (7, 6)
    for words, key in ("is F6_E2M3, which PyTorch", "six"), ("PyTorch needs pairs", "nibbles"):
        with raises(ValueError, words):
            load_safetensors(FILE, keys=[key])


def test_work_on_the_cpu_does_not_start_cuda() -> None:
    save_safetensors(tensors := {"a": torch.arange(5)}, FILE)
    assert_same(load_safetensors(FOLDER), tensors)
    assert not torch.cuda.is_initialized() and pinned.stats().peak_held_bytes == 0


def test_shards_load_with_progress_and_each_tensor_frees_its_own_memory() -> None:
    tensors = {str(index): noise(torch.uint8, 32 * MiB) for index in range(12)}
    for shard in range(3):
        save_safetensors(dict(list(tensors.items())[shard::3]), FOLDER / f"{shard}.safetensors")
    reports: list[tuple[int, int]] = []
    with torch.cuda.stream(torch.cuda.Stream()):
        loaded = load_safetensors(FOLDER, 0, progress=lambda *report: reports.append(report))
    assert_same(loaded, tensors, "cuda")
    assert (reports[0], reports[-1], sorted(reports)) == ((0, 384 * MiB), (384 * MiB,) * 2, reports)
    del loaded["5"]
    torch.cuda.empty_cache()
    assert torch.cuda.memory_allocated() == torch.cuda.memory_reserved() == 352 * MiB
    with contextlib.redirect_stderr(io.StringIO()) as bar:
        load_safetensors(FOLDER, "cuda", progress=True)
    assert "100%" in bar.getvalue()
    with raises(ZeroDivisionError, "zero"):
        load_safetensors(FOLDER, "cuda", progress=lambda done, total: 1 / (total - done))
    assert torch.cuda.memory_allocated() == 352 * MiB


def test_a_failed_save_leaves_the_old_file_and_no_other() -> None:
    save_safetensors(old := {"a": torch.arange(5)}, FILE)
    for kind, words, tensors in (
        (TypeError, "'a' must be a tensor", {"a": 1}),
        (TypeError, "name must be a string", {1: torch.ones(1)}),
        (TypeError, "torch.complex128, which safetensors lacks", {"a": torch.ones(1).cdouble()}),
        (TypeError, "tensor 'a' must be a plain tensor", {"a": torch.ones(1, device="meta")}),
        (TypeError, "must be a dict", torch.nn.Linear(1, 1)),
    ):
        with raises(kind, words):
            save_safetensors(tensors, FILE)
    large = [torch.ones(4 * MiB, device=device) for device in DEVICES]
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (8 * MiB, 8 * MiB))
    for tensor in large:
        with raises(Exception, "File too large"):
            save_safetensors({"a": tensor}, FILE)
    assert os.listdir(FOLDER) == [FILE.name]
    assert_same(load_safetensors(FILE), old)
