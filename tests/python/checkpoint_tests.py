"""Finding, checking and replacing safetensors files, which needs neither PyTorch nor a GPU."""

import contextlib
import ctypes
import json
import os
import random
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness import raises, run
from pinned import _checkpoint, _host_files, _safetensors


@contextlib.contextmanager
def in_a_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(suffix=" größe [1]") as folder:
        yield Path(folder)


def file_of(header: object, data: bytes) -> bytes:
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def tensor(begin: object, end: object, shape: object = None, dtype: object = "U8") -> dict[str, object]:
    return {"dtype": dtype, "shape": [2] if shape is None else shape, "data_offsets": [begin, end]}


def write(path: Path, **contents: bytes) -> Path:
    start, offsets = _safetensors.make_header(
        [(name, "U8", [len(data)]) for name, data in contents.items()], {"a": "b"}
    )
    path.write_bytes(start + b"".join(contents[name] for name in sorted(offsets, key=offsets.__getitem__)))
    return path


def write_index(path: Path, encoding: str = "utf-8", **files: str) -> Path:
    path.write_text(json.dumps({"metadata": {}, "weight_map": files}, indent=1), encoding, newline="\r\n")
    return path


def read(path: Any, keys: Any = None) -> dict[str, bytes]:
    with _checkpoint.opened(path, keys, direct=False) as shards:
        return {name: os.pread(fd, size, offset) for _, fd, entries in shards for name, offset, size, _ in entries}


def test_a_file_shards_an_index_and_a_folder_give_the_same_tensors() -> None:
    with in_a_folder() as folder:
        shards = write(folder / "1.safetensors", a=b"aa", empty=b""), write(folder / "2.safetensors", b=b"b")
        (folder / "._1.safetensors").write_bytes(b"attributes")
        wanted, descriptors = {"a": b"aa", "empty": b"", "b": b"b"}, os.listdir("/proc/self/fd")
        assert read(str(shards[1])) == {"b": b"b"}
        assert read(shards) == read(map(str, shards * 2)) == read(folder) == wanted
        # An index leaves other files out, but not the tensors of a shard that it forgets.
        write(folder / "consolidated.safetensors", a=b"other")
        with raises(ValueError, "tensor 'a' is in both"):
            read(folder)
        for name, encoding in ("x.safetensors.index.json", "utf-8-sig"), ("model.safetensors.index.json", "utf-16"):
            index = write_index(folder / name, encoding, a="1.safetensors", b="./2.safetensors")
            assert read(index) == read(folder) == wanted
        assert os.listdir("/proc/self/fd") == descriptors


def test_keys_choose_tensors_and_open_only_their_shards() -> None:
    with in_a_folder() as folder:
        write(folder / "1.safetensors", a=b"a", b=b"b")
        assert read(folder, ["b"]) == read(folder, lambda name: name > "a") == {"b": b"b"} and read(folder, []) == {}
        with raises(KeyError, "no tensor 'c', nor 1 more"):
            read(folder, iter("acd"))
        with raises(TypeError, "for one name write ['a']"):
            read(folder, "a")
        write_index(folder / "model.safetensors.index.json", a="1.safetensors", c="absent.safetensors")
        assert read(folder, {"a"}) == {"a": b"a"}
        with raises(FileNotFoundError, "absent.safetensors"):
            read(folder)


def test_a_bad_index_or_folder_is_refused_with_the_cause() -> None:
    with in_a_folder() as folder:
        with raises(FileNotFoundError, "has no .safetensors file"):
            read(folder)
        with raises(ValueError, "list of files is empty"):
            read([])
        index = folder / "a.safetensors.index.json"
        write(folder / "1.safetensors", a=b"a")
        for words, file in ("lists tensor 'b' in", "1.safetensors"), ("outside", "../1"), ("outside", "/1"):
            with raises(ValueError, words):
                read(write_index(index, b=file))
        for words, text in ("not JSON", "{"), ("needs a weight_map", "[]"), ("weight_map", '{"weight_map": {"a": 1}}'):
            index.write_text(text)
            with raises(ValueError, words):
                read(index)
        (folder / "b.safetensors.index.json").touch()
        with raises(ValueError, "several indexes"):
            read(folder)
        os.mkfifo(folder / "fifo")
        with raises(ValueError, "not a regular file"):
            read(folder / "fifo")


def test_a_folder_that_would_give_missing_or_stale_tensors_is_refused() -> None:
    with in_a_folder() as folder:
        write(folder / "model-00001-of-00002.safetensors", a=b"a")
        with raises(FileNotFoundError, "only 1 of the 2 files model-*-of-00002.safetensors"):
            read(folder)
        (folder / "model-00002-of-00002.safetensors").symlink_to("blob")
        with raises(FileNotFoundError, "is a link to blob, which is missing"):
            read(folder)
        write(folder / "blob", b=b"b")
        assert read(folder) == {"a": b"a", "b": b"b"}
        write(folder / "model.safetensors", a=b"new")
        index = write_index(folder / "model.safetensors.index.json", a="model-00001-of-00002.safetensors")
        with raises(ValueError, "has both model.safetensors and an index"):
            read(folder)
        write_index(index, a="model.safetensors")
        assert read(folder) == {"a": b"new"}
        with raises(ValueError, "needs a weight_map"):
            read(write_index(index))


def test_a_damaged_file_is_refused_with_the_cause() -> None:
    good = file_of({"a": tensor(0, 2)}, b"12")
    with in_a_folder() as folder:
        for words, contents in (
            ("it has only 0 bytes", b""),
            ("its header ends at byte", good[:20]),
            ('truncated: tensor "a" ends at byte 2 of 1', good[:-1]),
            ("last 1 bytes belong to no tensor", good + b"3"),
            ("Git LFS pointer", b"version 1\noid sha256:0\n"),
            ("zip archive", b"PK\x03\x04\0\0\x08\x08"),
            ("above the format's limit", b"\xff" * 9),
            ("malformed: EOF", file_of(b"{", b"")),
            ("malformed: trailing characters", file_of(b"{} {}", b"")),
            ("malformed: invalid unicode", file_of(b'{"\xff": 1}', b"")),
            ("malformed", file_of(b'{"__metadata__":' + b"[" * 100_000, b"")),
            ("expected a JSON object", file_of([], b"")),
            ('"a": invalid type: integer `1`, expected a dtype', file_of({"a": 1}, b"")),
            ('"a": missing field `shape`', file_of({"a": {"dtype": "U8"}}, b"")),
            ('unknown dtype "F128"', file_of({"a": tensor(0, 2, dtype="F128")}, b"12")),
            ('"a": invalid value: integer `-1`', file_of({"a": tensor(0, 2, [-1, -2])}, b"12")),
            ('"a": invalid type: floating point', file_of({"a": tensor(0, 2.0)}, b"12")),
            ("is too large", file_of({"a": tensor(0, 0, [0, 1 << 62, 1 << 62])}, b"")),
            ("has -2 bytes", file_of({"a": tensor(2, 0)}, b"12")),
            ("has 2 bytes, but F32 of shape [2] needs 64 bits", file_of({"a": tensor(0, 2, dtype="F32")}, b"12")),
            ("needs 12 bits", file_of({"a": tensor(0, 1, [3], "F4")}, b"1")),
            ('"b" overlaps another', file_of({"a": tensor(0, 2), "b": tensor(1, 3)}, b"123")),
            ('"a" follows a gap', file_of({"a": tensor(1, 3)}, b"123")),
            ('"a" twice', file_of({"a": tensor(0, 2), "Z": tensor(2, 4)}, b"1234").replace(b"Z", b"a")),
        ):
            (path := folder / "bad.safetensors").write_bytes(contents)
            for part in words, f"{path} is not a valid safetensors file":
                with raises(ValueError, part):
                    read(path)


def test_a_file_with_random_damage_is_read_within_its_data_or_refused() -> None:
    chance, refused = random.Random(1), 0
    with in_a_folder() as folder:
        path = write(folder / "a.safetensors", a=b"123", b=b"", c=b"45")
        good = path.read_bytes()
        for _ in range(2000):
            damaged, at = bytearray(good), chance.randrange(len(good) - 5)
            damaged[at] = chance.choice(b'0123456789-.[]{},:"e \0\xff')
            path.write_bytes(damaged)
            try:
                assert b"".join(read(path).values()) == b"12345"
            except ValueError:
                refused += 1
    assert refused > 1000


def test_a_header_aligns_every_tensor() -> None:
    tensors = [("a", "U8", [3]), ("größe\n", "F64", []), ("c", "BF16", [1, 3]), ("d", "F4", [2])]
    start, offsets = _safetensors.make_header(tensors, None)
    assert len(start) % 8 == 0 and [offsets[name] - len(start) for name, _, _ in tensors] == [14, 0, 8, 17]
    with raises(ValueError, "reserves the name"):
        _safetensors.make_header([("__metadata__", "U8", [])], None)
    with raises(TypeError, "strings to strings"):
        _safetensors.make_header([], {"step": 1})


def test_a_file_is_replaced_whole_or_not_at_all() -> None:
    with in_a_folder() as folder:
        path, link = folder / ("n" * 255), folder / "link"
        path.write_bytes(b"old")
        path.chmod(0o640)
        link.symlink_to(path)
        with raises(KeyboardInterrupt, ""), _checkpoint.replacing(link, fsync=False) as fd:
            os.write(fd, b"half")
            raise KeyboardInterrupt
        assert path.read_bytes() == b"old" and len(os.listdir(folder)) == 2
        with _checkpoint.replacing(link, fsync=True) as fd:
            os.write(fd, b"new")
        assert (link.read_bytes(), link.stat().st_mode & 0o777, path.read_bytes()) == (b"new", 0o640, b"old")
        with raises(OSError, "not a regular file"), _checkpoint.replacing(f"{folder}/new/", fsync=False):
            pass
        with raises(FileNotFoundError, "absent/a"), _checkpoint.replacing(folder / "absent/a", fsync=False):
            pass
        with raises(OSError, "not a regular file"), _checkpoint.replacing(folder, fsync=False):
            pass
        assert len(os.listdir(folder)) == 2


def test_host_memory_is_written_and_read_in_pieces() -> None:
    _host_files.PIECE = 1000
    data, reports = random.Random(1).randbytes(10_500), list[tuple[int, int]]()
    source, back = ctypes.create_string_buffer(data, len(data)), ctypes.create_string_buffer(len(data))
    with tempfile.TemporaryFile() as file:
        fd = file.fileno()
        _host_files.copy([(ctypes.addressof(source), len(data), fd, 3), (0, 0, fd, 0)], True, False, None)
        _host_files.copy([(ctypes.addressof(back), len(data), fd, 3)], False, True, lambda *pair: reports.append(pair))
        assert back.raw == data and (reports[0], reports[-1]) == ((0, len(data)), (len(data),) * 2)
        with raises(OSError, "truncated while it was read"):
            _host_files.copy([(ctypes.addressof(back), len(data), fd, 4)], False, False, None)


def test_interrupts_end_a_read_only_once_its_threads_have() -> None:
    running, started = [], []

    def slow_read(fd: int, buffers: list[memoryview], offset: int) -> int:
        started.append(offset)
        if threading.get_ident() != threading.main_thread().ident:
            running.append(offset)
            for _ in range(3):
                time.sleep(0.1)
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(0.1)
            running.remove(offset)
        else:
            time.sleep(10)
        return 1

    signal.signal(signal.SIGINT, signal.default_int_handler)
    _host_files.PIECE, _host_files.THREADS, os.preadv, memory = 1, 2, slow_read, ctypes.create_string_buffer(9)
    with raises(KeyboardInterrupt, ""):
        _host_files.copy([(ctypes.addressof(memory), 9, 0, 0)], False, False, None)
    assert not running and len(started) == 2


def test_host_memory_is_written_at_exit() -> None:
    code = """if True:
        import atexit, ctypes, os, sys
        from pinned import _host_files
        _host_files.PIECE, memory = 1, ctypes.create_string_buffer(b"saved")
        fd = os.open(sys.argv[1], os.O_WRONLY | os.O_CREAT)
        atexit.register(_host_files.copy, [(ctypes.addressof(memory), 5, fd, 0)], True, False, None)
    """
    with in_a_folder() as folder:
        run(sys.executable, "-c", code, folder / "file")
        assert (folder / "file").read_bytes() == b"saved"
