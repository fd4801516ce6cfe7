// The driver calls that the preload library wraps, in each form.
#pragma once

#include <cstddef>

struct CUstream_st;

// CUDA_MEMCPY2D.
struct Copy2d {
  enum Type { host = 1, device = 2, unified = 4 };
  struct End {
    size_t x, y;
    int type;
    char *host, *device;
    void *array;
    size_t pitch;
  } from, to;
  size_t width, height;
};

// CUmemcpyAttributes.
struct BatchAttributes {
  int source_order, hints[4];
  unsigned flags;
};

#define COPY_ARGUMENTS char *, char *, size_t
#define BATCH_ARGUMENTS char **, char **, size_t *, size_t, BatchAttributes *, size_t *, size_t

// X(field, name, CUDA version, symbol's suffix, the further suffix for a per-thread default stream, arguments...)
#define WRAPPED_CALLS(X)                                                                                               \
  X(host_alloc, cuMemHostAlloc, 11030, , , char **, size_t, unsigned)                                                  \
  X(alloc_host, cuMemAllocHost, 11030, _v2, , char **, size_t)                                                         \
  X(free_host, cuMemFreeHost, 11030, , , char *)                                                                       \
  X(host_register, cuMemHostRegister, 11030, _v2, , char *, size_t, unsigned)                                          \
  X(host_unregister, cuMemHostUnregister, 11030, , , char *)                                                           \
  X(get_flags, cuMemHostGetFlags, 11030, , , unsigned *, char *)                                                       \
  X(destroy_context, cuCtxDestroy, 11030, _v2, , void *)                                                               \
  X(release_primary, cuDevicePrimaryCtxRelease, 11030, _v2, , int)                                                     \
  X(reset_primary, cuDevicePrimaryCtxReset, 11030, _v2, , int)                                                         \
  X(upload, cuMemcpyHtoD, 11030, _v2, _ptds, COPY_ARGUMENTS)                                                           \
  X(upload_async, cuMemcpyHtoDAsync, 11030, _v2, _ptsz, COPY_ARGUMENTS, CUstream_st *)                                 \
  X(download, cuMemcpyDtoH, 11030, _v2, _ptds, COPY_ARGUMENTS)                                                         \
  X(download_async, cuMemcpyDtoHAsync, 11030, _v2, _ptsz, COPY_ARGUMENTS, CUstream_st *)                               \
  X(copy, cuMemcpy, 11030, , _ptds, COPY_ARGUMENTS)                                                                    \
  X(copy_async, cuMemcpyAsync, 11030, , _ptsz, COPY_ARGUMENTS, CUstream_st *)                                          \
  X(copy_2d, cuMemcpy2D, 11030, _v2, _ptds, const Copy2d *)                                                            \
  X(copy_2d_unaligned, cuMemcpy2DUnaligned, 11030, _v2, _ptds, const Copy2d *)                                         \
  X(copy_2d_async, cuMemcpy2DAsync, 11030, _v2, _ptsz, const Copy2d *, CUstream_st *)                                  \
  X(batch_12, cuMemcpyBatchAsync, 12080, , _ptsz, BATCH_ARGUMENTS, size_t *, CUstream_st *)                            \
  X(batch_13, cuMemcpyBatchAsync, 13000, _v2, _ptsz, BATCH_ARGUMENTS, CUstream_st *)

struct Calls {
#define X(field, name, version, suffix, per_thread_suffix, ...) int (*field)(__VA_ARGS__);
  WRAPPED_CALLS(X)
#undef X
};
