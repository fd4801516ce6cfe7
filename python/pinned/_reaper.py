"""Drops the arrays that were kept alive for copies, once those have ended.

Later copies do that too. This thread covers a program that makes none, and runs only while something is kept.
"""

import _thread
import atexit
import contextlib
import os
import time

from ._binding import native

# Seconds. A graph keeps its arrays for as long as it exists, so the thread slows down while it finds nothing to drop.
SHORTEST_SLEEP, LONGEST_SLEEP = 0.01, 1.0

_running = _thread.allocate_lock()
_exiting = False


def wake() -> None:
    """It may be called from a destructor, where the locks of `threading` may be held already."""
    if native.kept_count() and _running.acquire(blocking=False):
        # No thread can be started at exit, or at the limit of threads.
        with contextlib.suppress(RuntimeError):
            _thread.start_new_thread(_run, ())
            return
        _running.release()


def _run() -> None:
    sleep = SHORTEST_SLEEP
    while native.kept_count():
        time.sleep(sleep)
        if _exiting:
            return
        sleep = SHORTEST_SLEEP if native.release_kept() else min(sleep * 1.5, LONGEST_SLEEP)
    _running.release()
    # A copy that was queued just before the release found the thread running.
    wake()


@atexit.register
def _stop() -> None:
    global _exiting
    _exiting = True


def _forget_parent() -> None:
    global _running
    _running = _thread.allocate_lock()


os.register_at_fork(after_in_child=_forget_parent)
