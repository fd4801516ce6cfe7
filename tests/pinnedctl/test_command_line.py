"""What all the commands share."""

import json
import os
import pty
from pathlib import Path

from tool import SAMPLE, check_refusal, main, output, run

COMMANDS: list[list[object]] = [["doctor"], ["bench", "--size", "2M"], ["report", SAMPLE, "-o", "-"]]


def test_help_names_the_commands_and_the_exit_statuses() -> None:
    assert all(word in output("--help") for word in ("doctor", "bench", "report", "Exit status"))
    for command, option in ("doctor", "--json"), ("bench", "--size <SIZE>"), ("report", "--output <FILE>"):
        assert option in output(command, "--help")


def test_version_is_that_of_the_library() -> None:
    header = (Path(os.environ["PINNEDCTL"]).parent.parent / "include" / "pinned.h").read_text()
    version = ".".join(header.split(f"PINNED_VERSION_{part} ")[1].split()[0] for part in ("MAJOR", "MINOR", "PATCH"))
    assert output("--version") == f"pinnedctl {version}\n"
    assert json.loads(output("doctor", "--json"))["library"] == version


def test_gives_status_2_for_a_wrong_command_line() -> None:
    sizes = [["bench", "--size", size] for size in ("banana", "1M", "50%", "99999999999T")]
    for arguments in [], ["docter"], ["report"], ["report", "a", "b"], ["doctor", "--gpu", "-1"], *sizes:
        outcome = run(*arguments)
        assert outcome.returncode == 2 and not outcome.stdout and "--help" in outcome.stderr, outcome


def test_ends_quietly_on_a_closed_pipe_and_loudly_on_a_full_disk() -> None:
    reader, closed = os.pipe()
    os.close(reader)
    for command in COMMANDS:
        outcome = run(*command, stdout=closed)
        assert (outcome.returncode, outcome.stderr) == (0, ""), outcome
        with open("/dev/full", "w") as full:
            check_refusal(run(*command, stdout=full), "No space left")
    assert run("doctor", stdout=closed, stderr=closed, variables={"PINNED_LOG": "maybe"}).returncode == 1


def test_does_not_wait_for_a_dump_to_be_typed() -> None:
    check_refusal(run("report", "-", stdin=pty.openpty()[1]), "it is a terminal")


if __name__ == "__main__":
    main(globals())
