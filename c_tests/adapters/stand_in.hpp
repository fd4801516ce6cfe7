// What libtorch_cpu and libtorch_cuda give the adapter, so that it runs on the simulated driver with libc10 alone.
#pragma once

#include <ATen/core/CachingHostAllocator.h>
#include <string>
#include <vector>

struct CUstream_st;

// In place of PyTorch's own allocator. It claims one block, and lists what it was told.
struct Replaced final : at::HostAllocator {
  void *block = nullptr;
  at::HostStats stats;
  std::vector<std::string> calls;

  at::DataPtr allocate(size_t) override { throw std::logic_error("the replaced allocator was asked for memory"); }
  void copy_data(void *, const void *, size_t) const override {}
  bool record_event(void *address, void *, c10::Stream) override { return address && address == block; }
  void empty_cache() override { stats.allocated_bytes.decrease(stats.allocated_bytes.current); }
  at::HostStats get_stats() override { return stats; }
  void reset_accumulated_stats() override {}
  void reset_peak_stats() override {}
  void begin_allocate_to_pool(c10::MempoolId_t, std::function<bool(c10::Stream)>) override { calls.push_back("begin"); }
  void end_allocate_to_pool(c10::MempoolId_t) override { calls.push_back("end"); }
  void release_pool(c10::MempoolId_t) override { calls.push_back("release"); }
};

Replaced &replaced();
c10::Stream torch_stream(CUstream_st *handle, int gpu = 0);
c10::Stream current_stream();
void set_current_stream(CUstream_st *handle);
