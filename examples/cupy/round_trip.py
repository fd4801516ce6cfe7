"""Sends varying batches to a GPU and back, waiting only at the end. Run it with LIBDIR/python on PYTHONPATH."""

import sys

import cupy
import cupyx
import pinned.cupy


def main() -> None:
    pinned.cupy.install(max_bytes=256 << 20)

    results = []
    with cupy.cuda.Stream(non_blocking=True) as stream:
        for step in range(1, 101):
            # This drops the batch before, whose memory is reused once the stream is past its copy.
            batch = cupyx.empty_pinned((step * 37 % 101, 1 << 12), "int32")
            batch[:] = step
            on_gpu = cupy.empty(batch.shape, batch.dtype)
            on_gpu.set(batch)
            results.append(on_gpu.get(out=cupyx.empty_like_pinned(batch), blocking=False))
        stream.synchronize()

    if any((result != step).any() for step, result in enumerate(results, 1)):
        sys.exit("a batch was damaged")
    print(f"every batch came back intact, through {pinned.stats().peak_held_bytes >> 20} MiB of pinned memory")


if __name__ == "__main__":
    main()
