"""Copies a pinned array to the GPU, and reads its blocks back by number. It needs no framework."""

import ctypes

import numpy
import pinned


class GpuArray:
    def __init__(self, shape: tuple[int, int]) -> None:
        cuda, context, address = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_void_p()
        cuda.cuInit(0)
        cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
        cuda.cuCtxSetCurrent(context)
        if cuda.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(shape[0] * shape[1] * 4)):
            raise SystemExit("there is no GPU")
        self.synchronize = cuda.cuCtxSynchronize
        self.__cuda_array_interface__ = {"version": 3, "shape": shape, "typestr": "<i4", "data": (address.value, False)}


blocks, values = shape = 16, 1 << 16
device, back = GpuArray(shape), pinned.zeros(shape, "int32")
wanted = numpy.arange(blocks * values, dtype="int32").reshape(shape)
pinned.Copier().upload(device, wanted)
pinned.Layout([back], [device]).download(range(blocks), range(blocks)[::-1])
device.synchronize()
print("right" if (back == wanted[::-1]).all() else "wrong")
