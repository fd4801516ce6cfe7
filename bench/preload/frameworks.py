"""Times unchanged PyTorch and CuPy, and prints the lines that compare.py reads."""

import statistics
import time
import zlib
from collections.abc import Callable

import cupy
import torch

GIB = 1 << 30


def report_time(name: str, work: Callable[[], object], rounds: int = 3) -> None:
    seconds = []
    for _ in range(rounds):
        start = time.perf_counter()
        result = work()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
        del result
    print("time", name, statistics.median(seconds), sep="\t")


def main() -> None:
    torch.manual_seed(1)
    gpu = torch.randint(0, 1 << 30, (GIB // 4,), dtype=torch.int32, device="cuda")
    host = gpu.cpu()
    if not torch.equal(host.cuda(), gpu):
        raise SystemExit("a tensor changed on its way to the host and back")
    report_time("PyTorch: .cuda() of 1 GiB", host.cuda)
    report_time("PyTorch: .cpu() of 1 GiB", gpu.cpu)
    report_time("PyTorch: a cold pinned tensor of 4 GiB", lambda: torch.empty(GIB, pin_memory=True), rounds=1)

    array, on_host = cupy.empty(host.shape, cupy.int32), host.numpy()
    report_time("CuPy: set of 1 GiB", lambda: array.set(on_host))
    on_host.fill(0)
    report_time("CuPy: get of 1 GiB", lambda: array.get(out=on_host))
    print("result", "bytes", zlib.crc32(on_host), sep="\t")


if __name__ == "__main__":
    main()
