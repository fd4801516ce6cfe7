// The adapter, as PyTorch sees it.
#pragma once

#include "stand_in.hpp"
#include "support/gpu.hpp"

#include <pinned/torch.hpp>

inline at::HostAllocator &installed(const Configure<pinned_pool_config_t> &configure = [](auto &) {}) {
  pinned_pool_config_t config = PINNED_INIT(pinned_pool_config_t);
  configure(config);
  pinned::pytorch::install(config);
  return *at::getHostAllocator(at::kCUDA);
}

template <class Error> bool throws(const std::function<void()> &call, const char *words) {
  try {
    call();
  } catch (const Error &error) {
    return std::strstr(error.what_without_backtrace(), words);
  }
  return false;
}

inline at::DataPtr filled(at::HostAllocator &allocator, size_t size, uint64_t seed) {
  at::DataPtr data = allocator.allocate(size);
  fill(data.get(), size, seed);
  return data;
}

inline bool record(at::HostAllocator &allocator, const at::DataPtr &data, cu::Stream stream, int gpu = 0) {
  return allocator.record_event(data.get(), data.get_context(), torch_stream(stream, gpu));
}

// Writes over whatever of this size the allocator thinks is free.
inline void overwrite_free_memory(at::HostAllocator &allocator, size_t size) {
  std::vector<at::DataPtr> taken;
  for (int block = 0; block < 4; block++) taken.push_back(filled(allocator, size, 99));
}

inline bool becomes_idle(at::HostAllocator &allocator) {
  return eventually([&] { return allocator.get_stats().active_bytes.current == 0; });
}
