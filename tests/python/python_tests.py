"""The Python package on the simulated driver, with neither PyTorch nor CuPy."""

import concurrent.futures
import ctypes
import importlib
import json
import re
import shutil
import sys
import tempfile
import threading
import time
import unittest.mock
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pinned
from harness import ROOT, MiB, code_in, eventually, held_up, on_new_thread, raises, run
from pinned import _library, _pool, _structs
from pinned._binding import native
from pinned._streams import Stream


def new_pool(max_bytes: int | None = None, keep_bytes: int | None = None, backing: str = "auto") -> _pool.Pool:
    return _pool.Pool("test", _library.settings(max_bytes, keep_bytes, backing=backing))


def new_stream() -> Stream:
    """A blocking stream, as CuPy's are by default."""
    cuda, context, handle = _pool.driver(), ctypes.c_void_p(), ctypes.c_void_p()
    assert cuda.cuInit(0) == cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
    assert cuda.cuCtxSetCurrent(context) == cuda.cuStreamCreate(ctypes.byref(handle), 0) == 0
    return Stream(handle.value or 0, context.value or 0, None)


def declared_fields(name: str) -> list[tuple[str, int]]:
    body = (ROOT / "include/pinned.h").read_text().split(f"typedef struct pinned_{name}_t {{")[1].split("\n}")[0]
    return [(field, 4 if "32" in kind else 8) for kind, field in re.findall(r"\n  (\w.*\W)(\w+);", body)]


def test_the_native_modules_structs_and_constants_are_those_of_the_header() -> None:
    header, source = (ROOT / "include/pinned.h").read_text(), (ROOT / "python/native/src/library.rs").read_text()
    structs = re.findall(r"/// `pinned_(\w+)_t`.\n[^{]*{([^}]*)}", source)
    for name, body in structs:
        fields = re.findall(r"\n    (?:pub )?(\w+): (.*),", body)
        mirrored = [(field, 4 if kind in ("i32", "u32") else 8) for field, kind in fields]
        assert mirrored == declared_fields(name)[: len(mirrored)], mirrored
    constants = re.findall(r"const (\w+): \w+ = (\d+);", source)
    assert all(f"#define PINNED_{name} {value}\n" in header for name, value in constants)
    assert len(structs) == source.count("#[repr(C)]") and constants


def test_structs_and_constants_are_those_of_the_header() -> None:
    header = (ROOT / "include/pinned.h").read_text()
    for mirror in *_structs.Extensible.__subclasses__(), _structs.Plane:
        name = re.sub(r"\B([A-Z])", r"_\1", mirror.__name__.removeprefix("Raw")).lower()
        fields = [field for kind in reversed(mirror.__mro__) for field in vars(kind).get("_fields_", ())]
        mirrored = [(field[0], ctypes.sizeof(field[1])) for field in fields]
        assert mirrored == declared_fields(name)[: len(mirrored)], mirrored
    for name, value in vars(_library).items():
        if name.isupper() and isinstance(value, int):
            assert f"#define PINNED_{name} {value}\n" in header
    for name, number in _library.BACKINGS.items():
        assert f"#define PINNED_BACKING_{name.upper().replace('-', '_')} {number}\n" in header
    assert pinned.__version__ == ".".join(re.findall(r"#define PINNED_VERSION_\w+ (\d+)", header))


def test_the_calls_for_the_process_need_no_native_module() -> None:
    code = (
        "import sys; sys.modules['pinned._native'] = None; import pinned; print(pinned.trim(), 'Copier' in dir(pinned))"
    )
    assert run(sys.executable, "-c", code) == "0 True\n"
    assert all(getattr(pinned, name).__doc__ for name in pinned.__all__)


def test_statistics_and_trim_cover_the_process() -> None:
    pool = new_pool()
    block = pool.acquire(8 * MiB)
    assert (pinned.stats().in_use_bytes, pinned.stats().in_use_blocks, pinned.trim()) == (8 * MiB, 1, 0)
    native.release_block(block, [])
    assert pinned.trim(keep_bytes=8 * MiB) == 0
    assert pinned.trim() == 8 * MiB
    assert (pinned.stats().held_bytes, pinned.stats().peak_held_bytes) == (0, 8 * MiB)


def test_dump_writes_json_or_says_why_not() -> None:
    new_pool().acquire(MiB)
    with tempfile.TemporaryDirectory() as folder:
        pinned.dump(Path(folder, "größe.json"))
        assert '"test"' in json.dumps(json.loads(Path(folder, "größe.json").read_text()))
        with raises(pinned.Error, "missing"):
            pinned.dump(f"{folder}/missing/dump.json")
        with raises(pinned.Error, "/pinned_trim/"):
            pinned.dump(f"{folder}/pinned_trim/dump.json")
        with raises(ValueError, "null character"):
            pinned.dump(f"{folder}/a\0b")


def test_sizes_that_c_would_wrap_are_refused() -> None:
    for size in -1, 1 << 64:
        with raises(ValueError, "keep_bytes must be from 0"):
            pinned.trim(size)
    with raises(ValueError, "max_bytes must be from 1"):
        new_pool(max_bytes=0)
    with raises(TypeError, "max_bytes must be a whole number"):
        new_pool(max_bytes=1e9)


def test_keep_bytes_of_zero_keeps_nothing() -> None:
    pool = new_pool(keep_bytes=0, backing="mapped")
    native.release_block(pool.acquire(32 * MiB), [])
    assert pinned.stats().held_bytes == 0


def test_an_error_has_its_status_and_cause() -> None:
    try:
        new_pool(max_bytes=4 * MiB).acquire(5 * MiB)
    except pinned.Error as error:
        assert error.status == "PINNED_ERR_TOO_LARGE" and "max_bytes" in str(error), error
    else:
        raise AssertionError("the pool passed its limit")


def test_an_error_has_the_drivers_code() -> None:
    new_stream()
    _pool.driver().sim_fail(b"cuMem", ctypes.c_uint64(0), ctypes.c_uint64(-1), 999)
    try:
        new_pool().acquire(MiB)
    except pinned.Error as error:
        assert error.cuda_error == 999, error
    else:
        raise AssertionError("the pool grew without the driver")


def test_a_thread_with_no_context_releases_on_the_default_stream() -> None:
    default, pool = new_stream()._replace(handle=0), new_pool()
    block = pool.acquire(MiB)
    with held_up(default.handle):
        on_new_thread(lambda: native.release_block(block, [default]))
        assert pinned.stats().pending_bytes == MiB
    assert eventually(lambda: pinned.stats().cached_bytes == pinned.stats().held_bytes)


def test_a_release_in_a_capture_waits_for_the_graph_and_for_earlier_work() -> None:
    cuda, stream, pool, graph = _pool.driver(), new_stream(), new_pool(), ctypes.c_void_p()
    blocks = pool.acquire(MiB), pool.acquire(MiB)
    with held_up(stream.handle):
        assert cuda.cuStreamBeginCapture_v2(ctypes.c_void_p(stream.handle), 0) == 0
        native.release_block(blocks[0], [stream])
        native.release_block(blocks[1], [stream._replace(handle=0)])
        assert cuda.cuStreamEndCapture(ctypes.c_void_p(stream.handle), ctypes.byref(graph)) == 0
        pool.acquire(0)
        assert pinned.stats().graph_bytes == MiB
        assert cuda.cuGraphDestroy(graph) == 0
        assert eventually(lambda: pinned.stats().graph_bytes == 0)
        assert pinned.stats().pending_bytes == 2 * MiB
    assert eventually(lambda: pinned.stats().cached_bytes == pinned.stats().held_bytes)


def test_a_full_pool_waits_for_the_gpu_but_not_for_live_buffers() -> None:
    stream, pool, got = new_stream(), new_pool(max_bytes=4 * MiB), []
    block = pool.acquire(4 * MiB)
    with raises(pinned.Error, "raise max_bytes"):
        pool.acquire(MiB)
    waiter = threading.Thread(target=lambda: got.append(pool.acquire(4 * MiB)))
    with held_up(stream.handle):
        native.release_block(block, [stream])
        waiter.start()
        waiter.join(0.2)
        assert waiter.is_alive()
    waiter.join()
    assert got == [block]


def test_a_full_pool_waits_for_a_buffer_that_is_dropped_meanwhile() -> None:
    stream, pool = new_stream(), new_pool(max_bytes=4 * MiB)

    def is_served() -> bool:
        block, waits = pool.acquire(4 * MiB), pinned.stats().waits
        with concurrent.futures.ThreadPoolExecutor() as threads, held_up(stream.handle):
            request = threads.submit(pool.acquire, 4 * MiB)
            assert eventually(lambda: pinned.stats().waits > waits)
            native.release_block(block, [stream])
            time.sleep(0.1)
        return request.exception() is None

    # The drop has to fall in the request's first short wait, which a busy machine can miss.
    assert eventually(is_served)


def test_idle_registered_memory_is_given_back_only_if_that_makes_room() -> None:
    pool = new_pool(max_bytes=64 * MiB)
    kept = pool.acquire(32 * MiB)
    native.release_block(pool.acquire(30 * MiB), [])
    held = pinned.stats().held_bytes
    with raises(pinned.Error, "max_bytes"):
        pool.acquire(40 * MiB)
    assert pinned.stats().held_bytes == held
    native.release_block(kept, [])
    assert pool.acquire(60 * MiB)


def test_statistics_and_trim_see_a_block_that_was_released_beside_a_capture() -> None:
    cuda, stream, pool, graph = _pool.driver(), new_stream(), new_pool(), ctypes.c_void_p()
    ways: list[Callable[[], bool]] = [lambda: pinned.trim() == 8 * MiB, lambda: pinned.stats().in_use_bytes == 0]
    for is_free in ways:
        block = pool.acquire(8 * MiB)
        assert cuda.cuStreamBeginCapture_v2(ctypes.c_void_p(stream.handle), 0) == 0
        native.release_block(block, [stream._replace(handle=0)])
        assert not is_free()
        assert cuda.cuStreamEndCapture(ctypes.c_void_p(stream.handle), ctypes.byref(graph)) == 0
        assert eventually(is_free)


def test_a_cupy_buffer_waits_for_the_streams_of_its_allocation_and_of_its_drop() -> None:
    streams = new_stream(), new_stream()
    allocate, cupy = fake_cupy(streams[0]), sys.modules["cupy"]
    for busy in streams:
        with held_up(busy.handle):
            cupy.cuda.get_current_stream.return_value.ptr = streams[0].handle
            buffer = allocate(MiB)
            cupy.cuda.get_current_stream.return_value.ptr = streams[1].handle
            del buffer
            time.sleep(0.05)
            assert pinned.stats().pending_bytes == MiB
        assert eventually(lambda: pinned.stats().cached_bytes == pinned.stats().held_bytes)


def fake_cupy(stream: Stream, **settings: int) -> Callable[[int], Any]:
    """Installs the adapter, and returns the allocator that CuPy would call with `stream` current."""
    cupy = sys.modules["cupy"] = unittest.mock.Mock(**{"cuda.ExternalStream": type(None)})
    importlib.import_module("pinned.cupy").install(**settings)
    cupy.cuda.PinnedMemoryPointer = lambda memory, offset: memory
    cupy.cuda.get_current_stream.return_value.ptr = stream.handle
    return cupy.cuda.set_pinned_memory_allocator.call_args.args[0]


def test_small_cupy_buffers_share_an_event_and_still_wait_for_their_stream() -> None:
    stream = new_stream()
    allocate, events = fake_cupy(stream), lambda: _pool.driver().sim_count(b"cuEventRecord")
    with held_up(stream.handle):
        before = events()
        assert len({allocate(4096).ptr for _ in range(40)}) == 40 and events() == before + 2
        assert (pinned.stats().in_use_bytes, pinned.stats().pending_bytes) == (0, 40 * 4096)
    assert eventually(lambda: pinned.stats().pending_bytes == 0)


def test_small_cupy_buffers_come_back_at_the_limit_and_join_no_later_graph() -> None:
    cuda, stream, graph = _pool.driver(), new_stream(), ctypes.c_void_p()
    allocate = fake_cupy(stream, max_bytes=2 * MiB)
    assert all(allocate(256 << 10).ptr for _ in range(40))
    pinned.stats()
    allocate(4096)
    assert cuda.cuStreamBeginCapture_v2(ctypes.c_void_p(stream.handle), 0) == 0
    allocate(8192)
    pinned.stats()
    assert cuda.cuStreamEndCapture(ctypes.c_void_p(stream.handle), ctypes.byref(graph)) == 0
    assert (pinned.stats().in_use_bytes, pinned.stats().graph_bytes) == (0, 8192)


def test_a_cupy_buffer_that_an_exception_drops_is_released() -> None:
    allocate = fake_cupy(new_stream())
    with raises(ZeroDivisionError, "zero"):
        print(allocate(MiB), 1 / pinned.trim())
    assert pinned.stats().in_use_bytes == 0


def test_the_driver_finds_a_buffer_at_its_own_address() -> None:
    new_stream()
    pool, found = new_pool(), ctypes.c_void_p()
    for block in [pool.acquire(4096) for _ in range(3)]:
        assert _pool.driver().cuMemHostGetDevicePointer_v2(ctypes.byref(found), ctypes.c_void_p(block + 8), 0) == 0
        assert found.value == block + 8


def test_cupy_is_installed_with_a_backing_and_initial_bytes_or_not_at_all() -> None:
    new_stream()
    cupy = sys.modules["cupy"] = unittest.mock.Mock()
    install = importlib.import_module("pinned.cupy").install
    with raises(ValueError, "backing must be one of 'auto', 'mapped', 'registered', 'host-alloc', not 'pageable'"):
        install(backing="pageable")
    with raises(pinned.Error, "initial_bytes needs"):
        install(initial_bytes=8 * MiB, max_bytes=4 * MiB)
    cupy.cuda.set_pinned_memory_allocator.assert_not_called()
    for _ in range(2):
        install(initial_bytes=8 * MiB, backing="host-alloc")
    assert (pinned.stats().held_bytes, _pool.driver().sim_count(b"cuMemHostAlloc")) == (8 * MiB, 1)
    with raises(RuntimeError, "already, with other settings"):
        install(initial_bytes=8 * MiB)


def test_starting_a_threads_context_for_cupy_ruins_no_capture() -> None:
    cuda, stream, graph = _pool.driver(), new_stream(), ctypes.c_void_p()
    seen: list[int] = []

    def free(address: int) -> None:
        """Like the runtime's, it gives the thread a context, and is forbidden beside a capture in global mode."""
        cuda.cuCtxSetCurrent(ctypes.c_void_p(stream.context))
        cuda.cuMemHostAlloc(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(1), 0)

    def start() -> None:
        context, mode = importlib.import_module("pinned.cupy")._start_context(), ctypes.c_int()
        cuda.cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
        seen.extend((context, mode.value))

    sys.modules["cupy"] = unittest.mock.Mock(**{"cuda.runtime.free": free})
    assert cuda.cuStreamBeginCapture_v2(ctypes.c_void_p(stream.handle), 0) == 0
    on_new_thread(start)
    assert cuda.cuStreamEndCapture(ctypes.c_void_p(stream.handle), ctypes.byref(graph)) == 0
    assert seen == [stream.context, 0]


def test_a_package_that_is_taken_from_its_library_says_so() -> None:
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(Path(pinned.__file__).parent, f"{folder}/python/pinned")
        code = "try: import pinned\nexcept ImportError as error: print(error)"
        assert "put LIBDIR/python" in run(sys.executable, "-c", code, PYTHONPATH=f"{folder}/python")


def test_the_libtorch_example_has_the_code_of_the_manual() -> None:
    example = ROOT / "examples/torch"
    for language, file in ("cpp", "feed.cpp"), ("cmake", "CMakeLists.txt"):
        lines = iter(line.strip() for line in (example / file).read_text().splitlines())
        assert all(line.strip() in lines for line in code_in("python.md", language).splitlines() if line)
