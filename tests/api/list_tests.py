"""Prints each test of a Rust test program, with the machines that its `ignore` allows: list_tests.py PROGRAM"""

import re
import subprocess
import sys

EVERY_MACHINE = "sim old none gpu"
MACHINES = {
    "needs a process of its own": EVERY_MACHINE,
    "needs CUDA": "sim old gpu",
    "needs green contexts": "sim gpu",
    "needs the simulated driver": "sim old",
}


def ask(pattern: str, *arguments: str) -> list[re.Match[str]]:
    output = subprocess.check_output([sys.argv[1], "--color=never", *arguments], text=True)
    return list(re.finditer(pattern, output, re.MULTILINE))


def names(*options: str) -> list[str]:
    return [found[1] for found in ask(r"^(\S+): test$", "--list", *options)]


if __name__ == "__main__":
    ignored = names("--ignored")
    # The list has no reasons. Asked to run only ignored tests, the program runs nothing and prints the reasons.
    reasons = {found[1]: found[2] for found in ask(r"^test (\S+) .*\.\.\. ignored, (.*)$", "--exact", "-", *ignored)}
    for name in names():
        print(name, MACHINES[reasons[name]] if name in ignored else EVERY_MACHINE)
