"""`pinnedctl bench`. No figure from a simulated driver means anything."""

import json
import os
import time
from typing import Any

from tool import allow_locking_64_kib, check_refusal, machine, main, on, on_a_terminal, output, run

PINS = {"pin.mapped", "pin.registered", "pin.host_alloc", "pin.os_locked"}
COPIES = {"copy.pinned", "copy.pageable_by_copier", "copy.pageable_by_driver"}


def measure(*arguments: str, **options: Any) -> tuple[dict[str, float], dict[str, str]]:
    """The figures and the reasons, by name. Every measurement is in one of the two."""
    outcome = run("bench", "--json", *arguments, **options)
    assert (outcome.returncode, outcome.stderr) == (0, ""), outcome
    sheet = json.loads(outcome.stdout)
    figures = {each["name"]: each["value"] for each in sheet["results"]}
    reasons = {each["name"]: each["why"] for each in sheet["left_out"]}
    measured = {name.removesuffix(".up").removesuffix(".down") for name in figures}
    assert sorted([*measured, *reasons]) == sorted([*PINS, *COPIES, "pair.one_thread", "pair.threads"]), sheet
    assert all(value > 0 for value in figures.values()) and all(reasons.values()), sheet
    return figures, reasons


@on("sim", "old", "none", "hollow", "gpu")
def test_bench_measures_what_the_machine_has_and_says_why_not_the_rest() -> None:
    _, reasons = measure("--size", "8M", preexec_fn=allow_locking_64_kib)
    if "pair.threads" in reasons:
        assert "one CPU" in reasons.pop("pair.threads")
    assert "RLIMIT_MEMLOCK" in reasons.pop("pin.os_locked")
    lacking = {"sim": set(), "gpu": set(), "old": {"pin.mapped"}}.get(machine(), (PINS | COPIES) - {"pin.os_locked"})
    assert set(reasons) == lacking, reasons
    assert all(("cannot map" if machine() == "old" else "no usable GPU") in why for why in reasons.values()), reasons


@on("gpu")
def test_bench_takes_seconds_and_finds_pinned_copies_faster_than_pageable_ones() -> None:
    start = time.monotonic()
    figures, _ = measure()
    print(figures)
    assert time.monotonic() - start < 60
    assert 1000 > figures["copy.pinned.up"] > figures["copy.pageable_by_driver.up"], figures


@on("sim")
def test_bench_keeps_within_a_limit_and_one_cpu() -> None:
    def one_cpu() -> None:
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])

    limit = {"PINNED_LIMIT": "16M"}
    figures, reasons = measure(variables=limit, preexec_fn=one_cpu)
    assert "copy.pinned.down" in figures and "PINNED_LIMIT" in reasons["copy.pageable_by_copier"], reasons
    assert "one CPU" in reasons["pair.threads"]
    figures, reasons = measure("--size", "60T", variables=limit)
    assert set(reasons) >= PINS | COPIES and "pair.one_thread" in figures, reasons


@on("sim")
def test_bench_refuses_a_bad_variable_and_a_gpu_that_is_not_there() -> None:
    check_refusal(run("bench", variables={"PINNED_LIMIT": "lots"}), "PINNED_LIMIT is")
    check_refusal(run("bench", "--gpu", "1"), "there is no GPU 1")
    check_refusal(run("bench", "--gpu", "0", variables={"SIM_INIT": "34"}), "STUB_LIBRARY")
    assert "simulated GPU 1" in output("bench", "--gpu", "1", "--size", "2M", variables={"SIM_DEVICES": "2"})


@on("sim")
def test_bench_leaves_the_copies_out_if_a_stub_hides_the_driver_from_cudarc() -> None:
    os.symlink(os.environ["HOLLOW"], "libcuda.so")
    _, reasons = measure(
        "--size", "2M", variables={"LD_LIBRARY_PATH": f"{os.getcwd()}:{os.environ['LD_LIBRARY_PATH']}"}
    )
    assert all("stubs folder" in reasons[name] for name in COPIES) and "pin.mapped" not in reasons, reasons


def test_bench_shows_progress_on_a_terminal_and_clears_it() -> None:
    text, shown = on_a_terminal("bench", "--size", "2M")
    assert "4/9 Acquire and release" in shown and shown.endswith("\x1b[2K"), shown
    assert "\x1b" not in text and "Left out" in text and " ns\n" in text, text


if __name__ == "__main__":
    main(globals())
