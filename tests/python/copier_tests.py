"""`Copier` and `register` with buffers and bare GPU memory. They need no framework, not even NumPy."""

import array
import copy
import ctypes
import gc
import gzip
import mmap
import os
import random
import signal
import sys
import tempfile
import threading
import time
import warnings
import weakref
from pathlib import Path

import pinned
from gpu_arrays import Exporter, GpuArray, Graph, cuda, host_alloc, new_stream, read_gpu, synchronize
from harness import MiB, eventually, held_up, on_new_thread, raises, run


def noise(size: int) -> bytes:
    return random.Random(size).randbytes(size)


def test_buffers_go_up_and_down() -> None:
    copier = pinned.Copier()
    for size in 0, 1, 100_001, 5 * MiB:
        data, device = noise(size), GpuArray(size)
        copier.upload(device, data)
        back = bytearray(size)
        copier.download(back, device)
        assert back == data
        # The copier has let go of it.
        back.clear()
    floats, device = array.array("f", range(12)), GpuArray((3, 4), "<f4")
    copier.upload(device, floats)
    assert device.read() == floats.tobytes() and copier.stats().staged_bytes >= 10 * MiB
    assert not {"numpy", "torch", "cupy"} & sys.modules.keys()


def test_a_strided_buffer_is_copied_without_its_gaps() -> None:
    copier, device, back = pinned.Copier(), GpuArray(4), bytearray(b"-" * 12)
    copier.upload(device, memoryview(b"a.b.c.d.")[::2])
    copier.download(memoryview(back)[1::3], device)
    assert back == b"-a--b--c--d-"


def test_what_does_not_match_is_refused_with_the_cause() -> None:
    copier, device = pinned.Copier(), GpuArray(4, "<f4")
    for kind, words, dst, src in (
        (TypeError, "dst is float32 of shape (4,), but src is int32", device, array.array("i", range(4))),
        (TypeError, "src is >f4", device, (ctypes.c_float.__ctype_be__ * 4)()),
        (ValueError, "the shapes differ", device, array.array("f", range(5))),
        (ValueError, "the shapes differ", GpuArray((2, 3)), memoryview(bytes(6)).cast("B", (3, 2))),
        (ValueError, "the sizes differ, 16 and 15 bytes", device, bytes(15)),
        (ValueError, "src must be contiguous", device, memoryview(bytes(32))[::2]),
        (ValueError, "evenly spaced rows", GpuArray(4), memoryview(bytes(4))[::-1]),
        (ValueError, "dst must be on GPU 0, but it is in host memory", bytearray(4), bytes(4)),
        (ValueError, "src must be in host memory, but it is on GPU 0", device, device),
        (ValueError, "dst is read-only", GpuArray(4, data=(device.address, True)), bytes(4)),
        (TypeError, "src must be an array with DLPack", device, [1.0] * 4),
        (TypeError, "Python objects", device, (ctypes.py_object * 2)()),
        (TypeError, "has a mask", GpuArray(4, mask=device), bytes(4)),
    ):
        with raises(kind, words):
            copier.upload(dst, src)
    with raises(ValueError, "dst is read-only"):
        copier.download(bytes(16), device)
    for stream in "default", True, 1.0:
        with raises(TypeError, "stream must be a CUDA stream"):
            copier.upload(device, bytes(16), stream)
    with raises(ValueError, "not the handle of a stream"):
        copier.upload(device, bytes(16), -1)
    assert device.read() == bytes(16)


def test_a_copier_takes_settings_and_gives_its_memory_back() -> None:
    with pinned.Copier(0, threads=2, staging_bytes=4 * MiB, kernel=False) as copier:
        stats = copier.stats()
        assert (copier.device, stats.threads, stats.staging_bytes, stats.flags) == (0, 2, 4 * MiB, 2048)
    assert pinned.stats().in_use_bytes == 0
    with raises(ValueError, "the copier is closed"):
        copier.upload(GpuArray(1), b"a")
    pinned.Copier()
    assert pinned.stats().in_use_bytes == 0
    with raises(TypeError, "cannot be copied"):
        copy.deepcopy(pinned.Copier())
    with raises(ValueError, "threads must be from 1"):
        pinned.Copier(threads=1 << 32)
    with raises(TypeError, "device must be an integer"):
        pinned.Copier("cuda")
    with raises(pinned.Error, "99"):
        pinned.Copier(99)


def test_dlpack_of_either_version_is_read_and_told_of_the_stream() -> None:
    copier, stream, values = pinned.Copier(), new_stream(), array.array("f", [1, 2])
    for flags in None, 0:
        memory = GpuArray(16)
        exporter = Exporter(memory, 2, offset=4, flags=flags)
        copier.upload(exporter, values)
        copier.upload(exporter, values, stream)
        assert memory.read() == bytes(4) + values.tobytes() + bytes(4) and exporter.streams == [1, stream]
    for read_only_or_copied in 1, 2:
        with raises(ValueError, "dst is read-only"):
            copier.upload(Exporter(memory, 2, flags=read_only_or_copied), values)
    exporter.device = 10, 0
    with raises(ValueError, "its DLPack device type is 10"):
        copier.upload(exporter, values)


def test_the_stream_of_the_array_interface_is_used_or_waited_for() -> None:
    copier, own = pinned.Copier(), new_stream()
    for given in None, new_stream():
        device, source, back = GpuArray(MiB, stream=own), host_alloc(noise(MiB)), host_alloc(bytes(MiB))
        with held_up(own):
            copier.upload(device, source, own)
            copier.download(back, device, given)
            time.sleep(0.05)
            assert not any(back)
        synchronize()
        assert bytes(back) == noise(MiB)


def test_the_stream_of_the_array_interface_ruins_no_capture() -> None:
    copier, graph, device = pinned.Copier(), Graph(stream := new_stream()), GpuArray(3, stream=new_stream())
    host = host_alloc(b"abc")
    with graph.capturing():
        copier.upload(device, host, stream)
    graph.replay()
    assert device.read() == b"abc"


def test_a_destructor_in_a_cycle_finds_its_copier_working_or_closed() -> None:
    class Engine:
        def __del__(self) -> None:
            try:
                outcomes.append(self.copier.stats().gpu)
            except ValueError as error:
                outcomes.append(str(error))

    copier, outcomes = pinned.Copier(), []
    engine = Engine()
    engine.copier, engine.cycle = copier, engine
    del engine, copier
    gc.collect()
    assert outcomes in ([0], ["the copier is closed"])


def test_dropped_arrays_live_until_their_copy_has_ended() -> None:
    copier, stream = pinned.Copier(), new_stream()
    device, host = GpuArray(MiB), host_alloc(noise(MiB))
    address, alive = device.address, [weakref.ref(device), weakref.ref(host)]
    with held_up(stream):
        copier.upload(device, host, stream)
        del device, host
        pinned.stats()
        time.sleep(0.05)
        assert all(reference() is not None for reference in alive)
    # No further call is needed, and the thread that drops them ends.
    assert eventually(lambda: all(reference() is None for reference in alive))
    assert eventually(lambda: len(sys._current_frames()) == 1)
    assert read_gpu(address, MiB) == noise(MiB)


def test_a_long_copy_holds_up_the_release_of_no_other() -> None:
    copier, slow, fast, host = pinned.Copier(), new_stream(), new_stream(), host_alloc(b"a")
    first, later = GpuArray(1), [GpuArray(1) for _ in range(50)]
    alive = weakref.WeakSet(later)
    with held_up(slow):
        copier.upload(first, host, slow)
        while later:
            copier.upload(later.pop(), host, fast)
            assert cuda().cuStreamSynchronize(ctypes.c_void_p(fast)) == 0
        assert len(alive) <= 3


def test_a_graph_keeps_the_arrays_that_it_copies() -> None:
    copier, stream = pinned.Copier(), new_stream()
    device, host, graph = GpuArray(MiB), host_alloc(noise(MiB)), Graph(stream)
    alive = weakref.ref(host)
    with graph.capturing():
        copier.upload(device, host, stream)
        with raises(pinned.Error, "captur"):
            copier.upload(device, bytes(MiB), stream)
    del host
    graph.replay()
    pinned.stats()
    assert device.read() == noise(MiB) and alive() is not None
    graph.destroy()
    assert eventually(lambda: alive() is None)


def test_a_thread_with_no_context_copies_and_is_left_with_none() -> None:
    copier, device, contexts = pinned.Copier(), GpuArray(3), []

    def upload() -> None:
        copier.upload(device, b"abc")
        cuda().cuCtxGetCurrent(ctypes.byref(context := ctypes.c_void_p()))
        contexts.append(context.value)

    on_new_thread(upload)
    assert device.read() == b"abc" and contexts == [None]


def test_a_waiting_copy_lets_other_threads_run_and_survives_a_close() -> None:
    copier, stream, device, back = pinned.Copier(), new_stream(), GpuArray(MiB, contents=noise(MiB)), bytearray(MiB)
    waiter = threading.Thread(target=copier.download, args=(back, device, stream))
    with held_up(stream):
        waiter.start()
        waiter.join(0.3)
        assert waiter.is_alive()
        copier.close()
    waiter.join()
    assert back == noise(MiB) and pinned.stats().in_use_bytes == 0


def test_files_are_written_and_read_with_progress() -> None:
    copier, data, reports = pinned.Copier(), noise(3 * MiB), list[tuple[int, int]]()
    with tempfile.TemporaryFile() as file:
        file.write(b"head")
        copier.write_files([(GpuArray(len(data), contents=data), file, 7), (b"abc", file.fileno(), 4)])
        device, host = GpuArray(len(data)), bytearray(7)
        copier.read_files([(device, file, 7), (host, file, 0)], progress=lambda *report: reports.append(report))
        assert (device.read(), host) == (data, b"headabc")
        assert reports[0] == (0, len(data) + 7) and reports[-1] == (len(data) + 7,) * 2
        with raises(ZeroDivisionError, "zero"):
            copier.read_files([(device, file, 0)], progress=lambda done, total: total / done)
        with raises(pinned.Error, "entries[0]"):
            copier.read_files([(device, file, 8)])
        with raises(ValueError, "entries[1] is read-only"):
            copier.read_files([(host, file, 0), (b"abc", file, 0)])
        with raises(ValueError, "the offset of entries[0] must be from 0"):
            copier.read_files([(host, file, -1)])
        with raises(TypeError, "not a GzipFile"):
            copier.read_files([(host, gzip.GzipFile(fileobj=file), 0)])
        with raises(TypeError, "entries[0] must be a tuple"):
            copier.read_files((host, file, 0))
        with raises(TypeError, "a file must be open"):
            copier.read_files([(host, "name", 0)])


def test_an_interrupt_cancels_a_read() -> None:
    copier, stream, device = pinned.Copier(staging_bytes=MiB), new_stream(), GpuArray(64 * MiB)
    with tempfile.TemporaryFile() as file:
        file.truncate(64 * MiB)

        def hold_up_and_interrupt() -> None:
            with held_up(stream):
                started.set()
                time.sleep(0.3)
                os.kill(os.getpid(), signal.SIGINT)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        started = threading.Event()
        threading.Thread(target=hold_up_and_interrupt).start()
        started.wait()
        with raises(KeyboardInterrupt, ""):
            copier.read_files([(device, file, 0)], stream)
    assert copier.stats().file_bytes < 64 * MiB


def test_a_registration_pins_and_keeps_its_buffer_until_it_ends() -> None:
    copier, device, buffer = pinned.Copier(), GpuArray(MiB), bytearray(noise(MiB))
    with pinned.register(buffer) as given:
        assert given is buffer and pinned.stats().registered_bytes == MiB
        with raises(BufferError, "re-sized"):
            buffer.clear()
        with raises(pinned.Error, "already"):
            pinned.register(buffer)
        copier.upload(device, buffer)
    buffer.clear()
    assert (device.read(), copier.stats().direct_bytes, pinned.stats().registered_bytes) == (noise(MiB), MiB, 0)
    registration = pinned.register(bytearray(MiB), block_size=4096)
    assert pinned.stats().registered_bytes == MiB
    del registration
    assert pinned.stats().registered_bytes == 0
    pinned.register(b"").close()
    with raises(ValueError, "obj must be contiguous"):
        pinned.register(memoryview(bytearray(8))[::2])
    with raises(ValueError, "obj must be in host memory"):
        pinned.register(device)


def test_a_read_only_mapping_is_registered_as_such() -> None:
    copier, device = pinned.Copier(), GpuArray(MiB)
    with tempfile.TemporaryFile() as file:
        file.write(noise(MiB))
        file.flush()
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapping, pinned.register(mapping):
            copier.upload(device, mapping)
    assert device.read() == noise(MiB) and copier.stats().direct_bytes == MiB


def test_a_registration_that_is_dropped_under_a_graph_keeps_its_memory() -> None:
    copier, stream, device, buffer = pinned.Copier(), new_stream(), GpuArray(MiB), array.array("B", noise(MiB))
    registration, alive, graph = pinned.register(buffer), weakref.ref(buffer), Graph(stream)
    with graph.capturing():
        copier.upload(device, buffer, stream)
    with raises(pinned.Error, "graph"):
        registration.close()
    del registration, buffer
    graph.replay()
    assert device.read() == noise(MiB) and alive() is not None
    graph.destroy()
    assert eventually(lambda: pinned.trim() >= 0 and alive() is None) and pinned.stats().registered_bytes == 0


def test_a_forked_child_drops_everything_and_gets_errors() -> None:
    warnings.filterwarnings("ignore", ".*multi-threaded")
    copier, stream, device, registration = pinned.Copier(), new_stream(), GpuArray(1), pinned.register(bytearray(MiB))
    with held_up(stream):
        copier.upload(device, host := host_alloc(b"a"), stream)
        if (child := os.fork()) == 0:
            with raises(pinned.Error, "fork"):
                copier.upload(device, b"a")
            del copier, registration, host
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
    assert device.read() == b"a"


def test_exit_with_copies_in_flight_on_daemon_threads_is_silent() -> None:
    code = """if True:
        import threading, time, pinned, gpu_arrays
        copier, device, host = pinned.Copier(), gpu_arrays.GpuArray(1 << 20), gpu_arrays.host_alloc(bytes(1 << 20))
        registration = pinned.register(bytearray(4096))
        def copy():
            while True:
                copier.upload(device, host)
                copier.download(bytearray(1 << 20), device)
        def read():
            with open(gpu_arrays.__file__) as file:
                copier.read_files([(bytearray(1), file, 0)], progress=lambda *_: Slow().__del__())
        class Slow(gpu_arrays.GpuArray):
            def __init__(self): super().__init__(1 << 20)
            def __del__(self, sleep=time.sleep):
                for _ in range(40): sleep(0.01)
        copier.upload(Slow(), host)
        # One thread is in a destructor and another in a callback, while this keeps the interpreter finalizing.
        last = Slow()
        time.sleep(0.05)
        for work in copy, copy, read:
            threading.Thread(target=work, daemon=True).start()
        time.sleep(0.1)
        import sys; sys.modules["last"] = last; del last
    """
    assert run(sys.executable, "-c", code, PYTHONPATH=f"{os.environ['PYTHONPATH']}:{Path(__file__).parent}") == ""
