"""Runs one test of the installed pinnedctl: SCRIPT MACHINE NAME | --list, with the paths that CMakeLists.txt sets."""

import contextlib
import ctypes
import os
import pty
import resource
import subprocess
import sys
import tempfile
import termios
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

TOOL = os.environ["PINNEDCTL"]
SAMPLE = Path(__file__).resolve().parents[2] / "c_tests/fixtures/dump-v1.json"
Outcome = subprocess.CompletedProcess[str]
Test = Callable[[], None]
MACHINES: dict[Test, tuple[str, ...]] = {}


def on(*machines: str) -> Callable[[Test], Test]:
    """Names the machines of a test. Without this it runs on "none", which has no GPU."""

    def note(test: Test) -> Test:
        MACHINES[test] = machines
        return test

    return note


def machine() -> str:
    return sys.argv[1]


def skip(reason: str) -> NoReturn:
    print(f"skipped: {reason}")
    sys.exit(77)


def run(*arguments: object, variables: dict[str, str] | None = None, **options: Any) -> Outcome:
    streams: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    command, environment = [TOOL, *map(str, arguments)], os.environ | (variables or {})
    return subprocess.run(command, env=environment, encoding="utf-8", check=False, timeout=80, **streams)


def output(*arguments: object, status: int = 0, **options: Any) -> str:
    outcome = run(*arguments, **options)
    assert outcome.returncode == status, outcome
    return outcome.stdout


def check_refusal(outcome: Outcome, cause: str) -> None:
    """A failure is one short line of printable text."""
    assert outcome.returncode == 1 and cause in outcome.stderr and not outcome.stdout, (cause, outcome)
    assert outcome.stderr.removesuffix("\n").isprintable() and len(outcome.stderr) < 500, outcome


def on_a_terminal(*arguments: str) -> tuple[str, str]:
    """The standard output, and what a terminal that is the standard error was sent."""
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    environment, shown = os.environ | {"TERM": "xterm"}, b""
    with subprocess.Popen([TOOL, *arguments], stdout=subprocess.PIPE, stderr=theirs, env=environment) as process:
        os.close(theirs)
        # Reading fails once the process has ended.
        with contextlib.suppress(OSError):
            while more := os.read(ours, 4096):
                shown += more
        return process.communicate()[0].decode(), shown.decode()


def allow_locking_64_kib() -> None:
    """For a child, before it starts the tool. The limit then binds root too."""
    capbset_drop, cap_ipc_lock = 24, 14
    ctypes.CDLL(None).prctl(capbset_drop, cap_ipc_lock, 0, 0, 0)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (65536, 65536))


def main(tests: dict[str, Any]) -> None:
    if sys.argv[1] == "--list":
        for name, test in tests.items():
            if name.startswith("test_"):
                print(name.removeprefix("test_"), *MACHINES.get(test, ["none"]))
        return
    if sys.flags.optimize:
        sys.exit("the tests are made of assertions, so PYTHONOPTIMIZE must not be set")
    if machine() == "gpu" and subprocess.call([os.environ["LIVE"], "--find-gpu"]) == 1:
        skip("there is no GPU")
    for name in [name for name in os.environ if name.startswith("PINNED_")]:
        del os.environ[name]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        os.chdir(folder)
        tests[f"test_{sys.argv[2]}"]()
