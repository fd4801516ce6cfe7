"""The names of element types, as NumPy spells them, from each protocol's own notation."""

import functools
from typing import Any

BYTES = "uint8"
KINDS = {"i": "int", "u": "uint", "f": "float", "c": "complex", "V": "void"}
DLPACK_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
DLPACK_FLOATS = (
    "float8_e3m4",
    "float8_e4m3",
    "float8_e4m3b11fnuz",
    "float8_e4m3fn",
    "float8_e4m3fnuz",
    "float8_e5m2",
    "float8_e5m2fnuz",
    "float8_e8m0fnu",
)
DLPACK_BOOL, DLPACK_FIRST_FLOAT = 6, 7
FORMAT_KINDS = dict.fromkeys("bhilqn", "i") | dict.fromkeys("cBHILQN", "u") | dict.fromkeys("efd", "f")
FORMAT_KINDS |= {"?": "b", "Zf": "c", "Zd": "c"}


@functools.lru_cache(maxsize=256)
def of_framework(dtype: Any) -> str:
    if getattr(dtype, "hasobject", False):
        raise TypeError("an array of Python objects has no bytes to copy")
    return str(dtype).removeprefix("torch.")


def of_typestr(typestr: str) -> tuple[str, int]:
    """The name and the item size of a type of the array interface, such as "<f4"."""
    order, kind, itemsize = typestr[0], typestr[1], int(typestr[2:].partition("[")[0])
    if kind == "b":
        return "bool", itemsize
    if kind in KINDS and (order != ">" or itemsize == 1):
        return f"{KINDS[kind]}{8 * itemsize}", itemsize
    return typestr, itemsize


def of_format(format: str, itemsize: int) -> str:
    """The name of a type of the buffer protocol, such as "<f"."""
    code = format.lstrip("@=<>!")
    if code == "O":
        raise TypeError("a buffer of Python objects has no bytes to copy")
    if code not in FORMAT_KINDS:
        return format
    return of_typestr(f"{'>' if format[0] in '>!' else '<'}{FORMAT_KINDS[code]}{itemsize}")[0]


def of_dlpack(code: int, bits: int, lanes: int) -> tuple[str, int]:
    """The name and the item size of a `DLDataType`."""
    if bits * lanes % 8:
        raise TypeError(f"the array's elements have {bits * lanes} bits; view it as uint8")
    if code == DLPACK_BOOL:
        name = "bool"
    elif 0 <= code - DLPACK_FIRST_FLOAT < len(DLPACK_FLOATS):
        name = DLPACK_FLOATS[code - DLPACK_FIRST_FLOAT]
    else:
        name = f"{DLPACK_KINDS.get(code, 'void')}{bits}"
    return name if lanes == 1 else f"{name}_x{lanes}", bits * lanes // 8


def stands_in(name: str, other: str) -> bool:
    """Whether `name` may hold the bits of `other`, which is as wide. NumPy has no bfloat16 and no smaller floats."""
    if name.startswith(("void", "|V")):
        return True
    return name.startswith(("int", "uint")) and other.startswith(("bfloat16", "float8", "float4"))
