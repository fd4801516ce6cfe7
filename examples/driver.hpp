// The few CUDA driver calls that the examples, tests and benchmark make, found at run time so that they build with no
// toolkit. A real program includes <cuda.h> or <cuda_runtime.h> instead.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <dlfcn.h>

struct CUstream_st;

namespace cu {

using Stream = CUstream_st *;
using Handle = void *;
using DevicePointer = unsigned long long;

constexpr unsigned non_blocking = 1;

inline void *symbol(const char *name) {
  static void *library = dlopen("libcuda.so.1", RTLD_NOW);
  return library ? dlsym(library, name) : nullptr;
}

// Declares cu::name. It answers CUDA_ERROR_NOT_FOUND if there is no such call.
#define CU_DECLARE(name, suffix, ...)                                                                                  \
  template <class... Arguments> int name(Arguments &&...arguments) {                                                   \
    static auto call = reinterpret_cast<int (*)(__VA_ARGS__)>(::cu::symbol("cu" #name #suffix));                       \
    return call ? call(arguments...) : 500;                                                                            \
  }

CU_DECLARE(Init, , unsigned)
CU_DECLARE(DriverGetVersion, , int *)
CU_DECLARE(DeviceGetName, , char *, int, int)
CU_DECLARE(DevicePrimaryCtxRetain, , Handle *, int)
CU_DECLARE(CtxSetCurrent, , Handle)
CU_DECLARE(MemAlloc, _v2, DevicePointer *, size_t)
CU_DECLARE(MemFree, _v2, DevicePointer)
CU_DECLARE(MemHostAlloc, , void **, size_t, unsigned)
CU_DECLARE(MemFreeHost, , void *)
CU_DECLARE(MemcpyHtoDAsync, _v2, DevicePointer, const void *, size_t, Stream)
CU_DECLARE(MemcpyDtoHAsync, _v2, void *, DevicePointer, size_t, Stream)
CU_DECLARE(StreamCreate, , Stream *, unsigned)
CU_DECLARE(StreamDestroy, _v2, Stream)
CU_DECLARE(StreamSynchronize, , Stream)
CU_DECLARE(EventCreate, , Handle *, unsigned)
CU_DECLARE(EventRecord, , Handle, Stream)
CU_DECLARE(EventSynchronize, , Handle)
CU_DECLARE(EventDestroy, _v2, Handle)
CU_DECLARE(ModuleLoadData, , Handle *, const void *)
CU_DECLARE(ModuleGetFunction, , Handle *, Handle, const char *)
CU_DECLARE(LaunchKernel, , Handle, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, Stream,
           void **, void **)

inline void check(int code, const char *call, const char *file, int line) {
  if (code == 0) return;
  std::fprintf(stderr, "%s:%d: %s failed with CUDA error %d\n", file, line, call, code);
  std::_Exit(1);
}

#define CU(call) ::cu::check(::cu::call, #call, __FILE__, __LINE__)

// Makes a GPU's primary context current on this thread. Gives false if there is no GPU.
inline bool use_gpu(int device = 0) {
  Handle context = nullptr;
  return Init(0) == 0 && DevicePrimaryCtxRetain(&context, device) == 0 && CtxSetCurrent(context) == 0;
}

// Loads a kernel that spins until a word of pinned memory is not zero. Loading waits for kernels that are running.
class WaitKernel {
public:
  WaitKernel() {
    Handle module = nullptr;
    CU(ModuleLoadData(&module, R"(
      .version 7.0
      .target sm_70
      .address_size 64
      .visible .entry wait_for_flag(.param .u64 flag) {
        .reg .u64 address;
        .reg .u32 value;
        .reg .pred unset;
        ld.param.u64 address, [flag];
      again:
        ld.volatile.u32 value, [address];
        setp.eq.u32 unset, value, 0;
        @unset nanosleep.u32 10000;
        @unset bra again;
        ret;
      })"));
    CU(ModuleGetFunction(&function_, module, "wait_for_flag"));
  }

  void launch(const volatile uint32_t *flag, Stream stream) const {
    void *arguments[] = {&flag};
    CU(LaunchKernel(function_, 1, 1, 1, 1, 1, 1, 0, stream, arguments, nullptr));
  }

private:
  Handle function_ = nullptr;
};

} // namespace cu
