"""Random sequences of calls give the same statuses and bytes with and without the preload library."""

import os
from collections import Counter

from preloaded import compare
from tool import machine, main, on


def check_route(route: str, seed: int) -> None:
    steps = os.environ.get("STEPS", "250" if machine() == "gpu" else "100")
    seed += 10 * int(os.environ.get("SEED", "0"))
    for offset, default_stream in enumerate(["legacy", "per-thread"]):
        command = [os.environ["RANDOM_CALLS"], str(seed + offset), steps, route, default_stream]
        calls = Counter(compare([*command, os.environ["LINKED_CALLS"]]))
        assert calls["allocation"] and calls["registration"] and calls["copy"] >= 5, calls


@on("sim", "gpu")
def test_is_invisible_through_dlsym() -> None:
    check_route("dlsym", 0)


@on("sim", "gpu")
def test_is_invisible_through_the_first_cugetprocaddress() -> None:
    check_route("proc-address", 2)


@on("sim", "gpu")
def test_is_invisible_through_the_second_cugetprocaddress() -> None:
    check_route("proc-address-v2", 4)


@on("sim", "gpu")
def test_is_invisible_to_a_program_that_links_the_driver() -> None:
    check_route("linked", 6)


@on("sim", "gpu")
def test_is_invisible_to_a_plug_in_that_links_the_driver() -> None:
    check_route("plug-in", 8)


if __name__ == "__main__":
    main(globals())
