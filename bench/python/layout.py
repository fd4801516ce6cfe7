"""Times `Layout.upload` of 512 blocks beside one contiguous copy, and the caller's share of that."""

import statistics
import time
from collections.abc import Callable
from functools import partial

import pinned
import torch

PLANES, BLOCKS, COPIED, ROUNDS = 64, 640, 512, 21


def seconds(work: Callable[[], object]) -> tuple[float, float]:
    """The medians of the time until the call returns, and until its copies have ended."""
    returned, ended = [], []
    for _ in range(ROUNDS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        work()
        returned.append(time.perf_counter() - start)
        torch.cuda.synchronize()
        ended.append(time.perf_counter() - start)
    return statistics.median(returned), statistics.median(ended)


def measure(piece: int) -> None:
    host = torch.from_numpy(pinned.empty((BLOCKS, PLANES, piece), "uint8")).random_()
    device = torch.zeros((PLANES, BLOCKS, piece), dtype=torch.uint8, device="cuda")
    layout = pinned.Layout(list(host.unbind(1)), list(device.unbind(0)))
    host_ids, device_ids = (torch.randperm(BLOCKS)[:COPIED] for _ in range(2))
    forms = {
        "Lists": (host_ids.tolist(), device_ids.tolist()),
        "NumPy arrays": (host_ids.numpy(), device_ids.numpy()),
        "CPU tensors": (host_ids, device_ids),
        "GPU tensors": (host_ids.cuda(), device_ids.cuda()),
    }
    size = COPIED * PLANES * piece
    flat = host.view(-1)[:size], device.view(-1)[:size]
    link = seconds(lambda: flat[1].copy_(flat[0], non_blocking=True))[1]
    for name, ids in forms.items():
        device.zero_()
        caller, whole = seconds(partial(layout.upload, *ids))
        if not device[:, device_ids].cpu().equal(host[host_ids].transpose(0, 1)):
            raise SystemExit("the blocks differ")
        print(f"| {piece} B | {name} | {size / whole / 1e9:.1f} | {link / whole:.0%} | {caller * 1e6:.0f} |")


def main() -> None:
    print("| A plane's piece | Ids | GB/s up | Of one contiguous copy | The caller's time, us |\n|---|---|---|---|---|")
    for piece in 1 << 10, 8 << 10, 32 << 10:
        measure(piece)


if __name__ == "__main__":
    main()
