"""Symbol lookups, other preloaded libraries, and processes that have no use for it."""

import os
from pathlib import Path

from preloaded import PRELOAD, WITH_CUDA, compare, python, succeed, taken_over, with_summary
from tool import main, on

# Prints the file in which a lookup finds a name, or its error without the name of the library that asked.
LOOKUP = """
import ctypes, os
from ctypes import c_char_p, c_void_p
scope = ctypes.CDLL(None)
scope.dlsym.restype, scope.dlerror.restype = c_void_p, c_char_p
def look_up(handle, name):
    found, error, info = scope.dlsym(c_void_p(handle), name.encode()), scope.dlerror(), (c_char_p * 4)()
    scope.dladdr(c_void_p(found), info)
    print(name, os.path.basename(info[0] or b""), (error or b"").partition(b": ")[2])
"""


def test_other_lookups_find_what_they_found() -> None:
    names = "'malloc', 'Py_Main', 'ffi_call', 'cuserid', 'no_such_symbol', 'pinned_alloc', 'cuInit', 'cuMemHostAlloc'"
    handles = "0, -1, scope._handle, ctypes.CDLL('libc.so.6')._handle"
    # ctypes calls from libffi, which is outside the global scope. So the default scope and the next one are its own.
    compare(python(f"{LOOKUP}\nfor handle in {handles}:\n  for name in {names}: look_up(handle, name)"))


@on("sim", "old", "gpu")
def test_calls_of_the_driver_that_it_lacks_or_that_we_do_not_wrap_stay_as_they_are() -> None:
    program = f"""{LOOKUP}
cuda, found = ctypes.CDLL("libcuda.so.1"), c_void_p()
for name in "cuInit", "cuLaunchKernel", "cuMemcpyHtoD_v9": look_up(cuda._handle, name)
print(hasattr(cuda, "cuMemcpyBatchAsync_v2"), hasattr(cuda, "cuGetProcAddress_v2"))
for name in b"cuInit", b"cuLaunchKernel", b"cuNoSuchCall":
    status = cuda.cuGetProcAddress(name, ctypes.byref(found), 11030, ctypes.c_uint64(0))
    print(status, found.value == scope.dlsym(c_void_p(cuda._handle), name))
"""
    compare(python(program))


@on("sim", "gpu")
def test_lives_before_and_after_another_preloaded_library() -> None:
    program = f"""{WITH_CUDA}
scope = ctypes.CDLL(None)
assert scope.getppid() > 0 and scope.added_by_the_neighbour
for size in 1024, 4 * MIB:
    assert scope.cuMemcpyHtoD_v2(device, bytes(size), c_size_t(size)) == 0
    upload(bytes(size), size)
"""
    neighbour = os.environ["NEIGHBOUR"]
    for order, seen in ([PRELOAD, neighbour], [1024]), ([neighbour, PRELOAD], [1024, 4 << 20]):
        outcome = succeed(python(program), LD_PRELOAD=":".join(order), PINNED_SUMMARY="1")
        assert outcome.stdout.splitlines() == [f"the neighbour saw {size} bytes" for size in seen], outcome
        assert taken_over(outcome.stderr) == {"copy": 2} and " 2 copies of 2.0 KiB: below" in outcome.stderr, outcome


@on("sim", "gpu")
def test_a_plug_in_may_pin_and_copy_while_it_is_being_loaded() -> None:
    program = f"{WITH_CUDA}\nupload(bytes(64), 64)\nctypes.CDLL(os.environ['PINS_WHEN_LOADED'])"
    assert taken_over(with_summary(python(program)).stderr) == {"allocation": 1, "copy": 1}


@on("sim")
def test_a_plug_ins_own_stub_for_a_driver_that_is_not_loaded_yet_still_reaches_it() -> None:
    Path("stub.c").write_text("""
        int cuGetProcAddress(const char *name, void **out, int version, unsigned long flags) { return -1; }
        int find(void) { void *found; return cuGetProcAddress("cuInit", &found, 11030, 0); }""")
    succeed([os.environ["CC"], "-shared", "-fPIC", "stub.c", "-o", "stub.so"])
    assert with_summary(python("import ctypes; print(ctypes.CDLL('./stub.so').find())")).stdout == "0\n"


def test_a_process_without_cuda_gets_no_other_library_no_thread_and_no_output() -> None:
    def libraries(maps: str) -> set[str]:
        return {os.path.basename(line) for line in maps.splitlines() if "/" in line}

    command = ["cat", "/proc/self/maps", "/proc/self/status"]
    alone, preloaded = succeed(command), with_summary(command)
    added = libraries(preloaded.stdout) - libraries(alone.stdout)
    # These two are parts of the C library, which were separate before glibc 2.34.
    assert {name for name in added if not name.startswith(("libdl", "libpthread"))} == {"libpinned_preload.so"}
    assert "Threads:\t1\n" in preloaded.stdout and not preloaded.stderr


@on("sim")
def test_without_a_gpu_the_program_gets_the_drivers_own_errors() -> None:
    program = """
import ctypes
cuda, block = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
print(cuda.cuInit(0), cuda.cuMemHostAlloc(ctypes.byref(block), ctypes.c_size_t(1 << 22), 0))
print("libpinned.so" in open("/proc/self/maps").read())
"""
    assert compare(python(program), SIM_DEVICES="0") == {}


if __name__ == "__main__":
    main(globals())
