// The calls of cuda.h and cuda_runtime_api.h that take a pointer to pinned host memory. Each subject lists its own.
//
// These are left out:
// - cudaFreeHost, cudaFree, cudaHostRegister, cudaHostUnregister, free nodes and their driver forms. They change who
//   owns the memory, and our blocks go back through our own calls.
// - The calls for memory from cuMemCreate, a CUDA memory pool or another process, such as cuMemRetainAllocationHandle
//   and cuMulticastBindAddr. cudaHostAlloc gives no such memory.
// - Calls in which only the CPU reads the pointer: module images, host functions and nodes, and output parameters.
// - The other ways to launch a kernel, and the calls that read a node's parameters. They only pass the pointer on.
// - cuGraphExecUpdate, which is reached through cudaGraphExecUpdate.
// - The _ptds and _ptsz forms, which differ only in the default stream.
// - Texture references, which no CUDA 12 or 13 kernel can declare. Surfaces take only arrays.
// - cudaMemDiscardBatchAsync and its relatives, after which the bytes are undefined.
// - cuMemBatchDecompressAsync and cuTensorMapEncodeIm2colWide, which need a Blackwell GPU.
#pragma once

#define CUDA_ENABLE_DEPRECATED
#include "driver.hpp"

#include <algorithm>
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <functional>
#include <string>
#include <vector>

constexpr size_t KiB = 1 << 10, MiB = 1 << 20;
constexpr size_t small_size = 256, large_size = 6 * MiB, dedicated_size = 256 * MiB;

// What a call works on. Each of the three buffers has `size` bytes, and its own contents.
struct Operands {
  char *block; // the memory under test
  char *device;
  char *other; // from cudaHostAlloc
  size_t size;
  cudaStream_t stream;
  std::string answers;

  // Notes a result that has to be the same for every kind of memory.
  void answer(const char *what, long long value) {
    answers += (answers.empty() ? "" : ", ") + std::string(what) + " = " + std::to_string(value);
  }
};

// Whether a call has to work on cudaHostAlloc's memory, and to give an answer or change a byte there.
enum class Support { required, optional };

struct Call {
  std::string name;
  std::function<void(Operands &)> make;
  Support support = Support::required;
  size_t max_size = dedicated_size;
  size_t min_size = 0;
};

using Calls = std::vector<Call>;

void add_arrays(Calls &calls);
void add_copies(Calls &calls);
void add_graphs(Calls &calls);
void add_hints(Calls &calls);
void add_kernels(Calls &calls);
void add_memsets(Calls &calls);
void add_queries(Calls &calls);
void add_stream_operations(Calls &calls);
void add_textures(Calls &calls);

// Thrown when a CUDA call fails.
struct Refusal {
  const char *function;
  int code;
};

inline void require_success(const char *function, int code) {
  if (code != 0) throw Refusal{function, code};
}

// The driver is found at run time, since there is none to link without a GPU. cuda.h adds the version to each name.
#define QUOTED(name) #name
#define DRIVER_FUNCTION(name) reinterpret_cast<decltype(&name)>(cu::symbol(QUOTED(name)))
#define DRIVER(name, ...) require_success(#name, DRIVER_FUNCTION(name)(__VA_ARGS__))
#define RUNTIME(name, ...) require_success(#name, name(__VA_ARGS__))

// The start of a table's row: the name of a call, and a function that makes it on `x`.
#define ROW(api, name, ...) #name, [](auto &x) { api(name, __VA_ARGS__); }

// For passing a temporary by pointer. It lasts until the call returns.
template <class Value> Value *address_of(Value &&value) { return &value; }

inline CUdeviceptr address(const void *pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

inline CUcontext current_context() {
  CUcontext context = nullptr;
  DRIVER(cuCtxGetCurrent, &context);
  return context;
}

// Runs a clean-up at the end of a scope, also when a call is refused.
class Finally {
public:
  explicit Finally(std::function<void()> clean_up) : clean_up_(std::move(clean_up)) {}
  Finally(const Finally &) = delete;
  ~Finally() { clean_up_(); }

private:
  std::function<void()> clean_up_;
};
