"""The `progress` argument of the calls that read or write files."""

import contextlib
from collections.abc import Callable, Iterator

# It gets the bytes that are done, and their total.
Progress = Callable[[int, int], object]


@contextlib.contextmanager
def reporting(progress: bool | Progress | None, title: str) -> Iterator[Progress | None]:
    if callable(progress) or not progress:
        yield progress if callable(progress) else None
        return
    from tqdm.auto import tqdm

    with tqdm(desc=title, unit="B", unit_scale=True) as bar:

        def report(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        yield report
