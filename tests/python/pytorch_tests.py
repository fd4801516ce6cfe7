"""The PyTorch adapter under PyTorch itself, on a GPU."""

import ctypes
import os
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import pinned
import pinned.torch
import torch
from harness import ROOT, MiB, eventually, held_up, on_new_thread, raises, run, skip
from pinned import _paths


def filled(size: int, value: int) -> Any:
    return torch.full((size,), value, dtype=torch.uint8, pin_memory=True)


def on_gpu(size: int, value: int = 0) -> Any:
    tensor = torch.full((size,), value, dtype=torch.uint8, device="cuda")
    torch.cuda.synchronize()
    return tensor


def holds(tensor: Any, value: int) -> bool:
    torch.cuda.synchronize()
    # Reading a scalar from the GPU would take pinned memory, and show in the statistics.
    return bool((tensor.cpu() == value).all())


def overwrite_free_memory(size: int) -> list[Any]:
    return [filled(size, 99) for _ in range(3)]


def becomes_idle() -> bool:
    return eventually(lambda: torch.cuda.host_memory_stats()["active_bytes.current"] == 0)


def test_every_way_to_pin_uses_the_pool() -> None:
    pinned.torch.install()
    pinned.torch.install()
    assert not torch.cuda.is_initialized()
    plain = torch.arange(MiB // 8)
    tensors = [plain.pin_memory(), torch.arange(MiB // 8, pin_memory=True), plain.cuda().to("cpu", non_blocking=True)]
    torch.cuda.synchronize()
    assert all(tensor.is_pinned() and tensor.equal(plain) for tensor in tensors)
    storage = plain.untyped_storage().pin_memory()
    assert storage.is_pinned() and pinned.stats().in_use_bytes == 4 * MiB
    tensors[1].resize_(MiB // 4)
    assert tensors[1].is_pinned() and tensors[1][: MiB // 8].equal(plain) and pinned.stats().in_use_bytes == 5 * MiB
    assert filled(0, 0).to("cuda", non_blocking=True).to("cpu", non_blocking=True).numel() == 0


def test_a_kernel_writes_through_the_device_pointer_into_the_right_tensor() -> None:
    import cupy

    pinned.torch.install()
    set_bytes = cupy.RawKernel(
        'extern "C" __global__ void set(char *to, int value) { to[threadIdx.x] = value; }', "set"
    )
    runtime = ctypes.CDLL(f"libcudart.so.{torch.version.cuda.split('.')[0]}")
    tensors = [filled(size, 0) for size in (1024, 1024, 100_000, 6 * MiB, 300 * MiB) for _ in range(2)]
    for value, tensor in enumerate(tensors, 1):
        for part in tensor[:256], tensor[-256:]:
            found = ctypes.c_uint64()
            assert runtime.cudaHostGetDevicePointer(ctypes.byref(found), ctypes.c_void_p(part.data_ptr()), 0) == 0
            set_bytes((1,), (256,), (cupy.uint64(found.value), cupy.int32(value)))
    torch.cuda.synchronize()
    for value, tensor in enumerate(tensors, 1):
        assert holds(tensor[:256], value) and holds(tensor[-256:], value) and holds(tensor[256:-256], 0)


def test_install_takes_a_backing_and_initial_bytes() -> None:
    pinned.torch.install(backing="mapped", initial_bytes=64 * MiB, keep_bytes=0)
    assert pinned.stats().held_bytes == 64 * MiB
    assert filled(64 * MiB, 1).is_pinned() and pinned.stats().misses == 0
    # Only mapped memory goes back at a release.
    filled(100 * MiB, 1)
    assert pinned.stats().held_bytes == 64 * MiB


def test_an_upload_gets_the_bytes_of_a_dropped_tensor() -> None:
    pinned.torch.install(keep_bytes=0)
    for stream in torch.cuda.default_stream(), torch.cuda.Stream():
        for size in 100, MiB, 300 * MiB:
            target = on_gpu(size)
            with torch.cuda.stream(stream), held_up(stream.cuda_stream):
                target.copy_(filled(size, 7), non_blocking=True)
                overwrite_free_memory(size)
                assert pinned.stats().pending_bytes >= size
            assert holds(target, 7) and becomes_idle()


def test_a_download_does_not_land_in_a_later_tensor() -> None:
    pinned.torch.install()
    source, stream = on_gpu(MiB, 7), torch.cuda.Stream()
    with torch.cuda.stream(stream), held_up(stream.cuda_stream):
        source.to("cpu", non_blocking=True)
        later = overwrite_free_memory(MiB)
        kept = source.to("cpu", non_blocking=True)
    assert all(holds(tensor, 99) for tensor in later) and holds(kept, 7)


def test_views_and_aliases_keep_their_block() -> None:
    pinned.torch.install()
    target = on_gpu(MiB)
    ways = (
        lambda whole: whole[MiB:],
        lambda whole: torch.from_numpy(whole.numpy()[MiB:]),
        lambda whole: torch.empty(0, dtype=torch.uint8).set_(whole.untyped_storage()[MiB:]),
    )
    for value, part_of in enumerate(ways, 1):
        with held_up(0):
            target.copy_(part_of(filled(2 * MiB, value)), non_blocking=True)  # type: ignore[no-untyped-call]
            overwrite_free_memory(2 * MiB)
        assert holds(target, value) and becomes_idle()


def test_what_was_pinned_before_or_by_others_stays_safe() -> None:
    target, old, graph = on_gpu(MiB), filled(MiB, 7), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        target.add_(1)
    pinned.torch.install()
    del graph
    with held_up(0):
        target.copy_(old, non_blocking=True)
        del old
        # PyTorch would free the block here, and wait for the GPU, if it had not heard of the copy.
        torch._C._host_emptyCache()
        assert torch.cuda.host_memory_stats()["allocated_bytes.current"] == MiB
    assert holds(target, 7)
    torch._C._host_emptyCache()
    assert torch.cuda.host_memory_stats()["allocated_bytes.current"] == 0

    registered = torch.full((MiB,), 8, dtype=torch.uint8)
    torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(registered.data_ptr(), MiB, 0))
    assert holds(registered.to("cuda", non_blocking=True), 8)
    torch.cuda.check_error(torch.cuda.cudart().cudaHostUnregister(registered.data_ptr()))
    assert holds(registered.to("cuda", non_blocking=True), 8)


def test_a_thread_that_never_used_cuda_may_pin_and_free() -> None:
    pinned.torch.install()
    target, tensors = on_gpu(MiB), []
    on_new_thread(lambda: tensors.append(filled(MiB, 7)))
    with held_up(0):
        target.copy_(tensors[0], non_blocking=True)
        on_new_thread(tensors.clear)
        overwrite_free_memory(MiB)
    assert holds(target, 7) and becomes_idle()


class Rows:
    """A worker reads the pinned table, and frees its own copy of the tensor after its last row."""

    def __init__(self, table: Any) -> None:
        self.table = table

    def __len__(self) -> int:
        return 16

    def __getitem__(self, index: int) -> Any:
        row = self.table[index].clone()
        if index >= 12:
            del self.table
            with raises(RuntimeError, "fork"):
                filled(1, 0)
        return row


def test_forked_workers_read_and_free_a_pinned_tensor() -> None:
    # Python warns of any fork beside threads, and CUDA has some.
    warnings.filterwarnings("ignore", ".*multi-threaded")
    pinned.torch.install()
    wanted = torch.randint(1 << 30, (16, MiB // 8))
    rows = Rows(wanted.pin_memory())
    # The workers' frees then have a stream to think of.
    rows.table.to("cuda", non_blocking=True)
    loader = torch.utils.data.DataLoader(
        rows, batch_size=None, num_workers=4, pin_memory=True, multiprocessing_context="fork", timeout=60
    )
    for _ in range(2):
        assert torch.stack([row.to("cuda", non_blocking=True) for row in loader]).cpu().equal(wanted)
    assert pinned.stats().served_bytes == 48 * MiB and rows.table.equal(wanted)


def test_a_graph_keeps_the_tensors_that_it_copies() -> None:
    pinned.torch.install()
    targets, graph = [on_gpu(MiB) for _ in range(3)], torch.cuda.CUDAGraph()
    freed_inside, freed_after, result = filled(MiB, 1), filled(MiB, 2), filled(MiB, 0)
    with torch.cuda.graph(graph):
        targets[0].copy_(freed_inside, non_blocking=True)
        del freed_inside
        targets[1].copy_(freed_after, non_blocking=True)
        targets[2].copy_(filled(MiB, 3), non_blocking=True)
        result.copy_(targets[0] + targets[1] + targets[2], non_blocking=True)
    del freed_after
    for _ in range(20):
        overwrite_free_memory(MiB)
        torch._C._host_emptyCache()
        result.zero_()
        graph.replay()
        assert holds(result, 6)
    del result
    assert pinned.stats().graph_bytes == 4 * MiB
    del graph
    assert becomes_idle()


def test_a_capture_reuses_a_temporary_that_no_copy_used() -> None:
    pinned.torch.install()
    target, graph, size = on_gpu(16 * MiB), torch.cuda.CUDAGraph(), 16 * MiB
    with torch.cuda.graph(graph):
        addresses = {filled(size, value).data_ptr() for value in range(50)}
        assert len(addresses) == 1 and pinned.stats().held_bytes < 2 * size
        copied = filled(size, 7)
        assert copied.data_ptr() in addresses
        target.copy_(copied, non_blocking=True)
        del copied
        assert filled(size, 99).data_ptr() not in addresses
    graph.replay()
    assert holds(target, 7)
    del graph
    assert becomes_idle()


def test_a_temporary_stays_within_its_graph_pool() -> None:
    def temporary_of(graph: Any, pool: Any) -> int:
        with torch.cuda.graph(graph, pool=pool):
            counter.add_(1)
            return int(filled(MiB, 1).data_ptr())

    pinned.torch.install()
    counter, shared = on_gpu(1).add_(1), torch.cuda.graph_pool_handle()
    graphs = [torch.cuda.CUDAGraph() for _ in range(3)]
    address = temporary_of(graphs[0], shared)
    assert temporary_of(graphs[1], None) != address
    assert temporary_of(graphs[2], shared) == address
    del graphs[0]
    torch._C._host_emptyCache()
    assert address not in [tensor.data_ptr() for tensor in overwrite_free_memory(MiB)]
    graphs.clear()
    assert becomes_idle()


def test_a_free_during_a_capture_waits_for_an_earlier_copy() -> None:
    pinned.torch.install()
    target, counter, stream, graph = on_gpu(MiB), on_gpu(1).add_(1), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    source = filled(MiB, 7)
    with torch.cuda.stream(stream):
        # The first capture launches a kernel of PyTorch's own, and loading that would wait for the stream.
        with torch.cuda.graph(first := torch.cuda.CUDAGraph()):
            counter.add_(1)
        with held_up(stream.cuda_stream):
            target.copy_(source, non_blocking=True)
            graph.capture_begin(first.pool())
            del source
            counter.add_(1)
            graph.capture_end()
            overwrite_free_memory(MiB)
    graph.replay()
    assert holds(target, 7) and holds(counter, 2) and becomes_idle()


def test_memory_comes_back_after_a_failed_capture() -> None:
    pinned.torch.install()
    target, source, stream = on_gpu(MiB), filled(MiB, 7), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        target.copy_(source, non_blocking=True)
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin()
        del source
        filled(MiB, 1)
        assert ctypes.CDLL("libcuda.so.1").cuStreamSynchronize(ctypes.c_void_p(stream.cuda_stream)) != 0
        with raises(RuntimeError, "capture"):
            graph.capture_end()
    assert becomes_idle()


def test_statistics_are_true_and_emptying_gives_memory_back() -> None:
    def figure(name: str) -> list[int]:
        stats = torch.cuda.host_memory_stats()
        return [stats[f"{name}.{part}"] for part in ("current", "peak", "allocated", "freed")]

    pinned.torch.install()
    target, size = on_gpu(MiB), 258 * MiB
    tensor = filled(size, 7)
    address = tensor.data_ptr()
    assert figure("allocated_bytes") == figure("active_bytes") == [size, size, size, 0]
    with held_up(0):
        target.copy_(tensor[:MiB], non_blocking=True)
        del tensor
        torch._C._host_emptyCache()
        assert figure("allocated_bytes") == figure("active_bytes") == [size, size, size, 0]
    assert holds(target, 7) and figure("active_requests") == [0, 1, 1, 1]
    alias = torch.frombuffer((ctypes.c_char * 1).from_address(address), dtype=torch.uint8)
    assert alias.is_pinned()
    torch._C._host_emptyCache()
    assert figure("allocated_bytes") == figure("active_bytes") == [0, size, size, size]
    assert not alias.is_pinned() and pinned.stats().held_bytes == 0
    torch.cuda.reset_peak_host_memory_stats()
    assert figure("allocated_bytes") == [0, 0, size, size]
    torch.cuda.reset_accumulated_host_memory_stats()
    assert not any(torch.cuda.host_memory_stats().values()), torch.cuda.host_memory_stats()


def test_the_memory_history_shows_our_tensors() -> None:
    if torch.__version__ < (2, 14):
        skip("this PyTorch has no history of pinned memory")
    pinned.torch.install()
    torch.cuda.init()
    torch.cuda.memory._record_memory_history(stacks="python", record_pinned_host_memory=True)
    tensor = filled(MiB, 1)
    address = tensor.data_ptr()
    assert pinned.stats().in_use_bytes == MiB
    [segment] = [found for found in torch.cuda.memory._snapshot()["host_segments"] if found["address"] == address]
    assert segment["allocated_size"] == MiB
    del tensor
    traces = {entry["action"]: entry for entry in torch.cuda.memory._snapshot()["host_traces"]}
    assert traces["alloc"]["addr"] == traces["free_completed"]["addr"] == address
    assert "filled" in [frame["name"] for frame in traces["alloc"]["frames"]]


def test_a_host_pool_keeps_its_memory_apart() -> None:
    if not hasattr(torch.cuda, "HostMemPool"):
        skip("this PyTorch has no host pools")
    pinned.torch.install()
    torch.cuda.init()
    pool = torch.cuda.HostMemPool()
    with torch.cuda.use_mem_pool(pool):
        address = filled(MiB, 1).data_ptr()
        assert pool.use_count() == 2 and pinned.stats().held_bytes == 0
    assert filled(MiB, 1).data_ptr() != address
    with torch.cuda.use_mem_pool(pool):
        assert filled(MiB, 1).data_ptr() == address
    del pool
    assert torch.cuda.host_memory_stats()["allocated_bytes.current"] == pinned.stats().held_bytes


def test_a_full_pool_raises_out_of_memory_and_recovers() -> None:
    pinned.torch.install(max_bytes=64 * MiB)
    tensor = filled(48 * MiB, 1)
    for size in 32 * MiB, 1 << 50:
        with raises(torch.OutOfMemoryError, "out of pinned host memory"):
            filled(size, 1)
    del tensor
    copies = [filled(48 * MiB, value).to("cuda", non_blocking=True) for value in range(10)]
    assert all(holds(copy, value) for value, copy in enumerate(copies))
    assert pinned.stats().peak_held_bytes <= 64 * MiB


def test_exit_with_copies_in_flight_is_silent() -> None:
    code = (
        "import torch, pinned.torch; pinned.torch.install(); kept = torch.ones(1 << 20, pin_memory=True)\n"
        "torch.cuda._sleep(1 << 28); kept.cuda(non_blocking=True); kept.clone().pin_memory().cuda(non_blocking=True)"
    )
    assert run(sys.executable, "-c", code) == ""


def test_the_python_example_runs() -> None:
    assert "every batch arrived intact" in run(sys.executable, ROOT / "examples/torch/feed.py")


def test_the_libtorch_example_runs() -> None:
    example = ROOT / "examples/torch"
    packages = next(_paths.LIBRARY.parent.glob("cmake/pinned")), Path(torch.utils.cmake_prefix_path)
    with tempfile.TemporaryDirectory() as build:
        cmake, prefixes = os.environ["CMAKE"], ";".join(map(str, packages))
        # PyTorch's package file warns.
        configure = [cmake, "-S", str(example), "-B", build, f"-DCMAKE_PREFIX_PATH={prefixes}"]
        result = subprocess.run(configure, capture_output=True, text=True, check=False)
        assert result.returncode == 0, result.stderr
        run(cmake, "--build", build)
        assert "every batch arrived intact" in run(f"{build}/feed")
