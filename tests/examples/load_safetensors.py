"""Checks the safetensors example against the safetensors package: load_safetensors.py MACHINE EXAMPLE TESTS NAME

Each function called test_NAME is a test.
"""

import contextlib
import json
import os
import pty
import random
import re
import struct
import subprocess
import sys
import tempfile
import tty
import zlib
from pathlib import Path
from typing import Any, NoReturn

MACHINE, EXAMPLE, TESTS, NAME = sys.argv[1:]
FETCHED = os.environ.get("SAFETENSORS_DIR")


def skip(reason: str) -> NoReturn:
    print(f"skipped: {reason}")
    sys.exit(77)


if FETCHED:
    sys.path.insert(0, FETCHED)
try:
    import numpy as np
    from safetensors import SafetensorError, deserialize, safe_open
    from safetensors.numpy import save_file
except ImportError as error:
    if FETCHED:
        raise
    skip(str(error))

# By name: the dtype, the shape and the CRC-32.
Checksums = dict[str, tuple[str, list[int], int]]

AWKWARD_NAMES = ["", "two words", 'a"b\\c/d', "\b\f\n\r\t\0\x1f\x7f", "größe", "重み\u2028", "🙂\U0010ffff", "dtype"]


def run(*arguments: str | Path, **variables: str) -> subprocess.CompletedProcess[bytes]:
    return subprocess.run([EXAMPLE, *arguments], capture_output=True, env=os.environ | variables, check=False)


def framed(header: str | bytes, data: bytes = b"") -> bytes:
    text = header.encode() if isinstance(header, str) else header
    return struct.pack("<Q", len(text)) + text + data


def entry(begin: Any, end: Any, **changes: Any) -> dict[str, Any]:
    return {"dtype": "U8", "shape": [4], "data_offsets": [begin, end]} | changes


def check_load(paths: list[Path], wanted: Checksums, size: int, direct: bool = False) -> None:
    result = run("--checksums", *["--direct"] * direct, *paths)
    assert result.returncode == 0, result
    *lines, summary = (line.decode() for line in result.stdout.splitlines())
    rows = [line.rsplit(" ", 3) for line in lines]
    got = {json.loads(name): (dtype, json.loads(shape), int(crc, 16)) for name, dtype, shape, crc in rows}
    assert got == wanted and len(rows) == len(wanted), (got, wanted)
    reads = "direct" if direct else "buffered"
    pattern = rf"Loaded {len(wanted)} tensors, {size} bytes, in \d+\.\d+ s with {reads} reads: \d+\.\d+ GB/s"
    assert re.fullmatch(pattern, summary), summary


def check_model(path: Path, direct: bool) -> None:
    generator = np.random.default_rng(1)

    def noise(dtype: str, *shape: int) -> Any:
        return np.frombuffer(generator.bytes(int(np.prod(shape)) * np.dtype(dtype).itemsize), dtype).reshape(shape)

    dtypes = ["u1", "i1", "u2", "i2", "f2", "u4", "i4", "f4", "u8", "i8", "f8"]
    tensors = {f"layer.{dtype}": noise(dtype, 3, 211, 7) for dtype in dtypes}
    tensors |= {name: noise("u1", 5) for name in AWKWARD_NAMES}
    tensors |= {"mask": noise("u1", 33) > 127, "scalar": noise("f4"), "empty": noise("f2", 4, 0)}
    tensors["embedding"] = noise("f2", 33001, 4099)  # 258 MiB: one slice and a part
    save_file(tensors, path, metadata={"format": "np", "note": '{"é": ["}\\'})

    with safe_open(path, "np") as file:
        back = {name: file.get_tensor(name) for name in list(file.keys())}
        wanted = {
            name: (file.get_slice(name).get_dtype(), list(array.shape), zlib.crc32(array.tobytes()))
            for name, array in back.items()
        }
    assert wanted.keys() == tensors.keys()
    check_load([path], wanted, sum(array.nbytes for array in back.values()), direct)


def check_contents(path: Path, contents: bytes) -> None:
    """For what numpy cannot hold, or the package does not write but does read."""
    back = deserialize(contents)
    path.write_bytes(contents)
    wanted = {name: (tensor["dtype"], tensor["shape"], zlib.crc32(tensor["data"])) for name, tensor in back}
    check_load([path], wanted, sum(len(tensor["data"]) for _, tensor in back))


def check_refusal(result: subprocess.CompletedProcess[bytes], words: str, status: int = 1) -> None:
    assert result.returncode == status and not result.stdout, (words, result)
    assert len(result.stderr.splitlines()) == 1 and words in result.stderr.decode(), (words, result)


def percentages(frames: list[str]) -> list[int]:
    """Checks that the bar goes from empty to full, and never back."""
    values = []
    for frame in frames:
        match = re.fullmatch(r"\[(#*) *\] +(\d+)% [\d.]+ of [\d.]+ MB", frame)
        assert match and len(match[1]) == int(match[2]) // 4, frame
        values.append(int(match[2]))
    assert values == sorted(set(values)) and values[0] == 0 and values[-1] == 100, values
    return values


def save_many(path: Path) -> None:
    save_file({f"t{i}": np.zeros(1000, "u1") for i in range(500)}, path)


def test_buffered_load_matches_the_package(path: Path) -> None:
    check_model(path, direct=False)


def test_direct_load_matches_the_package(path: Path) -> None:
    path.touch()
    try:
        os.close(os.open(path, os.O_RDONLY | os.O_DIRECT))
    except OSError:
        skip("this file system takes no O_DIRECT")
    check_model(path, direct=True)


def test_shards_load_as_one_checkpoint(path: Path) -> None:
    generator = np.random.default_rng(1)
    paths = [path.with_name(f"model-{shard}.safetensors") for shard in range(3)]
    wanted: Checksums = {}
    for shard in paths:
        tensors = {f"{shard.stem}.{size}": np.frombuffer(generator.bytes(size), "u1") for size in (1, 70001)}
        save_file(tensors, shard)
        wanted |= {name: ("U8", [array.size], zlib.crc32(array.tobytes())) for name, array in tensors.items()}
    check_load(paths, wanted, 3 * 70002)
    check_refusal(run(*paths, paths[1]), "in an earlier file too")
    check_refusal(run(paths[0], path), f"{path}: No such file")


def test_headers_of_other_writers_match_the_package(path: Path) -> None:
    header: dict[str, Any] = {}
    end = 0
    sizes = dict.fromkeys(["F8_E4M3", "F8_E4M3FNUZ", "F8_E5M2", "F8_E5M2FNUZ", "F8_E8M0"], 12)
    sizes |= {"F4": 6, "F6_E2M3": 9, "F6_E3M2": 9, "BF16": 24, "C64": 96}
    for name, (dtype, size) in zip([*AWKWARD_NAMES, "y", "z"], sizes.items(), strict=True):
        unknown = [{"a": -1.5e300}, True, False, None, "]"]
        header[name] = {"data_offsets": [end, end + size], "unknown": unknown, "shape": [3, 4], "dtype": dtype}
        end += size
    header["__metadata__"] = {"shape": "none"}
    header["empty"] = entry(12, 12, shape=[0])
    data = random.Random(1).randbytes(end)

    check_contents(path, framed(json.dumps(header, sort_keys=True).replace("/", "\\/") + " " * 5001, data))
    spread = json.dumps(dict(reversed(header.items())), ensure_ascii=False, indent="\t", separators=(" ,\r", " : "))
    check_contents(path, framed(spread, data))
    check_contents(path, framed(json.dumps({"__metadata__": None, "a": entry(0, 0, shape=[0, 9])})))
    check_contents(path, framed("{}"))


def test_bar_is_redrawn_in_place_on_a_terminal(path: Path) -> None:
    save_many(path)
    screen, terminal = pty.openpty()
    tty.setraw(terminal)
    shown = b""
    with subprocess.Popen([EXAMPLE, path], stdout=subprocess.DEVNULL, stderr=terminal) as example:
        os.close(terminal)
        # A terminal that nobody holds any more gives EIO.
        with contextlib.suppress(OSError):
            while more := os.read(screen, 4096):
                shown += more
    assert example.returncode == 0 and shown.startswith(b"\r") and shown.endswith(b"\n"), shown
    percentages(shown[1:-1].decode().split("\r"))


def test_bar_takes_whole_lines_in_a_pipe(path: Path) -> None:
    save_many(path)
    result = run(path)
    assert result.returncode == 0 and re.fullmatch(rb"Loaded 500 tensors, 500000 bytes, .*\n", result.stdout), result
    percentages(result.stderr.decode().split("\n")[:-1])


def test_bar_moves_within_a_large_tensor_and_does_not_flood_a_pipe(path: Path) -> None:
    save_file({"large": np.zeros(320 << 20, "u1")}, path)
    result = run(path)
    assert result.returncode == 0, result
    tenths = [percent // 10 for percent in percentages(result.stderr.decode().splitlines())]
    assert len(set(tenths)) == len(tenths) > 2, tenths


def test_bad_files_are_refused_with_the_cause(path: Path) -> None:
    def holding(size: int = 4, **tensors: Any) -> bytes:
        return framed(json.dumps(tensors), bytes(size))

    def named(name: bytes) -> bytes:
        return framed(b'{"' + name + b'":' + json.dumps(entry(0, 4)).encode() + b"}", bytes(4))

    check_refusal(run(path), "No such file")
    check_refusal(run(path.parent), "not a regular file")
    save_file({"a": np.arange(6, dtype="f4")}, path)
    good = path.read_bytes()
    cases = [
        (b"", "is empty"),
        *((good[:size], "truncated") for size in range(1, len(good))),
        (good + b"more", "last 4 bytes belong to no tensor"),
        (b"version https://git-lfs.github.com/spec/v1\n", "header's length"),
        *((struct.pack("<Q", length) + good[8:], "header's length") for length in (10**8 + 1, 2**63, 2**64 - 1)),
        (framed(""), "expected '{'"),
        (framed("[]"), "expected '{'"),
        (framed('{"a'), "has no end"),
        (framed('{"__metadata__":}'), "expected a value"),
        (framed('{"__metadata__":{},}'), "expected '\"'"),
        (framed("{}\0"), "only spaces"),
        (framed('{"a":{"b":' + "[" * 10**6), "nested too deeply"),
        (framed('{"__metadata__":' + '{"a":' * 10**6), "nested too deeply"),
        (named(b"\n"), "control character"),
        *((named(name), "bad escape") for name in (rb"\q", rb"\u12g4", rb"\u-123")),
        *((named(name), "surrogate") for name in (rb"\ud83d", rb"\ude42", rb"\ud83d\u0041")),
        *((named(name), "UTF-8") for name in (b"\x80", b"\xc3", b"\xc0\x80", b"\xed\xa0\x80", b"\xf4\x90\x80\x80")),
        (holding(a=entry(4, 0)), "reversed offsets"),
        (holding(a=entry(1, 5)), "passes the end"),
        (holding(a=entry(2**64 - 5, 2**64 - 1)), "passes the end"),
        (holding(a=entry(0, 2**64 + 4)), "number overflows"),
        (holding(a=entry(-4, 0)), "unsigned integer"),
        (holding(a=entry(0, 4)).replace(b", 4]", b",04]"), "leading zero"),
        (holding(a=entry(0, 4.5)), "expected ']'"),
        (holding(a=entry(0, 4, data_offsets=[4])), "two data_offsets"),
        (holding(1, a={"dtype": "U8", "data_offsets": [0, 1]}), "a shape"),
        (holding(a=entry(0, 4, shape=[2**62 + 1, 4])), "shape that overflows"),
        (holding(a=entry(0, 4, dtype="F32")), "has 4 bytes, but its dtype and shape need 16"),
        (holding(a=entry(0, 4, dtype="F4", shape=[9])), "whole bytes"),
        (holding(a=entry(0, 4, dtype="U8\n")), "unknown dtype"),
        (holding(6, a=entry(0, 4), b=entry(2, 6)), '"b" overlaps'),
        (holding(9, a=entry(0, 4), b=entry(5, 9)), '"b" follows a gap'),
        (holding(8, a=entry(0, 4), b=entry(4, 8)).replace(b'"b"', b'"a"'), '"a" twice'),
    ]
    for contents, words in cases:
        path.write_bytes(contents)
        check_refusal(run(path), words)
        with contextlib.suppress(SafetensorError):
            deserialize(contents)
            raise AssertionError(f"the package accepts {contents!r}")


def test_example_says_when_there_is_no_gpu(path: Path) -> None:
    save_many(path)
    check_refusal(run(path, CUDA_VISIBLE_DEVICES="-1", SIM_DEVICES="0"), "no CUDA GPU")


def test_example_prints_its_usage_for_bad_arguments(path: Path) -> None:
    for result in run(), run("--direct"), run("--help"), run("--fast", path), run(path, "--fast"):
        check_refusal(result, "usage:", status=2)


def main() -> None:
    if sys.flags.optimize:
        sys.exit("PYTHONOPTIMIZE turns the assertions off; unset it")
    if MACHINE == "gpu":
        status = subprocess.run([TESTS, "--find-gpu"], check=False).returncode
        if status == 1:
            skip("there is no GPU")
        assert status == 0, "cannot look for a GPU"
    # In the build folder, since /tmp is often a file system without O_DIRECT.
    with tempfile.TemporaryDirectory(dir=".") as folder:
        globals()[f"test_{NAME}"](Path(folder, "model.safetensors"))


if __name__ == "__main__":
    main()
