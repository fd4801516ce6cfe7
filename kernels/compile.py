"""Compiles a CUDA source to PTX with NVRTC, which needs no toolkit: compile.py LIBNVRTC SOURCE > PTX."""

import ctypes
import sys
from pathlib import Path


def compile_to_ptx(library: Path, source: Path) -> str:
    nvrtc = ctypes.CDLL(str(library))
    program = ctypes.c_void_p()

    def text_of(part: str) -> str:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{part}Size")(program, ctypes.byref(size))
        text = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{part}")(program, text)
        return text.value.decode()

    if nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.read_bytes(), source.name.encode(), 0, None, None):
        sys.exit("NVRTC could not start")
    options = [b"--gpu-architecture=compute_60", b"--std=c++17"]
    failed = nvrtc.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options))
    if failed or text_of("ProgramLog"):
        sys.exit(text_of("ProgramLog"))
    return text_of("PTX").rstrip() + "\n"


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    sys.stdout.write(compile_to_ptx(Path(sys.argv[1]), Path(sys.argv[2])))
