"""The address of a buffer, which Python 3.10 gives neither to Python code nor through its stable ABI."""

import ctypes
from ctypes import c_int, c_ssize_t, c_void_p

WITH_STRIDES = 0x18


class _Buffer(ctypes.Structure):
    """`Py_buffer`."""

    _fields_ = (
        ("buf", c_void_p),
        ("obj", c_void_p),
        ("len", c_ssize_t),
        ("itemsize", c_ssize_t),
        ("readonly", c_int),
        ("ndim", c_int),
        ("pointers", c_void_p * 5),
    )


_get = ctypes.PYFUNCTYPE(c_int, ctypes.py_object, c_void_p, c_int)(("PyObject_GetBuffer", ctypes.pythonapi))
_release = ctypes.PYFUNCTYPE(None, c_void_p)(("PyBuffer_Release", ctypes.pythonapi))


def address_of(view: memoryview) -> int:
    """The address of its first item, which is valid for as long as the view."""
    buffer = _Buffer()
    _get(view, ctypes.byref(buffer), WITH_STRIDES)
    address = int(buffer.buf or 0)
    _release(ctypes.byref(buffer))
    return address
