"""Times unchanged programs alone and under `pinnedctl run`, in turns, and checks that their results are equal."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

LAYERS = 19
Command = list[str | Path]


def run(command: Command) -> list[list[str]]:
    """Returns the program's lines, as kind, name and value. The last is the time of the whole process."""
    start = time.perf_counter()
    output = subprocess.check_output(command, text=True)
    return [line.split("\t") for line in output.splitlines()] + [["process", "", str(time.perf_counter() - start)]]


def compare(command: Command, pinnedctl: Path, rounds: int, whole_process: str | None = None) -> None:
    """Prints a row for each time that the program reports, or one called `whole_process`."""
    seconds: dict[str, tuple[list[float], list[float]]] = defaultdict(lambda: ([], []))
    results: dict[str, str] = {}
    for turn in range(rounds):
        for preloaded in (False, True) if turn % 2 else (True, False):
            for kind, name, value in run([pinnedctl, "run", "--", *command] if preloaded else command):
                if kind == "result" and results.setdefault(name, value) != value:
                    sys.exit(f"{command[0]} gave other {name} in another run")
                if kind == ("process" if whole_process else "time"):
                    seconds[whole_process or name][preloaded].append(float(value))
    for name, samples in seconds.items():
        alone, ours = map(statistics.median, samples)
        spreads = (f"{min(times) * 1e3:.4g}-{max(times) * 1e3:.4g}" for times in samples)
        print(
            f"| {name} | {alone * 1e3:.4g} | {ours * 1e3:.4g} | {alone / ours:.2f}x |", "; ".join(spreads), flush=True
        )


def main() -> None:
    groups = ["calls", "frameworks", "llama"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pinnedctl", type=Path)
    parser.add_argument("programs", type=Path, help="the folder with the programs of CMakeLists.txt")
    parser.add_argument("groups", nargs="*", help=f"any of {', '.join(groups)}; the default is all")
    parser.add_argument("--rounds", type=int, default=3, help="the processes of each kind; short ones get 3 times that")
    arguments = parser.parse_args()
    wanted, programs, rounds = arguments.groups or groups, arguments.programs, arguments.rounds
    for unknown in set(wanted) - set(groups):
        parser.error(f"there is no group called {unknown}")

    print("| Work | Alone, ms | Under pinnedctl run, ms | Ratio | The range of each")
    if "calls" in wanted:
        compare([programs / "calls"], arguments.pinnedctl, 3 * rounds)
        compare([programs / "calls", "start"], arguments.pinnedctl, 3 * rounds, "A process that starts CUDA and ends")
    if "frameworks" in wanted:
        compare([sys.executable, Path(__file__).with_name("frameworks.py")], arguments.pinnedctl, rounds)
    if "llama" in wanted:
        with tempfile.TemporaryDirectory() as folder:
            model = Path(folder, "model.gguf")
            subprocess.check_call([programs / "llama_model", model, str(LAYERS)])
            # Writing the file back would disturb the first runs.
            subprocess.check_call(["sync", model])
            for experts in "gpu", "host":
                compare([programs / "llama_run", model, experts], arguments.pinnedctl, rounds)


if __name__ == "__main__":
    main()
