"""Unchanged programs of PyTorch, CuPy and JAX print the same with and without the preload library."""

from importlib.util import find_spec

from preloaded import compare, python
from tool import main, on, skip

DIGEST = """
import zlib
def show(array):
    print(zlib.crc32(array.tobytes()))
"""


def taken_over_in(program: str, *packages: str) -> dict[str, int]:
    for package in packages:
        if not find_spec(package):
            skip(f"there is no {package}")
    return compare(python(DIGEST + program), XLA_PYTHON_CLIENT_PREALLOCATE="false")


@on("gpu")
def test_a_dataloader_with_forked_workers_that_read_pinned_memory() -> None:
    program = """
import torch
torch.manual_seed(1)
data = torch.rand(64, 1 << 19).pin_memory()
for pin_memory in True, False:
    loader = torch.utils.data.DataLoader(
        data, batch_size=4, num_workers=3, pin_memory=pin_memory, multiprocessing_context="fork"
    )
    for batch in loader:
        show((batch.cuda(non_blocking=True) * 2).cpu().numpy())
"""
    calls = taken_over_in(program, "torch")
    assert calls["allocation"] >= 2 and calls["copy"] >= 32, calls


@on("gpu")
def test_cuda_graphs_that_copy_pinned_memory() -> None:
    program = """
import torch
torch.manual_seed(1)
given, result = torch.zeros(1 << 21).pin_memory(), torch.zeros(1 << 21).pin_memory()
weights, graph = torch.rand(1 << 21).cuda(), torch.cuda.CUDAGraph()
weights * weights
with torch.cuda.graph(graph):
    result.copy_(given.cuda(non_blocking=True) * weights, non_blocking=True)
for _ in range(5):
    given.copy_(torch.rand(1 << 21))
    weights.copy_(torch.rand(1 << 21))
    graph.replay()
    torch.cuda.synchronize()
    show(result.numpy())
"""
    calls = taken_over_in(program, "torch")
    assert calls["allocation"] == 2 and calls["copy"] >= 5, calls


@on("gpu")
def test_a_model_that_accelerate_offloads() -> None:
    program = """
import accelerate, torch
torch.manual_seed(1)
model = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096) for _ in range(4)))
accelerate.cpu_offload(model, execution_device=torch.device("cuda"))
with torch.no_grad():
    for _ in range(3):
        show(model(torch.rand(256, 4096)).cpu().numpy())
"""
    assert taken_over_in(program, "torch", "accelerate")["copy"] >= 12


@on("gpu")
def test_cupy() -> None:
    program = """
import cupy, numpy
host = numpy.random.default_rng(1).integers(0, 1000, (4096, 2048))
with cupy.cuda.Stream(non_blocking=True):
    array = cupy.asarray(host)
    show((array + 1).get())
    array.set(host * 3)
    show(array.T.get())
"""
    assert taken_over_in(program, "cupy")["copy"] >= 3


@on("gpu")
def test_jax() -> None:
    program = """
import jax, numpy
host = numpy.random.default_rng(1).integers(0, 1000, (4096, 2048), dtype=numpy.int32)
array = jax.device_put(host, jax.devices("gpu")[0])
show(numpy.asarray(jax.jit(lambda values: values.T * 3)(array)))
"""
    assert taken_over_in(program, "jax")


if __name__ == "__main__":
    main(globals())
