"""`pinnedctl doctor`, on machines that work and on those that do not."""

import ctypes
import json
import re
from pathlib import Path
from typing import Any

from tool import allow_locking_64_kib, check_refusal, machine, main, on, output, run


def diagnose(*arguments: str, status: int = 0, **options: Any) -> Any:
    """Also checks that the text for people has the same advice."""
    found = json.loads(output("doctor", "--json", *arguments, status=status, **options))
    text = " ".join(output("doctor", *arguments, status=status, **options).split())
    assert found["usable"] == (status == 0)
    # How much memory is free changes from one run to the next.
    assert all(each["text"] in text for each in found["advice"] if each["topic"] != "limits"), text
    return found


def advice(found: Any, topic: str) -> str:
    return " ".join(each["text"] for each in found["advice"] if each["topic"] == topic)


def working(found: Any) -> set[str]:
    assert all((each["backing"] == each["name"]) != bool(each["error"]) for each in found["backings"]), found
    return {each["name"] for each in found["backings"] if not each["error"]}


@on("sim", "old", "none", "hollow", "gpu")
def test_doctor_finds_the_backings_that_work() -> None:
    found, with_cuda = diagnose(), ["registered", "host_alloc", "os_locked"]
    expected = {"sim": ["mapped", *with_cuda], "gpu": ["mapped", *with_cuda], "old": with_cuda}
    backings = expected.get(machine(), ["os_locked"])
    default = "registered" if machine() in expected else "os_locked"
    assert working(found) == set(backings) and found["default"]["backing"] == default, found
    assert bool(found["gpus"]) == (found["driver"]["error"] is None) == (machine() in expected), found
    assert bool(advice(found, "driver")) == (not found["driver"]["batch_copies"])
    assert ("no mapped memory" in advice(found, "backings")) == (machine() == "old")
    for gpu in found["gpus"]:
        assert gpu["name"] and re.fullmatch(r"[0-9A-Fa-f:]+\.\d", gpu["pci_bus_id"]), gpu
        assert re.fullmatch(r"1\d\.\d", found["driver"]["cuda_version"]), found


@on("sim")
def test_doctor_tells_why_a_driver_does_not_start() -> None:
    cases = [
        ({"SIM_INIT": "34"}, 34, "stub"),
        ({"SIM_DEVICES": "0", "CUDA_VISIBLE_DEVICES": "7"}, 100, 'CUDA_VISIBLE_DEVICES is "7"'),
        ({"SIM_INIT": "802"}, 802, "fabricmanager"),
        ({"SIM_INIT": "803"}, 803, "does not match"),
        ({"SIM_INIT": "123456"}, 123456, "does not start"),
    ]
    for variables, code, words in cases:
        found = diagnose(variables=variables)
        assert found["driver"]["cuda_error"] == code and words in advice(found, "driver"), found
        assert working(found) == {"os_locked"}


@on("sim")
def test_doctor_lists_every_gpu_and_tries_the_one_that_is_named() -> None:
    three = {"SIM_DEVICES": "3"}
    found = diagnose("--gpu", "2", variables=three)
    assert [gpu["name"] for gpu in found["gpus"]] == [f"simulated GPU {ordinal}" for ordinal in range(3)]
    assert found["driver"]["cuda_version"] == "13.0"
    check_refusal(run("doctor", "--gpu", "3", variables=three), "there is no GPU 3")


@on("sim", "none")
def test_doctor_names_every_bad_variable_and_still_examines_the_machine() -> None:
    variables = {"PINNED_LIMIT": "lots\x1b[2J", "PINNED_LOG": "\udcff", "PINNED_CHEK": "1", "PINNED_CHECK": "1"}
    found = diagnose(status=1, variables=variables)
    verdicts = [(each["name"], each["known"], bool(each["error"])) for each in found["variables"]]
    assert verdicts == [
        ("PINNED_CHECK", True, False),
        ("PINNED_CHEK", False, False),
        ("PINNED_LIMIT", True, True),
        ("PINNED_LOG", True, True),
    ]
    assert all(name in advice(found, "variables") for name in variables) and working(found) == working(diagnose())
    outcome = run("doctor", variables=variables)
    assert "cannot allocate here: PINNED_LIMIT is" in outcome.stderr and "\x1b" not in outcome.stdout + outcome.stderr


def test_doctor_fails_where_a_required_gpu_is_missing() -> None:
    assert "unset it" in advice(diagnose(status=1, variables={"PINNED_REQUIRE_CUDA": "1"}), "variables")


def test_doctor_reports_the_limits_that_bind() -> None:
    found = diagnose(variables={"PINNED_LIMIT": "64M"}, preexec_fn=allow_locking_64_kib)
    limits, total = found["limits"], int(Path("/proc/meminfo").read_text().split()[1]) * 1024
    assert (limits["room_bytes"], limits["memlock_bytes"], limits["memlock_binds"]) == (64 << 20, 65536, True)
    assert 0 < limits["free_bytes"] <= limits["total_bytes"] <= total
    assert "Only 64 MiB can be pinned" in advice(found, "limits") and "ulimit -l" in advice(found, "limits")


def test_doctor_tries_pinned_alloc_itself() -> None:
    assert 'pool "default" grew' in run("doctor", variables={"PINNED_LOG": "1"}).stderr


def test_doctor_reports_that_free_memory_is_not_checked() -> None:
    usual, unchecked = diagnose(), diagnose(variables={"PINNED_HEADROOM": "0"})
    assert usual["limits"]["headroom_checked"] and usual["limits"]["room_bytes"] < usual["limits"]["total_bytes"]
    limits = unchecked["limits"]
    assert not limits["headroom_checked"] and limits["room_bytes"] >= limits["total_bytes"], limits
    assert "PINNED_HEADROOM=0 skips" in advice(unchecked, "variables") and not advice(usual, "variables")
    assert "free memory is not checked" in output("doctor", variables={"PINNED_HEADROOM": "0"})
    limited = diagnose(variables={"PINNED_HEADROOM": "0", "PINNED_LIMIT": "64M"})
    assert limited["limits"]["room_bytes"] == 64 << 20 and "raise PINNED_LIMIT" in advice(limited, "limits")


@on("sim")
def test_doctor_warns_of_a_backing_that_changes_what_programs_get() -> None:
    def warning(backing: str) -> str:
        return advice(diagnose(variables={"PINNED_BACKING": backing}), "variables")

    assert "turns pinning off" in warning("pageable") and "cudaHostGetDevicePointer" in warning("mapped")
    assert not warning("auto") and not warning("registered")


def test_doctor_really_tries_huge_pages() -> None:
    set_thp_disable = 41
    found = diagnose(preexec_fn=lambda: ctypes.CDLL(None).prctl(set_thp_disable, 1, 0, 0, 0))
    transparent, reserved = found["huge_pages"]
    assert transparent["error"] and "transparent huge pages" in advice(found, "huge_pages"), found
    assert reserved["error"] or reserved["free_bytes"] > 0, found


if __name__ == "__main__":
    main(globals())
