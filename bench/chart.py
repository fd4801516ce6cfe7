"""Draws docs/performance.svg from the ratios in the tables of docs/performance.md, and prints it."""

import math
import re
import sys
from html import escape
from pathlib import Path
from typing import NamedTuple

PAGE = Path(__file__).resolve().parents[1] / "docs/performance.md"
WIDTH, LEFT, RIGHT, TOP, STEP = 860, 400, 810, 44, 24
TICKS = (0.1, 1, 10, 100, 1000)
WON, LOST = "#2b6cb0", "#c05621"


class Bar(NamedTuple):
    """It shows the least ratio in cell `column` of the table row that starts with `row`."""

    label: str
    row: str
    column: int


BARS = (
    Bar("Warm pair, 1 thread: PyTorch", "Warm, 1 thread", 2),
    Bar("Warm pair, 8 threads: PyTorch", "Warm, 8 threads", 2),
    Bar("Warm pair of 16 MiB, repeated: PyTorch", "16 MiB, 1 thread", 2),
    Bar("Released by another thread: PyTorch", "One thread acquires", 2),
    Bar("Released on a stream, 1 thread: PyTorch", "Released on an idle stream", 2),
    Bar("Released on a stream, 8 threads: PyTorch", "The same on 8 threads", 2),
    Bar("A step's 16 blocks, released together: PyTorch", "A step of 16 blocks, 1 thread", 3),
    Bar("Median acquire in serving: PyTorch with its thread", "PyTorch with its background", 1),
    Bar("Its 99th percentile: PyTorch with its thread", "PyTorch with its background", 2),
    Bar("8 GiB as one tensor, with the adapter: PyTorch", "As one tensor", 3),
    Bar("8 GiB of weights, with the adapter: PyTorch", "As 72 weights", 3),
    Bar("Cold 4 GiB: PyTorch, registering", "Cold `pinned_alloc`", 2),
    Bar("40 GiB: cuMemHostAlloc", "`cuMemHostAlloc`, after", 1),
    Bar("Pageable upload: cuMemcpy", "Up", 2),
    Bar("Pageable download: cuMemcpy", "Down", 2),
    Bar("A cached file: mmap and cuMemcpy", "In the page cache", 2),
    Bar("Pageable rows of 8 KiB: cuMemcpy2DAsync", "Rows of 8 KiB", 2),
    Bar("A checkpoint saved to 16 files: cuMemcpy and write", "Saved from the GPU", 2),
    Bar("KV blocks in 256 B pieces: a 2D copy each", "Pieces of 256 B", 4),
    Bar("KV blocks in 32 KiB pieces: a 2D copy each", "Pieces of 32 KiB", 4),
    Bar("Scattered 4 KiB: cuMemcpyBatchAsync", "4 KiB, blocks of a pool", 2),
    Bar("Scattered 256 KiB: cuMemcpyBatchAsync", "256 KiB, blocks of a pool", 2),
    Bar("Unchanged llama.cpp, loading: the same alone", "llama.cpp: loading", 2),
    Bar("Unchanged PyTorch, .cuda(): the same alone", "PyTorch: `.cuda()`", 2),
    Bar("A cached model from Python: InstantTensor", "Large model, cached", 2),
    Bar("10,000 cached tensors: fastsafetensors", "Small tensors, cached", 3),
    Bar("Saving from Python: safetensors", "`save_safetensors`", 2),
    Bar("A pinned tensor from Python: PyTorch", "PyTorch: a pinned tensor", 2),
    Bar("A small cupy.asarray: CuPy", "`cupy.asarray`", 2),
    Bar("A small buffer from Python: CuPy", "CuPy: 64 KiB", 2),
)


def ratio(page: str, bar: Bar) -> float:
    rows = [line.split("|")[1:] for line in page.splitlines() if line.startswith(f"| {bar.row}")]
    found = re.findall(r"([\d.]+)(?:-[\d.]+)?x\b", rows[0][bar.column]) if len(rows) == 1 else []
    if not found:
        sys.exit(f"{PAGE} needs one row that starts with '{bar.row}', with a ratio in cell {bar.column}")
    return min(map(float, found))


def place(value: float) -> int:
    return round(LEFT + (RIGHT - LEFT) * math.log(value / TICKS[0], TICKS[-1] / TICKS[0]))


def text(x: int, y: int, anchor: str, words: str) -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(words)}</text>'


def main() -> None:
    page, bottom = PAGE.read_text(), TOP + STEP * len(BARS)
    size = f'width="{WIDTH}" height="{bottom + 30}"'
    print(f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">')
    print(f'<rect {size} fill="white"/>')
    print(text(WIDTH // 2, 24, "middle", "The peer's time over ours, in each row's worst case. Below 1x we lose."))
    for tick in TICKS:
        print(f'<path d="M{place(tick)} {TOP}V{bottom}" stroke="{"black" if tick == 1 else "lightgray"}"/>')
        print(text(place(tick), bottom + 18, "middle", f"{tick:g}x"))
    for index, bar in enumerate(BARS):
        value, y = ratio(page, bar), TOP + STEP * index
        start, end = sorted((place(1), place(value)))
        print(text(LEFT - 10, y + 16, "end", bar.label))
        print(f'<rect x="{start}" y="{y + 4}" width="{end - start}" height="16" fill="{LOST if value < 1 else WON}"/>')
        print(text(end + 6, y + 16, "start", f"{value:g}x"))
    print("</svg>")


if __name__ == "__main__":
    main()
