"""Feeds a GPU from a DataLoader whose batches vary in size. Run it with LIBDIR/python on PYTHONPATH."""

import sys

import pinned.torch
import torch


def batch(step: int) -> torch.Tensor:
    return torch.full((step * 37 % 101, 1 << 16), step, dtype=torch.int32)


def main() -> None:
    pinned.torch.install(max_bytes=512 << 20)

    steps = range(1, 101)
    loader = torch.utils.data.DataLoader(steps, batch_size=None, collate_fn=batch, num_workers=2, pin_memory=True)
    wrong = [(on_host.to("cuda", non_blocking=True) != step).any() for step, on_host in zip(steps, loader)]

    if torch.stack(wrong).any():
        sys.exit("a batch was damaged")
    print(f"every batch arrived intact, through {pinned.stats().peak_held_bytes >> 20} MiB of pinned memory")


if __name__ == "__main__":
    main()
