"""The files of a checkpoint: finding the tensors in them, and replacing one safely."""

import collections
import contextlib
import fcntl
import json
import os
import re
import secrets
import stat
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from . import _safetensors
from ._safetensors import Entry

PathLike = str | os.PathLike[str]
Keys = Iterable[str] | Callable[[str], bool] | None
USUAL_INDEX = "model.safetensors.index.json"


class Shard(NamedTuple):
    path: Path
    fd: int
    entries: list[Entry]


@contextlib.contextmanager
def opened(path: PathLike | Iterable[PathLike], keys: Keys, direct: bool) -> Iterator[list[Shard]]:
    """Gives the open files, each with its chosen tensors in the order of their data. Every header is checked first."""
    if isinstance(keys, str):
        raise TypeError(f"keys must be a list of names, or a function; for one name write [{keys!r}]")
    names = None if keys is None or callable(keys) else set(keys)
    files, index = _find_shards(path)
    if names is not None and names <= index.keys():
        needed = {index[name] for name in names}
        files = [file for file in files if file in needed]
    with contextlib.ExitStack() as descriptors:
        shards, found = [], dict[str, Path]()
        for file in files:
            fd = _open(file)
            descriptors.callback(os.close, fd)
            # Where several shards have a name, the index says which one counts.
            entries = [entry for entry in _safetensors.read_header(fd, file) if index.get(entry[0], file) is file]
            _add_names(found, file, entries)
            _set_flags(file, fd, direct)
            shards.append(Shard(file, fd, entries))
        _check_complete(found, names, index, set(files))
        if callable(keys):
            names = set(filter(keys, found))
        if names is not None:
            shards = [Shard(file, fd, [entry for entry in every if entry[0] in names]) for file, fd, every in shards]
        yield shards


def _open(file: Path) -> int:
    if file.is_symlink() and not file.exists():
        raise FileNotFoundError(f"{file} is a link to {os.readlink(file)}, which is missing")
    # Opening a FIFO would otherwise wait for a writer.
    return os.open(file, os.O_RDONLY | os.O_NONBLOCK)


def _add_names(found: dict[str, Path], file: Path, entries: list[Entry]) -> None:
    new = {entry[0]: file for entry in entries}
    if shared := new.keys() & found.keys():
        twice = min(shared)
        raise ValueError(f"tensor {twice!r} is in both {found[twice]} and {file}; name the files of one checkpoint")
    found.update(new)


def _set_flags(shard: Path, fd: int, direct: bool) -> None:
    try:
        fcntl.fcntl(fd, fcntl.F_SETFL, os.O_DIRECT if direct else 0)
    except OSError as cause:
        raise OSError(cause.errno, "the file system has no direct I/O; leave `direct` off", str(shard)) from None


def _check_complete(found: dict[str, Path], names: set[str] | None, index: dict[str, Path], read: set[Path]) -> None:
    for name in index.keys() - found.keys():
        if index[name] in read:
            raise ValueError(f"the index lists tensor {name!r} in {index[name]}, which lacks it")
    if missing := sorted((names or set()) - found.keys(), key=str):
        others = f", nor {len(missing) - 1} more of the keys" if missing[1:] else ""
        raise KeyError(f"the checkpoint has no tensor {missing[0]!r}{others}")


def _find_shards(path: PathLike | Iterable[PathLike]) -> tuple[list[Path], dict[str, Path]]:
    """Returns the files, and the file of each tensor that an index lists."""
    if isinstance(path, bytes) or hasattr(path, "read"):
        raise TypeError(f"path must be a path or a list of them, not {type(path).__name__}")
    if not isinstance(path, (str, os.PathLike)):
        if shards := list(dict.fromkeys(map(Path, path))):
            return shards, {}
        raise ValueError("the list of files is empty")
    path = Path(path)
    if not path.is_dir():
        return _read_index(path) if path.suffix == ".json" else ([path], {})
    indexes = _visible(path, USUAL_INDEX) or _visible(path, "*.safetensors.index*.json")
    if len(indexes) > 1:
        raise ValueError(f"{path} has several indexes; name one of {', '.join(index.name for index in indexes)}")
    if indexes:
        shards, index = _read_index(indexes[0])
        whole = path / indexes[0].name.removesuffix(".index.json")
        if whole != indexes[0] and whole.exists() and whole not in shards:
            raise ValueError(f"{path} has both {whole.name} and an index of other files; name the one to load")
        return shards, index
    if shards := _visible(path, "*.safetensors"):
        _check_numbering(shards)
        return shards, {}
    raise FileNotFoundError(f"{path} has no .safetensors file")


def _check_numbering(shards: list[Path]) -> None:
    """With no index, only their names show that a download is incomplete. They are numbered from 0 or from 1."""
    names = filter(None, (re.fullmatch(r"(.*\D)?\d+(-of-(\d+).*)", shard.name) for shard in shards))
    for (start, end, total), count in collections.Counter(name.groups("") for name in names).items():
        if count < int(total):
            raise FileNotFoundError(f"{shards[0].parent} has only {count} of the {int(total)} files {start}*{end}")


def _visible(folder: Path, pattern: str) -> list[Path]:
    """A copy from a Mac has a hidden file of attributes beside each file."""
    return sorted(path for path in folder.glob(pattern) if not path.name.startswith("."))


def _read_index(path: Path) -> tuple[list[Path], dict[str, Path]]:
    try:
        index = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as cause:
        raise ValueError(f"{path} is not a valid index: it is not JSON: {cause}") from None
    files = index.get("weight_map") if isinstance(index, dict) else None
    if not files or not isinstance(files, dict) or not all(isinstance(file, str) for file in files.values()):
        raise ValueError(f"{path} is not a valid index: it needs a weight_map from names to files")
    shards = {file: path.parent / os.path.normpath(file) for file in sorted(set(files.values()))}
    for file in shards:
        if os.path.isabs(file) or ".." in Path(file).parts:
            raise ValueError(f"{path} is not a valid index: {file!r} is outside its folder")
    unique = {shard: shard for shard in shards.values()}
    return list(unique), {name: unique[shards[file]] for name, file in files.items()}


@contextlib.contextmanager
def replacing(path: PathLike, fsync: bool) -> Iterator[int]:
    """Gives the descriptor of a new file, which takes the place of `path` only if the block succeeds.

    A symbolic link is replaced, not followed: in a Hugging Face cache it leads to a file that other snapshots share.
    """
    target = Path(path).absolute()
    mode = target.stat().st_mode if target.exists() else None
    if os.fspath(path).endswith("/") or (mode is not None and not stat.S_ISREG(mode)):
        raise OSError(f"{path} is not a regular file, so it cannot be replaced")
    partial = target.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        # With O_RDWR the copier may write through a mapping, on all its threads.
        fd = os.open(partial, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
    except OSError as cause:
        raise OSError(cause.errno, cause.strerror, os.fspath(path)) from None
    try:
        # A network file system may report a failed write only at the close.
        with open(fd, "rb+", buffering=0):
            if mode is not None:
                os.fchmod(fd, stat.S_IMODE(mode))
            yield fd
            if fsync:
                os.fsync(fd)
        partial.replace(target)
    except BaseException as cause:
        partial.unlink(missing_ok=True)
        if isinstance(cause, OSError) and cause.errno:
            cause.filename = os.fspath(path)
        raise
    if fsync:
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
