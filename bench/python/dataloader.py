"""Times a DataLoader whose batches vary in size, and counts its pinned memory, with and without pinned.

Run it with LIBDIR/python on PYTHONPATH. Each measurement is a process of its own, and the allocators take turns.
"""

import argparse
import gc
import json
import os
import random
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

MiB = 1 << 20
SMALLEST, LARGEST = 2 * MiB, 128 * MiB
TUNED = "pinned_use_cuda_host_register:True,pinned_num_register_threads:8,pinned_use_background_threads:True"
ALLOCATORS = {"pinned": "", "PyTorch": "", "PyTorch, tuned": TUNED}


class Batches:
    """Each is a part of one random table, so that the GPU can check every byte. Sizes are log-uniform."""

    def __init__(self, table: Any, count: int, seed: int) -> None:
        choose = random.Random(seed)
        lengths = [int(SMALLEST * (LARGEST / SMALLEST) ** choose.random()) // 8 for _ in range(count)]
        starts = [choose.randrange(len(table) - length) for length in lengths]
        self.table, self.parts = table, [slice(start, start + length) for start, length in zip(starts, lengths)]

    def __len__(self) -> int:
        return len(self.parts)

    def __getitem__(self, index: int) -> Any:
        return self.table[self.parts[index]]


def free_memory() -> int:
    """The kernel's count, with the free pages that it keeps for each CPU, which MemFree leaves out."""
    lines = [line.split() for line in Path("/proc/zoneinfo").read_text().splitlines()]
    pages = sum(int(line[-1]) for line in lines if line[:2] == ["pages", "free"] or line[:1] == ["count:"])
    return pages * os.sysconf("SC_PAGE_SIZE")


def measure(options: argparse.Namespace) -> dict[str, float]:
    import torch

    if options.measure == "pinned":
        import pinned.torch

        pinned.torch.install()
    table = torch.randint(1 << 62, (2 * LARGEST // 8,), generator=torch.Generator().manual_seed(options.seed))
    batches, wanted = Batches(table, options.batches, options.seed), table.cuda()
    loader = torch.utils.data.DataLoader(
        batches, num_workers=options.workers, pin_memory=True, persistent_workers=not options.refork
    )
    # This also loads the kernels, and leaves the GPU's allocator with memory for any batch.
    wrong = (wanted.clone() != wanted).sum()
    torch.cuda.synchronize()
    figures: dict[str, float] = {}
    for epoch in "first", "second":
        start = time.perf_counter()
        for index, batch in enumerate(loader):
            wrong += (batch.to("cuda", non_blocking=True) != wanted[batches.parts[index]]).sum()
            if options.step_ms[0]:
                torch.cuda.synchronize()
                time.sleep(options.step_ms[0] / 1000)
        torch.cuda.synchronize()
        figures[f"{epoch} epoch, s"] = time.perf_counter() - start
        if wrong.item() or index != len(batches) - 1:
            sys.exit(f"{options.measure}: the GPU got wrong bytes")

    del loader, batch
    gc.collect()
    figures["peak pinned, MiB"] = torch.cuda.host_memory_stats()["allocated_bytes.peak"] / MiB
    # No allocator here shrinks by itself, so what the system regains now is its count of that peak.
    time.sleep(0.3)
    before = free_memory()
    torch._C._host_emptyCache()
    time.sleep(0.1)
    figures["system's count, MiB"] = (free_memory() - before) / MiB
    return {name: round(figure, 3) for name, figure in figures.items()}


def compare(options: argparse.Namespace, step_ms: float) -> None:
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in ALLOCATORS}
    names = list(ALLOCATORS)
    for repeat in range(options.repeats):
        for name in names[repeat % 3 :] + names[: repeat % 3]:
            command = [sys.executable, *sys.argv, "--measure", name, "--step-ms", str(step_ms)]
            environment = {key: value for key, value in os.environ.items() if not key.endswith("_ALLOC_CONF")}
            environment["PYTORCH_CUDA_ALLOC_CONF"] = ALLOCATORS[name]
            result = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=False)
            if result.returncode != 0:
                sys.exit(f"the measurement of {name} failed")
            runs[name].append(json.loads(result.stdout))
            print(f"{repeat + 1} of {options.repeats}, {name}: {runs[name][-1]}", file=sys.stderr)

    print(f"\nA step of {step_ms:g} ms: the median of {options.repeats}, (the range), and the ratio to pinned\n")
    print("| |", " | ".join(names), "|\n" + "|---" * 4 + "|")
    for figure in runs["pinned"][0]:
        samples = [[run[figure] for run in runs[name]] for name in names]
        ours, digits = statistics.median(samples[0]), 2 if figure.endswith(", s") else 0
        cells = [
            f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f}-{max(values):.{digits}f})"
            + (f" {statistics.median(values) / ours:.2f}x" if values is not samples[0] and ours else "")
            for values in samples
        ]
        print(f"| {figure} |", " | ".join(cells), "|", flush=True)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be 1 or more")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--batches", type=positive, default=100, help="in each of two epochs")
    parser.add_argument("--workers", type=positive, default=8, help="of the DataLoader")
    parser.add_argument("--repeats", type=positive, default=5, help="of each measurement")
    parser.add_argument("--seed", type=int, default=1, help="of the sizes and the bytes")
    parser.add_argument("--step-ms", type=float, nargs="+", default=[0, 25], help="the time that a batch is worked on")
    parser.add_argument("--refork", action="store_true", help="start new workers for each epoch")
    parser.add_argument("--measure", choices=ALLOCATORS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        print(json.dumps(measure(options)))
    else:
        for step_ms in options.step_ms:
            compare(options, step_ms)


if __name__ == "__main__":
    main()
