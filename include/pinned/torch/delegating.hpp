// Part of pinned/torch.hpp: the hooks that the replaced allocator still serves, which are host pools and memory
// history. SPDX-License-Identifier: MIT OR Apache-2.0
#pragma once

#include "version.hpp"

#include <ATen/core/CachingHostAllocator.h>
#include <atomic>

namespace pinned::pytorch::detail {

class Delegating : public at::HostAllocator {
public:
#if PINNED_TORCH_HAS_HOST_POOLS
  // A host pool keeps its memory apart from all other, and has the thread that asks for it pin it. So it is not part of
  // our pool, and a thread that is routed to one allocates from the replaced allocator.
  void create_pool(c10::MempoolId_t id) override { replaced_.create_pool(id); }
  bool retain_pool(c10::MempoolId_t id) override { return replaced_.retain_pool(id); }
  bool is_host_mem_pool(c10::MempoolId_t id) override { return replaced_.is_host_mem_pool(id); }
  int get_pool_use_count(c10::MempoolId_t id) override { return replaced_.get_pool_use_count(id); }

  void begin_allocate_current_thread_to_pool(c10::MempoolId_t id) override {
    replaced_.begin_allocate_current_thread_to_pool(id);
    ++thread_routes_;
    ever_routed_.store(true, std::memory_order_relaxed);
  }

  void end_allocate_current_thread_to_pool(c10::MempoolId_t id) override {
    replaced_.end_allocate_current_thread_to_pool(id);
    // The route may be older than the adapter.
    if (thread_routes_ > 0) --thread_routes_;
  }
#endif

#if PINNED_TORCH_HAS_HISTORY
  // There is one history, the replaced allocator's. Our tensors enter it as memory that was pinned elsewhere.
  void record_history(bool enabled, c10::CachingDeviceAllocator::CreateContextFn gather_context, size_t max_entries,
                      c10::CachingDeviceAllocator::RecordContext when, bool clear) override {
    replaced_.record_history(enabled, gather_context, max_entries, when, clear);
    tracing_.store(enabled, std::memory_order_relaxed);
  }

  bool is_history_enabled() const override { return replaced_.is_history_enabled(); }
  std::vector<c10::CachingDeviceAllocator::TraceEntry> get_traces() override { return replaced_.get_traces(); }
  void record_external_register(void *start, size_t size) override { replaced_.record_external_register(start, size); }
  void record_external_unregister(void *start) override { replaced_.record_external_unregister(start); }
#endif

protected:
  explicit Delegating(at::HostAllocator &replaced) : replaced_(replaced) {
#if PINNED_TORCH_HAS_HISTORY
    tracing_ = replaced.is_history_enabled();
#endif
  }

  // The flag spares other programs the lookup of a thread-local variable.
  bool thread_is_routed() const {
    return PINNED_TORCH_HAS_HOST_POOLS && ever_routed_.load(std::memory_order_relaxed) && thread_routes_ > 0;
  }

  bool is_tracing() const { return PINNED_TORCH_HAS_HISTORY && tracing_.load(std::memory_order_relaxed); }

  // These two gather a stack trace, which may take Python's lock. Hold no other lock while calling them.
  void trace_allocation([[maybe_unused]] void *block, [[maybe_unused]] size_t size) {
#if PINNED_TORCH_HAS_HISTORY
    replaced_.record_external_register(block, size);
#endif
  }

  void trace_free([[maybe_unused]] void *block) {
#if PINNED_TORCH_HAS_HISTORY
    replaced_.record_external_unregister(block);
#endif
  }

  at::HostAllocator &replaced_;

private:
  static inline thread_local size_t thread_routes_ = 0;
  std::atomic<bool> ever_routed_{false}, tracing_{false};
};

} // namespace pinned::pytorch::detail
