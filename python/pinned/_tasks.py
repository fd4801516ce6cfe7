"""Work on another thread that uses the caller's memory.

`concurrent.futures` will not do. An interrupt ends its wait while the work goes on, and it refuses work once the main
thread has ended, when programs save their checkpoints.
"""

import _thread
from collections.abc import Callable


class Task:
    """Starts `work` on a thread of its own, or does it now if no thread can be started."""

    def __init__(self, work: Callable[[], object]) -> None:
        self.done = False
        self._error: BaseException | None = None
        self._ended = _thread.allocate_lock()
        self._ended.acquire()
        try:
            _thread.start_new_thread(self._run, (work,))
        except RuntimeError:
            self._run(work)

    def _run(self, work: Callable[[], object]) -> None:
        try:
            work()
        except BaseException as error:  # noqa: BLE001 - `wait` raises it
            self._error = error
        self.done = True
        self._ended.release()

    def wait(self) -> None:
        """Returns or raises only once the work has ended. It raises what that did, once, or an interrupt."""
        while not self.done:
            try:
                self._ended.acquire()
            except BaseException as interrupt:  # noqa: BLE001 - it is raised below
                self._error = interrupt
        if self._error:
            try:
                raise self._error
            finally:
                self._error = None
