"""The header of a safetensors file: 8 bytes with its length, and then JSON that places each tensor in the data."""

import json
import math
import os
import stat
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ._binding import native

METADATA = "__metadata__"
MAX_HEADER = 100_000_000
# By the format's name of a type: its bits, and PyTorch's name for it. PyTorch packs two values of F4 into an element.
DTYPES = {
    "BOOL": (8, "bool"),
    "U8": (8, "uint8"),
    "I8": (8, "int8"),
    "U16": (16, "uint16"),
    "I16": (16, "int16"),
    "U32": (32, "uint32"),
    "I32": (32, "int32"),
    "U64": (64, "uint64"),
    "I64": (64, "int64"),
    "F4": (4, "float4_e2m1fn_x2"),
    "F6_E2M3": (6, "float6_e2m3fn"),
    "F6_E3M2": (6, "float6_e3m2fn"),
    "F8_E4M3": (8, "float8_e4m3fn"),
    "F8_E4M3FNUZ": (8, "float8_e4m3fnuz"),
    "F8_E5M2": (8, "float8_e5m2"),
    "F8_E5M2FNUZ": (8, "float8_e5m2fnuz"),
    "F8_E8M0": (8, "float8_e8m0fnu"),
    "F16": (16, "float16"),
    "BF16": (16, "bfloat16"),
    "F32": (32, "float32"),
    "F64": (64, "float64"),
    "C64": (64, "complex64"),
}
# What is often found in place of the file, by its first bytes.
IMPOSTORS = {
    b"version ": "a Git LFS pointer; fetch the file with `git lfs pull`",
    b"PK\x03\x04": "a zip archive, as torch.save writes",
    b"GGUF": "a GGUF file",
    b"<!": "a web page",
}


BITS = {name: bits for name, (bits, _) in DTYPES.items()}

# A dtype and a shape.
Form = tuple[str, tuple[int, ...]]
# A tensor's name, its offset in the file, its size and its form. Thousands of named tuples would take milliseconds.
Entry = tuple[str, int, int, Form]


def read_header(fd: int, path: Path) -> list[Entry]:
    """Returns the tensors in the order of their data. A damaged file raises ValueError, with the path and the cause."""
    try:
        return _read_header(fd)
    except ValueError as cause:
        raise ValueError(f"{path} is not a valid safetensors file: {cause}") from None


def _read_header(fd: int) -> list[Entry]:
    status = os.fstat(fd)
    if not stat.S_ISREG(status.st_mode):
        raise ValueError("it is not a regular file")
    start = os.pread(fd, 8, 0)
    if len(start) < 8:
        raise ValueError(f"it is truncated: it has only {len(start)} bytes")
    length = int.from_bytes(start, "little")
    if length > MAX_HEADER or 8 + length > status.st_size:
        raise ValueError(_explain_length(start, length, status.st_size))
    return native.parse_safetensors(os.pread(fd, length, 8), status.st_size, BITS)


def _explain_length(start: bytes, length: int, file_size: int) -> str:
    if length <= MAX_HEADER:
        return f"it is truncated: its header ends at byte {8 + length} of {file_size}"
    for magic, kind in IMPOSTORS.items():
        if start.startswith(magic):
            return f"it is {kind}"
    return f"it starts with {start!r}, which as the length of a header is above the format's limit of {MAX_HEADER}"


def make_header(
    tensors: Iterable[tuple[str, str, Sequence[int]]], metadata: Mapping[str, str] | None
) -> tuple[bytes, dict[str, int]]:
    """Takes each tensor's name, dtype and shape. Returns the start of the file, and where each tensor goes in it."""
    header: dict[str, Any] = {}
    if metadata is not None:
        for key, value in metadata.items():
            if not isinstance(key, str) or not isinstance(value, str):
                raise TypeError(f"metadata must map strings to strings, not {key!r} to {value!r}")
        header[METADATA] = dict(metadata)
    offsets, end = {}, 0
    # With the widest types first, every tensor is aligned for a reader that maps the file.
    for name, dtype, shape in sorted(tensors, key=lambda tensor: -BITS[tensor[1]]):
        if name == METADATA:
            raise ValueError(f"the format reserves the name {METADATA!r}")
        offsets[name], end = end, end + math.prod(shape) * BITS[dtype] // 8
        header[name] = {"dtype": dtype, "shape": list(shape), "data_offsets": [offsets[name], end]}
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_HEADER:
        raise ValueError(f"the header would have {len(text)} bytes, above the format's limit of {MAX_HEADER}")
    start = len(text).to_bytes(8, "little") + text
    return start, {name: len(start) + offset for name, offset in offsets.items()}
