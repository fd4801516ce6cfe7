// Loads, stores and atomics by kernels, at each address that CUDA gives for host memory.
#include "kernels.hpp"

namespace {

constexpr char word_kernels[] = R"(
  .version 7.0
  .target sm_75
  .address_size 64

  .visible .entry copy_words(.param .u64 to, .param .u64 from, .param .u64 size) {
    .reg .u64 target, source, end, at, step, place;
    .reg .u32 block, blocks, thread, threads, word;
    .reg .pred done;
    ld.param.u64 target, [to];
    ld.param.u64 source, [from];
    ld.param.u64 end, [size];
    mov.u32 block, %ctaid.x;
    mov.u32 blocks, %nctaid.x;
    mov.u32 thread, %tid.x;
    mov.u32 threads, %ntid.x;
    mad.lo.u32 thread, block, threads, thread;
    mul.lo.u32 threads, blocks, threads;
    mul.wide.u32 at, thread, 4;
    mul.wide.u32 step, threads, 4;
  next:
    setp.ge.u64 done, at, end;
    @done ret;
    add.u64 place, source, at;
    ld.u32 word, [place];
    add.u64 place, target, at;
    st.u32 [place], word;
    add.u64 at, at, step;
    bra next;
  }

  // Changes the last 16 bytes of `to`. Every thread adds, and the other atomics give one result in any order.
  .visible .entry change_words(.param .u64 to, .param .u64 from, .param .u64 size) {
    .reg .u64 target, end, wide;
    .reg .u32 old;
    ld.param.u64 target, [to];
    ld.param.u64 end, [size];
    add.u64 end, target, end;
    atom.sys.add.u32 old, [end+-4], 3;
    atom.sys.exch.b32 old, [end+-8], 7;
    ld.volatile.u64 wide, [end+-16];
    atom.sys.cas.b64 wide, [end+-16], wide, 9;
    ret;
  })";

void launch(CUfunction kernel, unsigned blocks, unsigned threads, Transfer x) {
  void *arguments[] = {&x.to, &x.from, &x.size};
  DRIVER(cuLaunchKernel, kernel, blocks, 1, 1, threads, 1, 1, 0, x.stream, arguments, nullptr);
}

void launch_atomics(const Transfer &x) {
  static const CUfunction kernel = load_kernel(word_kernels, "change_words");
  launch(kernel, 1, 32, x);
}

void *host_pointer(void *block) { return block; }

void *device_pointer(void *block) {
  void *found = nullptr;
  RUNTIME(cudaHostGetDevicePointer, &found, block, 0);
  return found;
}

void *attribute_pointer(void *block) {
  cudaPointerAttributes attributes{};
  RUNTIME(cudaPointerGetAttributes, &attributes, block);
  return attributes.devicePointer;
}

} // namespace

CUfunction load_kernel(const char *ptx, const char *name) {
  CUmodule module = nullptr;
  CUfunction kernel = nullptr;
  DRIVER(cuModuleLoadData, &module, ptx);
  DRIVER(cuModuleGetFunction, &kernel, module, name);
  return kernel;
}

CUfunction copy_kernel() {
  static const CUfunction kernel = load_kernel(word_kernels, "copy_words");
  return kernel;
}

void launch_copy_kernel(const Transfer &x) { launch(copy_kernel(), grid_size, threads_per_block, x); }

void add_kernels(Calls &calls) {
  const std::pair<std::string, void *(*)(void *)> addresses[] = {
      {"by the host pointer", host_pointer},
      {"through cudaHostGetDevicePointer", device_pointer},
      {"through cudaPointerGetAttributes", attribute_pointer},
  };
  const struct {
    std::string name;
    void (*launch)(const Transfer &);
    Direction direction;
  } kernels[] = {
      {"a kernel's loads ", launch_copy_kernel, upload},
      {"a kernel's stores ", launch_copy_kernel, download},
      {"a kernel's atomics ", launch_atomics, download},
  };
  for (const auto &way : addresses) {
    for (const auto &kernel : kernels) {
      const auto make = [kernel, translate = way.second](Operands x) {
        x.block = static_cast<char *>(translate(x.block));
        kernel.launch(Transfer(x, kernel.direction));
      };
      calls.push_back({kernel.name + way.first, make});
    }
  }
}
