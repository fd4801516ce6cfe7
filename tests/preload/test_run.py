"""`pinnedctl run`."""

import os
import shutil
import signal
import subprocess
from pathlib import Path

from preloaded import PRELOAD, WITH_CUDA, python, succeed, taken_over, with_summary
from tool import TOOL, main, on, output, run, skip


def copy_package(folder: str) -> str:
    """Returns the copy's pinnedctl."""
    prefix = Path(TOOL).parents[1]
    for file in Path(TOOL), Path(PRELOAD), Path(PRELOAD).with_name("libpinned.so.0"):
        (folder / file.relative_to(prefix)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, folder / file.relative_to(prefix))
    return str(Path(folder, "bin/pinnedctl").resolve())


def test_passes_on_arguments_input_and_the_exit_status() -> None:
    words = ["--summary", "", "two words", "$HOME", "--", "caf\udce9"]
    assert output("run", "--", "printf", "%s|", *words, errors="surrogateescape") == "|".join(words) + "|"
    assert output("run", "sh", "-c", "cat; exit 42", input="text", status=42) == "text"


def test_passes_on_signals_and_a_death_by_one() -> None:
    script = "trap 'echo hung up' HUP; echo $$; while :; do sleep 0.01; done"
    with subprocess.Popen([TOOL, "run", "--", "sh", "-c", script], stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout and process.stdout.readline() == f"{process.pid}\n"
        process.send_signal(signal.SIGHUP)
        assert process.stdout.readline() == "hung up\n"
        process.terminate()
        assert process.wait() == -signal.SIGTERM


def test_the_program_inherits_ignored_and_blocked_signals() -> None:
    command = ["grep", "^Sig[IB]", "/proc/self/status"]
    for option in "--ignore-signal=PIPE", "--default-signal=PIPE", "--block-signal=USR1":
        assert succeed(["env", option, TOOL, "run", *command]).stdout == succeed(["env", option, *command]).stdout


def test_names_the_cause_if_it_cannot_run_the_program() -> None:
    Path("data").touch()
    for arguments, variables, status, cause in [
        (["./missing"], {}, 127, '"./missing": No such file'),
        (["./data"], {}, 126, "Permission denied"),
        (["true"], {"PINNED_HEADROOM": "maybe"}, 125, 'PINNED_HEADROOM is "maybe"'),
        (["--limit", "lots", "true"], {}, 2, "such as 8G"),
        (["--threads", "0", "true"], {}, 2, "from 1 to 256"),
        ([], {}, 2, "<COMMAND>"),
    ]:
        outcome = run("run", *arguments, variables=variables)
        assert outcome.returncode == status and cause in outcome.stderr, outcome
    assert run("run", "--limit", "1G", "true", variables={"PINNED_LIMIT": "lots"}).returncode == 0


def test_goes_before_the_libraries_that_are_preloaded_already() -> None:
    variables = {"LD_PRELOAD": "libm.so.6"}
    assert output("run", "printenv", "LD_PRELOAD", variables=variables) == f"{os.path.realpath(PRELOAD)}:libm.so.6\n"


def test_a_program_with_the_address_sanitizer_starts() -> None:
    Path("empty.c").write_text("int main(void) { return 0; }")
    if subprocess.call([os.environ["CC"], "-fsanitize=address", "empty.c"]) or subprocess.call("./a.out"):
        skip("AddressSanitizer does not work here")
    output("run", "./a.out")


@on("sim")
def test_works_from_a_folder_with_a_space_and_refuses_one_with_a_colon() -> None:
    command = ["run", "--summary", *python(f"{WITH_CUDA}\nallocate(4 * MIB)")]
    assert taken_over(succeed([copy_package("a b"), *command]).stderr) == {"allocation": 1}
    outcome = subprocess.run([copy_package("a:b"), *command], capture_output=True, text=True, check=False)
    assert outcome.returncode == 125 and "a:b" in outcome.stderr, outcome


@on("sim")
def test_a_package_that_lacks_a_library_says_which() -> None:
    tool, command = copy_package("package"), python(f"{WITH_CUDA}\nallocate(4 * MIB)")
    preload = next(Path("package").resolve().rglob("libpinned_preload.so"))
    preload.with_name("libpinned.so.0").unlink()
    warning = succeed(command, LD_PRELOAD=str(preload)).stderr
    assert "nothing is taken over" in warning and "libpinned.so.0" in warning
    for missing in "libpinned.so.0", "libpinned_preload.so":
        outcome = subprocess.run([tool, "run", *command], capture_output=True, text=True, check=False)
        assert outcome.returncode == 125 and missing in outcome.stderr, outcome
        preload.unlink(missing_ok=True)


@on("sim")
def test_finds_the_library_through_a_link_and_behind_a_wrapper_of_dlopen() -> None:
    Path("link.so").symlink_to(PRELOAD)
    Path("wrapper.c").write_text("""
        #define _GNU_SOURCE
        #include <dlfcn.h>
        void *dlopen(const char *name, int flags) { return ((__typeof__(&dlopen))dlsym(RTLD_NEXT, "dlopen"))(name, flags); }""")
    succeed([os.environ["CC"], "-shared", "-fPIC", "wrapper.c", "-o", "wrapper.so"])
    command = python(f"{WITH_CUDA}\nos.chdir('/'), allocate(4 * MIB)")
    preloads = f"{Path.cwd()}/link.so:{Path.cwd()}/wrapper.so"
    assert taken_over(succeed(command, LD_PRELOAD=preloads, PINNED_SUMMARY="1").stderr) == {"allocation": 1}


@on("sim", "gpu")
def test_takes_a_limit_and_a_number_of_threads() -> None:
    program = f"""{WITH_CUDA}
import glob, time
upload(bytes(4 * MIB), 4 * MIB), allocate(4 * MIB), allocate(4 * MIB)
# A thread names itself once it runs.
workers = lambda: [open(path).read() for path in glob.glob("/proc/self/task/*/comm")].count("pinned-copy\\n")
for _ in range(1000): time.sleep(0.01 * (workers() < 4))
print(workers())
"""
    outcome = with_summary(python(program), "--limit", "70M", "--threads", "5")
    assert outcome.stdout == "4\n" and taken_over(outcome.stderr) == {"allocation": 1, "copy": 1}, outcome
    assert "left to the driver 1 allocation of 4.0 MiB: PINNED_LIMIT" in outcome.stderr, outcome


@on("sim", "gpu")
def test_reaches_a_child_that_is_executed_or_forked_before_cuda_starts() -> None:
    program = f"{WITH_CUDA}\nallocate(4 * MIB)"
    fork = "import ctypes, os\nctypes.CDLL('libcuda.so.1').cuMemHostAlloc\nif os.fork(): os.wait(), os._exit(0)\n"
    execute = f"{program}\nimport sys\nos.execv(sys.executable, {python(program)!r})"
    for command in python(fork + program), python(execute):
        assert taken_over(with_summary(command).stderr) == {"allocation": 1}


if __name__ == "__main__":
    main(globals())
