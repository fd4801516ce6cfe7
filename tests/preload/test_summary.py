"""What `--summary` prints."""

import os
import re
import subprocess

from preloaded import PRELOAD, WITH_CUDA, python, succeed, with_summary
from tool import TOOL, main, on


def summary_of(program: str, **variables: str) -> list[str]:
    """The lines, without the process's id and the figures of time."""
    text = with_summary(python(WITH_CUDA + program), **variables).stderr
    return re.findall(r"(?m)^pinned\[\d+\]: (.*?)(?: in [\d.]+ s, at [\d.]+ GB/s)?$", text)


@on("sim", "gpu")
def test_counts_what_was_taken_over_and_what_was_left_and_why() -> None:
    program = """
allocate(2 * MIB, 4), allocate(6 * MIB), upload(block, 6 * MIB)
pageable = bytes(4 * MIB)
upload(pageable, 4 * MIB), upload(pageable, 3 * MIB), upload(pageable, 100)
if os.fork() == 0:
    cuda.cuMemcpyHtoD_v2(device, pageable, c_size_t(4 * MIB))
    ctypes.CDLL(None).exit(0)
os.wait()
"""
    assert summary_of(program) == [
        "took over 1 allocation of 6.0 MiB",
        "took over 2 copies of 7.0 MiB",
        "left to the driver 1 copy of 100 B: below 2 MiB",
        "left to the driver 1 copy of 6.0 MiB: not between pageable memory and a GPU",
        "left to the driver 1 allocation of 2.0 MiB: write-combined memory, or other flags that only the driver has",
    ]


@on("sim")
def test_says_when_it_is_turned_off_or_the_library_cannot_work() -> None:
    for variable in {"PINNED_PRELOAD": "off"}, {"PINNED_BACKING": "pageable"}:
        assert summary_of("allocate(4 * MIB)", **variable) == [
            "took over nothing",
            "left to the driver 1 allocation of 4.0 MiB: PINNED_PRELOAD is 0, or PINNED_BACKING is pageable",
        ]
    command = python(f"{WITH_CUDA}\nallocate(4 * MIB)")
    assert not succeed(command, LD_PRELOAD=PRELOAD).stderr
    assert 'PINNED_SUMMARY is "please"' in succeed(command, LD_PRELOAD=PRELOAD, PINNED_SUMMARY="please").stderr
    assert 'PINNED_LIMIT is "lots"' in succeed(command, LD_PRELOAD=PRELOAD, PINNED_LIMIT="lots").stderr


@on("sim")
def test_the_checking_mode_reports_only_the_programs_own_leaks() -> None:
    program = f"{WITH_CUDA}\nupload(bytes(4 * MIB), 4 * MIB), allocate(4 * MIB), cuda.cuMemFreeHost(block)"
    assert not succeed(python(program), LD_PRELOAD=PRELOAD, PINNED_CHECK="1").stderr
    leaks = succeed(python(f"{program}, allocate(6 * MIB)"), LD_PRELOAD=PRELOAD, PINNED_CHECK="1").stderr
    assert leaks.count("leak") == 1 and "6 MiB" in leaks, leaks


@on("sim")
def test_advises_a_program_that_pins_in_a_loop_and_no_other() -> None:
    [*_, advice] = summary_of("for _ in range(40): allocate(4096), cuda.cuMemFreeHost(block)")
    assert "freed pinned memory 40 times, with at most 1 held" in advice and "reuse" in advice
    loop = "for _ in range(40): cuda.cuMemHostRegister_v2(own, c_size_t(64), 0), cuda.cuMemHostUnregister(own)"
    assert "unregistered memory 40 times" in summary_of(f"own = bytes(64)\n{loop}")[-1]
    kept = "blocks = [allocate(4096) or block.value for _ in range(40)]\n"
    assert "advice" not in summary_of(kept + "for it in blocks: cuda.cuMemFreeHost(c_void_p(it))")[-1]


@on("sim")
def test_advises_registering_a_mapping_that_is_uploaded_again_and_again() -> None:
    name = "weights \x1b[31m.bin"
    with open(name, "wb") as file:
        file.truncate(64 << 20)
    program = f"""
file = open({name!r})
mapping = (ctypes.c_char * (64 * MIB)).from_buffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
"""
    [*_, advice] = summary_of(program + "for _ in range(5): upload(mapping, 64 * MIB)")
    assert re.search(r'same 6\d.0 MiB of a mapping of ".*/weights \\u\{1b\}\[31m.bin" about 5 times', advice), advice
    assert "cudaHostRegisterReadOnly" in advice
    assert "advice" not in summary_of(program + "for _ in range(2): upload(mapping, 64 * MIB)")[-1]


@on("sim")
def test_a_summary_that_nobody_reads_leaves_the_exit_status_alone() -> None:
    reader, closed = os.pipe()
    os.close(reader)
    program = f"{WITH_CUDA}\nimport signal\nsignal.signal(signal.SIGPIPE, signal.SIG_DFL), allocate(MIB), exit(7)"
    assert subprocess.call([TOOL, "run", "--summary", *python(program)], stderr=closed) == 7


if __name__ == "__main__":
    main(globals())
